"""`HeldDTensor`: a split output that lives in an object such as a KV cache."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from ... import torch_internals as internals
from .dispatch import as_class, mapped, plain
from .dtensors import whole_of
from .forms import ShardForm, contents_of

aten: Any = torch.ops.aten


def _selected_rows(cls: type, tensor: DTensor, dim: int, index: Tensor) -> Tensor | None:
    """The result of an `index_select` along a whole dimension, as in beam search. It sends nothing."""
    dim %= tensor.dim()
    if any(p.is_partial() or getattr(p, "dim", None) == dim for p in tensor.placements):
        return None
    local = internals.local_of(tensor).index_select(dim, whole_of(index))
    shape = (*tensor.shape[:dim], local.shape[dim], *tensor.shape[dim + 1 :])
    spec = internals.new_spec(tensor.device_mesh, tensor.placements, shape, local.dtype)
    return internals.new_dtensor(cls, local, spec)


class HeldDTensor(DTensor):
    """A split tensor whose holder's code mixes it with plain tensors, which count as shared by all ranks."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, found = kwargs or {}, []
        mapped(found.append, (args, kwargs))
        if any(map(contents_of, found)):
            return ShardForm.tensor_class.__torch_dispatch__(func, types, args, kwargs)
        selects = func is aten.index_select.default and type(args[0]) is cls and args[0].dim()
        if selects and (selected := _selected_rows(cls, *args)) is not None:
            return selected
        mesh = next(tensor.device_mesh for tensor in found if isinstance(tensor, DTensor))

        def usual(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor):
                return plain(tensor) if type(tensor) is cls else tensor
            spec = internals.new_spec(mesh, (Replicate(),) * mesh.ndim, tuple(tensor.shape), tensor.dtype)
            return internals.new_dtensor(DTensor, tensor, spec)

        result = func(*mapped(usual, args), **mapped(usual, kwargs))
        if internals.schema(func).is_mutable:
            return kwargs.get("out", args[0])
        return mapped(lambda x: as_class(cls, x) if type(x) is DTensor else x, result)
