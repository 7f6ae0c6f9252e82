"""Keeps a call's arguments until backward, which may have to trace the call again.

The caller may store the outputs in what it passed. Holding that would close a cycle through autograd's
graph, which Python cannot collect.
"""

import copy
import dataclasses
import weakref
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from ...runtime.tensors.dispatch import mapped


class _WeakArgument(weakref.ref[Any]):
    """An object that is no container, which is kept only while the caller keeps it."""


def _is_leaf(value: object) -> bool:
    return not isinstance(value, tuple) and type(value) not in (list, dict)


def _weakened(value: Any) -> Any:
    if isinstance(value, Tensor) or callable(value) or not hasattr(value, "__weakref__"):
        return value
    return copy.copy(value) if dataclasses.is_dataclass(value) else _WeakArgument(value)


def are_flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether they can be kept as they are."""
    return all(isinstance(x, Tensor | int | float | str | None) for x in (*args, *kwargs.values()))


def kept(arguments: Any, copies: Mapping[int, Tensor]) -> Any:
    """`copies` stand in, by id, for the tensors that forward writes to."""
    return mapped(lambda x: copies[id(x)] if id(x) in copies else _weakened(x), arguments, _is_leaf)


def kept_loosely(value: Any, inputs: Container[int]) -> Any:
    """As `kept`, for what may be an earlier call's output. Only tensors with ids in `inputs` are held."""

    def loosened(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item if id(item) in inputs else None
        return _WeakArgument(item) if hasattr(item, "__weakref__") and not callable(item) else item

    return mapped(loosened, value, _is_leaf)


def restored(arguments: Any) -> Any:
    """What `kept` was given, with None for each object that has gone."""
    return mapped(lambda x: x() if isinstance(x, _WeakArgument) else x, arguments, _is_leaf)
