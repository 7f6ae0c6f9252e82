"""A step's rough time and memory under any mesh and roles, from one graph and with nothing lowered.

It takes under a millisecond, and so can rank thousands of plans. Only a simulation is reported.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

from ....dialects.func import FuncOp
from ....dialects.ops import Op, type_of
from ....dialects.primitives import Grad, Output
from ....dialects.program_info import AxisPlan
from ....sharding.costs import sent_bytes
from ....sharding.hardware import Hardware
from ....sharding.mesh import Mesh
from ....sharding.roles import Role
from ....sharding.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHTS, InFlight, finish_times, in_flight
from ...analysis.layers import is_heavy
from ...analysis.memory import OPTIMIZER_STATES
from ...experts.load import ASSUMED_IMBALANCE
from ...pipelining.balance import microbatch_counts
from ...pipelining.flow import ForwardFlow, staged_arguments
from ...pipelining.units import Unit, UnitSeconds, units_of

# The fastest schedule, and the one that recomputation shrinks and that idles the least.
_SCHEDULES = "zero-bubble", "interleaved"
# The gathered parameters and whole gradients in flight under FSDP, in units.
_UNITS_IN_FLIGHT = 4
# How often a phase reads or writes a mixture's rows, which ranks along a tensor axis all have in full.
_ROW_PASSES = 8
# How many counts of micro-batches are tried.
_COUNTS = 4


class Rough(NamedTuple):
    """A step that needs `excess` bytes too many, even if it `recomputes`."""

    excess: float
    seconds: float
    recomputes: bool


class _Sizes(NamedTuple):
    """A unit's bytes for the traced batch. Its `parameters` leave out the `experts`."""

    parameters: float
    experts: float
    trained: float
    saved: float
    stream: float
    queries: float
    routed: float


class _Seconds(NamedTuple):
    """The times of all units: at work, and fetching. `longest` is one's work, and `edges` one's fetching."""

    forward: float
    backward: float
    gathers: float
    reductions: float
    longest: float
    edges: float


@cache
def _bubble(name: str, ranks: int, count: int) -> float:
    """How long a rank idles, in units of its work on one micro-batch, if the stages are even."""
    schedule = SCHEDULES[name]
    stages, backward = range(len(schedule.homes(ranks))), 1 if schedule.splits_backward else 2
    shares = {FORWARD: 1, BACKWARD: backward, WEIGHTS: 1}
    seconds = {(kind, stage): share / 6 for kind, share in shares.items() for stage in stages}
    return max(finish_times(schedule.actions(ranks, count), seconds, [0.0] * stages[-1]).values()) - count


@cache
def _most_in_flight(name: str, ranks: int, count: int) -> InFlight:
    """The micro-batches that the fullest rank holds for all its stages."""
    homes, stages = SCHEDULES[name].homes(ranks), in_flight(name, ranks, count)
    own = ([x for x, home in zip(stages, homes) if home == rank] for rank in range(ranks))
    return max(InFlight(*map(fmean, zip(*counts))) for counts in own)


