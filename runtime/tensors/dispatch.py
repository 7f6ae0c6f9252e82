"""What the dispatch of our DTensor subclasses shares: walking operands, and changing a tensor's class."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def mapped(change: Any, value: Any, is_leaf: Callable[[Any], bool] = _is_tensor) -> Any:
    """`value` with `change` applied to the leaves in its lists, tuples and dicts."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, list):
        return [mapped(change, item, is_leaf) for item in value]
    if isinstance(value, tuple):
        items = [mapped(change, item, is_leaf) for item in value]
        return value if all(map(operator.is_, items, value)) else internals.rebuilt_tuple(type(value), items)
    if isinstance(value, dict):
        return {key: mapped(change, item, is_leaf) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, value)
    return found


def as_class(cls: type[DTensor], tensor: Any) -> DTensor:
    return internals.new_dtensor(cls, internals.local_of(tensor), internals.spec_of(tensor))


plain = partial(as_class, DTensor)
