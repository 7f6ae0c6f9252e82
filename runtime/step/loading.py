"""Runs generated source, so that its lines show in tracebacks and profiles."""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

from ... import patches

_loads = itertools.count()


class _Lifetime:
    """An object in a namespace, which lives as long as any function that was defined there."""


def load_source(source: str) -> dict[str, Any]:
    """The namespace that `source` defines."""
    name = f"<shardwright {hashlib.sha256(source.encode()).hexdigest()[:12]}.{next(_loads)}>"
    namespace: dict[str, Any] = {"__name__": "shardwright.generated", "__lifetime__": _Lifetime()}
    namespace["__source__"] = source
    patches.register_source(name, source, namespace["__lifetime__"])
    exec(compile(source, name, "exec"), namespace)
    return namespace


def source_of(function: Callable[..., Any]) -> str:
    """The source in which a generated function was defined."""
    return function.__globals__["__source__"]
