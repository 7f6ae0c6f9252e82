"""Capture's errors, each with the user's line."""

import linecache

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


def refusal(cause: str, origin: Origin, remedy: str) -> CaptureError:
    return CaptureError(located(cause, origin, remedy))


def value_dependence(origin: Origin) -> CaptureError:
    return refusal(
        "Python reads a tensor's value, for control flow or as a number, and a compiled step cannot.",
        origin,
        "Use torch.where or a mask, or move this line out of the compiled module.",
    )
