"""`sw-gather-keys`: attention that is split by queries holds the others' keys only while it runs.

Backward gathers them again. If they are many, they go round the ranks in stretches, and the results for
each stretch are merged by their log-sum-exp.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of, types_of
from ...dialects.primitive import resized
from ...dialects.primitives import Concat, Reshard, Slice, Split
from ...dialects.primitives.attention import AttentionBase
from ...dialects.primitives.formulas import formula_type
from ...errors import IRError
from ...sharding.placement import stripe_sizes, striped
from ...sharding.sizes import Size
from ...sharding.tensor_type import TensorType
from ..func_pass import FuncPass
from ..propagate.relayout import underlying

POSITIONS = 2
MOST_ROUNDS, LEAST_ROUND_BYTES = 8, 1 << 20


def gathering_axis(op: Op, func: FuncOp) -> str | None:
    """The axis that splits an attention's queries, and along which its keys and values are gathered."""
    if not isinstance(attention := op.primitive, AttentionBase):
        return None
    q, *shared = op.operands[attention.query_port : attention.query_port + 3]
    for axis in func.info.context_axes:
        is_gathered = all(type_of(underlying(x)).axes_of(POSITIONS) == (axis,) for x in shared)
        if is_gathered and axis in type_of(q).axes_of(POSITIONS):
            return axis
    return None


class _Round(NamedTuple):
    """A rank's own keys and values of one stretch, and what the op makes of all ranks'."""

    held: Sequence[Value]
    results: Sequence[Value]


def _stretch(tensor: TensorType, length: Size) -> TensorType:
    return tensor._replace(shape=resized(tensor.shape, POSITIONS, length))


