"""What a layout costs. Each plan pass is a policy that says what it wants of its axis."""

import statistics
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...dialects.func import FuncOp
from ...dialects.ops import Value, type_of
from ...dialects.program_info import Argument, ProgramInfo
from ...sharding.placement import WHOLE, Placement
from ...sharding.reshard import step_kind
from ...sharding.tensor_type import TensorType
from .options import AxisGraph, LocalOp, Node
from .relayout import Option

# Costs are in units of sending a typical activation, so a model gets one plan at every size.
LATENCY = 0.1
LOCAL_COPY = 1e-5
# What it is worth, for each unit that an op touches, to share out its arithmetic.
WORK = 10.0
# A rank may do this many times its fair share before that counts as work left unshared.
IMBALANCE = 1.34
# Within that, evenness only breaks ties. Beside a few tokens a weight is hundreds of units, and must not buy
# collectives with them.
TIE_UNITS = 4.0


class Move(NamedTuple):
    """One collective of this `kind`. A `last` one makes a gradient, which travels in a bucket."""

    value: Value
    tensor: TensorType
    kind: str
    have: Placement
    need: Placement
    last: bool


class Policy:
    """Keeps the layouts of the arguments and outputs, shares out the work, and sends the least."""

    traffic = {"all_gather": 1.0, "reduce_scatter": 1.0, "all_reduce": 1.8}  # noqa: RUF012
    # What an op that is bound by memory costs, for each unit that it touches.
    memory_traffic = 0.002
    # Whether an output whose layout is free may be split along the axis.
    splits_outputs = True

    def __init__(self, func: FuncOp, info: ProgramInfo, axis: str, cleared: tuple[str, ...] = ()) -> None:
        self.func, self.info, self.axis = func, info, axis
        self.graph = AxisGraph(func, axis, (axis, *cleared))
        self.ways = self.graph.ways
        self._estimate = info.costs.estimate
        # Parameters and their views and casts, each with its parameter.
        self.weights = {value: value for value, argument in func.arguments if argument.role == "param"}
        sources = {value for value, argument in func.arguments if self.causes_work(argument)}
        for node in self.graph.nodes:
            operands = node.ports[: len(node.op.operands)]
            if sources.intersection(operands):
                sources.update(node.op.results)
            if (node.op.primitive.is_view or node.op.primitive.is_cast) and operands[0] in self.weights:
                self.weights.update(dict.fromkeys(node.op.results, self.weights[operands[0]]))
        self.heavy = {
            n for n in self.graph.nodes if n.local and n.local.flops != 0 and sources.intersection(n.ports)
        }
        activations = [n.local.results[0] for n in self.heavy if n.local] or map(type_of, func.block.args)
        self._unit = max(1, statistics.median_low([self._estimate(t.bytes) for t in activations] or [1]))
        self._op_costs: dict[tuple[LocalOp, Option, bool], float] = {}

    def causes_work(self, argument: Argument) -> bool:
        """Whether the arithmetic on this argument is what the axis is there to share."""
        return argument.role in ("input", "param")

    def argument_placement(self, value: Value, argument: Argument) -> Placement:
        tensor = type_of(value)
        return (self.info.in_use(tensor) if argument.role == "param" else tensor).placement(self.axis)

    def seeds(self) -> Iterator[tuple[Value, Placement]]:
        """The splits to spread through the graph, besides those that its outputs have."""
        for value, argument in self.func.arguments:
            yield value, self.argument_placement(value, argument)

    def argument_options(self, value: Value, argument: Argument) -> dict[Placement, float]:
        return {self.argument_placement(value, argument): 0.0}

    def argument_type(self, value: Value, argument: Argument, placement: Placement) -> TensorType:
        return type_of(value)

    def gradient_placement(self, value: Value, argument: Argument, placement: Placement) -> Placement:
        return placement

    def output_cost(self, value: Value, tensor: TensorType, placement: Placement) -> float:
        return 0.0

    def allows(self, node: Node, option: Option) -> bool:
        return True

    def shares_work(self, node: Node) -> bool:
        return node in self.heavy

    def cost_key(self, value: Value) -> Hashable:
        """Whatever, besides its type, the cost of moving a value depends on."""
        return None

    def units(self, tensor: TensorType) -> float:
        return self._estimate(tensor.bytes) / self._unit

    def share(self, tensor: TensorType, placement: Placement) -> float:
        """The fraction of `tensor` that the fullest rank holds."""
        if not placement.is_split:
            return 1.0
        size = tensor.shape[placement.dim]
        return self._estimate(placement.local_size(size, self.ways, 0)) / max(1, self._estimate(size))

    def unshared(self, share: float, units: float) -> float:
        """How many of `units` count as not shared out, if the fullest rank has this `share` of them."""
        excess = max(0.0, share - min(IMBALANCE / self.ways, 0.75))
        return excess * units + 0.01 * share * min(units, TIE_UNITS)

    def op_cost(self, node: Node, option: Option) -> float:
        if node.local is None:
            return 0.0
        key = (node.local, option, self.shares_work(node))
        if key not in self._op_costs:
            self._op_costs[key] = self._op_cost(*key)
        return self._op_costs[key]

    def _op_cost(self, local: LocalOp, option: Option, shares_work: bool) -> float:
        shares = list(map(self.share, local.ports, (*option.operands, *option.results)))
        units = list(map(self.units, local.ports))
        # Ties go to the simplest layout, and to finishing a reduction early.
        cost = LOCAL_COPY * sum(
            placement.is_partial or bool(placement.parts) for placement in option.operands
        )
        if shares_work:
            return cost + WORK * self.unshared(min(shares), sum(units) + 4 * LATENCY)
        touched = sum(unit * share for unit, share in zip(units, shares))
        return cost if local.primitive.is_view else cost + self.memory_traffic * touched

    def move_cost(
        self, value: Value, tensor: TensorType, have: Placement, need: Placement, last: bool
    ) -> float | None:
        """The cost of changing a placement, or None if that cannot be done."""
        if have == need:
            return 0.0
        if need.is_partial or (kind := step_kind(have, need)) is None:
            return None
        return self.step_cost(Move(value, tensor, kind, have, need, last))

    def step_cost(self, move: Move) -> float:
        _, tensor, kind, have, _, last = move
        if have == WHOLE:
            return 2 * LOCAL_COPY
        traffic = self.traffic.get(kind, 1 / self.ways)
        latency = 0.0 if last and not have.is_split else LATENCY
        return latency + traffic * self.units(tensor) * (1 - 1 / self.ways)
