"""Lowers a function on trial, to see what it would need, and puts it back as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Protocol

from xdsl.ir import Block

from ..dialects.func import FuncOp
from ..dialects.program_info import ProgramInfo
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
    """Lowers a function with these sizes, and with the schedule that `tune` finds for them."""

    def __call__(
        self,
        keep_bytes: int,
        bucket_bytes: int | None,
        tune: Callable[[StageOptions], Schedule] | None = None,
    ) -> None: ...


@contextmanager
def lowering_trials(func: FuncOp, options: StageOptions, first: str) -> Iterator[Lowering]:
    """Give a function that lowers `func` from the stage `first` on."""

    @cache
    def before_buckets() -> tuple[ProgramInfo, Block]:
        Runner().run(func, options, first, "cut-stages")
        return func.info, func.block

    def lower(
        keep_bytes: int, bucket_bytes: int | None, tune: Callable[[StageOptions], Schedule] | None = None
    ) -> None:
        func.info, block = before_buckets()
        func.replace_body(block)
        sized = replace(options, keep_bytes=keep_bytes, bucket_bytes=bucket_bytes, recompute=None)
        Runner().run(func, replace(sized, schedule=tune(sized)) if tune else sized, "bucket")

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
