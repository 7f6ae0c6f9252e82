"""Reads DTensors: their layouts, their blocks and their whole values. `subclasses` makes them."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from ... import torch_internals as internals
from ...errors import ShardingError
from ...sharding.dtypes import DTYPES
from ...sharding.mesh import Mesh
from ...sharding.ownership import owned_runs, with_sizes
from ...sharding.placement import Placement, split
from ...sharding.sizes import divide
from ...sharding.tensor_type import Layout, TensorType
from ..comm.communicator import Communicator, mesh_of

_DTYPE_NAMES = {getattr(torch, dtype.torch_name): name for name, dtype in DTYPES.items()}


def type_with(tensor: Tensor, layout: Layout = ()) -> TensorType:
    return TensorType(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), layout)


def placements_of(tensor: TensorType, mesh: Mesh) -> tuple[tuple[Any, ...], bool]:
    """Torch's placements for a layout, and whether they tell all of it."""
    placements: list[Any] = [Replicate()] * len(mesh.axes)
    exact = not tensor.home and not any(placement.parts for _, placement in tensor.layout)
    for dim, size in enumerate(tensor.shape):
        axes = tensor.axes_of(dim)
        for axis in axes:
            placements[mesh.index(axis)] = Shard(dim)
        if list(axes) != sorted(axes, key=mesh.index):
            # FSDP over a shard of the same dimension. Torch can say that only for even splits.
            exact = (
                exact and len(axes) == 2 and divide(size, mesh.size(axes[0]) * mesh.size(axes[1])) is not None
            )
            if exact:
                placements[mesh.index(axes[1])] = internals.StridedShard(dim, split_factor=mesh.size(axes[0]))
    if not exact:
        placements = [Shard(p.dim) if isinstance(p, internals.StridedShard) else p for p in placements]
    return tuple(placements), exact


def layout_of(tensor: Tensor) -> Layout | None:
    """The layout of a DTensor, or None for a plain tensor."""
    if not isinstance(tensor, DTensor):
        return None
    return tensor.pieces if hasattr(type(tensor), "pieces") else _layout_of_spec(internals.spec_of(tensor))  # pyright: ignore


@lru_cache(maxsize=2048)
def _layout_of_spec(spec: Any) -> Layout:
    mesh, result = mesh_of(spec.mesh), TensorType("f32", tuple(spec.shape))
    placed = [
        (axis, p)
        for axis, p, size in zip(mesh.axes, spec.placements, mesh.sizes)
        if not p.is_replicate() and size > 1
    ]
    for axis, placement in sorted(placed, key=lambda entry: isinstance(entry[1], internals.StridedShard)):
        is_strided = isinstance(placement, internals.StridedShard)
        outer = Mesh(axes := result.axes_of(getattr(placement, "dim", -2)), tuple(map(mesh.size, axes))).ranks
        is_nested = (
            is_strided
            and placement.split_factor == outer
            and spec.shape[placement.dim] % (outer * mesh.size(axis)) == 0
        )
        if not (is_nested if is_strided else type(placement) is Shard):
            raise ShardingError(
                f"cannot take a DTensor with placements {spec.placements}.\n"
                "  Redistribute it to Shard and Replicate placements first."
            )
        result = result.placed(axis, split(placement.dim))
    return result.layout


def boxes(
    tensor: TensorType, mesh: Mesh, coordinate: tuple[int, ...]
) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """The blocks that a rank holds: where each lies in the whole tensor, and where in the shard."""
    dims = []
    for runs in owned_runs(tensor, mesh, coordinate):
        starts = itertools.accumulate(map(len, runs), initial=0)
        dims.append([(slice(run.start, run.stop), slice(at, at + len(run))) for run, at in zip(runs, starts)])
    for box in itertools.product(*dims):
        yield tuple(place for place, _ in box), tuple(place for _, place in box)


def local_shape(tensor: TensorType, mesh: Mesh, coordinate: tuple[int, ...]) -> list[int]:
    return [sum(map(len, runs)) for runs in owned_runs(tensor, mesh, coordinate)]


def shard_of(whole: Tensor, layout: Layout, mesh: Mesh, coordinate: tuple[int, ...]) -> Tensor:
    """A copy of what one rank holds of `whole`."""
    tensor = type_with(whole, layout)
    local = whole.new_empty(local_shape(tensor, mesh, coordinate))
    for place, local_place in boxes(tensor, mesh, coordinate):
        local[local_place] = whole[place]
    return local


def cut_of(tensor: TensorType, axis: str, placement: Placement, rt: Communicator) -> Any:
    """How `placement` along `axis` cuts what this rank holds of `tensor`, as collectives take it."""
    cut = with_sizes(tensor.local(rt.mesh).placed(axis, placement), rt.mesh.rank_values(rt.coordinate))
    parts = cut.placement(axis).parts_of(cut.shape[placement.dim])
    return (placement.dim, *itertools.chain(*parts), *([] if placement.home is None else [placement.home]))


def gather(local: Tensor, tensor: TensorType, rt: Communicator, what: str = "") -> Tensor:
    """The whole tensor, from each rank's shard."""
    splits = [(axis, placement) for axis, placement in reversed(tensor.layout) if placement.is_split]
    if not splits:
        return local
    with rt.agreed(
        [axis for axis, _ in splits], f"the gather of {what or list(tensor.shape)}", (tensor, local.dtype)
    ):
        for axis, placement in splits:
            tensor = tensor.without([axis])
            (local,) = rt.all_gather(axis, [local], [cut_of(tensor, axis, placement, rt)], 0).wait()
    return local


def address_span(tensor: Tensor) -> tuple[int, int]:
    """The addresses between which a plain tensor's elements lie."""
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
    return tensor.data_ptr(), tensor.data_ptr() + (extent * tensor.element_size() if tensor.numel() else 0)


def own_part(tensor: Tensor) -> Tensor:
    """What this rank holds of any tensor."""
    if hasattr(type(tensor), "pieces") and (contents := cast(Any, tensor).contents).root is contents:
        return contents.local
    return internals.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def whole_of(tensor: Tensor) -> Tensor:
    """The whole value of any tensor, outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if hasattr(type(tensor), "pieces"):
        return cast(Any, tensor).contents.whole().detach()
    if any(placement.is_partial() for placement in tensor.placements):
        return cast(DTensor, tensor.detach()).full_tensor()
    local = internals.local_of(tensor).detach()
    return gather(local, type_with(tensor, layout_of(tensor) or ()), Communicator.on(tensor.device_mesh))


def blocks_of(tensor: Tensor) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """The `boxes` of any tensor on this rank."""
    if not isinstance(tensor, DTensor):
        return boxes(type_with(tensor), Mesh(), ())
    coordinate = tuple(tensor.device_mesh.get_coordinate() or ())
    return boxes(type_with(tensor, layout_of(tensor) or ()), mesh_of(tensor.device_mesh), coordinate)
