"""Decides how the walk treats an object: it is walked, compared by identity, or put behind a tripwire."""

import argparse
import array
import collections
import contextvars
import dataclasses
import functools
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..origins import is_library
from . import kinds
from .snapshots import slot_names

CODE = (nn.Module, type, types.ModuleType, staticmethod, classmethod, property)
_PLAIN = (type(None), bool, int, float, str)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_RECORDS += (torch.distributions.Distribution, threading.local)
_WALKED = (torch.Tensor, tuple, list, dict, set, collections.deque, types.MethodType, types.CellType)
_WALKED += (functools.partial, weakref.ref, bytearray, array.array, *_RECORDS)


class Transparent:
    """A wrapper that does nothing under capture but call what it wraps, which may be in `wrapped`.

    Otherwise it is the `forward` of the class of `module`.
    """

    wrapped: Any = None
    module: Any = None


def is_opaque(value: Any) -> bool:
    """Whether no guard can read its state."""
    if isinstance(value, _WALKED):
        return kinds.is_keyed_by_tensors(value)
    if _is_method_of_container(value):
        return is_opaque(value.__self__)
    if isinstance(value, (*CODE, types.FunctionType, contextvars.ContextVar)) or is_array(value):
        return False
    if type(value) is types.MappingProxyType:
        return not are_plain(value.values())
    is_followed = type(value) is kinds.CACHED_FUNCTION or isinstance(value, Transparent)
    return not (is_followed or kinds.is_inert(value) or kinds.keeps_state_in_attributes(value))


def is_compared_by_identity(value: object) -> bool:
    if isinstance(value, (*CODE, Transparent)):
        return True
    if isinstance(value, types.FunctionType):
        return "<locals>" not in value.__code__.co_qualname and value.__closure__ is None
    if isinstance(value, _WALKED) or is_array(value) or _is_method_of_container(value):
        return False
    return is_library(type(value).__module__) or not (hasattr(value, "__dict__") or slot_names(value))


def is_plain_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple | set | collections.deque) or dataclasses.is_dataclass(value)


def are_plain(values: Iterable[object]) -> bool:
    return all(type(value) in _PLAIN and value == value for value in values)


def _is_method_of_container(value: object) -> bool:
    return isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _WALKED)


def is_array(value: object) -> bool:
    return type(value).__name__ == "ndarray" or type(value) in (bytearray, array.array)
