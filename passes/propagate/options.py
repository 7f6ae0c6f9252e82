"""The ways in which each op could run along one axis, found by spreading splits through the rules."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of, types_of
from ...dialects.primitive import Piece, Primitive, along_axes, axis_order
from ...dialects.primitives.boundary import Boundary
from ...errors import IRError
from ...sharding.mesh import Mesh
from ...sharding.placement import SUM, WHOLE, Placement, split
from ...sharding.rules import Placements
from ...sharding.sizes import total
from ...sharding.tensor_type import TensorType
from .ranges import keeps_range
from .relayout import Option, is_derived, underlying

# Bounds the search. Real models stay far below it.
MAX_SPLITS_PER_VALUE = 16


class LocalOp:
    """An op as the axes chosen so far leave it on a rank. Equal ops share one of these."""

    def __init__(self, primitive: Primitive, piece: Piece, ways: int) -> None:
        self.primitive, self.ways = primitive, ways
        self.operands, self.results = piece.operands, piece.results
        self.ports = (*piece.operands, *piece.results)
        self.rule = primitive.rule(piece.operands, piece.results)
        self.flops = primitive.flops(piece.operands, piece.results)
        self._spreads: dict[tuple[int, Placement], list[Placements]] = {}

    def spread(self, port: int, placement: Placement) -> list[Placements]:
        if (port, placement) not in self._spreads:
            self._spreads[port, placement] = self._spread(port, placement)
        return self._spreads[port, placement]

    def _spread(self, port: int, placement: Placement) -> list[Placements]:
        if not fits(placement, self.ports[port]):
            return []
        if direct := list(self.rule.spread(port, placement, self.ways)):
            return direct
        # The op cannot cut there, say in the middle of a head. It may cut that dimension elsewhere.
        return [
            option
            for other, tensor in enumerate(self.ports)
            if other != port
            for dim in range(tensor.rank)
            for option in self.rule.spread(other, split(dim), self.ways)
            if option[port].dim == placement.dim
        ]


def fits(placement: Placement, tensor: TensorType) -> bool:
    """Whether a factored split covers its dimension, whose size other axes may have changed."""
    return not placement.parts or total(part.size for part in placement.parts) == tensor.shape[placement.dim]


@lru_cache(maxsize=1 << 13)
def _local_op(
    primitive: Primitive, operands: tuple[TensorType, ...], mesh: Mesh, ways: int
) -> LocalOp | None:
    try:
        _, local, piece = along_axes(primitive, operands, mesh, axis_order(primitive, operands, mesh))
    except IRError:
        return None
    return LocalOp(local, piece, ways)


@dataclass(eq=False)
class Node:
    """An op, the values that it reads and makes, and its options."""

    op: Op
    ports: list[Value]
    local: LocalOp | None
    options: dict[Option, None] = field(default_factory=dict)

    def add(self, placements: Sequence[Placement]) -> None:
        count = len(self.op.operands)
        self.options[Option(tuple(placements[:count]), tuple(placements[count:]))] = None


class AxisGraph:
    """A function's computing ops, seen along `axis` with the `cleared` axes taken out."""

    def __init__(self, func: FuncOp, axis: str, cleared: Sequence[str]) -> None:
        self.func, self.axis, self.cleared = func, axis, cleared
        self.ways = func.mesh.size(axis)
        self.nodes: list[Node] = []
        self.splits: dict[Value, dict[Placement, None]] = defaultdict(dict)
        self.touching: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        # A gradient that enters or leaves has the layout of its value, so the two share splits.
        self.twins: dict[Value, list[Value]] = defaultdict(list)
        for op in func.ops():
            if not is_derived(op.primitive) and not isinstance(op.primitive, Boundary):
                self._add_node(op)

    def _add_node(self, op: Op) -> None:
        primitive = op.primitive
        if primitive.declared is not None:
            primitive = primitive.declaring(primitive.declared.without(self.cleared))
        operands = tuple(tensor.without(self.cleared) for tensor in types_of(op.operands))
        local = _local_op(primitive, operands, self.func.mesh, self.ways)
        node = Node(op, [*map(underlying, op.operands), *op.results], local)
        node.add([WHOLE] * len(node.ports))
        self.nodes.append(node)
        for port, value in enumerate(node.ports):
            self.touching[value].append((node, port))

    def pair(self, value: Value, gradient: Value) -> None:
        self.twins[value].append(gradient)
        self.twins[gradient].append(value)

    def local_type(self, value: Value) -> TensorType:
        return type_of(value).without(self.cleared).local(self.func.mesh)

    def spread(self, seeds: Iterable[tuple[Value, Placement]]) -> None:
        """Give each op the options that these splits lead to, and then its linear ones."""
        queue = deque(seeds)
        while queue:
            value, placement = queue.popleft()
            known = self.splits[value]
            if not placement.is_split or placement in known or len(known) == MAX_SPLITS_PER_VALUE:
                continue
            known[placement] = None
            queue.extend((twin, placement) for twin in self.twins.get(value, ()))
            for node, port in self.touching[value]:
                for placements in node.local.spread(port, placement) if node.local else ():
                    before = len(node.options)
                    node.add(placements)
                    if len(node.options) > before:
                        queue.extend(zip(node.ports, placements))
        self._add_linear_options()

    def _add_linear_options(self) -> None:
        pending: set[Value] = {
            value for value in self.func.block.args if type_of(value).placement(self.axis) == SUM
        }
        for node in self.nodes:
            count = len(node.op.operands)
            for group in node.local.rule.linear if node.local else ():
                if pending.issuperset(node.ports[index] for index in group) and keeps_range(node.op, group):
                    node.add(
                        [SUM if port in group or port >= count else WHOLE for port in range(len(node.ports))]
                    )
            for option in node.options:
                pending.update(value for value, p in zip(node.op.results, option.results) if p == SUM)
