"""Sorts the objects that a program can reach by how their state can be followed."""

import _thread
import datetime
import decimal
import functools
import logging
import os
import re
import types
import weakref
from functools import lru_cache
from typing import Any

import torch

from ... import torch_internals as internals
from ..origins import is_library

CACHED_FUNCTION: Any = type(functools.cache(int))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# These never change, or their changes do not reach a result.
_INERT = (re.Pattern, re.Match, decimal.Decimal, datetime.date, datetime.time, datetime.timedelta)
_INERT += (datetime.tzinfo, types.CodeType, types.GenericAlias, types.UnionType, type(NotImplemented))
_INERT += (_thread.LockType, _thread.RLock, torch.finfo, torch.iinfo, torch.qscheme, *internals.OPERATORS)
# These have state, and the calls that use it are watched.
_INERT += (logging.Logger, type(os.environ), torch.Generator)
_INERT_MODULES = re.compile(
    r"(typing|operator|_struct|struct|dataclasses|inspect|__future__|uuid|sympy|mpmath|triton|numpy\.dtypes"
    r"|torch\.(_\w+|library|distributed|fx|jit|nn\.attention|utils\._\w+|cuda\.streams))(\..*)?"
    r"|numpy(\._core\.getlimits)?|sys"
)
# Their objects keep all their state in attributes, and their methods touch nothing else.
_PLAIN_MODULES = re.compile(
    r"(argparse|collections|configparser|contextlib|enum|functools|json|logging|string|types|weakref"
    r"|_weakrefset|unittest\.mock|torch(?!\.utils\.(data|tensorboard)))(\..*)?"
)


@lru_cache(maxsize=4096)
def native_base(cls: type) -> type:
    """The nearest of a class and its bases that is not written in Python."""

    def is_native(base: type) -> bool:
        is_made_in_c = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        return is_made_in_c or base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE

    return next(filter(is_native, cls.__mro__))


def is_inert(value: object) -> bool:
    """Whether it is enough to know that it is still the same object."""
    cls = type(value)
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        owner = value.__self__
        is_constant = isinstance(owner, types.ModuleType | type | str | frozenset | None)
        return is_constant or type(owner).__name__.startswith(("PyCapsule", "pybind11")) or is_inert(owner)
    if cls is CACHED_FUNCTION:
        return is_library(getattr(value, "__module__", None))
    if cls is object or isinstance(value, _INERT):
        return True
    if native_base(cls) is cls and hasattr(cls, "__get__"):
        return not isinstance(value, staticmethod | classmethod | property)
    is_changing = any(hasattr(cls, name) for name in ("__next__", "__setitem__", "set"))
    return bool(_INERT_MODULES.fullmatch(str(cls.__module__))) and not is_changing


def keeps_state_in_attributes(value: object) -> bool:
    """Whether its attributes and slots hold all that it knows."""
    cls = type(value)
    if native_base(cls) is not object and not isinstance(value, BaseException):
        return False
    return not is_library(cls.__module__) or bool(_PLAIN_MODULES.fullmatch(cls.__module__))


def is_keyed_by_tensors(value: object) -> bool:
    """Whether it is a dict or a set in which a fake tensor would not find the real one's entry."""

    def is_tensor(key: object) -> bool:
        if isinstance(key, tuple):
            return any(map(is_tensor, key))
        return isinstance(key() if isinstance(key, weakref.ref) else key, torch.Tensor)

    keys = dict.keys(value) if isinstance(value, dict) else value if isinstance(value, set) else ()
    return any(type(key) is not str and is_tensor(key) for key in keys)


@lru_cache(maxsize=1024)
def method_codes(cls: type) -> frozenset[types.CodeType]:
    """The code of a class's methods and properties, and of what their decorators wrap."""
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    functions = [member.fget if isinstance(member, property) else member for member in members]
    codes, queue = set(), [function for function in functions if isinstance(function, types.FunctionType)]
    while queue:
        function = queue.pop()
        codes.add(function.__code__)
        queue += [inner for inner in [vars(function).get("__wrapped__")] if type(inner) is types.FunctionType]
    return frozenset(codes)