class Sketch:
    """Sorts the units of a function that has no plan yet, traced with so many `rows`, into kinds.

    Tensor parallelism must divide `heads`, and context parallelism needs a `length`. A mixture has `experts`.
    """

    def __init__(self, func: FuncOp, hardware: Hardware, rows: int) -> None:
        self.hardware, self.rows, self.trains = hardware, rows, func.phases()[1] is not None
        self._func, self._flow = func, ForwardFlow(func, staged_arguments(func))
        self._trained = {op.primitive.of for op in func.ops() if isinstance(op.primitive, Grad)}
        self.heads = self.length = self.experts = 0
        units, ops = units_of(self._flow, 1, hardware), self._flow.ops
        ends = [*(unit.start for unit in units[1:]), len(ops)]
        sizes = [self._sizes(unit, ops[unit.start : end]) for unit, end in zip(units, ends)]
        outputs = [self._bytes(op, 0) for op in ops if isinstance(op.primitive, Output)]
        if max(outputs, default=0) < sizes[-1].saved / 2:
            # Logits that are not returned are made in chunks.
            sizes[-1] = sizes[-1]._replace(saved=2 * sizes[-1].stream)
        keys = [(own, frozenset(unit.work.items())) for unit, own in zip(units, sizes)]
        examples = dict(zip(keys, units))
        self.kinds = [(examples[key], key[0], count) for key, count in Counter(keys).items()]
        self.units = len(units)
        self.seconds = cache(self._seconds)

    def _seconds(self, share: float, ways: int, holders: int) -> list[UnitSeconds]:
        return [unit.seconds(share, ways, self.hardware, holders) for unit, _, _ in self.kinds]

    def _bytes(self, op: Op, port: int) -> int:
        return self._func.info.costs.local_bytes(type_of((*op.operands, *op.results)[port]))

    def _sizes(self, unit: Unit, ops: Sequence[Op]) -> _Sizes:
        costs, weights = self._func.info.costs, self._flow.weights
        heavy = [op for op in ops if is_heavy(op)]
        attentions = [op for op in heavy if op.primitive.is_attention]
        products = [op for op in heavy if op.primitive.is_routed]
        for shape in (type_of(op.operands[0]).shape for op in attentions):
            self.heads = math.gcd(self.heads, costs.estimate(shape[-3]))
            self.length = max(self.length, costs.estimate(shape[-2]))
        for op in products:
            self.experts = max(self.experts, costs.estimate(type_of(op.operands[1]).shape[0]))
        experts = {owner for op in products for owner in weights.get(op.operands[1], ())}
        counts, arguments = (
            {x: costs.local_bytes(type_of(x)) for x in unit.parameters},
            dict(self._func.arguments),
        )
        held = sum(count for value, count in counts.items() if value in experts)
        return _Sizes(
            parameters=sum(counts.values()) - held,
            experts=held,
            trained=sum(n for x, n in counts.items() if arguments[x].name in self._trained)
            / (sum(counts.values()) or 1),
            saved=min(unit.saved, unit.products),
            stream=unit.crossing,
            queries=sum(self._bytes(op, 0) for op in attentions),
            routed=self._bytes(products[0], 0) if products else 0,
        )

    def step(self, mesh: Mesh, plan: Sequence[AxisPlan], rows: int, memory: float) -> Rough:
        """The step in which each rank passes this many rows."""
        step = _Step(self, mesh, plan, memory)
        rows = -(-rows // math.prod(mesh.size(x.axis) for x in plan if x.role.splits_batch and not x.local))
        counts = microbatch_counts(rows, step.stages) if step.stages > 1 else [1]
        # More micro-batches are smaller, and idle less.
        return min(step.rough(-(-rows // count) / self.rows, count) for count in counts[-_COUNTS:])

    def gradient_bytes(self, mesh: Mesh, plan: Sequence[AxisPlan]) -> float:
        """What the gradients take on a rank between steps."""
        step = _Step(self, mesh, plan, 0)
        whole = sum(count * own.trained * (own.parameters + own.experts) for _, own, count in self.kinds)
        return whole / (step.tensor * step.resting * step.stages)


class _Step:
    def __init__(self, sketch: Sketch, mesh: Mesh, plan: Sequence[AxisPlan], memory: float) -> None:
        self.sketch, self.hardware, self.mesh, self.memory = sketch, sketch.hardware, mesh, memory
        self.roles = {entry.axis: entry.role for entry in plan if mesh.size(entry.axis) > 1}
        self.tensor = self._ways(lambda role: role.splits_parameters)
        self.context = self._ways(lambda role: role.splits_sequence)
        self.holders = self._ways(lambda role: role.holds_experts)
        self.stages = self._ways(lambda role: role.splits_layers)
        self.resting = self._ways(lambda role: role.rests_split)
        self.link = cache(lambda axis, kind: self.hardware.network.link(mesh, axis, kind))

    def _ways(self, is_wanted: Callable[[Role], bool]) -> int:
        return math.prod(self.mesh.size(axis) for axis, role in self.roles.items() if is_wanted(role))

    def _sending(self, kind: str, axis: str, count: float) -> float:
        link = self.link(axis, kind)
        return count and link.latency + sent_bytes(kind, count, count, self.mesh.size(axis)) / link.bandwidth

    def _waiting(self, own: _Sizes, share: float) -> float:
        """What forward, and as much backward, spends on moving a unit's activations."""
        share, seconds = share / self.context, 0.0
        for axis, role in self.roles.items():
            if role.splits_parameters:
                seconds += 2 * self._sending("all_gather", axis, own.stream * share)
                seconds += self.hardware.traffic_seconds(
                    _ROW_PASSES * own.routed * share * (1 - 1 / self.tensor)
                )
            elif role.splits_sequence:
                seconds += 2 * self._sending("all_to_all", axis, 1.5 * own.queries * share / self.tensor)
            elif role.holds_experts:
                seconds += 2 * self._sending("all_to_all", axis, own.routed * share)
        return seconds

    def _fetching(self, own: _Sizes) -> tuple[float, float]:
        """The times to gather a unit's parameters, and to reduce their gradients."""
        dense, experts = own.parameters / self.tensor, own.experts / self.tensor / self.holders
        gathering = 0.0
        # The axis that splits first moves the whole.
        for axis, role in sorted(self.roles.items(), key=lambda item: not item[1].splits_sequence):
            if role.rests_split:
                gathering += self._sending("all_gather", axis, dense + experts * (not role.holds_experts))
                dense /= self.mesh.size(axis)
                experts /= 1 if role.holds_experts else self.mesh.size(axis)
        copies = (axis for axis, role in self.roles.items() if role.splits_batch and not role.rests_split)
        return gathering, own.trained * (
            gathering + sum(self._sending("all_reduce", x, dense + experts) for x in copies)
        )

    def _resident(self, own: _Sizes) -> tuple[float, float]:
        """A unit's bytes at rest, with gradients and optimizer state, and those of its gathered copy."""
        at_rest = (own.parameters + own.experts) / (self.tensor * self.resting)
        experts = own.experts / self.holders * (self.resting > self.holders)
        gathered = (own.parameters + experts) / self.tensor * (self.resting > 1)
        return at_rest * (1 + own.trained * (1 + OPTIMIZER_STATES)), gathered

    def _repeated(self, share: float, flying: InFlight) -> tuple[float, float]:
        """The bytes too many, and the share of forward that must be repeated."""
        stages, share = self.stages, share / self.context
        fixed = saved = kept = for_weights = largest = gathered_at_most = 0.0
        for unit, own, times in self.sketch.kinds:
            at_rest, gathered = self._resident(own)
            fixed += times * (at_rest + (stages > 1) * gathered * (1 + own.trained)) / stages
            imbalance = ASSUMED_IMBALANCE if own.routed and self.holders > 1 else 1
            activations = share * (own.saved / self.tensor + (self.tensor > 1) * 2 * own.routed) * imbalance
            saved += times * activations
            kept += times * share * own.stream / self.tensor / 2
            if own.saved >= min(unit.saved, unit.products):
                for_weights += times * unit.held(share, self.tensor, True).for_weights * imbalance
            largest, gathered_at_most = max(largest, activations), max(gathered_at_most, gathered)
        fixed += 3 * largest + (stages == 1) * _UNITS_IN_FLIGHT * gathered_at_most
        most, least = (
            self.sketch.trains
            * (flying.held * count + flying.deferred * max(0, for_weights - count))
            / stages
            for count in (saved, min(saved, kept))
        )
        over = fixed + most - self.memory
        return max(0.0, over - most + least), min(1, max(0, over) / max(1, most - least))

    def _work(self, share: float) -> _Seconds:
        forward = backward = gathers = reductions = longest = edges = 0.0
        computing = self.sketch.seconds(share / self.context, self.tensor, self.holders)
        for (_, own, times), seconds in zip(self.sketch.kinds, computing):
            waiting, (gathering, reducing) = self._waiting(own, share), self._fetching(own)
            there = seconds.forward + waiting
            back = self.sketch.trains * (seconds.backward + seconds.weights + waiting)
            forward, backward = forward + times * there, backward + times * back
            gathers, reductions = gathers + times * gathering, reductions + times * reducing
            longest, edges = max(longest, there + back), max(edges, gathering + reducing)
        return _Seconds(forward, backward, gathers, reductions, longest, edges)

    def _staged(self, work: _Seconds, share: float, count: int, schedule: str) -> Rough:
        sketch, stages = self.sketch, self.stages
        # Beyond this many, neither the bubble nor the memory changes.
        few = min(count, 2 * stages)
        excess, repeated = self._repeated(share, _most_in_flight(schedule, stages, few))
        axis = next(axis for axis, role in self.roles.items() if role.splits_layers)
        stream = max(own.stream for _, own, _ in sketch.kinds) * share / (self.tensor * self.context)
        hop, total = self._sending("permute", axis, stream), work.forward * (1 + repeated) + work.backward
        # A stage is whole units, and a rank takes part in eight messages for each micro-batch.
        load = max(total / stages + total / sketch.units / 2, work.longest, 8 * hop)
        seconds = (count + _bubble(schedule, stages, few)) * load + 4 * stages * hop
        return Rough(excess, seconds + (work.gathers + work.reductions) / stages, repeated > 0)

    def rough(self, share: float, count: int) -> Rough:
        """The step of `count` micro-batches, each of which is this `share` of the traced batch."""
        work = self._work(share)
        if self.stages > 1:
            return min(self._staged(work, share, count, schedule) for schedule in _SCHEDULES)
        excess, repeated = self._repeated(share, InFlight(1, 0))
        backward = (
            work.backward + repeated * work.forward,
            self.sketch.trains * work.gathers + work.reductions,
        )
        phases, shown = ((work.forward, work.gathers), backward), 1 - self.hardware.overlap
        return Rough(excess, work.edges + sum(max(a + shown * b, b) for a, b in phases), repeated > 0)
