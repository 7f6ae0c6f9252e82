"""Makes DTensors for any layout, and defines the subclasses that some layouts need.

The two stand together because each needs the other: a subclass's ops return new DTensors.
"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ... import patches, released_names
from ... import torch_internals as internals
from ...sharding.dtypes import DTYPES
from ...sharding.placement import Part, Placement
from ...sharding.tensor_type import Layout, TensorType
from ..comm.communicator import mesh_of
from .dispatch import UNORDERED, ViewCopyDTensor, as_class, is_elementwise, mapped, mesh_in, plain
from .dtensors import blocks_of, layout_of, own_part, placements_of, shard_of, type_with, whole_of
from .scaler import UNSCALE, unscale

aten: Any = torch.ops.aten


class ShardWrapper:
    """Makes DTensors of one type from their shards: of the class `usual`, if placements can express it."""

    def __init__(self, tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor]) -> None:
        _patch_dtensor()
        placements, exact = placements_of(tensor, mesh_of(device_mesh))
        dtype = getattr(torch, DTYPES[tensor.dtype].torch_name)
        self._spec = internals.new_spec(device_mesh, placements, cast(Any, tensor.shape), dtype)
        self._class, self._pieces = (usual, None) if exact else (PiecewiseDTensor, tensor.layout)

    def __call__(self, local: Tensor) -> DTensor:
        if (offset := local.storage_offset()) and not local.is_meta:
            # A view into a bucket. Torch cannot deep-copy a DTensor whose shard starts inside its storage.
            storage = local.untyped_storage()[offset * local.element_size() :]
            local = local.new_empty(0).set_(storage, 0, local.shape, local.stride())
        tensor = internals.new_dtensor(self._class, local, self._spec)
        if self._pieces is not None:
            tensor.pieces = self._pieces
        return tensor


@lru_cache(maxsize=2048)
def _wrapper(
    tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor], identity: int
) -> ShardWrapper:
    return ShardWrapper(tensor, device_mesh, usual)


def wrapper(tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor] = DTensor) -> ShardWrapper:
    # Equal meshes may have different process groups.
    return _wrapper(tensor, device_mesh, usual, id(device_mesh))


def distribute(whole: Tensor, layout: Layout, device_mesh: DeviceMesh) -> DTensor:
    """A DTensor from a tensor that all ranks have. Nothing is sent."""
    coordinate = tuple(device_mesh.get_coordinate() or ())
    local = shard_of(whole.detach(), layout, mesh_of(device_mesh), coordinate)
    return wrapper(type_with(whole, layout), device_mesh)(local)


def in_layout(tensor: Tensor, layout: Layout, device_mesh: DeviceMesh) -> DTensor:
    """`tensor` itself if it is laid out like this, and otherwise a copy that is."""
    is_settled = isinstance(tensor, DTensor) and not any(
        placement.is_partial() for placement in tensor.placements
    )
    if (
        isinstance(tensor, DTensor)
        and is_settled
        and tensor.device_mesh == device_mesh
        and layout_of(tensor) == layout
    ):
        return tensor
    return distribute(whole_of(tensor), layout, device_mesh)


def like(tensor: Tensor, model: DTensor) -> DTensor:
    return in_layout(tensor, layout_of(model) or (), model.device_mesh)


def empty_on(model: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """New memory for a tensor that is laid out like `model`, which may be on the meta device."""
    local = own_part(model)
    empty = torch.empty(local.shape, dtype=dtype or model.dtype, device=device)
    return with_shard(empty, model)


def with_shard(local: Tensor, model: Tensor) -> Tensor:
    """`local` as this rank's part of a tensor that is laid out like `model`."""
    if not isinstance(model, DTensor):
        return local
    dtype = type_with(local).dtype
    if type(model) is DTensor:
        spec = internals.new_spec(model.device_mesh, model.placements, tuple(model.shape), local.dtype)
        return internals.new_dtensor(DTensor, local, spec)
    return wrapper(type_with(model, layout_of(model) or ())._replace(dtype=dtype), model.device_mesh)(local)


def beside_plain_tensors(func: Any, args: Any, kwargs: Any, mesh: Any) -> Any:
    """Run DTensor's own dispatch, for which a plain operand counts as one that all ranks share."""

    def shared(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, DTensor) else wrapper(type_with(tensor), mesh)(tensor)

    return func(*mapped(shared, args), **mapped(shared, kwargs))


def selects_locally(func: Any, args: Any) -> Tensor | None:
    """The result of an `index_select` along a whole dimension, or None for any other call.

    Beam search reorders a cache's rows in this way, for which no rank needs another's heads.
    """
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


def _in_usual_order(tensor: Tensor) -> Tensor:
    return like(tensor, plain(tensor)) if isinstance(tensor, PiecewiseDTensor) else tensor


def _as_if_usual(tensor: Tensor) -> Tensor:
    return plain(tensor) if isinstance(tensor, PiecewiseDTensor) else tensor


