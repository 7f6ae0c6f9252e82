"""The memory that a rank needs for a step, from the liveness of the values in the final schedule."""

import itertools
from dataclasses import dataclass
from typing import cast

from xdsl.ir import BlockArgument, Operation

from ...dialects.analysis.buffers import Buffers
from ...dialects.analysis.merges import merged
from ...dialects.attributes import origin_of
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import (
    Backward,
    Collective,
    Grad,
    Wait,
)
from ...sharding.costs import format_bytes, trades_terms
from .footprint import Footprint, footprints

KINDS = ("parameters", "gradients", "optimizer state", "activations", "communication")
PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, COMMUNICATION = KINDS
# Adam keeps two tensors like each parameter that it trains.
OPTIMIZER_STATES = 2
# A tensor is copied into a shared message if a rank's piece and the whole are below these sizes.
_PACKED_PIECE_BYTES, _PACKED_BYTES = 256 << 10, 4 << 20


@dataclass(slots=True, eq=False)
class Allocation:
    """Memory that is held from the op at position `first` through the one at `last`."""

    bytes: int
    kind: str
    first: int
    last: int
    value: Value


@dataclass(frozen=True)
class MemoryProfile:
    """A step's memory. `totals` has the bytes in use during each op, and then after the last."""

    allocations: list[Allocation]
    totals: list[int]

    @property
    def peak(self) -> int:
        return max(self.totals)

    @property
    def peak_position(self) -> int:
        return self.totals.index(self.peak)

    def at_peak(self) -> list[Allocation]:
        position = self.peak_position
        return [buffer for buffer in self.allocations if buffer.first <= position <= buffer.last]

    def by_kind(self) -> dict[str, int]:
        """What the peak consists of."""
        live = self.at_peak()
        return {kind: sum(buffer.bytes for buffer in live if buffer.kind == kind) for kind in KINDS}

    def curve(self, kind: str) -> list[int]:
        return _totals([buffer for buffer in self.allocations if buffer.kind == kind], len(self.totals))

    def __str__(self) -> str:
        return ", ".join(f"{kind} {format_bytes(count)}" for kind, count in self.by_kind().items() if count)


