"""`sw-interleave`: two halves of the batch take turns, so that one computes while the other communicates.

Halving starts at the ops that feed a blocking collective, and follows the data as far as the ops' rules
allow. Where they do not, as at attention over a halved sequence, the halves are joined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, collective_of, global_type_of, type_of, types_of
from ...dialects.pieces import offer_global_type
from ...dialects.primitive import Primitive
from ...dialects.primitives import Cast, Concat, Grad, Pointwise, Reshape, Slice
from ...dialects.primitives.collectives import ACTIVATION
from ...errors import IRError
from ...sharding.dtypes import HALVES as HALF_FLOATS
from ...sharding.placement import Placement, split
from ...sharding.tensor_type import TensorType
from ..analysis.halves import HALVES, Halving, global_half, half_size, half_start, halving_of
from ..analysis.traffic import held_bytes
from ..func_pass import FuncPass
from .turns import Emission, Turns


def blocking_bytes(func: FuncOp) -> dict[Op, int]:
    """The collectives that move activations among ranks with one batch, and what a rank holds of each."""
    found, info = {}, func.info
    axes = {*info.layout_axes, *info.context_axes}
    for op in func.ops():
        collective = collective_of(op) if len(op.operands) == 1 else None
        if collective and collective.purpose == ACTIVATION and axes.issuperset(collective.axes):
            found[op] = held_bytes(collective, types_of(op.operands), info.costs)
    return found


def _halving(func: FuncOp, op: Op, port: int, cut: Placement) -> Halving | None:
    return halving_of(op.primitive, types_of(op.operands), types_of(op.results), port, cut, func.mesh)


def _leading_cut(func: FuncOp, value: Value) -> Placement | None:
    """The cut of a value's rows, as the views nearby show them: by the batch, or else by the sequence."""
    for user in (use.operation for use in value.uses):
        if isinstance(user, Op) and user.primitive.keeps_elements:
            view = user.results[0]
            cut = _leading_cut(func, view) if type_of(view).rank > type_of(value).rank else None
            if found := cut and _halving(func, user, 1, cut):
                return found.operands[0]
    dims = [dim for dim, size in enumerate(type_of(value).shape[:-1]) if size not in (0, 1)]
    return split(dims[0]) if dims else None


def _seeds(func: FuncOp, least_bytes: int) -> dict[Op, Halving]:
    """The ops from each large blocking collective back to the products that feed it."""
    seeds: dict[Op, Halving] = {}
    for collective, count in blocking_bytes(func).items():
        cut = _leading_cut(func, collective.results[0]) if count >= least_bytes else None
        queue = [(collective.results[0], cut)] if cut else []
        while queue:
            value, cut = queue.pop()
            if not isinstance(op := value.owner, Op) or op in seeds:
                continue
            if found := _halving(func, op, len(op.operands) + op.results.index(value), cut):
                seeds[op] = found
                if op is collective or op.primitive.is_view or op.primitive.is_elementwise:
                    pairs = zip(op.operands, found.operands)
                    queue += [(x, cut) for x, cut in pairs if cut.is_split and x.has_one_use()]
    return seeds


class _Future(NamedTuple):
    """A value of the new body: the task that makes it, and the list in which it then is at `position`."""

    task: Emission | None
    results: list[Value]
    position: int

    def get(self) -> Value:
        return self.results[self.position]


