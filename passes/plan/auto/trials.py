"""Plans and lowers a function in one way after another, and predicts each result's time and peak."""

import gc
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias

from xdsl.ir import Block

from ....dialects.func import FuncOp
from ....dialects.ops import type_of
from ....dialects.program_info import ProgramInfo
from ....sharding.hardware import Hardware
from ...analysis.memory import largest_tensor, memory_of
from ...analysis.timing import timeline_of
from ...func_pass import FuncPass
from ...lower.bucket import DEFAULT_BUCKET_BYTES
from ...lower.regather import DEFAULT_KEEP_BYTES
from ...stages import Schedule, StageOptions
from ...trials import largest_keep, lowering_trials, trial
from ...tuning import Machine, saves, tuned_schedule
from ..choice import Layouts

Steps: TypeAlias = tuple[FuncPass, ...]


class Outcome(NamedTuple):
    seconds: float
    peak: int
    keep_bytes: int
    bucket_bytes: int | None
    # What the peak consists of.
    account: str
    # No schedule takes less.
    least_seconds: float


class Measure(Protocol):
    """Predicts a plan that is lowered with these sizes."""

    def __call__(self, keep_bytes: int, bucket_bytes: int | None, is_tuned: bool = False) -> Outcome: ...


class Trials:
    """Tries plans on a function, and leaves it as it was. Those that give one program share their results."""

    def __init__(self, func: FuncOp, options: StageOptions, hardware: Hardware) -> None:
        self.func, self.options, self.hardware = func, options, hardware
        self.size = len(func.block.ops)
        self._planned: dict[Steps, tuple[ProgramInfo, Block]] = {(): (func.info, func.block)}
        self._outcomes: dict[Hashable, dict[tuple[int, int | None, bool], Outcome]] = {}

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
                tuple([type_of(v).layout for v in values]),
            )
            known = self._outcomes.setdefault(program, {})
            with lowering_trials(func, self.options, "propagate") as lower:

                def measure(keep_bytes: int, bucket_bytes: int | None, is_tuned: bool = False) -> Outcome:
                    if (key := (keep_bytes, bucket_bytes, is_tuned)) not in known:
                        lower(keep_bytes, bucket_bytes, self._tuned if is_tuned else None)
                        known[key] = self._predicted(keep_bytes, bucket_bytes)
                    return known[key]

                yield measure

    def _tuned(self, options: StageOptions) -> Schedule:
        return tuned_schedule(self.func, options, Machine(self.hardware), memory=0)

    def _predicted(self, keep_bytes: int, bucket_bytes: int | None) -> Outcome:
        memory, timeline = memory_of(self.func), timeline_of(self.func, self.hardware)
        account = f"{memory}.\n  The largest tensor then is {largest_tensor(self.func, memory)}"
        return Outcome(
            timeline.seconds, memory.peak, keep_bytes, bucket_bytes, account, timeline.least_seconds
        )

    def outcome(self, steps: Steps, keep_bytes: int) -> Outcome:
        with self._measuring(steps) as measure:
            return measure(keep_bytes, self.options.bucket_bytes)

    def best(self, steps: Steps, memory: float, to_beat: float) -> Outcome:
        """The fastest lowering within `memory`, or else the smallest. Sizes that were asked for stay."""
        with self._measuring(steps) as measure:
            best = self._best_sizes(measure, memory, to_beat)
            may_gain = best.least_seconds < to_beat and saves(best.least_seconds, best.seconds)
            return (
                measure(best.keep_bytes, best.bucket_bytes, True)
                if may_gain and best.peak <= memory
                else best
            )

    def _best_sizes(self, measure: Measure, memory: float, to_beat: float) -> Outcome:
        usual, keep_bytes = self.options.bucket_bytes, self.options.keep_bytes
        seen = [measure(sys.maxsize if keep_bytes is None else keep_bytes, usual)]
        if seen[0].peak <= memory or seen[0].least_seconds >= to_beat:
            return seen[0]
        # Smaller buckets hold less in flight, and pay more latency.
        smaller = min(DEFAULT_BUCKET_BYTES, seen[0].peak // 64), 0
        for bucket_bytes in dict.fromkeys((usual, *smaller) if usual is None else (usual,)):

            def peak_with(keep: int, bucket_bytes: int | None = bucket_bytes) -> int:
                seen.append(measure(keep, bucket_bytes))
                return seen[-1].peak

            if peak_with(keep_bytes or 0) <= memory:
                if keep_bytes is None and largest_keep(memory, peak_with) < DEFAULT_KEEP_BYTES:
                    peak_with(DEFAULT_KEEP_BYTES)
                break
        return min(seen, key=lambda outcome: merit(outcome, memory))


def merit(outcome: Outcome, memory: float) -> tuple[float, ...]:
    """A key that sorts what fits by its time, and then the rest by its peak."""
    return (
        (0, outcome.seconds, outcome.peak) if outcome.peak <= memory else (1, outcome.peak, outcome.seconds)
    )
