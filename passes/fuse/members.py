"""Whether some nodes can be computed by one kernel, and what that kernel would read."""

from collections.abc import Sequence
from typing import NamedTuple

from ...dialects.access import reads, reduced_position, reduced_sizes
from ...dialects.indexing import Index, Position, unflatten, variable
from ...dialects.kernel import Space
from ...dialects.ops import Value, producer, type_of
from ...dialects.primitives import Reduce
from ..analysis.orders import Order, Orders, inverse
from .graph import Graph
from .prepare import LONG_REDUCTION

Access = tuple[Value, Position]
# Each column sum that runs beside row sums holds a whole row of accumulators in registers.
MAX_ACCUMULATED_COLUMNS = 4 * 4096
MAX_ACCUMULATORS = 4


class Walk(NamedTuple):
    """A kernel's space if it reduces, and each node's role in it."""

    space: Space | None
    roles: dict[Value, str]


def is_reduction(node: Value) -> bool:
    return producer(node).primitive.is_reduction


class Members:
    def __init__(self, graph: Graph) -> None:
        self.graph, orders = graph, Orders(graph.ops)
        self.orders: dict[Value, Order] = {
            node: orders.of(node) if is_reduction(node) else orders.to_write(node) for node in graph.nodes
        }
        self._own = {node: self._direction(node, orders) for node in graph.nodes if is_reduction(node)}
        self._accesses: dict[tuple[Value, Space | None, str], list[Access]] = {}

    def _direction(self, node: Value, orders: Orders) -> tuple[Space, str]:
        """The space and role of a reduction. Columns lie together in memory, so that loads are contiguous."""
        op, estimate = producer(node), self.graph.costs.estimate
        kept, along = reduced_sizes(op)
        assert isinstance(op.primitive, Reduce)
        is_inner = orders.innermost(op.operands[0]) in (*op.primitive.dims, None)
        if is_inner and not (kept == 1 and estimate(along) > LONG_REDUCTION):
            return Space(kept, along), "row"
        return Space(along, kept), "column"

    def _index(self, node: Value, space: Space | None, role: str) -> Index:
        return space.index(role) if space else variable("element", type_of(node).numel)

    def home(self, node: Value, space: Space | None, role: str) -> Position:
        """The element of `node` that a point of the space makes."""
        order, shape = self.orders[node], type_of(node).shape
        position = unflatten(self._index(node, space, role), tuple(shape[dim] for dim in order))
        return tuple(position[dim] for dim in inverse(order))

    def accesses(self, node: Value, space: Space | None, role: str) -> list[Access]:
        """What a point of the space reads for `node`: other nodes, and tensors from outside kernels."""
        key = (node, space, role)
        if key not in self._accesses:
            op = producer(node)
            if space and is_reduction(node):
                along = space.column if role == "row" else space.row
                pending = [(op.operands[0], reduced_position(op, space.index(role), along))]
            else:
                found = reads(node, self.home(node, space, role))
                pending = [(op.operands[read.port], read.position) for read in found]
            seen: dict[Access, None] = {}
            while pending:
                value, position = access = pending.pop()
                if access not in seen and self.graph.is_inlined(value):
                    operands = producer(value).operands
                    pending += [(operands[read.port], read.position) for read in reads(value, position)]
                seen[access] = None
            self._accesses[key] = [access for access in seen if not self.graph.is_inlined(access[0])]
        return self._accesses[key]

    def walk(self, nodes: Sequence[Value]) -> Walk | None:
        """How to make `nodes`, which are in program order, so that each reads the others in registers."""
        own = [self._own[node] for node in nodes if node in self._own]
        space, directions = own[0][0] if own else None, [role for _, role in own]
        if any(other != space for other, _ in own) or not self._has_registers(space, directions):
            return None
        roles: dict[Value, str] = {}
        for node in nodes:
            role = self._role(node, space, roles, directions)
            if role is None:
                return None
            for source, position in self.accesses(node, space, role):
                if source in roles and not self._can_read(node, role, source, position, Walk(space, roles)):
                    return None
            roles[node] = role
        return Walk(space, roles)

    def _has_registers(self, space: Space | None, directions: list[str]) -> bool:
        count = directions.count("column")
        if space is None or not count or count == len(directions):
            return count <= MAX_ACCUMULATORS
        held = count * self.graph.costs.estimate(space.columns)
        return space.holds_rows and count <= MAX_ACCUMULATORS and held <= MAX_ACCUMULATED_COLUMNS

    def _role(
        self, node: Value, space: Space | None, roles: dict[Value, str], along: list[str]
    ) -> str | None:
        if node in self._own:
            return self._own[node][1]
        if space is None:
            return "element"
        follows_columns = any(roles.get(source) == "column" for source in self.graph.sources(node))
        options = ["column"] if follows_columns else ["element", "row"] if "row" in along else ["element"]
        return next((role for role in options if space.count(role) == type_of(node).numel), None)

    def _can_read(self, node: Value, role: str, source: Value, position: Position, walk: Walk) -> bool:
        space, theirs = walk.space, walk.roles[source]
        # Column results are finished after all else, when only other column results are at hand.
        if (theirs == "column") != (role == "column" and not is_reduction(node)):
            return False
        is_same_part = space is not None or type_of(source).numel == type_of(node).numel
        return is_same_part and position == self.home(source, space, theirs)

    def shared_bytes(self, first: Sequence[Value], second: Sequence[Value], walk: Walk) -> int:
        """The traffic saved by making both at once: what one reads that the other reads or makes."""

        def touched(nodes: Sequence[Value]) -> set[Access]:
            space, roles = walk
            made = {(node, self.home(node, space, roles[node])) for node in nodes}
            return made.union(*(self.accesses(node, space, roles[node]) for node in nodes))

        return sum(map(self.graph.bytes, {value for value, _ in touched(first) & touched(second)}))
