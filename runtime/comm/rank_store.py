"""A rank's last words, through the process group's store, for ranks whose collective fails for want of it."""

import contextlib
import json
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from ... import torch_internals as internals

_Answer = TypeVar("_Answer")
# A store whose host is frozen ignores its own timeout.
_PATIENCE_SECONDS = 5
# For ranks that time out together, to say whom they waited for.
_GRACE_SECONDS = 0.5
_AWAITED = "shardwright/awaited/{}"

_unanswered: list[threading.Thread] = []


def _asked(question: Callable[[], _Answer], default: _Answer) -> _Answer:
    """`question()`, or `default` if the store has died or stalled with the rank that held it."""
    answers = [default]

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            answers.append(question())

    if not any(thread.is_alive() for thread in _unanswered):
        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(_PATIENCE_SECONDS)
        _unanswered[:] = [thread]
    return answers[-1]


def forget_awaited() -> None:
    """The store may outlive a process group, and with it what `blamed_for` wrote."""
    internals.default_store().set(_AWAITED.format(dist.get_rank()), "")


def blamed_for(awaited: list[int]) -> list[int]:
    """The ranks to name after waiting in vain. One of `awaited` that gave up too passes the blame on."""
    store, own = internals.default_store(), dist.get_rank()

    def follow() -> list[int]:
        store.set(_AWAITED.format(own), json.dumps(awaited))
        time.sleep(_GRACE_SECONDS)
        seen, blamed, pending = set(), [], list(awaited)
        while pending:
            if (rank := pending.pop()) not in seen:
                seen.add(rank)
                if store.check([key := _AWAITED.format(rank)]) and (record := store.get(key)):
                    pending += json.loads(record)
                else:
                    blamed.append(rank)
        # If the others gave up on this rank, it came too late.
        return sorted(blamed) or ([own] if own in seen else awaited)

    return _asked(follow, awaited)


class RankStore:
    """The key of the default store that belongs to these `ranks`."""

    def __init__(self, ranks: Sequence[int], timeout: Callable[[], timedelta]) -> None:
        self._store, self._timeout = internals.default_store(), timeout
        self._key = f"shardwright/{zlib.crc32(repr(ranks).encode()):x}/failure"

    def report_failure(self, failure: str) -> None:
        text = f"{time.time()} Rank {dist.get_rank()} {failure}"
        _asked(lambda: self._store.set(self._key, text.encode(errors="replace")), None)

    def recent_failure(self) -> str:
        """A line for an error, if a rank has reported a failure recently enough to be its cause."""
        if record := _asked(lambda: self._store.check([self._key]) and self._store.get(self._key), False):
            when, _, failure = record.decode().partition(" ")
            if time.time() - float(when) < 2 * self._timeout().total_seconds():
                return f"\n  {failure}"
        return ""
