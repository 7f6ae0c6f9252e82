"""Capture's errors, each with the user's line."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..dialects.attributes import Origin
from ..errors import CaptureError


class EagerError(CaptureError, RuntimeError):
    """An op's refusal of its operands, as eager would raise it."""


class EagerIndexError(EagerError, IndexError):
    """An `EagerError` for an index that is out of range."""


def located(cause: str, origin: Origin, remedy: str = "") -> str:
    source = linecache.getline(origin.file, origin.line).strip() if origin.file else ""
    lines = [cause, f"At {origin}" + (f": {source}" if source else "") if origin != Origin() else "", remedy]
    return "\n  ".join(filter(None, lines))


class UntraceableError(CaptureError):
    """Code that eager can run and a graph cannot hold.

    `applies` tells, from a call's `args` and `kwargs`, whether it is like the one that was refused.
    """

    def __init__(self, cause: str, origin: Origin, remedy: str) -> None:
        super().__init__(located(cause, origin, remedy))
        self.cause, self.origin, self.remedy = cause, origin, remedy
        self.applies: Callable[[tuple[Any, ...], dict[str, Any]], object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return UntraceableError, (self.cause, self.origin, self.remedy)


class NeedsSymbols(UntraceableError):
    """Ends a capture so that it starts again: with a means to keep a value symbolic, or without reuse."""


_recorded: ContextVar[list[UntraceableError] | None] = ContextVar("refusals", default=None)


@contextmanager
def recording_refusals() -> Iterator[list[UntraceableError]]:
    """Collect the refusals that the block makes, since the program's own `except` may swallow them."""
    refusals: list[UntraceableError] = []
    token = _recorded.set(refusals)
    try:
        yield refusals
    finally:
        _recorded.reset(token)


def refusal_count() -> int:
    return len(_recorded.get() or ())


def refusal(
    cause: str, origin: Origin, remedy: str, kind: type[UntraceableError] = UntraceableError
) -> UntraceableError:
    """The error for untraceable code. Making it refuses the capture, whether or not it is raised."""
    error = kind(cause, origin, remedy)
    if (refusals := _recorded.get()) is not None:
        refusals.append(error)
    return error


def value_dependence(origin: Origin) -> UntraceableError:
    return refusal(
        "Python reads a tensor's value, for control flow or as a number, that is not known before the step.",
        origin,
        "Use torch.where or a mask, or move this line out of the compiled module.",
    )
