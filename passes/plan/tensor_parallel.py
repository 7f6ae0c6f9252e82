"""`sw-tensor-parallel`: the axis splits the work inside layers, along the weights."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ...dialects.func import FuncOp
from ...dialects.ops import Value, type_of
from ...dialects.primitives import Output
from ...dialects.program_info import Argument, AxisPlan, Pin, ProgramInfo
from ...sharding.placement import WHOLE, Placement, split
from ...sharding.roles import SEQUENCE, TENSOR
from ...sharding.tensor_type import TensorType
from ..propagate.assign import assign
from ..propagate.options import Node, fits
from ..propagate.policy import LOCAL_COPY, WORK, Move, Policy
from ..propagate.relayout import Option, underlying
from .choice import RolePass

# Moving a weight to its activations is FSDP's job. Here it happens only if no op can use it in place.
MOVING_A_WEIGHT = 50.0
# What inference leaves in an object, such as a KV cache, grows, and each later call reads all of it.
LATER_CALLS = 100.0


class TensorParallelPolicy(Policy):
    def __init__(self, func: FuncOp, info: ProgramInfo, axis: str, sequence: bool) -> None:
        super().__init__(func, info, axis)
        self.sequence = sequence
        if sequence:
            # An all-reduce is dearer than its two halves, and what lies between them is worth splitting.
            self.traffic = self.traffic | {"all_reduce": 4.0}
            self.memory_traffic = 0.05
        self._arguments = dict(func.arguments)
        # The ops that read each weight matrix, and the port at which they do.
        self._users: dict[Value, list[tuple[Node, int]]] = {}
        for node in self.graph.nodes:
            if node in self.heavy or node.op.primitive.is_lookup:
                for port, value in self._weight_ports(node):
                    self._users.setdefault(value, []).append((node, port))
        tables = [v for v, users in self._users.items() if any(n not in self.heavy for n, _ in users)]
        rows = {table: info.costs.estimate(type_of(table).shape[0]) for table in tables}
        self._vocabularies = {table for table in tables if rows[table] == max(rows.values())}
        self._cached = self._cached_values()

    def _cached_values(self) -> set[Value]:
        """The outputs of an inference graph that stay split, and their views."""
        if self.func.phases()[1] is not None:
            return set()
        outputs = [op for op in self.func.ops() if isinstance(op.primitive, Output) and op.primitive.free]
        cached = {underlying(op.operands[0]) for op in outputs}
        for node in self.graph.nodes:
            if node.op.primitive.is_view and node.ports[0] in cached:
                cached.update(node.op.results)
        return cached

    def cost_key(self, value: Value) -> Hashable:
        return value in self._cached

    def output_cost(self, value: Value, tensor: TensorType, placement: Placement) -> float:
        if value not in self._cached:
            return 0.0
        return LATER_CALLS * self.unshared(self.share(tensor, placement), self.units(tensor))

    def _weight_ports(self, node: Node) -> list[tuple[int, Value]]:
        operands = enumerate(node.ports[: len(node.op.operands)])
        weights = [(port, self.weights[value]) for port, value in operands if value in self.weights]
        return [(port, weight) for port, weight in weights if type_of(weight).rank > 1]

    def causes_work(self, argument: Argument) -> bool:
        return argument.role == "param"

    def _is_open(self, value: Value) -> bool:
        argument = self._arguments[value]
        pin = argument.pin(self.axis)
        if argument.role != "param" or (pin and pin.how == "fixed"):
            return False
        return pin is not None or self.argument_placement(value, argument) == WHOLE

    def seeds(self) -> Iterator[tuple[Value, Placement]]:
        yield from super().seeds()
        for value, argument in self.func.arguments:
            if self._is_open(value) and (value in self._users or argument.pin(self.axis)):
                yield from ((value, split(dim)) for dim, size in enumerate(type_of(value).shape) if size != 1)
        for node in self.graph.nodes if self.sequence else ():
            if (
                node.op.primitive.is_elementwise
                and not node.op.primitive.is_cast
                and type_of(node.ports[-1]).rank == 3
            ):
                yield node.ports[-1], split(1)

    def argument_options(self, value: Value, argument: Argument) -> dict[Placement, float]:
        if not self._is_open(value):
            return super().argument_options(value, argument)
        tensor = self.info.in_use(type_of(value)).without([self.axis]).local(self.func.mesh)
        placements = [WHOLE, *sorted((p for p in self.graph.splits[value] if fits(p, tensor)), key=repr)]
        if pin := argument.pin(self.axis):
            dim = self._pinned_dim(value, pin)
            placements = [p for p in placements if p.dim == dim] or [split(dim)]
        return {placement: self._holding_cost(value, tensor, placement) for placement in placements}

    def _holding_cost(self, value: Value, tensor: TensorType, placement: Placement) -> float:
        if value not in self._users:
            return 0.0 if placement == WHOLE else LOCAL_COPY
        share = self.share(tensor, placement)
        if value in self._vocabularies and placement.dim != 0:
            share = 1.0
        touched = max(sum(map(self.units, node.local.ports)) for node, _ in self._users[value] if node.local)
        return WORK * self.unshared(share, 1 + touched)

    def _pinned_dim(self, value: Value, pin: Pin) -> int:
        """The dimension to split, or -1: column-wise what reaches the result, row-wise what is summed."""
        tensor, rowwise = type_of(value), pin.how == "rowwise"
        if tensor.rank < 2:
            return 0 if tensor.rank and not rowwise else -1
        users = self._users.get(value, [])
        inside = [
            (node, port) for node, port in users if f"{node.op.origin.module}.".startswith(f"{pin.module}.")
        ]
        for node, port in (inside or users)[:1]:
            for dim in range(tensor.rank):
                seen = self._seen_as(node.ports[port], split(dim))
                options = node.local.spread(port, seen) if seen and node.local else []
                if any(option[-1].is_partial == rowwise for option in options):
                    return dim
        return int(rowwise)

    def _seen_as(self, view: Value, placement: Placement | None) -> Placement | None:
        """How a view of a parameter is split when the parameter is split like this."""
        if self.weights[view] is view:
            return placement
        node, port = self.graph.touching[view][0]
        placement = self._seen_as(node.ports[0], placement)
        options = node.local.spread(0, placement) if placement and node.local else []
        return options[0][port] if options else None

    def argument_type(self, value: Value, argument: Argument, placement: Placement) -> TensorType:
        if not self._is_open(value):
            return type_of(value)
        return self.info.at_rest(self.info.in_use(type_of(value)).placed(self.axis, placement))

    def allows(self, node: Node, option: Option) -> bool:
        """Whether a weight's op splits along the weight. Splitting it by tokens would be data parallelism."""
        if node.op.primitive.is_routed and option.operands[-1].is_split:
            return False
        ports = self._weight_ports(node) if node in self.heavy else []
        return not ports or any(option.operands[port].is_split for port, _ in ports)

    def shares_work(self, node: Node) -> bool:
        weights = [weight for _, weight in self._weight_ports(node)] if node in self.heavy else []
        kept_whole = any(not self._is_open(w) and type_of(w).placement(self.axis) == WHOLE for w in weights)
        return node in self.heavy and not kept_whole

    def step_cost(self, move: Move) -> float:
        cost, units = super().step_cost(move), self.units(move.tensor)
        if cost and move.have != WHOLE and self.weights.get(move.value) in self._users:
            return cost + MOVING_A_WEIGHT * (1 + units)
        return cost + LATER_CALLS * units if cost and move.value in self._cached else cost


@dataclass(frozen=True)
class TensorParallelPass(RolePass):
    """Infers a split for each parameter that has none. With `sequence`, also splits what lies between."""

    name = "sw-tensor-parallel"
    sequence: bool = False

    @property
    def plan(self) -> AxisPlan:
        return AxisPlan(self.axis, SEQUENCE if self.sequence else TENSOR)

    def lay_out(self, func: FuncOp, info: ProgramInfo) -> None:
        assign(TensorParallelPolicy(func, info, self.axis, self.sequence))
