"""Memory that a step holds for a while, and how it adds up."""

import itertools
from dataclasses import dataclass

from ...dialects.ops import Value
from ...sharding.costs import format_bytes

KINDS = ("parameters", "gradients", "optimizer state", "activations", "communication")
PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, COMMUNICATION = KINDS


@dataclass(slots=True, eq=False)
class Allocation:
    """Memory that is held from the op at position `first` through the one at `last`."""

    bytes: int
    kind: str
    first: int
    last: int
    value: Value


@dataclass(frozen=True)
class MemoryProfile:
    """A step's memory. `totals` has the bytes in use during each op, and then after the last.

    In a pipeline it is that of the fullest `rank`, during and after each of its runs of a task.
    """

    allocations: list[Allocation]
    totals: list[int]
    rank: int = 0

    @property
    def peak(self) -> int:
        return max(self.totals)

    @property
    def peak_position(self) -> int:
        return self.totals.index(self.peak)

    def at_peak(self) -> list[Allocation]:
        position = self.peak_position
        return [buffer for buffer in self.allocations if buffer.first <= position <= buffer.last]

    def by_kind(self) -> dict[str, int]:
        """What the peak consists of."""
        live = self.at_peak()
        return {kind: sum(buffer.bytes for buffer in live if buffer.kind == kind) for kind in KINDS}

    def curve(self, kind: str) -> list[int]:
        return totals_of([buffer for buffer in self.allocations if buffer.kind == kind], len(self.totals))

    def __str__(self) -> str:
        return ", ".join(f"{kind} {format_bytes(count)}" for kind, count in self.by_kind().items() if count)


def totals_of(buffers: list[Allocation], length: int) -> list[int]:
    changes = [0] * (length + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    return list(itertools.accumulate(changes[:-1]))
