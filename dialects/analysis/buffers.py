"""Which values share memory at run time, which ops write over an operand, and which results are copied.

Generated code does what this says, and the memory model counts what this says.
"""

from typing import cast

from xdsl.ir import Operation

from ..func import FuncOp
from ..nodes import ops_in
from ..ops import Op, Value, collective_of, producer, type_of
from ..primitives import Backward, Wait
from .merges import merged, number_port
from .tasks import TaskBody, Tasks


def _viewed(value: Value) -> Value | None:
    op = value.owner
    port = op.primitive.viewed_port(op.results.index(value)) if isinstance(op, Op) else None
    return None if port is None else producer(value).operands[port]


class Buffers:
    """The buffers of a function, each named by the value that first held it.

    A value that may be a view is taken to be one.
    """

    def __init__(self, func: FuncOp) -> None:
        self._buffers: dict[Value, frozenset[Value]] = {v: frozenset([v]) for v in func.block.args}
        # Values that show all of their buffer, each element once.
        self._whole: set[Value] = set()
        # Buffers that the caller gave, and those that it or another task gets.
        self._foreign: set[Value] = set(func.block.args)
        self._returned: set[Value] = set()
        self._handed_over: set[Value] = set()
        self._copying: set[Operation] = set()
        self._last_reader: dict[Value, Operation] = {}
        for op in ops_in(func.block):
            self._add(op)
        if func.info.has_tasks:
            self._keep_shared(func.tasks())

    def _keep_shared(self, tasks: Tasks) -> None:
        """Leave alone what several tasks or micro-batches read, since the block does not have their order."""
        readers: dict[Value, TaskBody] = {}
        for op, task in tasks.of.items():
            for buffer in (buffer for value in op.operands for buffer in self._buffers[value]):
                if tasks.of.get(cast(Operation, buffer.owner)) is not task and (
                    readers.setdefault(buffer, task) is not task or task.repeats != tasks.is_repeated(buffer)
                ):
                    self._returned.add(buffer)
        for channel in tasks.channels.values():
            # The sender itself may get the very tensors that are still on their way to the others.
            self._returned.update(channel.receive.results if channel.source in channel.receiver.ranks else ())

    def _add(self, op: Operation) -> None:
        primitive = op.primitive if isinstance(op, Op) else None
        for index, result in enumerate(op.results):
            if primitive is None or (port := primitive.viewed_port(index)) is None:
                self._buffers[result] = frozenset([result])
                self._whole.add(result)
            elif primitive.is_view or primitive.relays:
                self._buffers[result] = self._buffers[op.operands[port]]
                if primitive.keeps_elements and op.operands[port] in self._whole:
                    self._whole.add(result)
            else:
                # Nothing is known of what it returns.
                self._buffers[result] = frozenset([result]).union(*map(self.of, op.operands))
        if isinstance(primitive, Backward):
            self._foreign.update(op.results)
            return
        read = list(op.operands)
        if isinstance(primitive, Wait):
            # A collective reads its operands until it ends.
            read += producer(op.operands[0]).operands
        for value in read:
            for buffer in self._buffers[value]:
                self._last_reader[buffer] = op
        if primitive is not None and primitive.sends_operands:
            self._returned.update(*map(self.of, op.operands))
        if primitive is not None and primitive.returns_operand:
            self._hand_over(op, op.operands[0])

    def _hand_over(self, op: Operation, value: Value) -> None:
        buffers = self.of(value)
        self._returned |= buffers
        if (
            value in self._whole
            and buffers.isdisjoint(self._foreign)
            and buffers.isdisjoint(self._handed_over)
        ):
            self._handed_over |= buffers
        else:
            self._copying.add(op)

    def of(self, value: Value) -> frozenset[Value]:
        """The buffers that `value` may lie in."""
        return self._buffers[value]

    def returns_copy(self, op: Operation) -> bool:
        """Whether an `sw.output` or `sw.grad` copies its operand, since the caller may write to it."""
        return op in self._copying

    def overwritten_by(self, op: Op) -> Value | None:
        """The tensor whose memory takes the result of `op`, since nothing else reads it from then on."""
        if call := merged(op):
            addend = call.addend
            is_apart = addend is not None and all(
                self.of(addend).isdisjoint(self.of(x)) for x in call.reads[:2]
            )
            candidates = [addend] if addend is not None and is_apart else []
        elif ports := op.primitive.overwritable_ports():
            candidates = [op.operands[port] for port in ports if port != number_port(op)]
        else:
            return None
        result = type_of(op.results[0]).whole
        return next((x for x in candidates if type_of(x).whole == result and self._is_spent(x, op)), None)

    def reduced_in_place(self, op: Op) -> tuple[int, ...]:
        """The operands that an all-reduce may add into. It goes on writing while other ops run."""
        collective = collective_of(op)
        if collective is None or collective.kind != "all_reduce":
            return ()
        return tuple(port for port, value in enumerate(op.operands) if self._is_private(value))

    def _is_ours(self, value: Value) -> bool:
        buffers = self.of(value)
        return (
            value in self._whole and buffers.isdisjoint(self._foreign) and buffers.isdisjoint(self._returned)
        )

    def _is_spent(self, value: Value, op: Operation) -> bool:
        buffers = self.of(value)
        if any(other is not value and not buffers.isdisjoint(self.of(other)) for other in op.operands):
            return False
        return self._is_ours(value) and all(self._last_reader[buffer] is op for buffer in buffers)

    def _is_private(self, value: Value) -> bool:
        """Whether the one op that reads `value` is the only one that ever reads its memory."""
        step: Value | None = value
        while step is not None and step.has_one_use():
            step = _viewed(step)
        return step is None and self._is_ours(value)
