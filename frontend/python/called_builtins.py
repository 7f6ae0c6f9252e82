"""Shadows for builtin classes, in Python modules whose code only calls them."""

import dis
import operator
import sys
from collections.abc import Callable, Mapping
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch

from ..symbolic import Symbols
from .stand_ins import Shadow


class _Range(Shadow):
    """`range`. A loop over chunks of a symbolic size then fixes the number of chunks, and not the size."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols

    def __call__(self, *args: Any) -> range:
        if [*map(type, args)] == [int, torch.SymInt, int] and args[2] > 1:
            start, stop, step = args
            if not self._symbols.is_late_number(stop) and _is_iterated(sys._getframe(1)):
                return range(start, start + step * operator.index((stop - start + step - 1) // step), step)
        return range(*args)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, range)


def _is_iterated(frame: FrameType) -> bool:
    """Whether the result of the running call goes straight into a loop."""
    following = (x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti)
    return next(x.opname for x in following if x.opname != "CALL") == "GET_ITER"


def range_shadow(symbols: Symbols) -> dict[str, Shadow]:
    return {"range": _Range(symbols)} if symbols.env else {}


class CalledBuiltins:
    """Hides each builtin in a Python module for as long as the code that has started there only calls it."""

    def __init__(
        self, shadows: Mapping[str, Shadow], shadow: Callable[[dict[str, Any], str, Any], None]
    ) -> None:
        self._shadows, self._shadow = shadows, shadow
        self._needing_the_class: set[tuple[str, int]] = set()

    def enter(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for name, value in self._shadows.items():
            if name not in code.co_names or (name, id(namespace)) in self._needing_the_class:
                continue
            if not _only_calls(code, name):
                self._needing_the_class.add((name, id(namespace)))
                if namespace.get(name) is value:
                    del namespace[name]
            elif name not in namespace:
                self._shadow(namespace, name, value)


def _only_calls(code: CodeType, name: str) -> bool:
    # The lowest bit says that a call follows, which may be that of an attribute.
    return all(
        this.opname == "LOAD_GLOBAL"
        and (this.arg or 0) & 1
        and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        for this, following in pairwise(dis.get_instructions(code))
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME") and this.argval == name
    )
