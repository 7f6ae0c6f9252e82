"""The memory that a rank needs for a step, from the liveness of the values in the final schedule."""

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
    JoinMicrobatches,
    Wait,
)
from ...sharding.costs import format_bytes, trades_terms
from .allocations import (
    ACTIVATIONS,
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    Allocation,
    MemoryProfile,
    totals_of,
)
from .footprint import Footprint, footprints
from .stage_memory import pipeline_memory

# Adam keeps two tensors like each parameter that it trains.
OPTIMIZER_STATES = 2
# A tensor is copied into a shared message if a rank's piece and the whole are below these sizes.
_PACKED_PIECE_BYTES, _PACKED_BYTES = 256 << 10, 4 << 20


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
            if isinstance(op.primitive, JoinMicrobatches) and op.primitive.reduction:
                # Nearly all of what is summed over micro-batches.
                self.of[op.results[0]].kind = GRADIENTS
            self._reuse(position, op)

    def _reuse(self, position: int, op: Op) -> None:
        if (call := merged(op)) and (call.addend is not None or isinstance(op.primitive, JoinMicrobatches)):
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
        if self.func.info.has_tasks:
            return pipeline_memory(self.func, self.allocations)
        return MemoryProfile(self.allocations, totals_of(self.allocations, self.end + 1))


def memory_of(func: FuncOp, optimizer_states: int = OPTIMIZER_STATES) -> MemoryProfile:
    """The memory of the first rank, whose shards are largest, in a step that starts with no gradients."""
    return _Liveness(func, optimizer_states).memory()


def largest_tensor(func: FuncOp, memory: MemoryProfile) -> str:
    """A description of the largest tensor at the peak, with where it comes from."""
    buffer = max(memory.at_peak(), key=lambda item: 0 if item.kind == OPTIMIZER else item.bytes, default=None)
    if buffer is None:
        return "none"
    value = buffer.value
    size = format_bytes(func.info.costs.local_bytes(type_of(value)) if func.info.has_tasks else buffer.bytes)
    if isinstance(value, BlockArgument):
        return f"{func.info.arguments[value.index].name!r}, {size}"
    origin = origin_of(cast(Operation, value.owner).location)
    return f"{type_of(value).whole}, {size}" + (f", from {origin}" if str(origin) else "")
