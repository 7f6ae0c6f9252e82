"""The policies of `sw-lay-out`: tensor parallelism with settled parameters, and layouts by predicted time."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property

from ...dialects.func import FuncOp
from ...dialects.ops import Value, type_of
from ...dialects.primitives import Backward, Grad, Output
from ...dialects.program_info import Argument, ProgramInfo
from ...errors import IRError
from ...sharding.costs import sent_bytes
from ...sharding.hardware import Hardware
from ...sharding.placement import WHOLE, Placement, split
from ...sharding.tensor_type import Layout, TensorType
from ..analysis.memory import OPTIMIZER_STATES
from ..analysis.timing import arithmetic_seconds, kernel_seconds
from ..lower.bucket import DEFAULT_BUCKET_BYTES
from ..propagate.options import LocalOp, Node, fits
from ..propagate.policy import Move
from ..propagate.relayout import Option, underlying
from .tensor_parallel import TensorParallelPolicy

# The solver's tolerances are absolute, so costs are scaled to make the unsplit step cost this much.
_STEP_COST = 1e4
# Breaks ties toward the simplest layout.
_TIE = 1e-5


class SettledPolicy(TensorParallelPolicy):
    """Tensor parallelism in which the parameters that `layouts` names have no choice.

    The problem is otherwise the one that found those layouts, so it has the same answer.
    """

    def __init__(
        self,
        func: FuncOp,
        info: ProgramInfo,
        axis: str,
        layouts: Mapping[str, Layout],
        sequence: bool = False,
    ) -> None:
        super().__init__(func, info, axis, sequence)
        self.settled: dict[Value, TensorType] = {}
        for value, argument in func.arguments:
            if argument.role == "param" and argument.name in layouts:
                present = {axis, *info.layout_axes, *dict(type_of(value).layout)}
                layout = tuple(entry for entry in layouts[argument.name] if entry[0] in present)
                try:
                    self.settled[value] = type_of(value)._replace(layout=layout).canonical(func.mesh)
                except IRError:
                    # It nests in an axis that is planned later, and gets its whole layout then.
                    self.settled[value] = info.in_use(type_of(value))

    def _in_use(self, value: Value) -> TensorType:
        return self.info.in_use(type_of(value)).without([self.axis]).local(self.func.mesh)

    def _settled_placement(self, value: Value) -> Placement:
        placement = self.settled[value].placement(self.axis)
        return placement if fits(placement, self._in_use(value)) else WHOLE

    def seeds(self) -> Iterator[tuple[Value, Placement]]:
        yield from super().seeds()
        yield from ((value, self._settled_placement(value)) for value in self.settled)

    def argument_options(self, value: Value, argument: Argument) -> dict[Placement, float]:
        if value in self.settled:
            return {self._settled_placement(value): 0.0}
        return super().argument_options(value, argument)

    def argument_type(self, value: Value, argument: Argument, placement: Placement) -> TensorType:
        if value in self.settled:
            return self.info.at_rest(self.settled[value])
        return super().argument_type(value, argument, placement)


class TimePolicy(SettledPolicy):
    """Any layout that the rules allow, at its predicted time plus `price` seconds for each byte held.

    A higher price buys a lower peak with time. A parameter may rest split and be gathered for use.
    """

    def __init__(
        self,
        func: FuncOp,
        info: ProgramInfo,
        axis: str,
        layouts: Mapping[str, Layout],
        hardware: Hardware,
        price: float,
    ) -> None:
        super().__init__(func, info, axis, layouts)
        self.hardware, self.price, self.link = hardware, price, hardware.network.link(func.mesh, axis)
        self._costs, self._parameters = info.costs, set(self.weights.values())
        self._seconds: dict[tuple[LocalOp, Option | None], float] = {}
        self._sizes: dict[TensorType, int] = {}
        self._held = self._held_values()
        self._compute = sum(self._op_seconds(node.local, None) for node in self.graph.nodes if node.local)
        self._scale = _STEP_COST / (self._compute or 1.0)
        self._resident = sum(map(self._bytes, self._held | self._parameters)) / self.ways
        names = {op.primitive.of for op in func.ops() if isinstance(op.primitive, Grad)}
        self._trained = {value for value, argument in func.arguments if argument.name in names}

    def _held_values(self) -> set[Value]:
        """The values whose memory is returned, or saved for backward."""
        bases: dict[Value, Value] = {}
        for node in self.graph.nodes:
            if node.op.primitive.is_view:
                bases.update(dict.fromkeys(node.op.results, bases.get(node.ports[0], node.ports[0])))
        forward: set[Value] = set()
        read: set[Value] = set()
        in_backward = False
        for op in self.func.ops():
            in_backward |= isinstance(op.primitive, Backward)
            if in_backward or isinstance(op.primitive, Output):
                read.update(map(underlying, op.operands))
            if not in_backward:
                forward.update(op.results)
        held = read & forward
        return (held | {bases[value] for value in held if value in bases}) - self.weights.keys()

    def _bytes(self, value: Value) -> int:
        tensor = self.info.in_use(type_of(value)) if value in self._parameters else type_of(value)
        if tensor not in self._sizes:
            self._sizes[tensor] = self._costs.local_bytes(tensor.without([self.axis]))
        return self._sizes[tensor]

    def _weight_in_peak(self, value: Value, count: float) -> float:
        """How many of its bytes count. A temporary does as far as it is large beside all that stays."""
        return count if value in self._held else count * count / (count + self._resident + 1)

    @cached_property
    def _exposure(self) -> float:
        """The part of the parameters' and gradients' traffic that no compute hides."""
        links = [self.hardware.network.link(self.func.mesh, axis) for axis in self.info.batch_axes]
        slowest = min(link.bandwidth for link in (self.link, *links))
        traffic = 2 * sum(map(self._bytes, self._parameters)) / slowest
        return max(0.02, 1 - self.hardware.overlap * min(1, self._compute / self.ways / (traffic or 1)))

    def seeds(self) -> Iterator[tuple[Value, Placement]]:
        values = [*self.func.block.args, *(value for node in self.graph.nodes for value in node.op.results)]
        for value in values:
            yield from ((value, split(dim)) for dim, size in enumerate(type_of(value).shape) if size != 1)
        yield from super().seeds()

    def _holding_cost(self, value: Value, tensor: TensorType, placement: Placement) -> float:
        held, seconds = self._bytes(value) * self.share(tensor, placement), 0.0
        copies = 2 + OPTIMIZER_STATES if value in self._trained else 1
        for axis in self.info.batch_axes:
            ways, link = self.func.mesh.size(axis), self.hardware.network.link(self.func.mesh, axis)
            is_split = axis in self.info.resting_axes
            trips = 2 if value in self._trained else is_split
            seconds += trips * held * (1 - 1 / ways) / link.bandwidth * self._exposure
            held /= ways if is_split else 1
        return self._scale * (seconds + self.price * copies * held) + (0 if placement == WHOLE else _TIE)

    def allows(self, node: Node, option: Option) -> bool:
        return True

    def _op_seconds(self, local: LocalOp, option: Option | None) -> float:
        if (local, option) not in self._seconds:
            placements = (*option.operands, *option.results) if option else (WHOLE,) * len(local.ports)
            shares = list(map(self.share, local.ports, placements))
            sizes = [self._costs.estimate(tensor.bytes) * share for tensor, share in zip(local.ports, shares)]
            traffic = 2 * sizes[-1] if local.primitive.selects else sum(sizes)
            work = arithmetic_seconds(
                local.primitive, local.operands, local.results, self._costs, self.hardware
            )
            self._seconds[local, option] = kernel_seconds(
                work * min(shares, default=1), 0 if local.primitive.is_view else traffic, self.hardware
            )
        return self._seconds[local, option]

    def op_cost(self, node: Node, option: Option) -> float:
        if node.local is None:
            return 0.0
        cost = self._op_seconds(node.local, option)
        if not node.op.primitive.is_view:
            for value, tensor, placement in zip(node.op.results, node.local.results, option.results):
                cost += self.price * self._weight_in_peak(
                    value, self._bytes(value) * self.share(tensor, placement)
                )
        return self._scale * cost + _TIE * sum(p.is_partial or bool(p.parts) for p in option.operands)

    def cost_key(self, value: Value) -> Hashable:
        return value in self._held, value in self.weights, value in self._parameters

    def step_cost(self, move: Move) -> float:
        value, tensor, kind, have, need, last = move
        if value in self._parameters:
            tensor = self._in_use(value)
        before, after = (self._bytes(value) * self.share(tensor, placement) for placement in (have, need))
        if kind == "shard":
            return 2 * _TIE + self._scale * kernel_seconds(
                0, 0 if need.is_contiguous else 2 * after, self.hardware
            )
        latency, sending = self.link.latency, sent_bytes(kind, before, after, self.ways) / self.link.bandwidth
        if last or (value in self._parameters and kind == "all_gather"):
            # These travel in buckets, beside the compute.
            latency *= min(1, max(before, after) / DEFAULT_BUCKET_BYTES + 0.1)
            sending *= self._exposure
        stays = value in self.weights and value not in self._parameters
        cost = self._scale * (
            latency + sending + self.price * (after if stays else self._weight_in_peak(value, after))
        )
        if self.info.local_axes and (value in self.weights or (last and kind != "all_reduce")):
            # It would change the buckets along the data axes, which must not depend on the batch.
            return 100 * (cost + _STEP_COST)
        return cost + _TIE
