"""How long a step takes: ops run in order on one stream, beside a queue for each kind of link."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.analysis.merges import merged
from ...dialects.analysis.steps import Playback, TaskRun
from ...dialects.analysis.tasks import Tasks
from ...dialects.func import FuncOp
from ...dialects.ops import Value, types_of
from ...dialects.primitive import Primitive, Types
from ...dialects.primitives import Collective, Grad, Wait
from ...dialects.program_info import Pipelining
from ...sharding.costs import CostModel, Link, trades_terms
from ...sharding.dtypes import DTYPES
from ...sharding.hardware import CPU_CORE, Hardware
from .footprint import Footprint, footprints
from .traffic import bytes_sent, message_bytes

# Gloo's own all-reduce leaves the link idle while its threads wait for a core.
_GLOO_EFFICIENCY = 0.87


class Span(NamedTuple):
    """When an op runs. `axis` is that of a collective in flight, and empty for the compute stream."""

    op: Operation
    axis: str
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A predicted step. `ends` has the time at which each op ends, or each phase of a pipeline.

    With `least_seconds`, the compute or the busiest link would never wait. A pipeline has the `runs` of
    each rank's tasks. Its `spans` are then only the messages of the `rank` that computes the longest.
    """

    spans: list[Span]
    ends: list[float]
    seconds: float
    compute_seconds: float
    least_seconds: float
    runs: Sequence[Sequence[TaskRun]] = ()
    rank: int = 0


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


def _hides_in_product(op: Operation) -> bool:
    """Whether it adds a widened product to its sum, which the vendor's call does beside its arithmetic."""
    return op.name == "sw.add" and (call := merged(op)) is not None and call.form == "widened"


def _runs_on_gloos_threads(collective: Collective, footprint: Footprint, ways: int) -> bool:
    kinds = [source.placement(collective.axes[0]).kind for source in collective.source]
    count = sum(item.bytes for item in footprint.operands)
    return collective.kind == "all_reduce" and not trades_terms(ways, kinds, count)


def _of_pipeline(
    in_block: Timeline,
    computed: Sequence[float],
    tasks: Tasks,
    pipelining: Pipelining,
    messages: Mapping[int, float],
) -> Timeline:
    """The ranks' timeline, from that of the tasks one after another."""
    places = [(task.position - 1, task.position - 1 + len(task.ops)) for task in tasks.bodies]
    seconds, busy = (
        [sums[last] - sums[first] for first, last in places] for sums in (in_block.ends, computed)
    )
    playback = Playback(tasks, pipelining.orders, seconds.__getitem__, messages.__getitem__)
    compute = [sum(busy[run.task.number] for run in runs) for runs in playback.runs]
    rank, by_task = compute.index(max(compute)), defaultdict[int, list[Span]](list)
    for span in (span for span in in_block.spans if span.axis):
        by_task[tasks.of[span.op].number].append(span)
    spans = [
        Span(tasks.channels[x.channel].send, pipelining.axis, x.start, x.end) for x in playback.sent[rank]
    ]
    for task, _, start, _ in playback.runs[rank]:
        shift = start - in_block.ends[task.position - 1]
        spans += [
            Span(op, axis, first + shift, last + shift) for op, axis, first, last in by_task[task.number]
        ]
    spans.sort(key=lambda span: span.start)
    return Timeline(
        spans, playback.ends, playback.ends[-1], compute[rank], playback.ends[-1], playback.runs, rank
    )


def timeline_of(func: FuncOp, hardware: Hardware, bandwidths: Mapping[str, float] | None = None) -> Timeline:
    """The timeline of a lowered function's forward and backward, on the first rank.

    `bandwidths` are those that were measured along some axes, and stand in for the hardware's.
    """
    costs, mesh, network = func.info.costs, func.mesh, hardware.network

    @cache
    def link_of(axis: str, kind: str) -> Link:
        link = network.link(mesh, axis, kind)
        return link._replace(bandwidth=(bandwidths or {}).get(axis, link.bandwidth))

    spans: list[Span] = []
    ends: list[float] = []
    computed: list[float] = []
    # By whether it crosses nodes, the time from which a link is free, and how long it has been in use.
    free, sending = {False: 0.0, True: 0.0}, {False: 0.0, True: 0.0}
    arrivals: dict[Value, float] = {}
    known: dict[tuple[Primitive | None, Footprint], float] = {}
    now = busy = len(func.block.args) * hardware.tensor_seconds
    for op, primitive, footprint in footprints(func):
        if isinstance(primitive, Collective):
            axis = min((link_of(name, primitive.algorithm).bandwidth, name) for name in primitive.axes)[1]
            link, wire = link_of(axis, primitive.algorithm), network.crosses_nodes(mesh, axis)
            duration = link.latency + bytes_sent(primitive, costs) / link.bandwidth
            if hardware.name == CPU_CORE.name and _runs_on_gloos_threads(
                primitive, footprint, mesh.size(axis)
            ):
                duration /= _GLOO_EFFICIENCY
            now += len(op.operands) * hardware.tensor_seconds
            start = max(now, free[wire])
            free[wire] = arrivals[op.results[0]] = start + duration
            sending[wire] += duration
            spans.append(Span(op, axis, start, start + duration))
            now = now + duration * (1 - hardware.overlap) if primitive.start else start + duration
        elif isinstance(primitive, Wait):
            now = max(now, arrivals[op.operands[0]])
        elif not _hides_in_product(op):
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
        computed.append(busy)
    if (pipelining := func.info.pipelining) and func.info.has_tasks:
        link, tasks = link_of(pipelining.axis, "permute"), func.tasks()
        messages = {
            n: link.latency + message_bytes(x.send, costs) / link.bandwidth for n, x in tasks.channels.items()
        }
        return _of_pipeline(Timeline(spans, ends, now, busy, now), computed, tasks, pipelining, messages)
    least = max(busy + (1 - hardware.overlap) * sum(sending.values()), *sending.values())
    return Timeline(spans, ends, now, busy, least)
