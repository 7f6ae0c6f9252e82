"""Lowers a function on trial, to see what it would need, and puts it back as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from xdsl.ir import Block

from ..dialects.func import FuncOp
from ..dialects.program_info import ProgramInfo
from .lower.recompute import RecomputePass
from .stages import Runner, Schedule, StageOptions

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


class Lowering(Protocol):
    """Lowers a function with these options, and with the schedule that `tune` finds for them."""

    def __call__(
        self, options: StageOptions, tune: Callable[[StageOptions], Schedule] | None = None
    ) -> None: ...


@contextmanager
def lowering_trials(func: FuncOp, first: str) -> Iterator[Lowering]:
    """Give a function that lowers `func` from the stage `first`. Options may differ from "recompute" on."""
    before_recompute: list[tuple[ProgramInfo, Block]] = []
    before_buckets: dict[RecomputePass | None, tuple[ProgramInfo, Block]] = {}

    def lower(options: StageOptions, tune: Callable[[StageOptions], Schedule] | None = None) -> None:
        if not before_recompute:
            Runner().run(func, options, first, "chunk-loss")
            before_recompute.append((func.info, func.block))
        func.info, block = before_buckets.get(options.recompute, before_recompute[0])
        func.replace_body(block)
        if options.recompute not in before_buckets:
            Runner().run(func, options, "recompute", "cut-stages")
            before_buckets[options.recompute] = func.info, func.block
        options = replace(options, recompute=None)
        Runner().run(func, replace(options, schedule=tune(options)) if tune else options, "bucket")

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
