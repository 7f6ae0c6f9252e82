"""Runs generated source, so that its lines show in tracebacks and profiles."""

import hashlib
import linecache
from typing import Any


def load_source(source: str) -> dict[str, Any]:
    """The namespace that `source` defines."""
    name = f"<shardwright {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "shardwright.generated"}
    exec(compile(source, name, "exec"), namespace)
    return namespace
