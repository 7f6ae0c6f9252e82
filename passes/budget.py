"""Fits a step into a memory budget, by recomputing values and by gathering parameters again.

Both searches take a function that has been through the stage "chunk-loss", and leave it as it is.
"""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from ..dialects.func import FuncOp
from ..errors import MemoryLimitError
from ..sharding.costs import format_bytes
from .analysis.allocations import MemoryProfile
from .analysis.memory import memory_of
from .lower.recompute import RecomputePass, segments_of
from .stages import StageOptions
from .trials import largest_keep, lowering_trials

logger = logging.getLogger("shardwright")

# `RecomputePass`'s group and layers, or nothing. A later one recomputes more.
Level: TypeAlias = tuple[int, ...]

# In a deep model, a search tells only about this many counts of layers apart. It bisects after a few guesses.
_LEVELS, _INTERPOLATIONS = 24, 3


def recomputing(options: StageOptions, level: Level) -> StageOptions:
    return replace(options, recompute=RecomputePass(*level) if level else None)


def least_level(segments: int, budget: float, peak_at: Callable[[Level], int]) -> Level:
    """The lowest level that fits, or else the one with the smallest peak."""
    peak_at = cache(peak_at)
    levels: list[Level] = [(), (1, 0)]
    for power in range(segments.bit_length()):
        levels.append((1 << power, segments))
        if any(peak_at(level) <= budget for level in levels):
            break
        if power > 1 and peak_at(levels[-1]) > peak_at(levels[-2]):
            break
    level = next((level for level in levels if peak_at(level) <= budget), None)
    if level is None or not (level and level[1]):
        return min(levels, key=peak_at) if level is None else level
    group, too_few, enough = level[0], 0, segments
    for turn in itertools.count():
        if enough - too_few <= 1 + segments // _LEVELS:
            break
        # Each layer saves about as much, until the peak lies elsewhere.
        high, low = peak_at((group, too_few) if too_few else (1, 0)), peak_at((group, enough))
        share = (high - budget) / (high - low) if turn < _INTERPOLATIONS else 0.5
        guess = too_few + math.ceil(share * (enough - too_few))
        guess = max(too_few + 1, min(guess, enough - 1 - segments // _LEVELS))
        too_few, enough = (too_few, guess) if peak_at((group, guess)) <= budget else (guess, enough)
    return group, enough


def least_recomputation(func: FuncOp, options: StageOptions, budget: float, must_fit: bool) -> Level:
    """The lowest level that fits. Gathering parameters again is cheaper, so that is counted first."""
    options, segments = (
        replace(options, keep_bytes=options.keep_bytes or 0, fuse=False),
        len(segments_of(func)),
    )
    with lowering_trials(func, "recompute") as lower:

        @cache
        def memory(level: Level) -> MemoryProfile:
            lower(recomputing(options, level))
            return memory_of(func)

        level = least_level(segments, budget, lambda level: memory(level).peak)
    if memory(level).peak > budget:
        problem = (
            f"a step needs {format_bytes(memory(level).peak)} a rank even with recomputation, and the "
            f"budget is {format_bytes(budget)}.\n  That is {memory(level)}.\n"
            "  Raise memory, shard over more ranks, or use a smaller batch."
        )
        if must_fit:
            raise MemoryLimitError(problem, memory(level).peak)
        logger.warning(problem)
    logger.info("recomputing as %s for a peak of %s", level or "written", format_bytes(memory(level).peak))
    return level


def keep_bytes_within(func: FuncOp, options: StageOptions, budget: float) -> int:
    """How many bytes of gathered parameters may stay for backward."""
    with lowering_trials(func, "recompute") as lower:

        def peak_with(keep_bytes: int) -> int:
            lower(replace(options, keep_bytes=keep_bytes))
            return memory_of(func).peak

        return largest_keep(budget, peak_with)
