"""Keeps a call's arguments until backward, which may have to trace the call again.

The caller may store the outputs in what it passed. Holding that would close a cycle through autograd's
graph, which Python cannot collect.
"""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...frontend.python.state import rebuilt_tuple


class _WeakArgument(weakref.ref[Any]):
    """An object that is no container, which is kept only while the caller keeps it."""


def _rebuilt(value: Any, convert: Any) -> Any:
    if isinstance(value, tuple):
        items = [_rebuilt(item, convert) for item in value]
        return value if all(a is b for a, b in zip(items, value)) else rebuilt_tuple(type(value), items)
    if type(value) is list:
        return [_rebuilt(item, convert) for item in value]
    if type(value) is dict:
        return {key: _rebuilt(item, convert) for key, item in value.items()}
    return convert(value)


def _weakened(value: Any) -> Any:
    if isinstance(value, Tensor) or callable(value) or not hasattr(value, "__weakref__"):
        return value
    return copy.copy(value) if dataclasses.is_dataclass(value) else _WeakArgument(value)


def are_flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether they can be kept as they are."""
    return all(isinstance(x, Tensor | int | float | str | None) for x in (*args, *kwargs.values()))


def kept(arguments: Any, copies: Mapping[int, Tensor]) -> Any:
    """`copies` stand in, by id, for the tensors that forward writes to."""
    return _rebuilt(arguments, lambda value: copies[id(value)] if id(value) in copies else _weakened(value))


def restored(arguments: Any) -> Any:
    """What `kept` was given, with None for each object that has gone."""
    return _rebuilt(arguments, lambda value: value() if isinstance(value, _WeakArgument) else value)
