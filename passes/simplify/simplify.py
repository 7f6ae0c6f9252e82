"""`sw-simplify`: folds identities, merges equal ops and drops dead ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, global_type_of, type_of, types_of
from ...dialects.primitive import Primitive, infer_types
from ...dialects.primitives import Backward, LayoutStep, Reshard, Slice, Split
from ...errors import IRError
from ...sharding.sizes import Size
from ..func_pass import FuncPass
from .folds import FOLDS


def _may_stand_for(new: Value, old: Value) -> bool:
    """Whether the two are pieces of one global tensor. Equal pieces need not be, where a size is 1."""
    wholes = global_type_of(new), global_type_of(old)
    return None in wholes or wholes[0] == wholes[1]


class Simplifier(Rewriter):
    """Builds each distinct op once a phase.

    Backward never reuses an equal op of forward: that would undo recomputation. Communication is
    never merged either: that would undo FSDP's second gather.
    """

    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        self._built: dict[tuple[Primitive, tuple[Value, ...]], Sequence[Value]] = {}

    def emit(self, primitive: Primitive, *operands: Value, like: Sequence[Value] = ()) -> Sequence[Value]:
        if isinstance(primitive, Backward):
            self._built.clear()
        if primitive.has_effect or isinstance(primitive, LayoutStep | Reshard):
            return super().emit(primitive, *operands, like=like)
        key = (primitive, operands)
        results = self._built.get(key) or self._folded(primitive, operands)
        if not results or (self.is_local and not all(map(_may_stand_for, results, like))):
            results = super().emit(primitive, *operands, like=like)
        self._built[key] = results
        return results

    def _folded(self, primitive: Primitive, operands: tuple[Value, ...]) -> list[Value] | None:
        for fold in FOLDS.get(type(primitive), ()):
            # Folds ignore layouts. One that does not hold for these fails to type, or types otherwise.
            try:
                value = fold(self, primitive, *operands)
            except IRError:
                continue
            if value is not None and (type_of(value),) == infer_types(
                primitive, types_of(operands), self.mesh
            ):
                return [value]
        return None


def _tiling_slices(op: Op, dim: int) -> list[Slice] | None:
    """The slices of `op`'s operand that cover `dim` in a row, if `op` is one of them."""
    by_start: dict[Size, Slice] = {}
    for use in op.operands[0].uses:
        other = use.operation.primitive if isinstance(use.operation, Op) else None
        if isinstance(other, Slice) and other.dim == dim and other.step == 1 and other.length != 0:
            by_start[other.start] = other
    row: list[Slice] = []
    offset: Size = 0
    while offset in by_start:
        row.append(by_start.pop(offset))
        offset = offset + row[-1].length
    return (
        row if op.primitive in row and len(row) > 1 and offset == type_of(op.operands[0]).shape[dim] else None
    )


@dataclass(frozen=True)
class SimplifyPass(FuncPass):
    """Simplifies and deduplicates. Slices that tile a dimension become one split, which can stay sharded."""

    name = "sw-simplify"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        rewriter = Simplifier(func)
        for op in self.unfused_ops(func):
            primitive = op.primitive
            if isinstance(primitive, Slice) and (row := _tiling_slices(op, primitive.dim)):
                split = Split(primitive.dim, tuple(piece.length for piece in row))
                rewriter.bind(op, [rewriter.emit(split, *rewriter.operands(op))[row.index(primitive)]])
            else:
                rewriter.copy(op)
        rewriter.finish()
