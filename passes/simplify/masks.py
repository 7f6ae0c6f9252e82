"""`sw-recover-masks`: attention gets its mask as a formula of vectors, in place of a square tensor."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from ...dialects.builder import Builder
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Broadcast, Cast, LoopEdge, Opaque, Pointwise, Reshape, Slice, Transpose
from ...dialects.primitives.attention import AttentionBase
from ...dialects.primitives.formulas import MASK_FUNCTIONS, Formula
from ...sharding.sizes import Size
from ..func_pass import FuncPass
from .attention import has_dense_mask
from .folds import is_function, number, source
from .simplify import Simplifier

_QUERIES, _KEYS = 2, 3
_MOST_TERMS = 96
_TRIANGLES = {"aten.tril.default": "le", "aten.triu.default": "ge"}


class _Dense(Exception):
    """The mask has a part that is square in itself."""


class _View(NamedTuple):
    """How a value shows in the mask: the mask's dimension for each of its own, and the slices taken."""

    dims: tuple[int | None, ...]
    slices: tuple[Slice, ...] = ()

    def of(self, operand: Value) -> "_View":
        """The view of an operand that broadcasts."""
        shape = type_of(operand).shape
        dims = self.dims[len(self.dims) - len(shape) :]
        return self._replace(dims=tuple(None if size == 1 else dim for dim, size in zip(dims, shape)))


class _FormulaFinder:
    """Follows a mask back to the values that lack its queries or its keys. They become `operands`."""

    def __init__(self, rewriter: Simplifier, copies: dict[Value, Value]) -> None:
        self._rewriter, self._copies, self._terms = rewriter, copies, 0
        self.operands: list[Value] = []

    def _operand(self, value: Value, view: _View) -> int:
        builder: Builder = self._rewriter
        kept = [(dim, size) for dim, size in zip(view.dims, type_of(value).shape) if dim is not None]
        value = builder.reshape(value, [size for _, size in kept])
        value = builder.transpose(value, sorted(range(len(kept)), key=lambda index: kept[index][0]))
        value = builder.reshape(value, [dict(kept).get(dim, 1) for dim in range(4)] if kept else ())
        for cut in view.slices[::-1]:
            value = builder.one(cut, value) if cut.dim in view.dims else value
        if value not in self.operands:
            self.operands.append(value)
        return self.operands.index(value)

    def _own(self, old: Value) -> Value:
        """The value, or a copy if it shows an input, which the caller may overwrite before backward."""
        base, value = old, self._rewriter.values[old]
        while (primitive := primitive_of(base)) is not None and primitive.is_view:
            base = source(base)
        if primitive is None and old not in self._copies:
            function = "or" if type_of(old).dtype == "bool" else "maximum"
            self._copies[old] = self._rewriter.apply(function, value, value)
        return self._copies.get(old, value)

    def _triangle(self, value: Value, comparison: str, diagonal: Size, view: _View) -> Formula:
        builder, tensor = self._rewriter, type_of(value)
        rows = builder.apply("add", builder.iota(tensor.shape[-2]), diagonal)
        lines = zip((builder.iota(tensor.shape[-1]), rows), view.dims[::-1])
        kept = comparison, *(self._operand(line, view._replace(dims=(dim,))) for line, dim in lines)
        zero = self._operand(builder.constant(0, tensor.dtype), _View(()))
        return "where", kept, self.formula(source(value), view), zero

    def formula(self, value: Value, view: _View) -> Formula:
        view, self._terms = view.of(value), self._terms + 1
        if _QUERIES not in view.dims or _KEYS not in view.dims:
            return self._operand(self._own(value), view)
        match primitive_of(value) if self._terms < _MOST_TERMS else None:
            case Pointwise(kind) if kind in MASK_FUNCTIONS:
                return kind, *(self.formula(operand, view) for operand in producer(value).operands)
            case Cast(dtype):
                return "cast", dtype, self.formula(source(value), view)
            case Broadcast():
                return self.formula(source(value), view)
            case Transpose(order):
                dims = tuple(view.dims[order.index(dim)] for dim in range(len(order)))
                return self.formula(source(value), view._replace(dims=dims))
            case Reshape(shape) if _without_ones(shape) == _without_ones(type_of(source(value)).shape):
                named = iter([dim for dim, size in zip(view.dims, shape) if size != 1])
                dims = tuple(None if size == 1 else next(named) for size in type_of(source(value)).shape)
                return self.formula(source(value), view._replace(dims=dims))
            case Slice(dim) as cut if (seen := view.dims[dim]) is not None:
                return self.formula(
                    source(value), view._replace(slices=(*view.slices, replace(cut, dim=seen)))
                )
            case Opaque(target, (_, int() as diagonal)) if target in _TRIANGLES:
                return self._triangle(value, _TRIANGLES[target], diagonal, view)
        if (filling := number(value)) is not None and isinstance(filling, bool | int | float):
            return self._operand(self._rewriter.constant(filling, type_of(value).dtype), _View(()))
        raise _Dense


