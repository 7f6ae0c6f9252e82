"""Python names and comments for generated code. What users named can only ever be text here."""

import builtins
import keyword
import os
import re
from collections import Counter
from functools import lru_cache

from ..dialects.attributes import Origin

_RESERVED = {
    *keyword.kwlist,
    *dir(builtins),
    *["torch", "aten", "ops", "rt", "device", "sizes", "args", "saved", "grads", "chunk", "chunk_start"],
    *["triton", "tl", "fn", "kernel", "stages", "pipeline", "given", "assumed"],
}


@lru_cache(maxsize=1 << 12)
def identifier(text: str) -> str:
    words = re.findall(r"[A-Za-z0-9]+", text)
    name = "_".join(words)[-48:].lstrip("_") or "value"
    return f"m{name}" if name[0].isdigit() else name


@lru_cache(maxsize=1 << 12)
def short_path(path: str) -> str:
    """The last part of a module's path, after its layer's number: "l3_q_proj"."""
    parts = path.split(".")
    layer = next((part for part in parts[:-1] if part.isdigit()), None)
    return f"l{layer}_{parts[-1]}" if layer else parts[-1]


def printable(text: str) -> str:
    return text.encode("unicode_escape").decode("ascii")


@lru_cache(maxsize=1 << 12)
def comment(origin: Origin) -> str:
    where = f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""
    text = " ".join(filter(None, [origin.module, where]))
    return f"  # {printable(text)}" if text else ""


class Namer:
    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = stem = identifier(wish)
        while name in self._taken or name in ("forward", "backward"):
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
