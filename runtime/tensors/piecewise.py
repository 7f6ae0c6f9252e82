"""A DTensor for the layouts that torch's placements cannot express: fused q, k and v, or uneven heads.

Its placements name the dimensions that are split, and `pieces` says how. Elementwise ops work on
the shards as they are. Any op that depends on position first gets the usual order back.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...sharding.placement import Part, Placement
from ...sharding.tensor_type import Layout
from .dtensors import blocks_of, in_layout, like, type_with, whole_of, with_shard, wrapper
from .scaler import UNSCALE, unscale
from .subclasses import (
    Excerpt,
    HeldDTensor,
    as_class,
    beside_plain_tensors,
    mapped,
    mesh_in,
    plain,
    selects_locally,
)

aten: Any = torch.ops.aten

_COPIES = "detach alias clone _to_copy copy_ zero_ fill_ empty_like zeros_like ones_like full_like"
_ELEMENTWISE = {getattr(aten, name) for name in _COPIES.split()}
# Over a whole tensor these do not care where its elements are.
_UNORDERED = {aten.linalg_vector_norm, aten._foreach_norm, aten._foreach_max, aten.sum, aten.any, aten.all}
_UNORDERED |= {getattr(aten, name) for name in ("_foreach_powsum", "linalg__powsum") if hasattr(aten, name)}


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


def _is_elementwise(func: Any, args: Sequence[Any]) -> bool:
    name = func.overloadpacket.__name__
    if name.startswith(("_foreach_", "_fused_")) or func.overloadpacket in _ELEMENTWISE:
        return True
    shapes = [x.shape for x in args if isinstance(x, Tensor)]
    pieces = [x.shape for x in args if isinstance(x, PiecewiseDTensor)]
    is_largest = (
        bool(pieces) and torch.broadcast_shapes(*shapes) == pieces[0]
        if torch.Tag.pointwise in func.tags
        else False
    )
    return is_largest and str(internals.schema(func).returns[0].type) == "Tensor"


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
    __slots__ = ()
    pieces: Layout = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (selected := selects_locally(func, args)) is not None:
            return selected
        if func is UNSCALE:
            return unscale(func, args, kwargs)
        if func.overloadpacket in _UNORDERED:
            result = func(*mapped(_as_if_usual, args), **mapped(_as_if_usual, kwargs))
            if not isinstance(result, Tensor) or not result.dim():
                return result
        elif _is_elementwise(func, args):
            return _elementwise(func, args, kwargs)
        usual_args, usual_kwargs = mapped(_in_usual_order, (args, kwargs))
        result = beside_plain_tensors(func, usual_args, usual_kwargs, mesh_in(args, kwargs))
        target, usual = kwargs.get("out", args[0]), usual_kwargs.get("out", usual_args[0])
        if internals.schema(func).is_mutable and isinstance(target, PiecewiseDTensor):
            internals.local_of(target).copy_(internals.local_of(like(usual, target)))
            return target
        return mapped(partial(as_class, Excerpt), result) if func.is_view else result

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


internals.allow_foreach(PiecewiseDTensor)
internals.dispatch_to_subclasses(PiecewiseDTensor, HeldDTensor, Excerpt)
# So that `torch.load` opens a saved state dict without being told to trust it.
torch.serialization.add_safe_globals([HeldDTensor, PiecewiseDTensor, Placement, Part, internals.StridedShard])
