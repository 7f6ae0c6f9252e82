"""Learns the links' speed from a model's first steps, and makes all ranks take the schedule that suits it.

Each rank times its phases. Now and then, where all have met anyway, they trade those times and draw the same
conclusion. If the links matter, the slowest rank searches for a schedule, and the others take its answer.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...passes.stages import Schedule
from ...passes.tuning import LEAST_SECONDS, LEAST_SHARE, Machine
from ...runtime.comm.rank_group import RankGroup
from ...runtime.comm.stopwatch import PhaseTimes, Stopwatch
from ...sharding.hardware import CPU_CORE, Hardware

logger = logging.getLogger("shardwright")

# The ranks compare their times before these backward passes, counted from 1.
REVIEWS = (2, 4, 8, 16, 32, 64)
MOST_SEARCHES = 3
# A model with fewer elements in its parameters sends too little to tell.
LEAST_ELEMENTS = 1 << 18
# They search again if a link's speed beside the compute has changed by this factor.
CHANGE = 2
# A link that costs the processor more is the processor, as a loopback is, or the ranks have no cores of
# their own. Then there is nothing to hide.
LEAST_OVERLAP = 0.6


def _both(forward: PhaseTimes, backward: PhaseTimes) -> PhaseTimes:
    sent, speeds = Counter(forward.sent), Counter(forward.bandwidths) | Counter(backward.bandwidths)
    sent.update(backward.sent)
    times = [first + second for first, second in zip(forward[:3], backward[:3])]
    return PhaseTimes(times[0], times[1], times[2], dict(sent), dict(speeds))


class Finding(NamedTuple):
    """What the ranks conclude: the slowest of them, its compute, the `overlap` and the links' speed."""

    slowest: int
    computed: float
    overlap: float
    bandwidths: dict[str, float]

    def is_like(self, other: "Finding") -> bool:
        ratios = [
            speed * self.computed / (other.bandwidths[axis] * other.computed)
            if axis in other.bandwidths
            else 0
            for axis, speed in self.bandwidths.items()
        ]
        return all(1 / CHANGE < ratio < CHANGE for ratio in ratios)


def conclusion(steps: Sequence[PhaseTimes]) -> Finding | None:
    """What one step of each rank shows, if anything."""
    slowest = min(range(len(steps)), key=lambda rank: steps[rank].waited)
    own = steps[slowest]
    speeds = {axis: max(step.bandwidths.get(axis, 0) for step in steps) for axis in own.bandwidths}
    sending = sum(own.sent[axis] / speed for axis, speed in speeds.items())
    if min(own.waited, sending) < max(LEAST_SHARE * own.computed, LEAST_SECONDS):
        return None
    return Finding(slowest, own.computed, max(0, 1 - max(step.lost for step in steps) / sending), speeds)


@dataclass(eq=False)
class ProgramTimer:
    """Times the phases of one program. `search` gives the best schedule for it on a machine."""

    learner: "Learner"
    search: Callable[[Machine], Schedule]
    # The last forward and the last backward.
    last: dict[bool, Stopwatch] = field(default_factory=dict[bool, Stopwatch])

    def run(self, phase: Callable[[Any], Any], rt: Any, is_backward: bool) -> Any:
        learner = self.learner
        if not learner.is_learning:
            return phase(rt)
        is_known = self in learner.timed and len(self.last) == 2 and not learner.is_review_near
        if is_known or not rt.syncing or _is_capturing_graph(rt.device):
            return phase(rt)
        rt.stopwatch = stopwatch = Stopwatch(rt.device)
        try:
            result = phase(rt)
        finally:
            rt.stopwatch = None
        stopwatch.stop()
        self.last[is_backward], learner.timed[self] = stopwatch, None
        return result

    def on_backward_of_all(self) -> None:
        self.learner.count_backward()


def _is_capturing_graph(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Learner:
    """Has the `schedule` that a model's ranks have learned, if any. `device` gives a GPU's profile."""

    def __init__(self, group: Callable[[], RankGroup], elements: int, device: Callable[[], Hardware]) -> None:
        self._group, self._device = group, device
        self.schedule: Schedule | None = None
        self.is_learning, self.must_stay = elements >= LEAST_ELEMENTS, False
        self.timed: dict[ProgramTimer, None] = {}
        self._backwards = 0
        self._findings: list[Finding] = []

    @property
    def is_review_near(self) -> bool:
        return self._backwards + 1 in REVIEWS

    def count_backward(self) -> None:
        self._backwards += 1
        if self.is_learning and self._backwards in REVIEWS:
            self.is_learning = self._backwards < REVIEWS[-1]
            self._review(self._group())

    def _main_step(self, device: torch.device) -> tuple[ProgramTimer | None, PhaseTimes | None]:
        """The program that took the longest since the last review, with the times of its last step."""
        timed, self.timed = self.timed, {}
        if self.must_stay or torch.are_deterministic_algorithms_enabled() or _is_capturing_graph(device):
            return None, None
        steps = {t: _both(t.last[False].times(), t.last[True].times()) for t in timed if len(t.last) == 2}
        for timer in timed:
            timer.last.clear()
        return max(steps.items(), key=lambda item: item[1].computed + item[1].waited, default=(None, None))

    def _is_news(self, finding: Finding) -> bool:
        return not finding.is_like(self._findings[-1]) if self._findings else finding.overlap >= LEAST_OVERLAP

    def _review(self, group: RankGroup) -> None:
        timer, step = self._main_step(group.device)
        steps = group.gather(step, "compare the times of their steps")
        finding = None if None in steps else conclusion(steps)
        logger.debug("the ranks' steps %s show %s", steps, finding)
        if finding is None or not self._is_news(finding):
            return
        self._findings.append(finding)
        self.is_learning &= len(self._findings) < MOST_SEARCHES
        own = self._search(timer, finding, group.device) if timer and group.rank == finding.slowest else None
        found = group.gather(own, "choose a schedule")[finding.slowest]
        if found is not None and found != (self.schedule or Schedule()):
            logger.info("the links send %s bytes a second, which suits %s", finding.bandwidths, found)
            self.schedule = found

    def _search(self, timer: ProgramTimer, finding: Finding, device: torch.device) -> Schedule | None:
        hardware = self._device() if device.type == "cuda" else replace(CPU_CORE, overlap=finding.overlap)
        try:
            return timer.search(Machine(hardware, finding.bandwidths, finding.computed))
        except Exception:
            # The others are waiting, and the schedule that is running is right.
            logger.warning("no schedule was found, which is a bug in Shardwright", exc_info=True)
            return None
