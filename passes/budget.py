"""Fits a step into a memory budget, by recomputing values and by gathering parameters again.

Both searches take a function that has been through the stage "chunk-loss", and leave it as it is.
"""

import bisect
import logging
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from ..dialects.func import FuncOp
from ..errors import ShardingError
from ..sharding.costs import format_bytes
from .analysis.allocations import MemoryProfile
from .analysis.memory import memory_of
from .lower.recompute import RecomputePass, segments_of
from .stages import StageOptions
from .trials import largest_keep, lowering_trials

logger = logging.getLogger("shardwright")

# `RecomputePass`'s group and layers, or nothing. A later one recomputes more.
Level: TypeAlias = tuple[int, ...]


def recomputing(options: StageOptions, level: Level) -> StageOptions:
    return replace(options, recompute=RecomputePass(*level) if level else None)


def least_recomputation(func: FuncOp, options: StageOptions, budget: float, must_fit: bool) -> Level:
    """The lowest level that fits. Gathering parameters again is cheaper, so that is counted first."""

    @cache
    def memory(level: Level) -> MemoryProfile:
        with lowering_trials(func, replace(recomputing(options, level), fuse=False), "recompute") as lower:
            lower(options.keep_bytes or 0, options.bucket_bytes)
            return memory_of(func)

    count = len(segments_of(func))
    levels: list[Level] = [(), (1, 0), *((1 << power, count) for power in range(count.bit_length()))]
    level = next((level for level in levels if memory(level).peak <= budget), None)
    if level is None:
        level = min(levels, key=lambda level: memory(level).peak)
        problem = (
            f"a step needs {format_bytes(memory(level).peak)} a rank even with recomputation, and the "
            f"budget is {format_bytes(budget)}.\n  That is {memory(level)}.\n"
            "  Raise memory, shard over more ranks, or use a smaller batch."
        )
        if must_fit:
            raise ShardingError(problem)
        logger.warning(problem)
    elif level and level[1]:
        group = level[0]
        level = group, bisect.bisect_left(range(count), True, key=lambda n: memory((group, n)).peak <= budget)
    logger.info("recomputing as %s for a peak of %s", level or "written", format_bytes(memory(level).peak))
    return level


def keep_bytes_within(func: FuncOp, options: StageOptions, budget: float) -> int:
    """How many bytes of gathered parameters may stay for backward."""
    with lowering_trials(func, options, "recompute") as lower:

        def peak_with(keep_bytes: int) -> int:
            lower(keep_bytes, options.bucket_bytes)
            return memory_of(func).peak

        return largest_keep(budget, peak_with)
