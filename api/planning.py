"""Turns a plan into the passes that apply it, and settles what it leaves to the compiler."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace

from ..dialects.func import FuncOp
from ..passes.func_pass import FuncPass
from ..passes.lower.memory import keep_bytes_within
from ..passes.pipeline import LowerPass
from .decisions import Decisions
from .plans import FSDP
from .settings import Settings

logger = logging.getLogger("shardwright")


def plan_passes(
    settings: Settings, decisions: Decisions, lowering: Callable[[], LowerPass]
) -> list[FuncPass]:
    """`lowering` says how the planned function will be lowered, but for the memory that it may use."""
    return [entry.as_pass(settings.batch) for entry in settings.plan]


def within_memory(lowering: LowerPass, func: FuncOp, settings: Settings, decisions: Decisions) -> LowerPass:
    """With as many gathered parameters kept for backward as the plan asks for, or has room for."""
    for entry in settings.plan:
        if isinstance(entry, FSDP) and entry.keep_gathered is not None:
            return replace(lowering, keep_bytes=sys.maxsize if entry.keep_gathered else 0)
        if isinstance(entry, FSDP) and (memory := entry.memory) is not None and func.phases()[1] is not None:
            keep_bytes = decisions.least("keep_bytes", lambda: keep_bytes_within(memory, func, lowering))
            return replace(lowering, keep_bytes=keep_bytes)
    return lowering
