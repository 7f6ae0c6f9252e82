"""How long a step takes: ops run in order on one stream, beside a queue for each kind of link."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.func import FuncOp
from ...dialects.ops import Value, types_of
from ...dialects.primitive import Primitive, Types
from ...dialects.primitives import Collective, Grad, Wait
from ...sharding.costs import CostModel, Link
from ...sharding.dtypes import DTYPES
from ...sharding.hardware import Hardware
from .footprint import Footprint, footprints
from .traffic import bytes_sent


class Span(NamedTuple):
    """When an op runs. `axis` is that of a collective in flight, and empty for the compute stream."""

    op: Operation
    axis: str
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A predicted step. `ends` has the time at which the compute stream leaves each op of the block."""

    spans: list[Span]
    ends: list[float]
    seconds: float
    compute_seconds: float


def arithmetic_seconds(
    primitive: Primitive, operands: Types, results: Types, costs: CostModel, hardware: Hardware
) -> float:
    flops = costs.estimate(primitive.flops(operands, results))
    if not flops:
        return 0.0
    seconds = flops / hardware.flops(DTYPES[(operands or results)[0].dtype].bytes)
    seconds *= primitive.computed_share(operands, costs.estimate)
    return seconds / hardware.attention_efficiency if primitive.is_attention else seconds


def kernel_seconds(arithmetic: float, traffic: float, hardware: Hardware) -> float:
    """The roofline: an op is bound by its arithmetic or by its memory traffic."""
    if not arithmetic and not traffic:
        return hardware.view_seconds
    return hardware.op_seconds + max(arithmetic, hardware.traffic_seconds(traffic))


def timeline_of(func: FuncOp, hardware: Hardware) -> Timeline:
    """The timeline of a lowered function's forward and backward, on the first rank."""
    costs, mesh = func.info.costs, func.mesh
    links = {axis: hardware.network.link(mesh, axis) for axis in mesh.axes}
    spans: list[Span] = []
    ends: list[float] = []
    free: dict[Link, float] = {}
    arrivals: dict[Value, float] = {}
    known: dict[tuple[Primitive | None, Footprint], float] = {}
    now = busy = len(func.block.args) * hardware.tensor_seconds
    for op, primitive, footprint in footprints(func):
        if isinstance(primitive, Collective):
            axis = min(primitive.axes, key=lambda name: links[name].bandwidth)
            link = links[axis]
            duration = link.latency + bytes_sent(primitive, costs) / link.bandwidth
            now += len(op.operands) * hardware.tensor_seconds
            start = max(now, free.get(link, 0.0))
            free[link] = arrivals[op.results[0]] = start + duration
            spans.append(Span(op, axis, start, start + duration))
            now = now + duration * (1 - hardware.overlap) if primitive.start else start + duration
        elif isinstance(primitive, Wait):
            now = max(now, arrivals[op.operands[0]])
        else:
            if (seconds := known.get((primitive, footprint))) is None:
                ports = types_of(op.operands), types_of(op.results)
                arithmetic = arithmetic_seconds(primitive, *ports, costs, hardware) if primitive else 0.0
                seconds = kernel_seconds(arithmetic, footprint.traffic, hardware)
                if isinstance(primitive, Grad):
                    seconds += hardware.tensor_seconds
                known[primitive, footprint] = seconds
            if footprint.traffic:
                spans.append(Span(op, "", now, now + seconds))
            now, busy = now + seconds, busy + seconds
        ends.append(now)
    return Timeline(spans, ends, now, busy)
