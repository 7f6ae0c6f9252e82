"""Keeps a changing float symbolic through the native calls that would read its value.

These are `math`'s functions, `float`, `torch.tensor`, and arithmetic that makes a float of a step counter.
"""

import contextlib
import math
import operator
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch

from ... import patches
from ..origins import acts_for_program
from .floats import Floats, VaryingFloat, is_varying, may_vary
from .stand_ins import Shadow

_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_METHODS = [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")]


def _call(floats: Floats, frame: FrameType, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__module__ != "math":
        if args and is_varying(args[0]):
            return VaryingFloat.__torch_function__(function, (), args, kwargs)
    elif not kwargs and any(
        is_varying(x) or (floats.is_counter(x) and acts_for_program(frame)) for x in args
    ):
        return floats.apply(function, *args)
    return function(*args, **kwargs)


def _on_integer(floats: Floats, frame: FrameType, name: str, method: Any, symbol: Any, *others: Any) -> Any:
    if len(others) == 1 and acts_for_program(frame):
        other, is_reflected = others[0], name[2:-2] not in _OPERATORS
        is_ratio = "truediv" in name and type(other) in (int, torch.SymInt)
        has_counter = floats.is_counter(symbol) or floats.is_counter(other)
        if is_varying(other) or (has_counter and (is_ratio or may_vary(other))):
            function = getattr(operator, name[2 + is_reflected : -2])
            return floats.apply(function, *((other, symbol) if is_reflected else (symbol, other)))
    return method(symbol, *others)


@contextlib.contextmanager
def redirecting_floats(floats: Floats) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if floats.are_expected:
            stack.enter_context(patches.redirected_floats(partial(_call, floats)))
            stack.enter_context(patches.redirected_symbols(_METHODS, partial(_on_integer, floats)))
        yield


def redirected_function(value: Any) -> Any:
    """What `math` now has in place of `value`, if that is one of its functions, and otherwise `value`."""
    is_of_math = type(value) is BuiltinFunctionType and value.__self__ is math
    return getattr(math, value.__name__) if is_of_math else value


class _Float(Shadow):
    """`float`, for code that only calls it. Another thread may also ask it for instances."""

    def __init__(self, floats: Floats) -> None:
        self._floats = floats

    def __call__(self, *args: Any) -> Any:
        if len(args) == 1 and (is_varying(args[0]) or self._floats.is_counter(args[0])):
            return self._floats.apply(float, *args)
        return float(*args)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, float)


def float_shadow(floats: Floats) -> dict[str, Shadow]:
    return {"float": _Float(floats)} if floats.are_expected else {}
