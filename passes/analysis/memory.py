"""The memory that a rank needs for a step, from the liveness of the values in the final schedule."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import cast

from xdsl.ir import BlockArgument, Operation

from ...dialects.attributes import origin_of
from ...dialects.func import FuncOp
from ...dialects.ops import Value, primitive_of, type_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import (
    Backward,
    Collective,
    CrossEntropyGrad,
    Grad,
    Matmul,
    Output,
    Pointwise,
    Wait,
)
from ...sharding.costs import format_bytes
from .footprint import Footprint, footprints
from .traffic import is_parameter_gather

KINDS = ("parameters", "gradients", "optimizer state", "activations", "communication")
PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, COMMUNICATION = KINDS
# Adam keeps two tensors like each parameter that it trains.
OPTIMIZER_STATES = 2
# Below these sizes a tensor is copied into a message that it shares with others: a piece that two ranks
# trade, and a whole tensor in a backend's own collective.
_PACKED_PIECE_BYTES, _PACKED_BYTES = 256 << 10, 4 << 20


@dataclass(slots=True, eq=False)
class Buffer:
    """Memory that is held from the op at position `first` through the one at `last`."""

    bytes: int
    kind: str
    first: int
    last: int
    value: Value


@dataclass(frozen=True)
class Memory:
    """`totals` has the bytes in use during each op of the block, and then after the last."""

    buffers: list[Buffer]
    totals: list[int]

    @property
    def peak(self) -> int:
        return max(self.totals)

    @property
    def peak_position(self) -> int:
        return self.totals.index(self.peak)

    def at_peak(self) -> list[Buffer]:
        position = self.peak_position
        return [buffer for buffer in self.buffers if buffer.first <= position <= buffer.last]

    def by_kind(self) -> dict[str, int]:
        """What the peak consists of."""
        live = self.at_peak()
        return {kind: sum(buffer.bytes for buffer in live if buffer.kind == kind) for kind in KINDS}

    def curve(self, kind: str) -> list[int]:
        return _totals([buffer for buffer in self.buffers if buffer.kind == kind], len(self.totals))

    def __str__(self) -> str:
        return ", ".join(f"{kind} {format_bytes(count)}" for kind, count in self.by_kind().items() if count)


def _totals(buffers: list[Buffer], length: int) -> list[int]:
    changes = [0] * (length + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    return list(itertools.accumulate(changes[:-1]))


class _Liveness:
    def __init__(self, func: FuncOp, optimizer_states: int) -> None:
        self.func, self.optimizer_states, self.end = func, optimizer_states, len(func.block.ops)
        self.buffers: list[Buffer] = []
        self.of: dict[Value, Buffer] = {}
        self.parameters: dict[str, Buffer] = {}
        # By the first result of each collective: what it holds until it is waited for.
        self.in_flight: dict[Value, list[Buffer]] = {}
        # Results, each with the buffers that it overwrites if one of them ends where it begins.
        self.reuses: list[tuple[Buffer, list[Buffer]]] = []
        # For each axis of two ranks, the buffers in which the other's terms of an all-reduce arrive. They
        # outlive the step, and each is listed with the result that last used it.
        self.scratch: dict[str, dict[Buffer, Value]] = defaultdict(dict)
        for value, argument in func.arguments:
            kind = PARAMETERS if argument.role in ("param", "shared", "buffer") else ACTIVATIONS
            self.of[value] = self.hold(func.info.costs.local_bytes(type_of(value)), kind, 0, self.end, value)
            if argument.is_trained:
                self.parameters[argument.name] = self.of[value]

    def hold(self, count: int, kind: str, first: int, last: int, value: Value) -> Buffer:
        self.buffers.append(Buffer(count, kind, first, last, value))
        return self.buffers[-1]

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
        if isinstance(primitive, Pointwise | CrossEntropyGrad):
            self._note_reuse(op, primitive, footprint, read)
        elif isinstance(primitive, Collective) and primitive.kind != "shard":
            self._communicate(position, op, primitive, footprint, read)
        elif isinstance(primitive, Output | Grad):
            self._hand_over(position, op.operands[0], primitive, footprint)

    def _note_reuse(
        self, op: Operation, primitive: Primitive, footprint: Footprint, read: list[Buffer]
    ) -> None:
        result, made = footprint.results[0], self.of[op.results[0]]
        pairs = zip(read, footprint.operands)
        spent = [
            b for b, item in pairs if item.shape == result.shape and b.bytes == result.bytes == item.bytes
        ]
        if primitive.name == "add" and len(result.shape) == 2 and len(spent) == 2:
            # One vendor call adds a product to its addend, so the product is never made.
            for product in spent:
                is_fresh = product.first == made.first - 1 and product.value.has_one_use()
                if is_fresh and isinstance(primitive_of(product.value), Matmul):
                    product.bytes = 0
        self.reuses.append((made, spent))

    def _communicate(
        self, position: int, op: Operation, primitive: Collective, footprint: Footprint, read: list[Buffer]
    ) -> None:
        ways = self.func.mesh.size(primitive.axes[0])
        staged = 0
        for index, (before, after, source, target) in enumerate(
            zip(footprint.operands, footprint.results, primitive.source, primitive.to)
        ):
            cuts = [p for tensor in (source, target) if (p := tensor.placement(primitive.axes[0])).is_split]
            is_rows = before.is_dense() and all(p.dim == 0 and p.is_contiguous for p in cuts)
            whole = max(before.bytes, after.bytes)
            piece = whole // ways if cuts else whole
            is_small = piece < _PACKED_PIECE_BYTES if ways == 2 else whole < _PACKED_BYTES
            is_copied = not is_rows or (len(read) > 1 and is_small)
            if primitive.kind != "all_reduce":
                staged += is_copied * (whole - piece if primitive.kind == "reduce_scatter" else whole)
            elif not is_copied and self._is_spent(op.operands[index], whole):
                self.of[op.results[index]].bytes, self.of[op.results[index]] = 0, read[index]
        if primitive.kind == "all_reduce" and ways == 2:
            self._receive(primitive.axes[0], sum(item.bytes for item in footprint.operands), op.results[0])
        held = [*read, self.hold(staged, COMMUNICATION, position, position, op.results[0])]
        self.in_flight[op.results[0]] = held
        for value in op.results if is_parameter_gather(self.func, op) else ():
            self.of[value].kind = COMMUNICATION

    def _is_spent(self, value: Value, count: int) -> bool:
        """Whether an all-reduce adds in place: nothing else reads the memory, through any view."""
        buffer = self.of[value]
        while value.has_one_use() and value is not buffer.value:
            op = cast(Operation, value.owner)
            value = op.operands[min(op.results.index(value), len(op.operands) - 1)]
        return value.has_one_use() and buffer.bytes == count and buffer.last < self.end

    def _receive(self, axis: str, count: int, result: Value) -> None:
        users = self.scratch[axis]
        free = sorted((b for b, user in users.items() if user not in self.in_flight), key=lambda b: b.bytes)
        free = [buffer for buffer in free if buffer.bytes >= count] or free[-1:]
        buffer = free[0] if free else self.hold(0, COMMUNICATION, 0, self.end, result)
        buffer.bytes, users[buffer] = max(buffer.bytes, count), result

    def _hand_over(self, position: int, value: Value, primitive: Output | Grad, footprint: Footprint) -> None:
        buffer, count = self.of[value], footprint.operands[0].bytes
        if footprint.traffic or buffer.bytes != count or buffer.last == self.end:
            buffer = self.hold(count, ACTIVATIONS, position, position, value)
        buffer.last = self.end
        if isinstance(primitive, Grad) and (parameter := self.parameters.get(primitive.of)):
            buffer.kind = GRADIENTS
            self.hold(self.optimizer_states * parameter.bytes, OPTIMIZER, 0, self.end, parameter.value)

    def memory(self) -> Memory:
        for position, item in enumerate(footprints(self.func)):
            self.add(position, *item)
        for made, spent in self.reuses:
            if buffer := next((b for b in spent if b.last == made.first and b.bytes), None):
                buffer.last -= 1
        return Memory(self.buffers, _totals(self.buffers, self.end + 1))


def memory_of(func: FuncOp, optimizer_states: int = OPTIMIZER_STATES) -> Memory:
    """For the first rank, which holds the largest shards, in a step that starts with no gradients."""
    return _Liveness(func, optimizer_states).memory()


def largest_tensor(func: FuncOp, memory: Memory) -> str:
    """Says which it is at the peak, and where it comes from."""
    buffer = max(memory.at_peak(), key=lambda item: item.bytes * (item.kind != OPTIMIZER), default=None)
    if buffer is None:
        return "none"
    value, size = buffer.value, format_bytes(buffer.bytes)
    if isinstance(value, BlockArgument):
        return f"{func.info.arguments[value.index].name!r}, {size}"
    origin = origin_of(cast(Operation, value.owner).location)
    return f"{type_of(value).whole}, {size}" + f", from {origin}" * bool(str(origin))
