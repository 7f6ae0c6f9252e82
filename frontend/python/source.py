"""Python functions written at run time. Users' objects enter them as constants, never as text."""

import math
import re
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch

from ...sharding.sizes import chunk, chunk_start

_EXIT = ": return None"


class FunctionWriter:
    """Collects the lines and the constants of a Python function, and compiles it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._namespace: dict[str, Any] = {
            "torch": torch,
            "math": math,
            "chunk": chunk,
            "chunk_start": chunk_start,
        }
        self._constants: dict[int, str] = {}
        self._variables = 0

    def constant(self, value: object) -> str:
        if value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 1 << 64):
            return repr(value)
        if id(value) not in self._constants:
            self._constants[id(value)] = f"c{len(self._constants)}"
            self._namespace[self._constants[id(value)]] = value
        return self._constants[id(value)]

    def variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self._variables += 1
        self.lines.append(f"v{self._variables} = {expression}")
        return f"v{self._variables}"

    def build(self, name: str, parameters: str, lines: list[str]) -> Callable[..., Any]:
        text = f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
        exec(compile(text, f"<shardwright {name}>", "exec"), self._namespace)
        return self._namespace[name]


def inlined(lines: list[str]) -> list[str]:
    """The lines without the variables that only the condition after them reads, as most of a guard's are."""
    uses = Counter(re.findall(r"\bv\d+\b", "\n".join(lines)))
    kept: list[str] = []
    for line in lines:
        name, _, value = kept[-1].partition(" = ") if kept else ("", "", "")
        if uses[name] == 2 and line.startswith((f"if {name}:", f"if {name}.", f"if {name} is ")):
            kept[-1] = f"if ({value}){line.removeprefix(f'if {name}')}"
        else:
            kept.append(line)
    return kept


def joined_exits(lines: list[str]) -> list[str]:
    """The lines with each run of `if ...: return None` as one, which Python compiles in half the time."""
    joined: list[str] = []
    for are_exits, run in groupby(lines, lambda line: line.startswith("if ") and line.endswith(_EXIT)):
        row = list(run)
        joined += [f"if {' or '.join(line[3 : -len(_EXIT)] for line in row)}{_EXIT}"] if are_exits else row
    return joined


def tuple_text(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