def _without_ones(shape: tuple[Size, ...]) -> list[Size]:
    return [size for size in shape if size != 1]


def _visible(mask: Value) -> tuple[Value, bool] | None:
    """The condition by which an additive mask is 0 or -inf, and whether that is where it is 0."""
    while isinstance(primitive_of(mask), Broadcast | Cast) or (
        isinstance(primitive_of(mask), Reshape) and _adds_leading_ones(mask)
    ):
        mask = source(mask)
    if is_function(mask, "where"):
        condition, *fillings = producer(mask).operands
        if (numbers := [*map(number, fillings)]) in ([0, -math.inf], [-math.inf, 0]):
            return condition, numbers[0] == 0
    return None


def _adds_leading_ones(value: Value) -> bool:
    before, after = type_of(source(value)).shape, type_of(value).shape
    return after == (1,) * (len(after) - len(before)) + before


def _with_formula(rewriter: Simplifier, op: Op, finder: _FormulaFinder) -> bool:
    mask, view, attention = op.operands[-1], _View((0, 1, _QUERIES, _KEYS)), cast(AttentionBase, op.primitive)
    if attention.causal:
        return False
    *others, _ = rewriter.operands(op)
    condition, is_visible = _visible(mask) or (mask, True)
    if attention.of_scores:
        # Only a mask of numbers can need a gradient.
        if condition is mask or attention.query_port:
            return False
        attention = replace(attention, of_scores=False)
    try:
        formula = finder.formula(condition, view)
    except _Dense:
        return False
    if type(formula) is int:
        # It only repeats a vector.
        small = finder.operands[formula]
        if condition is not mask:
            fillings = [rewriter.constant(x, type_of(mask).dtype) for x in (0, -math.inf)]
            small = rewriter.apply("where", small, *(fillings if is_visible else fillings[::-1]))
        small = rewriter.reshape(small, type_of(small).shape or (1,) * 4)
        rewriter.bind(op, rewriter.emit(attention, *others, small))
        return True
    if not any(type_of(operand).rank for operand in finder.operands):
        return False
    primitive = replace(attention, formula=formula if is_visible else ("not", formula))
    rewriter.bind(op, rewriter.emit(primitive, *others, *finder.operands))
    return True


def is_square(mask: Value) -> bool:
    return 1 not in type_of(mask).shape[_QUERIES:]


def _square_masked(func: FuncOp) -> set[Op]:
    return {op for op in func.ops() if has_dense_mask(op) and is_square(op.operands[-1])}


def _pairs(masked: set[Op]) -> list[set[Op]]:
    """Each backward with its forward, or with all if that is not evident. They must take a mask alike."""
    backwards = [op for op in masked if cast(AttentionBase, op.primitive).query_port]
    makers = [cast(Op, op.operands[2].owner) for op in backwards]
    return [{op, maker} if maker in masked else masked for op, maker in zip(backwards, makers)]


def _comes_from_a_turn(value: Value) -> bool:
    """Whether a loop hands it on, or something that it is pointwise in."""
    values = [value]
    for value in values:
        if isinstance(primitive := primitive_of(value), LoopEdge):
            return True
        if primitive is not None and (primitive.is_view or primitive.is_elementwise):
            values += [x for x in producer(value).operands if x not in values and type_of(x).rank > 1]
    return False


@dataclass(frozen=True)
class RecoverMasksPass(FuncPass):
    """Gives attention the formula of each mask that is pointwise in vectors over its queries and its keys."""

    name = "sw-recover-masks"

    def keeps_loops(self, func: FuncOp) -> bool:
        masked = _square_masked(func)
        is_paired = all(len(pair) == 2 for pair in _pairs(masked))
        return is_paired and not any(_comes_from_a_turn(op.operands[-1]) for op in masked)

    def run(self, func: FuncOp) -> None:
        masked = _square_masked(func)
        pairs = _pairs(masked)
        while masked:
            rewriter, copies, recovered = Simplifier(func), dict[Value, Value](), set[Op]()
            for op in self.unfused_ops(func):
                if op in masked and _with_formula(rewriter, op, _FormulaFinder(rewriter, copies)):
                    recovered.add(op)
                else:
                    rewriter.copy(op)
            masked = recovered.difference(*(pair for pair in pairs if not pair <= recovered))
            if masked == recovered:
                rewriter.finish()
                return
