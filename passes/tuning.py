"""Finds the `Schedule` that the timing model likes best, within a limit on memory.

It takes a function that has been through the stage "chunk-loss", and leaves it as it is.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, TypeAlias

from xdsl.ir import Block

from ..dialects.func import FuncOp
from ..dialects.ops import collective_of, types_of
from ..dialects.primitives.collectives import GRADIENT, PARAMETER
from ..sharding.hardware import Hardware
from . import progress
from .analysis.layers import layer_bytes
from .analysis.memory import memory_of
from .analysis.timing import Timeline, timeline_of
from .analysis.traffic import held_bytes
from .lower.bucket import DEFAULT_BUCKET_BYTES
from .lower.interleave import blocking_bytes
from .stages import Runner, Schedule, StageOptions
from .trials import trial

# Another schedule must save this share of a step, and this long, to be worth a compile.
LEAST_SHARE, LEAST_SECONDS = 0.03, 1e-3
# A single change must save this share, so that a tie leaves fewer and larger calls.
LEAST_STEP = 0.005
# What the host takes to issue an op. Halves double that, which only a device with work to spare hides.
HOST_SECONDS = 6e-6
SMALLEST_SCALE, LARGEST_SCALE, DEEPEST = 1 / 8, 4, 8


@dataclass(frozen=True)
class Machine:
    """What a step runs on. `bandwidths` by axis and its `compute_seconds` are given if they were measured."""

    hardware: Hardware
    bandwidths: Mapping[str, float] = field(default_factory=dict[str, float])
    compute_seconds: float | None = None


class Prediction(NamedTuple):
    timeline: Timeline
    seconds: float
    peak: int


# It proposes a neighbour of a schedule, given the bytes that this leaves spare.
Change: TypeAlias = Callable[[Schedule, float], Schedule]


def saves(seconds: float, than: float) -> bool:
    """Whether a step is so much faster than another as to be worth a compile."""
    return than - seconds > max(LEAST_SHARE * than, LEAST_SECONDS)


def _sizes(func: FuncOp, purpose: str) -> dict[str, int]:
    """By parameter, the bytes that the collectives of this purpose hold along the data axes."""
    sizes: dict[str, int] = {}
    for op in func.ops():
        if (step := collective_of(op)) and step.purpose == purpose:
            count = held_bytes(step, types_of(op.operands), func.info.costs)
            sizes[step.of[0]] = max(sizes.get(step.of[0], 0), count)
    return sizes


def _rescaled(schedule: Schedule, factor: float) -> Schedule:
    """The schedule with other buckets, and as many bytes in flight."""
    scale = schedule.bucket_scale * factor
    if not SMALLEST_SCALE <= scale <= LARGEST_SCALE:
        return schedule
    prefetch, reductions = (
        min(DEEPEST, max(1, int(n / factor))) for n in (schedule.prefetch, schedule.reductions)
    )
    return replace(schedule, bucket_scale=scale, prefetch=prefetch, reductions=reductions)


class _Tuner:
    def __init__(self, func: FuncOp, options: StageOptions, machine: Machine) -> None:
        self.func, self.options, self.bandwidths = func, options, machine.bandwidths
        Runner().run(func, options, "recompute", "recompute")
        self.hardware, self.block = machine.hardware, func.block
        self.parameters, self.gradients = _sizes(func, PARAMETER), _sizes(func, GRADIENT)
        self.blocking = max(blocking_bytes(func).values(), default=0)
        self.lowered = cache(self._lowered)
        self.predicted = cache(self._predicted)

    def _lowered(self, schedule: Schedule, fuse: bool) -> Block:
        func, options = self.func, replace(self.options, schedule=schedule, fuse=fuse)
        func.replace_body(self.block)
        Runner().run(func, options, "bucket")
        return func.block

    def _predicted(self, schedule: Schedule, fuse: bool, hardware: Hardware) -> Prediction:
        self.func.replace_body(self.lowered(schedule, fuse))
        timeline = timeline_of(self.func, hardware, self.bandwidths)
        seconds = max(timeline.seconds, HOST_SECONDS * len(timeline.ends))
        return Prediction(timeline, seconds, memory_of(self.func).peak)

    def scaled(self, fuse: bool, compute_seconds: float) -> Hardware:
        """The hardware on which the usual schedule computes for this long."""
        timeline = self.predicted(self.options.schedule, fuse, self.hardware).timeline
        return self.hardware.slowed(compute_seconds / timeline.compute_seconds)

    def like_fsdp2(self) -> Schedule:
        """A schedule that holds what FSDP2 does: the output layer, a layer in use, the next, and a copy."""
        if not (layer := layer_bytes(self.parameters)):
            return self.options.schedule
        scale = min(1, max(SMALLEST_SCALE, layer / DEFAULT_BUCKET_BYTES))
        return Schedule(scale, keep_bytes=layer + max(self.parameters.values()), prefetch=2)

    def changes(self) -> Iterator[Change]:
        if self.blocking:
            yield lambda s, _: replace(s, halved_bytes=max(1, self.blocking // 4))
        if self.parameters and self.options.keep_bytes is None:
            everything = sum(self.parameters.values())
            yield lambda s, _: replace(s, keep_bytes=sys.maxsize)
            # What backward needs first is there at the peak anyway.
            yield lambda s, _: replace(s, keep_bytes=max(s.keep_bytes, *self.parameters.values()) * 9 // 8)
            yield lambda s, spare: replace(s, keep_bytes=min(everything, int(s.keep_bytes + spare)))
        if self.gradients and not self.parameters and self.options.bucket_bytes is None:
            yield lambda s, _: replace(s, bucket_scale=SMALLEST_SCALE, reductions=3)
        if self.gradients:
            yield lambda s, _: replace(s, reductions=min(DEEPEST, 2 * s.reductions))
        if self.parameters:
            yield lambda s, _: replace(s, prefetch=min(DEEPEST, s.prefetch + 1))
        if self.options.bucket_bytes is None and (self.parameters or self.gradients):
            yield lambda s, _: _rescaled(s, 0.5)
            yield lambda s, _: _rescaled(s, 2)
        names = (a.name for a in self.func.info.arguments)
        if last := next(filter(None, map(self.gradients.get, names)), 0):
            yield lambda s, _: replace(
                s, late_bytes=min(2 * s.late_bytes or last, 4 * last), reductions=max(2, s.reductions)
            )

    def climb(self, schedule: Schedule, hardware: Hardware, limit: float) -> Schedule:
        """Make each change for as long as it pays."""
        best = self.predicted(schedule, False, hardware)
        for change in self.changes():
            while best.timeline.least_seconds < (1 - 2 * LEAST_STEP) * best.seconds:
                progress.note(f"trying schedule {self.lowered.cache_info().currsize}")
                other = self.predicted(changed := change(schedule, limit - best.peak), False, hardware)
                if other.peak > limit or other.seconds > (1 - LEAST_STEP) * best.seconds:
                    break
                schedule, best = changed, other
        return schedule

    def run(self, compute_seconds: float | None, memory: float | None) -> Schedule:
        usual, fuse, hardware = self.options.schedule, self.options.fuse, self.hardware
        if compute_seconds is None:
            # Fusing takes long, so the search goes without, on hardware that is faster by as much.
            rough = self.predicted(usual, False, hardware)
            if not saves(rough.timeline.least_seconds, rough.seconds):
                return usual
        else:
            hardware = self.scaled(fuse, compute_seconds)
        before = self.predicted(usual, fuse, hardware)
        if not saves(before.timeline.least_seconds, before.seconds):
            return usual
        unfused = self.scaled(False, before.timeline.compute_seconds)
        start = self.like_fsdp2() if memory is None else usual
        peak = self.predicted(start, False, unfused).peak
        found = self.climb(
            start, unfused, 1.02 * peak if memory is None else peak + max(0, memory - before.peak)
        )
        after = self.predicted(found, fuse, hardware)
        fits = memory is None or after.peak <= max(memory, before.peak)
        return found if fits and saves(after.seconds, before.seconds) else usual


def tuned_schedule(func: FuncOp, options: StageOptions, machine: Machine, memory: float | None) -> Schedule:
    """The fastest schedule that was found, if it is clearly faster than the usual one in `options`.

    Its peak is within `memory` or the usual one's. With None, it holds about as much as FSDP2 would.
    """
    if func.phases()[1] is None or func.info.pipelining or not any(map(collective_of, func.ops())):
        return options.schedule
    with trial(func):
        return _Tuner(func, options, machine).run(machine.compute_seconds, memory)