class _Interleaver(Rewriter):
    def __init__(self, func: FuncOp, seeds: dict[Op, Halving]) -> None:
        super().__init__(func)
        self.seeds, self.turns = seeds, Turns()
        self.wholes = {value: _Future(None, [new], 0) for value, new in self.values.items()}
        self.halves: dict[tuple[Value, Placement], list[_Future]] = {}
        # How each value that was computed in halves is cut.
        self.cuts: dict[Value, Placement] = {}
        self.origin = self.location

    def add(
        self,
        primitive: Primitive,
        operands: Sequence[_Future],
        global_types: Sequence[TensorType | None],
        half: int | None = None,
        like: Sequence[Value] = (),
        flops: int = 0,
    ) -> list[_Future]:
        """Add an op of one half, or of neither, to be emitted in its turn. `like` is as in `emit`."""
        location, results = self.origin, list[Value]()

        def emit() -> None:
            self.location = location
            results.extend(self.emit(primitive, *map(_Future.get, operands), like=like))
            for value, whole in zip(results, global_types):
                offer_global_type(value, whole, self.mesh)

        needs = [operand.task for operand in operands if operand.task is not None]
        task = self.turns.add(emit, half, needs, flops, primitive.communicates)
        return [_Future(task, results, index) for index in range(len(global_types))]

    def whole(self, value: Value) -> _Future:
        if value not in self.wholes:
            cut, tensor, whole = self.cuts[value], type_of(value), global_type_of(value)
            is_spelled_alike = sum(half_size(tensor, cut, half) for half in HALVES) == tensor.shape[cut.dim]
            joined = self.add(Concat(cut.dim), self.halves[value, cut], [whole if is_spelled_alike else None])
            if not is_spelled_alike:
                joined = self.add(Reshape(tensor.shape), joined, [whole])
            self.wholes[value] = joined[0]
        return self.wholes[value]

    def half_types(
        self, values: Sequence[Value], cuts: Sequence[Placement], half: int
    ) -> list[TensorType | None]:
        return [global_half(global_type_of(value), cut, half, self.mesh) for value, cut in zip(values, cuts)]

    def halved(self, value: Value, cut: Placement) -> list[_Future]:
        if not cut.is_split:
            return [self.whole(value)] * len(HALVES)
        if (value, cut) not in self.halves:
            tensor, self.halves[value, cut] = type_of(value), (slices := [])
            for half in HALVES:
                view = Slice(cut.dim, half_start(tensor, cut, half), half_size(tensor, cut, half))
                slices += self.add(view, [self.whole(value)], self.half_types([value], [cut], half))
        return self.halves[value, cut]

    def halving(self, op: Op) -> Halving | None:
        """How the op follows the halves that it reads, or else starts some."""
        for port, value in enumerate(op.operands):
            if value in self.cuts and (found := _halving(self.func, op, port, self.cuts[value])):
                return found
        return self.seeds.get(op)

    def run_whole(self, op: Op) -> None:
        operands, primitive = [*map(self.whole, op.operands)], op.primitive
        is_fence = (primitive.has_effect or primitive.bound_symbols) and not isinstance(primitive, Grad)
        if is_fence:
            self.turns.run()
        futures = self.add(primitive, operands, [*map(global_type_of, op.results)], like=op.results)
        self.wholes.update(zip(op.results, futures))
        if is_fence:
            self.turns.run()

    def run_halves(self, op: Op, halving: Halving) -> None:
        operands = [self.halved(value, cut) for value, cut in zip(op.operands, halving.operands)]
        dtype, made = type_of(op.results[0]).dtype, []
        flops = self.func.info.costs.estimate(op.primitive.flops(types_of(op.operands), types_of(op.results)))
        # Eager rounds a 16-bit sum once.
        is_wide = dtype in HALF_FLOATS and op.primitive.is_reduction and not halving.results[0].is_split
        for half, primitive in enumerate(halving.primitives):
            given = [halves[half] for halves in operands]
            if is_wide:
                given = self.add(
                    Cast("f32"), given, self.half_types(op.operands, halving.operands, half), half
                )
            types = self.half_types(op.results, halving.results, half)
            made.append(self.add(primitive, given, types, half, flops=flops))
        for value, cut, *halves in zip(op.results, halving.results, *made):
            if cut.is_split:
                self.cuts[value], self.halves[value, cut] = cut, halves
                continue
            total = self.add(Pointwise("add"), halves, [global_type_of(value)])
            (self.wholes[value],) = (
                self.add(Cast(dtype), total, [global_type_of(value)]) if is_wide else total
            )


@dataclass(frozen=True)
class InterleavePass(FuncPass):
    """Runs the work around each blocking collective of `least_bytes` or more in two halves that take turns.

    The halves are of the batch or, with one row, of the sequence. Random numbers stay where they were.
    """

    name = "sw-interleave"
    least_bytes: int = 0

    def run(self, func: FuncOp) -> None:
        ops = self.unfused_ops(func)
        if not func.info.partitioned or any(t.pending for op in ops for t in types_of(op.results)):
            raise IRError(f"{self.name} must run after sw-partition, and before sw-schedule.")
        if not (seeds := _seeds(func, self.least_bytes)):
            return
        interleaver = _Interleaver(func, seeds)
        for op in ops:
            interleaver.origin = op.location
            if halving := interleaver.halving(op):
                interleaver.run_halves(op, halving)
            else:
                interleaver.run_whole(op)
        interleaver.turns.run()
        interleaver.finish()
