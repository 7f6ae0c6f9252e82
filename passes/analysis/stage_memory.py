"""The memory of a pipeline's ranks: that of each task, laid out by the order in which a rank runs them."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.ir import BlockArgument

from ...dialects.analysis.tasks import Tasks
from ...dialects.func import FuncOp
from ...dialects.ops import Value
from ...dialects.program_info import Pipelining
from .allocations import Allocation, MemoryProfile, totals_of


class _Lifetime(NamedTuple):
    """The tasks that make and last read some memory, and whether it is held at the peak of each."""

    maker: int
    reader: int
    at_makers_peak: bool
    at_readers_peak: bool
    is_repeated: bool
    kind: str


def _lifetimes(
    tasks: Tasks, allocations: Sequence[Allocation], end: int
) -> dict[_Lifetime, tuple[int, Value]]:
    """The bytes of each lifetime, and their largest value. The reader of what stays is past the last."""
    starts = [*(task.position - 1 for task in tasks.bodies), end]
    ends = [(bisect.bisect(starts, x.first) - 1, bisect.bisect(starts, x.last) - 1) for x in allocations]
    # What a task that repeats shares with its other runs is there in all of them, and so decides no peak.
    lasts = [
        x.last
        if reader == len(tasks.bodies) or tasks.bodies[reader].repeats == tasks.is_repeated(x.value)
        else starts[reader + 1] - 1
        for x, (_, reader) in zip(allocations, ends)
    ]
    firsts = [
        x.first if tasks.bodies[maker].repeats == tasks.is_repeated(x.value) else starts[maker]
        for x, (maker, _) in zip(allocations, ends)
    ]
    spread = [
        Allocation(x.bytes, x.kind, first, last, x.value)
        for x, first, last in zip(allocations, firsts, lasts)
    ]
    totals = totals_of(spread, end + 1)
    peaks = [
        max(range(start, stop), key=totals.__getitem__) for start, stop in zip(starts, [*starts[1:], end + 1])
    ]
    sizes, largest = Counter[_Lifetime](), dict[_Lifetime, Allocation]()
    for x, (maker, reader) in zip(spread, ends):
        at_peaks = x.first <= peaks[maker], peaks[reader] <= x.last
        if maker != reader or all(at_peaks):
            lifetime = _Lifetime(maker, reader, *at_peaks, tasks.is_repeated(x.value), x.kind)
            sizes[lifetime] += x.bytes
            largest[lifetime] = max(largest.get(lifetime, x), x, key=lambda item: item.bytes)
    return {lifetime: (count, largest[lifetime].value) for lifetime, count in sizes.items()}


def pipeline_memory(func: FuncOp, allocations: Sequence[Allocation]) -> MemoryProfile:
    """That of the fullest rank, given the `allocations` of the tasks one after another in the block."""
    tasks, arguments = func.tasks(), func.info.arguments
    resting = [x for x in allocations if isinstance(x.value, BlockArgument) and not x.first]
    made = [x for x in allocations if x.first or not isinstance(x.value, BlockArgument)]
    lifetimes, profiles = _lifetimes(tasks, made, len(func.block.ops)), []
    for rank, order in enumerate(cast(Pipelining, func.info.pipelining).orders):
        runs, steps = defaultdict[int, list[int]](list), [x for x in " ".join(order).split() if x.isdigit()]
        for index, step in enumerate(steps):
            runs[int(step)].append(2 * index)
        end = 2 * len(steps)
        held = [
            Allocation(x.bytes, x.kind, 0, end, x.value)
            for x in resting
            if arguments[cast(BlockArgument, x.value).index].home in (None, rank)
        ]
        for lifetime, (count, value) in lifetimes.items():
            made_at = runs[lifetime.maker][: None if lifetime.is_repeated else 1]
            read_at = (
                [end]
                if lifetime.reader == len(tasks.bodies)
                else runs[lifetime.reader] or runs[lifetime.maker]
            )
            for turn, first in enumerate(made_at):
                last = read_at[turn if lifetime.is_repeated and len(read_at) == len(made_at) else -1]
                first, last = first + (not lifetime.at_makers_peak), last - (not lifetime.at_readers_peak)
                held += [Allocation(count, lifetime.kind, first, last, value)] if first <= last else []
        profiles.append(MemoryProfile(held, totals_of(held, end + 1), rank))
    return max(profiles, key=lambda profile: profile.peak)
