"""What the dispatch of our DTensor subclasses shares: walking operands, and changing a tensor's class."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals


def mapped(change: Any, value: Any, kind: Any = Tensor) -> Any:
    """`value` with `change` applied to each item of this `kind` in its lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        items = [mapped(change, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(change, item, kind) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def as_class(cls: type[DTensor], tensor: Any) -> DTensor:
    return internals.new_dtensor(cls, internals.local_of(tensor), internals.spec_of(tensor))


plain = partial(as_class, DTensor)
