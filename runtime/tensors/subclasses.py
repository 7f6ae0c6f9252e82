"""Two DTensor subclasses for values in ordinary layouts, and what their dispatch shares with `piecewise`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from .dtensors import layout_of, type_with, whole_of, wrapper

aten: Any = torch.ops.aten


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


def as_class(cls: type[DTensor], tensor: Any) -> DTensor:
    return internals.new_dtensor(cls, internals.local_of(tensor), internals.spec_of(tensor))


plain = partial(as_class, DTensor)


class Excerpt(DTensor):
    """What a view of a piecewise tensor gives. It is a copy, so a write to it would be lost."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.schema(func).is_mutable and isinstance(kwargs.get("out", args[0]), Excerpt):
            raise UnsupportedError(
                "cannot write through a view of a parameter that is split by heads or by fused parts.\n"
                "  Change its full_tensor(), and copy_ that back."
            )
        plain_args, plain_kwargs = mapped(lambda x: plain(x) if type(x) is cls else x, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return mapped(partial(as_class, cls), result) if func.is_view else result


def beside_plain_tensors(func: Any, args: Any, kwargs: Any, mesh: Any) -> Any:
    """DTensor's own dispatch, for which a plain operand counts as one that all ranks share."""

    def shared(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, DTensor) else wrapper(type_with(tensor), mesh)(tensor)

    return func(*mapped(shared, args), **mapped(shared, kwargs))


def mesh_in(args: Any, kwargs: Any) -> Any:
    found: list[Tensor] = []
    mapped(found.append, (args, kwargs))
    return next(tensor.device_mesh for tensor in found if isinstance(tensor, DTensor))


def selects_locally(func: Any, args: Any) -> Tensor | None:
    """Beam search reorders a cache's rows, for which no rank needs another's heads."""
    if func is not aten.index_select.default or not isinstance(args[0], DTensor) or not args[0].dim():
        return None
    tensor, dim = type_with(args[0], layout_of(args[0]) or ()), args[1] % args[0].dim()
    if tensor.axes_of(dim):
        return None
    local = func(internals.local_of(args[0]), dim, whole_of(args[2]))
    shape = (*tensor.shape[:dim], local.shape[dim], *tensor.shape[dim + 1 :])
    return wrapper(tensor._replace(shape=shape), args[0].device_mesh, HeldDTensor)(local)


class HeldDTensor(DTensor):
    """A split tensor in an object such as a KV cache, whose own code mixes it with plain tensors."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (selected := selects_locally(func, args)) is not None:
            return selected
        usual_args, usual_kwargs = mapped(lambda x: plain(x) if type(x) is cls else x, (args, kwargs or {}))
        result = beside_plain_tensors(func, usual_args, usual_kwargs, mesh_in(args, kwargs))
        if internals.schema(func).is_mutable:
            return (kwargs or {}).get("out", args[0])
        return mapped(lambda x: as_class(cls, x) if type(x) is DTensor else x, result)
