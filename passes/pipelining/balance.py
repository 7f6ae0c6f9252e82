"""Chooses the schedule, the micro-batches and where the stages begin: the fastest that fits."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ...dialects.ops import Value
from ...sharding.costs import Link
from ...sharding.hardware import Hardware
from ...sharding.schedules import (
    BACKWARD,
    FORWARD,
    WEIGHTS,
    PipelineSchedule,
    Work,
    finish_times,
    in_flight,
)
from .units import Unit

# More micro-batches than this for each rank leave no bubble worth their cost.
MOST_PER_RANK = 16
# A later schedule, or more micro-batches, must be this much faster.
_LEAST_GAIN = 0.005

# The index of each stage's first unit, and then the number of units.
StageBounds: TypeAlias = tuple[int, ...]


class Setting(NamedTuple):
    """What a pipeline has to work with.

    `ways` ranks divide each stage's work along other axes, and `holders` its experts. `homes` are those
    that parameters have already, and `bounds` those of the stages if they are given.
    """

    ranks: int
    rows: int
    ways: int
    holders: int
    hardware: Hardware
    link: Link
    memory: float
    recomputes: bool
    homes: Mapping[Value, int]
    bounds: StageBounds = ()


class Staging(NamedTuple):
    """A choice. It leaves `misplaced` parameters away from their homes, and needs `excess` bytes too many."""

    misplaced: int
    excess: float
    seconds: float
    schedule: PipelineSchedule
    microbatches: int
    bounds: StageBounds


def microbatch_counts(rows: int, ranks: int) -> list[int]:
    """The counts that are worth trying: those that divide the rows, and a few that nearly do."""
    most = min(rows, MOST_PER_RANK * ranks)
    counts = {count for count in range(1, most + 1) if rows % count == 0}
    counts |= {-(-rows // -(-rows // min(most, ranks << power))) for power in range(5)}
    return sorted(count for count in counts if 2 * count >= min(rows, ranks))


class _Balancer:
    def __init__(
        self, units: Sequence[Unit], setting: Setting, schedule: PipelineSchedule, count: int
    ) -> None:
        self.units, self.setting, self.schedule, self.count = units, setting, schedule, count
        self.homes = schedule.homes(setting.ranks)
        self.actions = schedule.actions(setting.ranks, count)
        self.held, self.deferred = zip(*in_flight(schedule.name, setting.ranks, count))
        self.share = -(-setting.rows // count) / setting.rows
        times = [unit.seconds(self.share, setting.ways, setting.hardware, setting.holders) for unit in units]
        self.forward, self.backward, self.weights = ([0, *itertools.accumulate(x)] for x in zip(*times))
        self.total = [sum(parts) for parts in zip(self.forward, self.backward, self.weights)]
        sizes = [unit.held(self.share, setting.ways, setting.recomputes) for unit in units]
        self.saved, self.kept, self.for_weights = ([0, *itertools.accumulate(x)] for x in zip(*sizes))
        self.resident = [0, *itertools.accumulate(unit.resident / setting.ways for unit in units)]
        self.largest = max(size.saved for size in sizes)
        homes = [[setting.homes[x] for x in unit.parameters if x in setting.homes] for unit in units]
        self.misplaced = [
            [0, *itertools.accumulate(len(own) - own.count(rank) for own in homes)]
            for rank in range(setting.ranks if setting.homes else 0)
        ]

    def _by_rank(
        self, bounds: StageBounds, sums: Sequence[float], factors: Sequence[float] = ()
    ) -> list[float]:
        totals = [0.0] * self.setting.ranks
        for stage, rank in enumerate(self.homes):
            totals[rank] += (sums[bounds[stage + 1]] - sums[bounds[stage]]) * (
                factors[stage] if factors else 1
            )
        return totals

    def _held(self, bounds: StageBounds, sums: Sequence[float]) -> list[float]:
        """Each rank's activations. No recomputation shrinks what backward leaves for the weights."""
        held, replaced = (self._by_rank(bounds, sums, counts) for counts in (self.held, self.deferred))
        deferred = self._by_rank(bounds, self.for_weights, self.deferred)
        return [total + max(0, new - old) for total, old, new in zip(held, replaced, deferred)]

    def _memory(self, bounds: StageBounds) -> tuple[float, list[float]]:
        """The bytes too many on the fullest rank, and the share of its forward that each must repeat."""
        setting, excess, shares = self.setting, 0.0, []
        resident = self._by_rank(bounds, self.resident)
        saved, kept = (self._held(bounds, sums) for sums in (self.saved, self.kept))
        for fixed, most, least in zip(resident, saved, kept):
            least = min(most, least + self.largest) if setting.recomputes else most
            excess = max(excess, fixed + least - setting.memory)
            shares.append(
                min(1, max(0, fixed + most - setting.memory) / (most - least)) if most > least else 0
            )
        return excess, shares

    def _misplaced(self, bounds: StageBounds) -> int:
        spans = zip(self.homes if self.misplaced else (), bounds, bounds[1:])
        return sum(self.misplaced[rank][stop] - self.misplaced[rank][start] for rank, start, stop in spans)

    def _merit(self, bounds: StageBounds) -> tuple[float, ...]:
        excess, shares = self._memory(bounds)
        loads = zip(self._by_rank(bounds, self.total), self._by_rank(bounds, self.forward), shares)
        ranks = [total + forward * share for total, forward, share in loads]
        stages = [self.total[stop] - self.total[start] for start, stop in itertools.pairwise(bounds)]
        # High powers stand for the maximum, and yet reward a step towards it.
        scale = self.total[-1] or 1
        uneven = sum((load / scale) ** 8 for load in ranks) + sum((load / scale) ** 8 for load in stages) * 16
        return self._misplaced(bounds), excess, uneven

    def _even(self) -> StageBounds:
        stages, total = len(self.homes), self.total
        if len(self.units) <= stages:
            return tuple(min(stage, len(self.units)) for stage in range(stages + 1))
        middles = [(before + after) / 2 for before, after in itertools.pairwise(total)]
        inner = (bisect.bisect(middles, total[-1] * stage / stages) for stage in range(1, stages))
        return (0, *inner, len(self.units))

    def _as_settled(self) -> StageBounds:
        bounds = [0]
        for index, unit in enumerate(self.units):
            home = next((self.setting.homes[x] for x in unit.parameters if x in self.setting.homes), None)
            if home in (ahead := self.homes[len(bounds) - 1 :]):
                bounds += [index] * ahead.index(home)
        return (*bounds, *[len(self.units)] * (len(self.homes) + 1 - len(bounds)))

    def _neighbours(self, bounds: StageBounds) -> Iterator[StageBounds]:
        """The bounds with one unit passed from a stage to another, through those in between."""
        for first, step in itertools.product(range(1, len(bounds) - 1), (-1, 1)):
            for last in range(first + 1, min(first + 5, len(bounds))):
                moved = (*bounds[:first], *(bound + step for bound in bounds[first:last]), *bounds[last:])
                if moved[first - 1] <= moved[first] and moved[last - 1] <= moved[last]:
                    yield moved

    def staging(self, is_thorough: bool) -> Staging:
        bounds = self.setting.bounds or (self._as_settled() if self.misplaced else self._even())
        merit = self._merit(bounds)
        while is_thorough and not self.setting.bounds:
            best, moved = min(
                ((self._merit(x), x) for x in self._neighbours(bounds)), default=(merit, bounds)
            )
            if best >= merit:
                break
            merit, bounds = best, moved
        excess, shares = self._memory(bounds)
        return Staging(
            int(merit[0]), excess, self._seconds(bounds, shares), self.schedule, self.count, bounds
        )

    def _seconds(self, bounds: StageBounds, repeated: Sequence[float]) -> float:
        seconds: dict[Work, float] = {}
        for stage, (rank, start, stop) in enumerate(zip(self.homes, bounds, bounds[1:])):
            forward, backward, weights = (
                x[stop] - x[start] for x in (self.forward, self.backward, self.weights)
            )
            apart = weights if self.schedule.splits_backward else 0
            seconds[FORWARD, stage], seconds[WEIGHTS, stage] = forward, apart
            seconds[BACKWARD, stage] = backward + weights - apart + forward * repeated[rank]
        link, hops = self.setting.link, []
        for before, after, start in zip(self.homes, self.homes[1:], bounds[1:]):
            sent = (
                self.units[start].crossing * self.share / self.setting.ways if start < len(self.units) else 0
            )
            hops.append(link.latency + sent / link.bandwidth if before != after else 0)
        return max(finish_times(self.actions, seconds, hops).values())


def _best(stagings: Sequence[Staging]) -> Staging:
    best = min(stagings, key=lambda staging: staging[:3])
    return next(x for x in stagings if x[:2] == best[:2] and x.seconds <= best.seconds * (1 + _LEAST_GAIN))


def best_staging(
    units: Sequence[Unit], setting: Setting, schedules: Sequence[PipelineSchedule], counts: Sequence[int]
) -> Staging:
    """Even stages tell which counts are promising, and for those the stages are balanced."""
    found = []
    for schedule in schedules:
        balancers = [_Balancer(units, setting, schedule, count) for count in counts]
        rough = (
            sorted(balancers, key=lambda balancer: balancer.staging(False)[:3]) if counts[2:] else balancers
        )
        found += [balancer.staging(True) for balancer in balancers if balancer in rough[:2]]
    return _best(found)
