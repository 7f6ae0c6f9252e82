"""Finds the least recomputation with which a step fits in a memory budget."""

import bisect
import logging
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from ..dialects.func import FuncOp
from ..errors import ShardingError
from ..passes.analysis.memory import Memory, memory_of
from ..passes.func_pass import FuncPass
from ..passes.lower.recompute import RecomputePass, layers_of
from ..passes.pipeline import LowerPass
from ..passes.trials import lowering_trials, trial
from ..sharding.costs import format_bytes
from .plans import FSDP
from .ranks.decisions import Decisions
from .settings import Settings

logger = logging.getLogger("shardwright")

# `RecomputePass`'s group and layers, or nothing. A later one recomputes more.
Level: TypeAlias = tuple[int, ...]
_LEVEL = "recomputation"


def _budget(settings: Settings) -> float | None:
    limits = [settings.memory, *(entry.memory for entry in settings.plan if isinstance(entry, FSDP))]
    return min((limit for limit in limits if limit is not None), default=None)


def _gathers_beside_other_batches(settings: Settings) -> bool:
    return not set(settings.info.local_axes).isdisjoint(settings.info.axes("fsdp"))


def needs_agreement(settings: Settings, decisions: Decisions) -> bool:
    """Recomputing changes FSDP's gathers, so ranks with their own batches settle it once, together."""
    is_open = _budget(settings) is not None and _LEVEL not in decisions.made
    return is_open and _gathers_beside_other_batches(settings)


def _least_level(func: FuncOp, lowering: LowerPass, budget: float, must_fit: bool) -> Level:
    @cache
    def memory(level: Level) -> Memory:
        with trial(func):
            if level:
                RecomputePass(*level).run(func)
            with lowering_trials(func, lowering) as lower:
                lower(lowering)
                return memory_of(func)

    count = len(layers_of(list(func.ops())[: len(func.phases()[0])]))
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


def recompute_passes(
    func: FuncOp, lowering: LowerPass, settings: Settings, decisions: Decisions
) -> list[FuncPass]:
    """For a partitioned function. Gathering parameters again is cheaper, so that is counted first."""
    if (budget := _budget(settings)) is None or func.phases()[1] is None:
        return []
    keeps = any(isinstance(entry, FSDP) and entry.keep_gathered for entry in settings.plan)
    frugal = replace(lowering, keep_bytes=1 << 62 if keeps else 0, fuse=False)

    def search() -> Level:
        return _least_level(func, frugal, budget, must_fit=settings.memory is not None)

    if _gathers_beside_other_batches(settings):
        level = decisions.least(_LEVEL, search, key=lambda level: [-n for n in level] or [0])
    else:
        level = search()
    return [RecomputePass(*level)] if level else []
