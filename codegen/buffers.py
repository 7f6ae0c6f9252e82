"""Which values share memory at run time, and when an op may overwrite its operand."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import Operation

from ..dialects.func import FuncOp
from ..dialects.ops import Op, Value, producer
from ..dialects.primitives import (
    Average,
    Backward,
    Collective,
    Grad,
    Opaque,
    Output,
    Reshape,
    Transpose,
    Wait,
)


def _views(op: Operation) -> Sequence[tuple[Value, Sequence[Value]]]:
    """Each result that may be a view, with what it may be a view of."""
    primitive = op.primitive if isinstance(op, Op) else None
    if isinstance(primitive, Wait) or (isinstance(primitive, Collective) and primitive.kind == "shard"):
        return [(result, [operand]) for result, operand in zip(op.results, op.operands)]
    if primitive is not None and (primitive.is_view or (isinstance(primitive, Opaque) and primitive.aliases)):
        return [(result, op.operands) for result in op.results]
    return []


class Buffers:
    """A buffer is named by the value that first held it."""

    def __init__(self, func: FuncOp) -> None:
        ops = list(func.block.ops)
        self.position = {op: index for index, op in enumerate(ops)}
        self._buffers: dict[Value, frozenset[Value]] = {
            value: frozenset([value]) for value in func.block.args
        }
        # Values that show all of their buffer, each element once.
        self._whole: set[Value] = set()
        # Buffers that the caller can see.
        self.foreign: set[Value] = set(func.block.args)
        self.returned: set[Value] = set()
        self._last_use: dict[Value, int] = defaultdict(int)
        for index, op in enumerate(ops):
            self._add(op, index)

    def _add(self, op: Operation, index: int) -> None:
        primitive = op.primitive if isinstance(op, Op) else None
        views = dict(_views(op))
        for result in op.results:
            sources = views.get(result, ())
            own = [result] if not sources or isinstance(primitive, Opaque) else []
            self._buffers[result] = frozenset(own).union(*map(self.of, sources))
            keeps_all = (
                isinstance(primitive, Reshape | Transpose | Average | Wait) and sources[0] in self._whole
            )
            if keeps_all or not sources:
                self._whole.add(result)
        if isinstance(primitive, Backward):
            self.foreign.update(op.results)
            return
        read = list(op.operands)
        if isinstance(primitive, Wait):
            # A collective reads its operands until it ends.
            read += producer(op.operands[0]).operands
        for buffer in frozenset().union(*map(self.of, read)):
            self._last_use[buffer] = index
        if isinstance(primitive, Output | Grad):
            self.returned |= self.of(op.operands[0])

    def of(self, value: Value) -> frozenset[Value]:
        return self._buffers[value]

    def is_whole(self, value: Value) -> bool:
        return value in self._whole

    def _is_ours(self, value: Value) -> bool:
        buffers = self.of(value)
        return value in self._whole and buffers.isdisjoint(self.foreign) and buffers.isdisjoint(self.returned)

    def is_spent(self, value: Value, op: Operation) -> bool:
        """Whether `op` may write over its operand `value`, since nothing else reads it from now on."""
        buffers = self.of(value)
        if any(other is not value and not buffers.isdisjoint(self.of(other)) for other in op.operands):
            return False
        return self._is_ours(value) and all(self._last_use[buffer] == self.position[op] for buffer in buffers)

    def is_private(self, value: Value) -> bool:
        """Whether the one op that reads `value` is the only one that ever reads its memory."""
        return self._is_ours(value) and value.has_one_use() and self._is_only_path(value)

    def _is_only_path(self, value: Value) -> bool:
        """Whether each view on the way to `value` was read only to make the next."""
        while sources := dict(_views(value.owner) if isinstance(value.owner, Operation) else ()).get(value):
            value = sources[0]
            if not value.has_one_use():
                return False
        return True