def _totals(buffers: list[Allocation], length: int) -> list[int]:
    changes = [0] * (length + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    return list(itertools.accumulate(changes[:-1]))


class _Liveness:
    def __init__(self, func: FuncOp, optimizer_states: int) -> None:
        self.func, self.optimizer_states, self.end = func, optimizer_states, len(func.block.ops)
        self.buffers = Buffers(func)
        self.allocations: list[Allocation] = []
        self.of: dict[Value, Allocation] = {}
        self.parameters: dict[str, Allocation] = {}
        # By the first result of each collective: what it holds until it is waited for.
        self.in_flight: dict[Value, list[Allocation]] = {}
        for value, argument in func.arguments:
            kind = PARAMETERS if argument.role in ("param", "shared", "buffer") else ACTIVATIONS
            self.of[value] = self.hold(func.info.costs.local_bytes(type_of(value)), kind, 0, self.end, value)
            if argument.is_trained:
                self.parameters[argument.name] = self.of[value]

    def hold(self, count: int, kind: str, first: int, last: int, value: Value) -> Allocation:
        self.allocations.append(Allocation(count, kind, first, last, value))
        return self.allocations[-1]

    def add(self, position: int, op: Operation, primitive: Primitive | None, footprint: Footprint) -> None:
        read = [self.of[value] for value in op.operands]
        for buffer in read + self.in_flight.pop(op.operands[0], []) if isinstance(primitive, Wait) else read:
            if buffer.last < position:
                buffer.last = position
        for value, result, view in zip(op.results, footprint.results, footprint.views):
            last = self.end if isinstance(primitive, Backward) else position
            self.of[value] = (
                self.hold(result.bytes, ACTIVATIONS, position, last, value) if view is None else read[view]
            )
        if not isinstance(op, Op):
            return
        if isinstance(op.primitive, Collective):
            self._communicate(position, op, op.primitive, footprint, read)
        elif op.primitive.returns_operand:
            self._hand_over(position, op, footprint)
        elif footprint.views == (None,):
            self._reuse(position, op)

    def _reuse(self, position: int, op: Op) -> None:
        if (call := merged(op)) and call.addend is not None:
            # One call adds a product to its addend, so the product is never made.
            self.of[call.absorbs[-1].results[0]].bytes = 0
            for value in call.reads:
                self.of[value].last = max(self.of[value].last, position)
        if (spent := self.buffers.overwritten_by(op)) is not None:
            self.of[spent].last = position - 1

    def _communicate(
        self, position: int, op: Op, primitive: Collective, footprint: Footprint, read: list[Allocation]
    ) -> None:
        ways = self.func.mesh.size(primitive.axes[0])
        sources = () if primitive.moves_tokens else primitive.source
        staged, in_place = 0, self.buffers.reduced_in_place(op)
        for index, (before, after, source, target) in enumerate(
            zip(footprint.operands, footprint.results, sources, primitive.to)
        ):
            cuts = [p for tensor in (source, target) if (p := tensor.placement(primitive.axes[0])).is_split]
            is_rows = before.is_dense() and all(p.dim == 0 and p.is_contiguous for p in cuts)
            whole = max(before.bytes, after.bytes)
            piece = whole // ways if cuts else whole
            is_small = piece < _PACKED_PIECE_BYTES and whole < _PACKED_BYTES
            is_padded = primitive.kind == "reduce_scatter" and after.bytes * ways > before.bytes
            is_copied = not is_rows or is_padded or (len(read) > 1 and is_small)
            if is_copied and primitive.kind != "all_reduce":
                staged += whole
            elif not is_copied and index in in_place:
                self.of[op.results[index]].bytes, self.of[op.results[index]] = 0, read[index]
        kinds = [source.placement(primitive.axes[0]).kind for source in primitive.source]
        count = sum(item.bytes for item in footprint.operands)
        if primitive.kind == "all_reduce" and trades_terms(ways, kinds, count):
            staged += count
        held = [*read, self.hold(staged, COMMUNICATION, position, position, op.results[0])]
        self.in_flight[op.results[0]] = held
        for value in op.results if primitive.gathers_parameters else ():
            self.of[value].kind = COMMUNICATION

    def _hand_over(self, position: int, op: Op, footprint: Footprint) -> None:
        (value,), primitive = op.operands, op.primitive
        buffer, count = self.of[value], footprint.operands[0].bytes
        if footprint.traffic or self.buffers.returns_copy(op):
            buffer = self.hold(count, ACTIVATIONS, position, position, value)
        buffer.last = self.end
        if isinstance(primitive, Grad) and (parameter := self.parameters.get(primitive.of)):
            buffer.kind = GRADIENTS
            self.hold(self.optimizer_states * parameter.bytes, OPTIMIZER, 0, self.end, parameter.value)

    def memory(self) -> MemoryProfile:
        for position, item in enumerate(footprints(self.func)):
            self.add(position, *item)
        return MemoryProfile(self.allocations, _totals(self.allocations, self.end + 1))


def memory_of(func: FuncOp, optimizer_states: int = OPTIMIZER_STATES) -> MemoryProfile:
    """The memory of the first rank, whose shards are largest, in a step that starts with no gradients."""
    return _Liveness(func, optimizer_states).memory()


def largest_tensor(func: FuncOp, memory: MemoryProfile) -> str:
    """A description of the largest tensor at the peak, with where it comes from."""
    buffer = max(memory.at_peak(), key=lambda item: 0 if item.kind == OPTIMIZER else item.bytes, default=None)
    if buffer is None:
        return "none"
    value, size = buffer.value, format_bytes(buffer.bytes)
    if isinstance(value, BlockArgument):
        return f"{func.info.arguments[value.index].name!r}, {size}"
    origin = origin_of(cast(Operation, value.owner).location)
    return f"{type_of(value).whole}, {size}" + (f", from {origin}" if str(origin) else "")
