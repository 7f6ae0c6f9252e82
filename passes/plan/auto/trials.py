"""Plans and lowers a function in one way after another, and predicts each result's time and peak."""

import gc
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from xdsl.ir import Block

from ....dialects.func import FuncOp
from ....dialects.ops import type_of
from ....dialects.program_info import ProgramInfo
from ....sharding.hardware import Hardware
from ...analysis.memory import largest_tensor, memory_of
from ...analysis.timing import timeline_of
from ...budget import Level, least_level, recomputing
from ...func_pass import FuncPass
from ...lower.bucket import DEFAULT_BUCKET_BYTES
from ...lower.recompute import segments_of
from ...lower.regather import DEFAULT_KEEP_BYTES
from ...stages import Schedule, StageOptions
from ...trials import largest_keep, lowering_trials, trial
from ...tuning import Machine, saves, tuned_schedule
from ..choice import Layouts

Steps: TypeAlias = tuple[FuncPass, ...]

# Smaller buckets are tried before recomputation if the peak is at most this many times the limit.
_BUCKETS_SAVE = 1.5


class Outcome(NamedTuple):
    seconds: float
    peak: int
    keep_bytes: int
    bucket_bytes: int | None
    # What the peak consists of.
    account: str
    # No schedule takes less.
    least_seconds: float
    level: Level


class Measure(Protocol):
    """Predicts a plan that is lowered with these sizes, and recomputes at this level."""

    def __call__(
        self, keep_bytes: int, bucket_bytes: int | None, level: Level = (), is_tuned: bool = False
    ) -> Outcome: ...


class Trials:
    """Tries plans on a function, and leaves it as it was. Those that give one program share their results."""

    def __init__(self, func: FuncOp, options: StageOptions, hardware: Hardware, recomputes: bool) -> None:
        self.func, self.options, self.hardware = func, options, hardware
        self.size = len(func.block.ops)
        self.segments = len(segments_of(func)) if recomputes and func.phases()[1] is not None else 0
        self._planned: dict[Steps, tuple[ProgramInfo, Block]] = {(): (func.info, func.block)}
        self._outcomes: dict[Hashable, dict[Hashable, Outcome]] = {}

    @contextmanager
    def _applied(self, steps: Steps) -> Iterator[None]:
        done = max(count for count in range(len(steps) + 1) if steps[:count] in self._planned)
        with trial(self.func):
            self.func.info, block = self._planned[steps[:done]]
            self.func.replace_body(block)
            for count in range(done, len(steps)):
                steps[count].run(self.func)
                self._planned[steps[: count + 1]] = self.func.info, self.func.block
            yield
        if not gc.isenabled():
            # IR is full of cycles. This frees what the trial made, and looks at nothing older.
            gc.collect(0)

    def layouts(self, steps: Steps) -> Layouts:
        """The layouts that a plan gives the parameters in use."""
        with self._applied(steps):
            in_use = self.func.info.in_use
            arguments = self.func.arguments
            return tuple(
                (a.name, in_use(type_of(value)).layout) for value, a in arguments if a.role == "param"
            )

    @contextmanager
    def _measuring(self, steps: Steps) -> Iterator[Measure]:
        func = self.func
        with self._applied(steps):
            values = (*func.block.args, *(value for op in func.block.ops for value in op.results))
            program = (
                func.info.resting_axes,
                func.info.fetching_axes,
                func.info.expert_axis,
                func.info.pipelining,
                func.mesh,
                tuple([type_of(v).layout for v in values]),
            )
            known = self._outcomes.setdefault(program, {})
            with lowering_trials(func, "propagate") as lower:

                def measure(
                    keep_bytes: int, bucket_bytes: int | None, level: Level = (), is_tuned: bool = False
                ) -> Outcome:
                    # A pipeline keeps all that it has gathered.
                    key = (func.info.pipelining is None and keep_bytes, bucket_bytes, level, is_tuned)
                    if key not in known:
                        options = replace(self.options, keep_bytes=keep_bytes, bucket_bytes=bucket_bytes)
                        lower(recomputing(options, level), self._tuned if is_tuned else None)
                        known[key] = self._predicted(keep_bytes, bucket_bytes, level)
                    return known[key]

                yield measure

    def _tuned(self, options: StageOptions) -> Schedule:
        return tuned_schedule(self.func, options, Machine(self.hardware), memory=0)

    def _predicted(self, keep_bytes: int, bucket_bytes: int | None, level: Level) -> Outcome:
        memory, timeline = memory_of(self.func), timeline_of(self.func, self.hardware)
        account = f"{memory}.\n  The largest tensor then is {largest_tensor(self.func, memory)}"
        return Outcome(
            timeline.seconds, memory.peak, keep_bytes, bucket_bytes, account, timeline.least_seconds, level
        )

    def outcome(self, steps: Steps, keep_bytes: int, recomputes: bool = False) -> Outcome:
        with self._measuring(steps) as measure:
            return measure(keep_bytes, self.options.bucket_bytes, (1, self.segments) if recomputes else ())

    def best(self, steps: Steps, memory: float, to_beat: float) -> Outcome:
        """The fastest lowering within `memory`, or else the smallest. Sizes that were asked for stay."""
        with self._measuring(steps) as measure:
            best = self._best_sizes(measure, memory, to_beat)
            may_gain = best.least_seconds < to_beat and saves(best.least_seconds, best.seconds)
            return (
                measure(best.keep_bytes, best.bucket_bytes, best.level, True)
                if may_gain and best.peak <= memory
                else best
            )

    def _best_sizes(self, measure: Measure, memory: float, to_beat: float) -> Outcome:
        usual, keep_bytes = self.options.bucket_bytes, self.options.keep_bytes
        seen = [measure(sys.maxsize if keep_bytes is None else keep_bytes, usual)]
        if seen[0].peak <= memory or seen[0].least_seconds >= to_beat:
            return seen[0]

        def peak_with(keep: int, bucket_bytes: int | None, level: Level = ()) -> int:
            seen.append(measure(keep, bucket_bytes, level))
            return seen[-1].peak

        # Smaller buckets hold less in flight, and pay more latency.
        smaller = min(DEFAULT_BUCKET_BYTES, seen[0].peak // 64), 0
        sizes, least = [*dict.fromkeys((usual, *smaller) if usual is None else (usual,))], keep_bytes or 0
        is_near = peak_with(least, usual) <= _BUCKETS_SAVE * memory or not self.segments
        fitting = ((size, ()) for size in sizes if is_near and peak_with(least, size) <= memory)
        if (choice := next(fitting, None)) is None and self.segments:
            level = least_level(self.segments, memory, partial(peak_with, least, usual))
            choice = next(((size, level) for size in sizes if peak_with(least, size, level) <= memory), None)
        if choice is not None and keep_bytes is None:
            most = largest_keep(memory, lambda keep: peak_with(keep, *choice))
            if most < DEFAULT_KEEP_BYTES:
                peak_with(DEFAULT_KEEP_BYTES, *choice)
        return min(seen, key=lambda outcome: merit(outcome, memory))


def merit(outcome: Outcome, memory: float) -> tuple[float, ...]:
    """A key that sorts what fits by its time, and then the rest by its peak."""
    return (
        (0, outcome.seconds, outcome.peak) if outcome.peak <= memory else (1, outcome.peak, outcome.seconds)
    )
