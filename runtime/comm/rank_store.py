"""A rank's last words, through the process group's store, for ranks whose collective fails for want of it."""

import contextlib
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from ... import torch_internals as internals


class RankStore:
    """The key of the default store that belongs to these `ranks`."""

    def __init__(self, ranks: Sequence[int], timeout: Callable[[], timedelta]) -> None:
        self._store, self._timeout = internals.default_store(), timeout
        self._key = f"shardwright/{zlib.crc32(repr(ranks).encode()):x}/failure"

    def report_failure(self, failure: str) -> None:
        text = f"{time.time()} Rank {dist.get_rank()} {failure}"
        # The store may have gone with the rank that held it.
        with contextlib.suppress(RuntimeError):
            self._store.set(self._key, text.encode(errors="replace"))

    def recent_failure(self) -> str:
        """A line for an error, if a rank has reported a failure recently enough to be its cause."""
        with contextlib.suppress(RuntimeError):
            if self._store.check([self._key]):
                when, _, failure = self._store.get(self._key).decode().partition(" ")
                if time.time() - float(when) < 2 * self._timeout().total_seconds():
                    return f"\n  {failure}"
        return ""