class _KeyGatherer(Rewriter):
    def __init__(self, func: FuncOp, rounds: int | None) -> None:
        super().__init__(func)
        self._given_rounds = rounds
        # The gradients of keys and values that have been scattered already.
        self.scattered: dict[Value, Value] = {}

    def _round_count(self, op: Op, attention: AttentionBase) -> int:
        q, k, v = types_of(op.operands[attention.query_port : attention.query_port + 3])
        masks, costs = types_of(op.operands[attention.mask_port :]), self.func.info.costs
        is_predicate = (
            formula_type(attention.formula, masks).dtype == "bool" if attention.formula else not masks
        )
        if not is_predicate or attention.dropout or attention.of_scores:
            return 1
        # What is gathered at a time is about as large as a layer's other activations.
        whole = costs.local_bytes(k) + costs.local_bytes(v)
        wanted = min(MOST_ROUNDS, whole // max(LEAST_ROUND_BYTES, 4 * costs.local_bytes(q)))
        count = self._given_rounds or 1 << max(1, wanted).bit_length() - 1
        return max(1, min(count, costs.estimate(k.shape[POSITIONS]) // 2))

    def _stretches(self, old: Value, axis: str, count: int) -> Sequence[Value]:
        held, length = self.values[underlying(old)], type_of(old).shape[POSITIONS]
        if count == 1:
            return [held]
        cut = Split(POSITIONS, tuple(stripe_sizes(length, count)))
        try:
            return self.emit(cut, held)
        except IRError:
            stripes = striped(POSITIONS, length, count, self.mesh.size(axis))
            return self.emit(cut, self.reshard(held, type_of(held).placed(axis, stripes)))

    def _rounds(self, op: Op, attention: AttentionBase, axis: str) -> Iterator[_Round]:
        """The op's run on each stretch of keys. The next one travels meanwhile."""
        count, operands, at = self._round_count(op, attention), self.operands(op), attention.query_port + 1
        shared, masks = op.operands[at : at + 2], operands[attention.mask_port :]
        if count > 1 and not attention.formula:
            # Only with a formula does a stretch that is empty count for nothing.
            attention, masks = (
                replace(attention, formula=("and", 0, 0)),
                [self.constant(True, "bool", (1,) * 4)],
            )
        stretches = list(zip(*(self._stretches(old, axis, count) for old in shared)))
        lengths = [type_of(keys).shape[POSITIONS] for keys, _ in stretches]

        def gathered(index: int) -> list[Value]:
            wanted = (_stretch(type_of(old), lengths[index]) for old in shared)
            return [*map(self.reshard, stretches[index], wanted)]

        ahead = gathered(0)
        for index, (start, length) in enumerate(zip(accumulate(lengths, initial=0), lengths)):
            present, ahead = ahead, gathered(index + 1) if index + 1 < count else []
            is_cut = [count > 1 and type_of(x).shape[3:] not in ((), (1,)) for x in masks]
            own = [self.one(Slice(3, start, length), x) if cut else x for x, cut in zip(masks, is_cut)]
            results = self.emit(
                attention, *operands[:at], *present, *operands[at + 2 : attention.mask_port], *own
            )
            yield _Round(stretches[index], results)

    def _merged(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        apply, wide = self.apply, type_of(first[1]).dtype
        top = apply("maximum", first[1], second[1])
        top = apply("where", apply("eq", top, -math.inf), 0, top)
        weights = [apply("exp", apply("sub", sums, top)) for _, sums in (first, second)]
        total = apply("add", *weights)
        share = apply("div", weights[1], apply("maximum", total, 1))
        before, after = (self.cast(output, wide) for output, _ in (first, second))
        change = apply("mul", apply("sub", after, before), self.reshape(share, (*type_of(share).shape, 1)))
        return [apply("add", before, change), apply("add", apply("log", total), top)]

    def forward(self, op: Op, attention: AttentionBase, axis: str) -> None:
        rounds = self._rounds(op, attention, axis)
        results = next(rounds).results
        for _, more in rounds:
            results = self._merged(results, more)
        self.bind(op, [self.cast(new, type_of(old).dtype) for new, old in zip(results, op.results)])

    def backward(self, op: Op, attention: AttentionBase, axis: str) -> None:
        of_q, rest, rows = None, [], [list[Value](), list[Value]()]
        wide = type_of(op.results[0]).widened.dtype
        for held, (term, *results) in self._rounds(op, attention, axis):
            of_q = term if of_q is None else self.apply("add", self.cast(of_q, wide), self.cast(term, wide))
            for row, partial, stretch in zip(rows, results, held):
                # Joining the earlier ones waits for them, and so frees their terms.
                row[:] = [self.one(Concat(POSITIONS), *row)] if row[1:] else row
                placement = type_of(stretch).placement(axis)
                row.append(self.reshard(partial, type_of(partial).placed(axis, placement)))
            rest = results[2:]
        assert of_q is not None
        self.values[op.results[0]] = self.cast(of_q, type_of(op.results[0]).dtype)
        self.values.update(zip(op.results[3:], rest))
        for old, row in zip(op.results[1:], rows):
            self.scattered[old] = self.one(Concat(POSITIONS), *row) if row[1:] else row[0]

    def copy(self, op: Op) -> None:
        if isinstance(op.primitive, Reshard) and op.operands[0] in self.scattered:
            self.location = op.location
            self.bind(op, [self.reshard(self.scattered[op.operands[0]], op.primitive.to)])
        else:
            super().copy(op)


def _is_only_resharded(gradient: Value, axis: str) -> bool:
    users = [use.operation for use in gradient.uses]
    results = [
        user.results[0] for user in users if isinstance(user, Op) and isinstance(user.primitive, Reshard)
    ]
    return len(results) == len(users) and not any(type_of(x).placement(axis).is_partial for x in results)


@dataclass(frozen=True)
class GatherKeysPass(FuncPass):
    """Gathers keys and values for each attention that is split by queries, and again for its backward.

    They travel in `rounds` stretches, by default as many as keep each near the size of a rank's queries.
    """

    name = "sw-gather-keys"
    rounds: int | None = None

    def run(self, func: FuncOp) -> None:
        ops = self.unfused_ops(func)
        if not (axes := {op: axis for op in ops if (axis := gathering_axis(op, func))}):
            return
        gatherer = _KeyGatherer(func, self.rounds)
        for op in ops:
            attention = op.primitive
            if op not in axes or not isinstance(attention, AttentionBase):
                gatherer.copy(op)
            elif not attention.query_port:
                gatherer.forward(op, attention, axes[op])
            elif all(_is_only_resharded(gradient, axes[op]) for gradient in op.results[1:3]):
                gatherer.backward(op, attention, axes[op])
            else:
                gatherer.copy(op)
        gatherer.finish()
