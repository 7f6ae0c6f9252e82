"""Runs generated source, so that its lines show in tracebacks and profiles."""

import hashlib
import itertools
import linecache
import weakref
from typing import Any

_loads = itertools.count()


class _Lifetime:
    """Lives in a namespace, for as long as any function that was defined there."""


def load_source(source: str) -> dict[str, Any]:
    """The namespace that `source` defines."""
    name = f"<shardwright {hashlib.sha256(source.encode()).hexdigest()[:12]}.{next(_loads)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "shardwright.generated", "__lifetime__": _Lifetime()}
    weakref.finalize(namespace["__lifetime__"], linecache.cache.pop, name, None)
    exec(compile(source, name, "exec"), namespace)
    return namespace
