"""What the dispatch of our DTensor subclasses shares: walking operands, and changing a tensor's class."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals


def mapped(change: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (
            [mapped(change, item) for item in value]
            if isinstance(value, list)
            else tuple(mapped(change, list(value)))
        )
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, value)
    return found


def as_class(cls: type[DTensor], tensor: Any) -> DTensor:
    return internals.new_dtensor(cls, internals.local_of(tensor), internals.spec_of(tensor))


plain = partial(as_class, DTensor)
