"""Sorts a function's ops into those that stay as they are, those worth a place in memory, and the rest.

An *anchor* stays outside kernels. A *node* is a value that a kernel may write. Every other op is
*inlined*: computed again by each kernel that needs it, which is also how backward avoids saved tensors.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import BlockArgument, Operation

from ...dialects.access import fits_in_kernel
from ...dialects.analysis.merges import merged
from ...dialects.analysis.purposes import is_cast_in_transit
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...sharding.dtypes import DTYPES

# A shared value is computed again while that reads no more than this times its own size,
REREAD_FACTOR = 1.25
# and takes no more ops than this.
MAX_REPEATED_OPS = 32
# A value is not put off if what it is computed from would be held for it, and is over this times its size.
HOLD_FACTOR, LEAST_HELD_BYTES = 4, 1 << 20
# No single value's expression grows beyond these.
MAX_OPS, MAX_READS = 96, 16


class Expression(NamedTuple):
    """What it takes to compute a value: the bytes read of each tensor in memory, and the ops."""

    reads: dict[Value, int]
    ops: frozenset[Op] = frozenset()


def is_view(op: object) -> bool:
    """Whether it is a view that a kernel can read through."""
    return isinstance(op, Op) and op.primitive.is_view and op.primitive.is_fusible


def users(value: Value) -> Iterator[tuple[Op, Value]]:
    """The ops that compute with `value`, each with the view of it that it takes."""
    for use in value.uses:
        op = use.operation
        if is_view(op):
            for result in op.results:
                yield from users(result)
        elif isinstance(op, Op):
            yield op, value


def viewed(value: Value) -> Value:
    while is_view(value.owner):
        value = producer(value).operands[0]
    return value


def _times_used(value: Value) -> int:
    """How often it is computed with. The pieces of a split do not overlap, and count as one use."""
    ops = dict.fromkeys(use.operation for use in value.uses)
    return sum(max(map(_times_used, op.results)) if is_view(op) or _widens(op) else 1 for op in ops)


def _widens(op: Operation) -> bool:
    """Whether it is a cast to a wider type, whose operand is the better of the two to keep."""
    if not isinstance(op, Op) or not op.primitive.is_cast:
        return False
    return DTYPES[type_of(op.results[0]).dtype].bytes > DTYPES[type_of(op.operands[0]).dtype].bytes


class Graph:
    def __init__(self, func: FuncOp) -> None:
        self.func, self.costs = func, func.info.costs
        self.ops = list(func.ops())
        self.position = {op: index for index, op in enumerate(self.ops)}
        forward, _, backward = func.phases()
        self.forward_count = len(forward)
        self._saved = {viewed(value) for op in backward for value in op.operands}
        self.anchors: dict[Op, None] = {}
        for op in self.ops:
            if not is_view(op) and not op.primitive.is_factory and not self._can_fuse(op):
                self.anchors[op] = None
        self._anchor_positions = [self.position[op] for op in self.anchors]
        self._last_slots: dict[Value, int] = {}
        self.nodes: dict[Value, Expression] = {}
        self._expressions: dict[Value, Expression] = {}
        for op in self.ops:
            if op not in self.anchors:
                self._add(op)
        self._sources = {node: [*dict.fromkeys(map(viewed, e.reads))] for node, e in self.nodes.items()}

    def bytes(self, value: Value) -> int:
        return self.costs.estimate(type_of(value).bytes)

    def slot(self, op: Op) -> int:
        """The number of anchors before it."""
        return bisect_left(self._anchor_positions, self.position[op])

    def _last_slot(self, value: Value) -> int:
        """Until where it is in memory in any case. A wider copy of it is never made."""
        if value not in self._last_slots:
            slots = [
                self._last_slot(op.results[0]) if _widens(op) else self.slot(op) for op, _ in users(value)
            ]
            self._last_slots[value] = max(slots, default=0)
        return self._last_slots[value]

    def last_cheap_slot(self, value: Value, expression: Expression) -> int:
        """The last slot where it can be computed without holding far larger tensors for it alone."""
        sources = [x for x in dict.fromkeys(map(viewed, expression.reads)) if isinstance(x.owner, Op)]
        held, most = 0, max(HOLD_FACTOR * self.bytes(value), LEAST_HELD_BYTES)
        if sum(map(self.bytes, sources)) > most:
            for source in sorted(sources, key=self._last_slot):
                if (held := held + self.bytes(source)) > most:
                    return max(self._last_slot(source), self.slot(producer(value)))
        return len(self.anchors)

    def is_inlined(self, value: Value) -> bool:
        return value in self._expressions

    def sources(self, node: Value) -> list[Value]:
        """The other nodes, arguments and anchors' results that `node` is computed from."""
        return self._sources[node]

    def _can_fuse(self, op: Op) -> bool:
        return fits_in_kernel(op) and not self.ends_matmul(op) and not is_cast_in_transit(op, self.func.info)

    def ends_matmul(self, op: Op) -> bool:
        """Whether it adds a tensor in memory to the product just made, which the vendor's call does free."""
        if (call := merged(op)) is None or call.addend is None:
            return False
        source = viewed(call.addend)
        return primitive_of(source) is None or source.owner in self.anchors or type_of(source).rank < 2

    def _expression(self, value: Value) -> Expression:
        return self._expressions.get(value) or Expression({value: self.bytes(value)})

    def _add(self, op: Op) -> None:
        parts = [self._expression(operand) for operand in op.operands]
        if is_view(op):
            for result in op.results:
                # A piece of a tensor in memory is read on its own.
                is_piece = not parts[0].ops and self.bytes(result) < sum(parts[0].reads.values())
                self._expressions[result] = Expression({result: self.bytes(result)}) if is_piece else parts[0]
            return
        (value,) = op.results
        reads = {source: count for part in parts for source, count in part.reads.items()}
        own = [] if op.primitive.is_factory else [op]
        expression = Expression(reads, frozenset(own).union(*(part.ops for part in parts)))
        if own and self._needs_memory(op, value, expression):
            self.nodes[value] = expression
        else:
            self._expressions[value] = expression

    def _needs_memory(self, op: Op, value: Value, expression: Expression) -> bool:
        readers = list(users(value))
        if op.primitive.is_reduction or any(reader in self.anchors for reader, _ in readers):
            return True
        if len(expression.ops) > MAX_OPS or len(expression.reads) > MAX_READS:
            return True
        if max(map(self.slot, (reader for reader, _ in readers)), default=0) > self.last_cheap_slot(
            value, expression
        ):
            return True
        if any(part.primitive.is_costly for part in expression.ops) and any(
            self._repeats(value, *pair) for pair in readers
        ):
            return True
        is_saved = self.position[op] < self.forward_count and value in self._saved
        if is_saved and any(map(self._may_change, expression.reads)):
            return True
        if _times_used(value) < 2:
            return False
        rereads_more = sum(expression.reads.values()) > REREAD_FACTOR * self.bytes(value)
        branches = any(part.primitive.has_branches for part in expression.ops)
        return rereads_more or branches or len(expression.ops) > MAX_REPEATED_OPS

    def _repeats(self, value: Value, reader: Op, view: Value) -> bool:
        """Whether `reader` takes each element several times."""
        taken = reader.results[0] if reader.primitive.is_elementwise else view
        count = self.costs.estimate(type_of(value).numel)
        return count > 1 and self.costs.estimate(type_of(taken).numel) > count

    def _may_change(self, source: Value) -> bool:
        """Whether it is a buffer that backward does not read, and which may well change before backward."""
        source = viewed(source)
        is_buffer = (
            isinstance(source, BlockArgument) and self.func.info.arguments[source.index].role == "buffer"
        )
        return is_buffer and source not in self._saved
