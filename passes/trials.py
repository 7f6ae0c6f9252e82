"""Lowers a function on trial, to see what it would need, and puts it back as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from xdsl.ir import Block

from ..dialects.func import FuncOp
from ..dialects.program_info import ProgramInfo
from .analysis.memory import memory_of
from .func_pass import FuncPass
from .lower.regather import RegatherPass
from .pipeline import LowerPass

_BISECTIONS = 3


@contextmanager
def trial(func: FuncOp) -> Iterator[None]:
    """Undoes the passes that run inside it. They build new bodies, so the old one is as it was."""
    info, block = func.info, func.block
    try:
        yield
    finally:
        func.info = info
        func.replace_body(block)


@contextmanager
def lowering_trials(func: FuncOp, lowering: LowerPass) -> Iterator[Callable[[LowerPass], None]]:
    """Gives a function that lowers `func` with other buckets and another `keep_bytes` on each call."""

    def passes(options: LowerPass) -> list[FuncPass]:
        return [rewrite for stage in options.stages().values() for rewrite in stage]

    shared = next(
        index for index, rewrite in enumerate(passes(lowering)) if isinstance(rewrite, RegatherPass)
    )

    @cache
    def partitioned() -> tuple[ProgramInfo, Block]:
        for rewrite in passes(lowering)[:shared]:
            rewrite.run(func)
        return func.info, func.block

    def lower(options: LowerPass) -> None:
        func.info, block = partitioned()
        func.replace_body(block)
        for rewrite in passes(options)[shared:]:
            rewrite.run(func)

    with trial(func):
        yield lower


def largest_keep(memory: float, peak_with: Callable[[int], int]) -> int:
    """The most `keep_bytes` that was seen to fit within `memory`, or 0."""
    if (most := peak_with(sys.maxsize)) <= memory:
        return sys.maxsize
    if (least := peak_with(0)) >= memory:
        return 0
    # What is kept adds at most its own size to the peak, and nothing while the peak lies elsewhere.
    fits, too_much, guess = 0, most, int(memory - least)
    for _ in range(_BISECTIONS):
        if (peak := peak_with(guess)) <= memory:
            fits, guess = guess, min(guess + int(memory - peak), (guess + too_much) // 2)
        else:
            too_much, guess = guess, max(guess - int(peak - memory), fits)
            guess = (fits + 3 * guess) // 4
        if guess - fits <= memory // 100:
            break
    return fits


def keep_bytes_within(memory: float, func: FuncOp, lowering: LowerPass) -> int:
    """How many bytes of gathered parameters may stay for backward in a planned function, left as it is."""
    with lowering_trials(func, lowering) as lower:

        def peak_with(keep_bytes: int) -> int:
            lower(replace(lowering, keep_bytes=keep_bytes))
            return memory_of(func).peak

        return largest_keep(memory, peak_with)
