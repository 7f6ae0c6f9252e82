"""Messages through the process group's store, for a rank that cannot know whether the others listen.

After the first call each rank compiles when it must, so the others may be in a collective already.
"""

import contextlib
import time
import zlib
from collections.abc import Sequence

import torch.distributed as dist

from ... import torch_internals as internals
from ...errors import CommunicationError, RankError

_LONGEST_PAUSE_SECONDS = 0.05


class RankStore:
    """The keys of the default store that belong to the mesh with these `ranks`."""

    def __init__(self, ranks: Sequence[int], timeout_seconds: float) -> None:
        self._store, self._timeout = internals.default_store(), timeout_seconds
        self._prefix = f"shardwright/{zlib.crc32(repr(ranks).encode()):x}"
        self._agreed: set[str] = set()

    def report_failure(self, failure: str) -> None:
        """Store the cause, for ranks whose collective will fail for want of this one. "" withdraws it."""
        text = failure and f"{time.time()} Rank {dist.get_rank()} {failure}"
        # The store may have gone with the rank that held it.
        with contextlib.suppress(RuntimeError):
            self._store.set(f"{self._prefix}/failure", text.encode(errors="replace"))

    def recent_failure(self) -> str:
        """A line for an error, if a rank has reported a failure recently enough to be its cause."""
        key = f"{self._prefix}/failure"
        with contextlib.suppress(RuntimeError):
            if self._store.check([key]) and (text := self._store.get(key).decode()):
                when, _, failure = text.partition(" ")
                if time.time() - float(when) < 2 * self._timeout:
                    return f"\n  {failure}"
        return ""

    def await_agreement(self, signature: str, ranks: Sequence[int], change: str) -> None:
        """Wait until the next of `ranks` has come to code with this signature too, now or at any time before.

        `change` says how this rank came to it.
        """
        if signature not in self._agreed:
            try:
                self._wait_for(signature, ranks, change)
            except RuntimeError as error:
                raise CommunicationError.of(
                    "asking the store for the other ranks' programs", error
                ) from error
            self._agreed.add(signature)

    def _wait_for(self, signature: str, ranks: Sequence[int], change: str) -> None:
        me, deadline, pause = dist.get_rank(), time.monotonic() + self._timeout, 0.001
        peer = ranks[(ranks.index(me) + 1) % len(ranks)]
        self._store.set(f"{self._prefix}/{signature}/{me}", "")
        theirs = [f"{self._prefix}/{signature}/{peer}"]
        if not self._store.check(theirs):
            problem = f"compiled a program that rank {peer} has not: {change}."
            self.report_failure(problem)
            while not self._store.check(theirs):
                if time.monotonic() > deadline:
                    raise RankError(
                        f"rank {me} {problem}\n  It waited {self._timeout:g} s. Make the change on all "
                        "ranks, or find out why that rank has stopped."
                    )
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            self.report_failure("")
