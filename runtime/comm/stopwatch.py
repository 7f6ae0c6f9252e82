"""Times one forward or backward and its collectives, to learn how fast the links are. It sends nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...sharding.costs import sent_bytes
from .collectives import Finish

# Fewer bytes than these show only a link's latency.
LEAST_BYTES = 128 << 10
# A stretch of more collectives than these tells nothing new.
_LONGEST_STRETCH = 16


class Transfer(NamedTuple):
    """A collective's bytes, and when it started, was first waited for, and was known to be done."""

    sent: float
    start: Any
    wait: Any
    end: Any


class PhaseTimes(NamedTuple):
    """What was measured of a phase, in seconds.

    It `computed`, and `waited` for collectives. Its thread `lost` some time, by moving their bytes or to
    other threads. By axis, it `sent` so many bytes, and the link has at least these `bandwidths`.
    """

    computed: float
    waited: float
    lost: float
    sent: dict[str, float]
    bandwidths: dict[str, float]


def least_bandwidth(transfers: Sequence[Transfer]) -> float:
    """The best rate over any stretch of collectives, which a late rank or a late wait can only lower."""
    best, ordered = 0.0, sorted(transfers, key=lambda transfer: transfer.start)
    # A short stretch may be a burst that the link lets through.
    least = max(LEAST_BYTES, *(transfer.sent / 2 for transfer in transfers))
    for index, first in enumerate(ordered):
        sent, end = 0.0, first.end
        for transfer in ordered[index : index + _LONGEST_STRETCH]:
            sent, end = sent + transfer.sent, max(end, transfer.end)
            if sent >= least and end > first.start:
                best = max(best, sent / (end - first.start))
    return best


class Stopwatch:
    """It runs from when it is made. On a GPU it records events, and only `times` waits for them."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._transfers: dict[str, list[Transfer]] = defaultdict(list)
        self._cpu: Counter[str] = Counter()
        self._cpu["thread"] -= time.thread_time_ns()
        self._start = self._end = self.now()

    def now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream())
        return event

    def timed(
        self, finish: Finish, start: Any, kind: str, axis: str, ways: int, given: Sequence[Tensor]
    ) -> Finish:
        """`finish`, for a collective that was given these tensors at the time `start`."""
        before = sum(tensor.nbytes for tensor in given)

        def wait() -> list[Tensor]:
            began, process, thread = self.now(), time.process_time_ns(), time.thread_time_ns()
            results = finish()
            self._cpu["waiting"] += time.process_time_ns() - process
            self._cpu["thread"] -= time.thread_time_ns() - thread
            sent = sent_bytes(kind, before, sum(tensor.nbytes for tensor in results), ways)
            self._transfers[axis].append(Transfer(sent, start, began, self.now()))
            return results

        return wait

    def stop(self) -> None:
        self._end = self.now()
        self._cpu["thread"] += time.thread_time_ns()

    def _seconds(self, moment: Any) -> float:
        return self._start.elapsed_time(moment) / 1e3 if self._on_gpu else moment - self._start

    def times(self) -> PhaseTimes:
        if self._on_gpu:
            self._end.synchronize()
        by_axis = {
            axis: [Transfer(sent, *map(self._seconds, moments)) for sent, *moments in transfers]
            for axis, transfers in self._transfers.items()
        }
        waited = sum(transfer.end - transfer.wait for transfers in by_axis.values() for transfer in transfers)
        busy = self._seconds(self._end) - waited
        computed = busy if self._on_gpu else self._cpu["thread"] / 1e9
        lost = 0 if self._on_gpu else max(0, busy - computed) + self._cpu["waiting"] / 1e9
        sent = {axis: sum(transfer.sent for transfer in transfers) for axis, transfers in by_axis.items()}
        return PhaseTimes(
            computed, waited, lost, sent, {axis: least_bandwidth(x) for axis, x in by_axis.items()}
        )