def _shard_for(operand: Any, model: Tensor) -> Any:
    """What a rank needs of `operand` to combine it with its shard of `model`."""
    if not isinstance(operand, Tensor):
        return operand
    if not operand.dim() or not isinstance(model, DTensor):
        return whole_of(operand) if isinstance(operand, DTensor) else operand
    spread = operand if operand.shape == model.shape else whole_of(operand).expand(model.shape)
    return internals.local_of(like(spread, model))


def _elementwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target = kwargs.get("out", args[0])
    if isinstance(target, list):

        def prepared(argument: Any) -> Any:
            if isinstance(argument, list) and len(argument) == len(target):
                return [*map(_shard_for, argument, target)]
            return whole_of(argument) if isinstance(argument, DTensor) else argument

        results = func(*map(prepared, args), **{name: prepared(value) for name, value in kwargs.items()})
        return results and [*map(with_shard, results, target)]
    writes = internals.schema(func).is_mutable
    model = (
        target if writes else next(x for x in (*args, *kwargs.values()) if isinstance(x, PiecewiseDTensor))
    )
    result = func(
        *(_shard_for(x, model) for x in args), **{k: _shard_for(x, model) for k, x in kwargs.items()}
    )
    return target if writes else mapped(lambda local: with_shard(local, model), result)


class _Relabel(torch.autograd.Function):
    """Applies `change` in forward, and `undo` to the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Any, undo: Any) -> Tensor:
        ctx.undo = undo
        return change(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.undo(grads[0]), None, None


class PiecewiseDTensor(DTensor):
    """A DTensor for the layouts that torch's placements cannot express: fused q, k and v, or uneven heads.

    Its placements name the dimensions that are split, and `pieces` says how. Elementwise ops work on
    the shards as they are. Any op that depends on position first gets the usual order back.
    """

    __slots__ = ()
    pieces: Layout = ()

    def __setstate__(self, state: Any) -> None:
        # One that is unpickled may be the first of the process.
        _patch_dtensor()
        internals.restore_attributes(self, state)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (selected := selects_locally(func, args)) is not None:
            return selected
        if func is UNSCALE:
            return unscale(func, args, kwargs)
        if func.overloadpacket in UNORDERED:
            result = func(*mapped(_as_if_usual, args), **mapped(_as_if_usual, kwargs))
            if not isinstance(result, Tensor) or not result.dim():
                return result
        elif is_elementwise(func, args, PiecewiseDTensor):
            return _elementwise(func, args, kwargs)
        usual_args, usual_kwargs = mapped(_in_usual_order, (args, kwargs))
        result = beside_plain_tensors(func, usual_args, usual_kwargs, mesh_in(args, kwargs))
        target, usual = kwargs.get("out", args[0]), usual_kwargs.get("out", usual_args[0])
        if internals.schema(func).is_mutable and isinstance(target, PiecewiseDTensor):
            internals.local_of(target).copy_(internals.local_of(like(usual, target)))
            return target
        return mapped(partial(as_class, ViewCopyDTensor), result) if func.is_view else result

    def __tensor_flatten__(self) -> Any:
        inner, context = super().__tensor_flatten__()
        return inner, (context, self.pieces)

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: Any, flatten_spec: Any, outer_size: Any, outer_stride: Any
    ) -> Any:
        usual = DTensor.__tensor_unflatten__(inner_tensors, flatten_spec[0], outer_size, outer_stride)
        tensor: Any = as_class(PiecewiseDTensor, usual)
        tensor.pieces = flatten_spec[1]
        return tensor.requires_grad_(usual.requires_grad)

    def _relabelled(self, change: Any) -> Any:
        pieces, mesh = self.pieces, self.device_mesh
        return _Relabel.apply(self, change, lambda grad: in_layout(grad, pieces, mesh))

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return self._relabelled(_in_usual_order).full_tensor(grad_placements=grad_placements)
        return self._relabelled(whole_of)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return self._relabelled(_in_usual_order).redistribute(*args, **kwargs)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if not torch.is_grad_enabled():
            return internals.local_of(self)
        wrap = wrapper(type_with(self, self.pieces), self.device_mesh)
        return _Relabel.apply(self, lambda tensor: internals.local_of(tensor).detach(), wrap)  # pyright: ignore

    def __repr__(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        return f"PiecewiseDTensor({type_with(self, self.pieces)}, local_tensor={internals.local_of(self)})"

    def _blocks(self) -> Iterator[tuple[torch.Size, Tensor]]:
        """What the checkpointer reads and writes: each block's offsets, and a view of it."""
        for place, local_place in blocks_of(self):
            yield torch.Size(run.start for run in place), internals.local_of(self).detach()[local_place]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, block.shape) for offsets, block in self._blocks()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(internals.local_of(self))
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(block for offsets, block in self._blocks() if offsets == index.offset)


@cache
def _patch_dtensor() -> None:
    """Patch torch for our DTensors, when the first is made: a process that has none is left alone."""
    patches.override_dtensor_op(UNSCALE, unscale)
    patches.allow_foreach(PiecewiseDTensor)
    patches.dispatch_to_subclasses(PiecewiseDTensor, HeldDTensor, ViewCopyDTensor)


for _stored in (HeldDTensor, PiecewiseDTensor, Placement, Part, internals.StridedShard):
    patches.allow_loading(_stored, released_names.old_names_of(_stored))
