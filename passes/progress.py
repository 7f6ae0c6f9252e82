"""Tells a person who waits for a long compile what it is doing. Short ones print nothing."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 5.0
# A terminal has one line that is rewritten. A log gets a new line now and then.
TERMINAL_SECONDS = 0.5
LOG_SECONDS = 10.0


class _Status(threading.local):
    """The activity of the compile on this thread."""

    activity: list[str] | None = None


_status = _Status()


def note(activity: str) -> None:
    if _status.activity is not None:
        _status.activity[0] = activity


def _show(activity: list[str], done: threading.Event) -> None:
    stream, start, pause, shown = sys.stderr, time.monotonic(), QUIET_SECONDS, False
    in_place = stream.isatty()
    while not done.wait(pause):
        line = f"shardwright: {activity[0]} ({time.monotonic() - start:.0f} s)"
        print(f"\r\x1b[K{line}" if in_place else f"{line}\n", end="", file=stream, flush=True)
        pause, shown = TERMINAL_SECONDS if in_place else LOG_SECONDS, True
    if shown and in_place:
        print("\r\x1b[K", end="", file=stream, flush=True)


@contextmanager
def shown() -> Iterator[None]:
    """Show the progress of the work inside. Of the ranks that a launcher started, only the first does."""
    if _status.activity is not None or os.environ.get("RANK", "0") != "0" or sys.stderr is None:
        yield
        return
    _status.activity, done = ["tracing"], threading.Event()
    thread = threading.Thread(target=_show, args=(_status.activity, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        _status.activity = None
        done.set()
        thread.join()
