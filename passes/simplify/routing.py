"""`sw-recover-routing`: finds mixtures of experts, and takes the sort out of them.

Between a sort of the tokens' choices and its inverse, every op works on rows. It then makes no difference in
which order they lie, so the sort can be the identity, if the grouped products are told each row's expert.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias, cast

from ...dialects.builder import Builder
from ...dialects.func import FuncOp
from ...dialects.literals import PortRef, Scalar
from ...dialects.ops import Op, Value, primitive_of, producer, type_of, types_of
from ...dialects.primitives import (
    Broadcast,
    Constant,
    EmbeddingBackward,
    ExpertMatmul,
    ExpertMatmulGrad,
    GroupedMatmul,
    Iota,
    Pointwise,
    Reduce,
    Reshape,
)
from ...sharding.placement import WHOLE, split
from ...sharding.sizes import Size, divide
from ..func_pass import FuncPass
from .chunks import joined
from .folds import number
from .row_moves import RowMove, aten_call, gather_of, scatter_of
from .simplify import Simplifier

# Builds an op's results from the builder and a map of old values to new.
Rebuild: TypeAlias = Callable[[Builder, Callable[[Value], Value]], Sequence[Value]]

_SORTS = ("aten.sort.default", "aten.sort.stable")
# Counting and sorting are exact in these.
_EXACT = ("i64", "i32", "f32", "f64")


class _Index(Enum):
    """What an integer for each row, or for each pair, stands for."""

    EXPERT = auto()
    PAIR = auto()
    TOKEN = auto()
    ROW_OF_PAIR = auto()


class _NotRouting(Exception):
    """Something depends on the order of the rows."""


def _before_casts(value: Value) -> Value:
    while (primitive := primitive_of(value)) and primitive.is_cast and type_of(value).dtype in _EXACT:
        value = producer(value).operands[0]
    return value


def _forms(value: Value) -> list[Value]:
    """The value, and those before it with the same elements in another shape or an exact type."""
    forms = [value]
    while (primitive := primitive_of(forms[-1])) and (
        isinstance(primitive, Reshape) or (primitive.is_cast and type_of(forms[-1]).dtype in _EXACT)
    ):
        forms.append(producer(forms[-1]).operands[0])
    return forms


def _compared_with_each(counts: Value) -> Value | None:
    """The `x` of counts that are `(x[..., None] == arange(n)).sum(...)`, as a sum of `one_hot` is."""
    total = _forms(counts)[-1]
    if type_of(counts).rank != 1 or type_of(total).numel != type_of(counts).numel:
        return None
    if not isinstance(sums := primitive_of(total), Reduce) or sums.kind != "sum":
        return None
    equal = _before_casts(producer(total).operands[0])
    if primitive_of(equal) != Pointwise("eq") or type_of(equal).shape[-1:] != type_of(counts).shape:
        return None
    each = Iota(type_of(counts)._replace(dtype="i64"))
    for x, numbers in (producer(equal).operands, producer(equal).operands[::-1]):
        is_last = type_of(numbers).shape[-1:] == type_of(counts).shape and type_of(x).shape[-1:] == (1,)
        if is_last and type_of(equal).rank - 1 not in sums.dims and primitive_of(_forms(numbers)[-1]) == each:
            return x
    return None


def _is_same_along(value: Value, dim: int) -> bool:
    primitive = primitive_of(value)
    if not isinstance(primitive, Broadcast):
        return isinstance(primitive, Constant)
    before = type_of(producer(value).operands[0]).shape
    dim -= type_of(value).rank - len(before)
    return dim < 0 or before[dim] == 1


def _is_ascending_sort(op: Op) -> bool:
    call = aten_call(op, *_SORTS)
    if call is None or len(op.results) != 2 or Scalar.of(True) in call.arguments[2:]:
        return False
    is_vector = type_of(op.operands[0]).rank == 1 and type_of(op.operands[0]).dtype in ("i64", "i32")
    return is_vector and dict(call.keywords).get("descending") != Scalar.of(True)


class _SortedRegion:
    """All that depends on one sort. `rebuilds` has the ops that change once that is the identity."""

    def __init__(self, sort: Op, positions: Mapping[Op, int]) -> None:
        (self.choices,), (experts, order) = sort.operands, sort.results
        self.pairs = type_of(order).shape[0]
        self.slots = 1
        # The dimension along which each value has sorted rows.
        self.rows: dict[Value, int] = {experts: 0, order: 0}
        self.indices: dict[Value, _Index] = {experts: _Index.EXPERT, order: _Index.PAIR}
        self.rebuilds: dict[Op, Rebuild] = {sort: lambda b, new: [new(self.choices), b.iota(self.pairs)]}
        self.has_products = False
        reached = {sort}
        queue = [(positions[sort], sort)]
        while queue:
            if (op := heapq.heappop(queue)[1]) is not sort:
                self._follow(op)
            followed = [value for value in op.results if value in self.rows or value in self.indices]
            for user in {cast(Op, use.operation) for value in followed for use in value.uses} - reached:
                reached.add(user)
                heapq.heappush(queue, (positions[user], user))

    @property
    def tokens(self) -> Size:
        return cast(Size, divide(self.pairs, self.slots))

    def _follow(self, op: Op) -> None:
        if isinstance(op.primitive, GroupedMatmul):
            self._product(op)
        elif _is_ascending_sort(op) and self.indices.get(op.operands[0]) == _Index.PAIR:
            self.indices[op.results[1]] = _Index.ROW_OF_PAIR
        elif (move := gather_of(op)) and move.places in self.indices:
            self._gather(op, move)
        elif (move := scatter_of(op)) and move.places in self.indices:
            self._scatter(op, move)
        elif not self._counted_experts(op.results[0] if op.results else None):
            self._by_rule(op)

    def _counted_experts(self, value: Value | None) -> Size | None:
        """How many experts there are, if `value` has the number of pairs that chose each."""
        if value is None or not isinstance(op := value.owner, Op) or type_of(value).dtype not in _EXACT:
            return None
        if call := aten_call(op, "aten.histc.default"):
            counted, (_, bins, least, most) = op.operands[0], call.arguments
            least, most = (getattr(bound, "value", bound) for bound in (least, most))
            counts_each = isinstance(bins, int) and least == 0 and most in (bins - 1, bins)
        elif (move := scatter_of(op)) and move.adds and type_of(value).rank == 1:
            counted, counts_each = move.places, (number(move.base), number(move.rows)) == (0, 1)
        elif (counted := _compared_with_each(value)) is not None:
            counts_each = True
        else:
            return None
        forms = _forms(counted)
        is_ours = forms[-1] is _forms(self.choices)[-1] or _Index.EXPERT in map(self.indices.get, forms)
        return type_of(value).shape[0] if counts_each and is_ours else None

    def _product(self, op: Op) -> None:
        left, right, ends = op.operands
        total = _before_casts(ends).owner
        if not isinstance(total, Op) or not aten_call(total, "aten.cumsum.default"):
            raise _NotRouting
        experts = self._counted_experts(_before_casts(total.operands[0]))
        is_gradient = type_of(right).rank == 2
        found = self.rows.get(left), self.rows.get(right)
        if experts is None or found != ((1, 0) if is_gradient else (0, None)):
            raise _NotRouting
        self.has_products = True

        def rebuild(b: Builder, new: Callable[[Value], Value]) -> Sequence[Value]:
            choices = b.reshape(b.cast(new(self.choices), "i64"), (self.tokens, self.slots))
            if is_gradient:
                pairs = b.transpose(new(left), (1, 0))
                return b.emit(ExpertMatmulGrad(experts=experts), pairs, new(right), choices)
            return b.emit(ExpertMatmul(), new(left), new(right), choices)

        self.rebuilds[op] = rebuild
        self.rows.update({} if is_gradient else {op.results[0]: 0})

    def _gather(self, op: Op, move: RowMove) -> None:
        index, shape = self.indices[move.places], type_of(move.base).shape
        if index == _Index.ROW_OF_PAIR and self.rows.get(move.base) == 0:
            self.rebuilds[op] = lambda b, new: [new(move.base)]
            return
        if index == _Index.ROW_OF_PAIR or move.base in self.rows or move.base in self.indices:
            raise _NotRouting
        self.rows[op.results[0]] = 0
        if index == _Index.PAIR and shape[0] == self.pairs:
            self.rebuilds[op] = lambda b, new: [new(move.base)]
            self.indices.update({op.results[0]: _Index.EXPERT} if move.base is self.choices else {})
        elif index == _Index.TOKEN and shape[0] == self.tokens:
            self.rebuilds[op] = lambda b, new: [self._for_each_slot(b, new(move.base))]

    def _for_each_slot(self, b: Builder, tokens: Value) -> Value:
        count, *rest = type_of(tokens).shape
        repeated = b.broadcast(b.reshape(tokens, (count, 1, *rest)), (count, self.slots, *rest))
        return b.reshape(repeated, (self.pairs, *rest))

    def _scatter(self, op: Op, move: RowMove) -> None:
        index, base = self.indices[move.places], type_of(move.base)
        is_sorted = self.rows.get(move.rows) == 0 or _is_same_along(move.rows, 0)
        is_one_each = base.shape[0] == self.pairs
        if move.base in self.rows or move.base in self.indices or move.rows in self.indices:
            raise _NotRouting
        if (
            index == _Index.ROW_OF_PAIR
            and is_one_each
            and number(move.base) == 0
            and move.rows not in self.rows
        ):
            self.rows[op.results[0]] = 0
            self.rebuilds[op] = lambda b, new: [new(move.rows)]
        elif index == _Index.PAIR and is_one_each and not move.adds and self._counts_rows(move.rows):
            self.indices[op.results[0]] = _Index.ROW_OF_PAIR
        elif index == _Index.ROW_OF_PAIR or not is_sorted or not (move.adds or index == _Index.PAIR):
            raise _NotRouting
        elif index == _Index.PAIR and is_one_each:
            self.rebuilds[op] = lambda b, new: [_added(b, new, move, new(move.rows))]
        elif index == _Index.TOKEN and base.shape[0] == self.tokens:
            self.rebuilds[op] = lambda b, new: [_added(b, new, move, self._over_slots(b, new(move.rows)))]
        elif index == _Index.EXPERT and base.rank == 2:
            # A bias's gradient. This form can be a partial sum.
            total = EmbeddingBackward(base, base.shape[0])
            self.rebuilds[op] = lambda b, new: [
                _added(b, new, move, b.one(total, new(move.rows), b.cast(new(self.choices), "i64")))
            ]

    def _counts_rows(self, value: Value) -> bool:
        return primitive_of(value) == Iota(type_of(value)) and type_of(value).shape == (self.pairs,)

    def _over_slots(self, b: Builder, pairs: Value) -> Value:
        rest = type_of(pairs).shape[1:]
        total = b.reduce("sum", b.reshape(pairs, (self.tokens, self.slots, *rest)), [1])
        return b.reshape(total, (self.tokens, *rest))

    def _by_rule(self, op: Op) -> None:
        primitive, operands = op.primitive, op.operands
        port = next((port for port, value in enumerate(operands) if value in self.rows), None)
        if port is None or primitive.has_effect or _Index.ROW_OF_PAIR in map(self.indices.get, operands):
            raise _NotRouting
        rule = primitive.rule(types_of(operands), types_of(op.results))
        dim = self.rows[operands[port]]
        cuts = next(rule.spread(port, split(dim), 2), None)
        # Such an op looks at where a row lies.
        if cuts is None or any(rule.labels[port][dim] == x for x in getattr(rule, "contiguous", ())):  # pyright: ignore
            raise _NotRouting
        for index, (value, cut) in enumerate(zip((*operands, *op.results), cuts)):
            is_rows = cut == split(cut.dim) and type_of(value).shape[cut.dim] == self.pairs
            if index >= len(operands):
                fits = is_rows or cut.is_partial
                self.rows.update({value: cut.dim} if is_rows else {})
            elif value in self.rows:
                fits = is_rows and cut.dim == self.rows[value]
            else:
                fits = cut == WHOLE or (is_rows and _is_same_along(value, cut.dim))
            if not fits:
                raise _NotRouting
        self._follow_index(op)

    def _follow_index(self, op: Op) -> None:
        index, result = self.indices.get(op.operands[0]), op.results[0]
        if index is None or self.rows.get(result) != 0:
            return
        is_cast = op.primitive.is_cast and type_of(result).dtype in _EXACT
        if is_cast or isinstance(op.primitive, Reshape | Broadcast):
            self.indices[result] = index
        elif index == _Index.PAIR and (slots := _divisor(op)) and divide(self.pairs, slots) is not None:
            is_first = _Index.TOKEN not in self.indices.values()
            if is_first or slots == self.slots:
                self.indices[result], self.slots = _Index.TOKEN, slots


def _divisor(op: Op) -> int | None:
    """What an op divides a positive integer by, rounding down."""
    call = aten_call(op, "aten.floor_divide.default", "aten.div.Tensor_mode", "aten.div.Scalar_mode")
    if call is None or type_of(op.results[0]).dtype not in ("i64", "i32"):
        return None
    by = call.arguments[1]
    by = number(op.operands[by.port]) if isinstance(by, PortRef) else by
    return by if isinstance(by, int) and by > 0 else None


def _added(b: Builder, new: Callable[[Value], Value], move: RowMove, rows: Value) -> Value:
    return b.apply("add", new(move.base), rows) if move.adds and number(move.base) != 0 else rows


def _regions(ops: Sequence[Op]) -> list[_SortedRegion]:
    regions: list[_SortedRegion] = []
    positions = {op: position for position, op in enumerate(ops)}
    for op in ops:
        if _is_ascending_sort(op):
            try:
                region = _SortedRegion(op, positions)
            except _NotRouting:
                continue
            if region.has_products and all(
                other.rebuilds.keys().isdisjoint(region.rebuilds) for other in regions
            ):
                regions.append(region)
    return regions


def has_grouped_products(func: FuncOp) -> bool:
    return any(isinstance(op.primitive, GroupedMatmul) for op in func.ops())


@dataclass(frozen=True)
class RecoverRoutingPass(FuncPass):
    """Turns grouped products of sorted tokens into `sw.expert_matmul`, which splits by tokens.

    A mixture that it does not recognise stays as it is.
    """

    name = "sw-recover-routing"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        if not has_grouped_products(func):
            return
        ops = self.unfused_ops(func)
        is_laid_out = any(tensor.layout for op in ops for tensor in types_of(op.results))
        if is_laid_out or not (regions := _regions(ops)):
            return
        rebuilds = {op: rebuild for region in regions for op, rebuild in region.rebuilds.items()}
        rewriter, tokens, known = Simplifier(func), {region.tokens for region in regions}, {}
        for op in ops:
            rewriter.location = op.location
            if op in rebuilds:
                rewriter.bind(op, rebuilds[op](rewriter, rewriter.values.__getitem__))
            elif (whole := joined(rewriter, op, tokens, known)) is not None:
                rewriter.bind(op, [whole])
            else:
                rewriter.copy(op)
        rewriter.finish()
