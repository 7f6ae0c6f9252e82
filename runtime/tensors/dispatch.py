"""What the dispatch of our DTensor subclasses shares: kinds of ops, and changing a tensor's class."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import UnsupportedError

aten: Any = torch.ops.aten

_COPIES = "detach alias clone _to_copy copy_ zero_ fill_ empty_like zeros_like ones_like full_like"
_ELEMENTWISE = {getattr(aten, name) for name in _COPIES.split()}
# Over a whole tensor these do not care where its elements are.
UNORDERED = {aten.linalg_vector_norm, aten._foreach_norm, aten._foreach_max, aten.sum, aten.any, aten.all}
UNORDERED |= {getattr(aten, name) for name in ("_foreach_powsum", "linalg__powsum") if hasattr(aten, name)}


def is_elementwise(func: Any, args: Sequence[Any], cls: type[DTensor]) -> bool:
    """Whether `func` can work on the shards of its operands of class `cls` as they are."""
    name = func.overloadpacket.__name__
    if name.startswith(("_foreach_", "_fused_")) or func.overloadpacket in _ELEMENTWISE:
        return True
    shapes = [x.shape for x in args if isinstance(x, Tensor)]
    pieces = [x.shape for x in args if isinstance(x, cls)]
    is_largest = (
        bool(pieces) and torch.broadcast_shapes(*shapes) == pieces[0]
        if torch.Tag.pointwise in func.tags
        else False
    )
    return is_largest and str(internals.schema(func).returns[0].type) == "Tensor"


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


class ViewCopyDTensor(DTensor):
    """What a view of a piecewise tensor gives. It is a copy, so a write to it would be lost."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.schema(func).is_mutable and isinstance(kwargs.get("out", args[0]), ViewCopyDTensor):
            raise UnsupportedError(
                "cannot write through a view of a parameter that is split by heads or by fused parts.\n"
                "  Change its full_tensor(), and copy_ that back."
            )
        plain_args, plain_kwargs = mapped(lambda x: plain(x) if type(x) is cls else x, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return mapped(partial(as_class, cls), result) if func.is_view else result


def mesh_in(args: Any, kwargs: Any) -> Any:
    found: list[Tensor] = []
    mapped(found.append, (args, kwargs))
    return next(tensor.device_mesh for tensor in found if isinstance(tensor, DTensor))
