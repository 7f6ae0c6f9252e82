"""Makes a symbolic size act as the number that it stands for, wherever the program could tell them apart."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ..origins import acts_for_program
from .bytecode import code_info
from .floats import VaryingFloat

PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
SYMBOLIC = tuple(PLAIN_TYPES)
PLAIN_TYPES[VaryingFloat] = float
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_AS_TEXT = ("__repr__", "__str__", "__format__")
_AS_PLAIN = (*_AS_TEXT, "__hash__")
NUMBER_METHODS = (*_COMPARISONS, *_AS_PLAIN, "__getattribute__", "__reduce_ex__")


def plain_number(symbol: Any) -> Any:
    """Its value in this call. The program then holds only for that value."""
    return PLAIN_TYPES[type(symbol)](symbol)


def expects_unhashable(frame: FrameType) -> bool:
    """Whether the code goes around its cache for a key that has no hash, and so needs no fixed size."""
    return "TypeError" in frame.f_code.co_names


def call_as_number(frame: FrameType, name: str, method: Callable[..., Any], symbol: Any, *args: Any) -> Any:
    """The answer of a symbol's special method, which `frame` has called."""
    if not acts_for_program(frame) or (name == "__hash__" and expects_unhashable(frame)):
        return method(symbol, *args)
    # An assertion's message is made on each call, and must not cost a program for each size.
    if name in _AS_TEXT and frame.f_lasti in code_info(frame.f_code).assertion_offsets:
        return method(symbol, *args)
    plain_type = PLAIN_TYPES[type(symbol)]
    if name in _AS_PLAIN:
        return getattr(plain_number(symbol), name)(*args)
    if name == "__reduce_ex__":
        return plain_type, (plain_number(symbol),)
    if name in _COMPARISONS:
        # A symbolic truth value would fail `is True`.
        result = method(symbol, *args)
        return bool(result) if type(result) is torch.SymBool else result
    if args[0] == "__class__":
        # `isinstance` and `match` ask this, so they need no fixed value.
        return plain_type
    if hasattr(plain_type, args[0]) and not hasattr(type(symbol), args[0]):
        return getattr(plain_number(symbol), args[0])
    return method(symbol, *args)
