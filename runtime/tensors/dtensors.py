"""DTensors as the storage convention: from layouts to placements and back."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ... import torch_internals as internals
from ...errors import ShardingError
from ...sharding.dtypes import DTYPES
from ...sharding.mesh import Mesh
from ...sharding.ownership import owned_runs, with_sizes
from ...sharding.placement import split
from ...sharding.sizes import divide
from ...sharding.tensor_type import Layout, TensorType
from ..comm.communicator import Communicator, mesh_of

_DTYPE_NAMES = {getattr(torch, dtype.torch_name): name for name, dtype in DTYPES.items()}


def type_with(tensor: Tensor, layout: Layout = ()) -> TensorType:
    return TensorType(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), layout)


def _placements(tensor: TensorType, mesh: Mesh) -> tuple[tuple[Any, ...], bool]:
    """Torch's placements for a layout, and whether they tell all of it."""
    placements: list[Any] = [Replicate()] * len(mesh.axes)
    exact = not any(placement.parts for _, placement in tensor.layout)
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


class Wrapper:
    """Makes DTensors of one type from their shards: of the class `usual`, if placements can express it."""

    def __init__(self, tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor]) -> None:
        from .piecewise import PiecewiseDTensor

        placements, exact = _placements(tensor, mesh_of(device_mesh))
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
def _wrapper(tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor], identity: int) -> Wrapper:
    return Wrapper(tensor, device_mesh, usual)


def wrapper(tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor] = DTensor) -> Wrapper:
    # Equal meshes may have different process groups.
    return _wrapper(tensor, device_mesh, usual, id(device_mesh))


def layout_of(tensor: Tensor) -> Layout | None:
    """None for a plain tensor."""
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


def distribute(whole: Tensor, layout: Layout, device_mesh: DeviceMesh) -> DTensor:
    """From a tensor that all ranks have. Nothing is sent."""
    coordinate = tuple(device_mesh.get_coordinate() or ())
    local = shard_of(whole.detach(), layout, mesh_of(device_mesh), coordinate)
    return wrapper(type_with(whole, layout), device_mesh)(local)


def gather(local: Tensor, tensor: TensorType, rt: Communicator) -> Tensor:
    """The whole tensor, from each rank's shard."""
    for axis, placement in reversed(tensor.layout):
        if placement.is_split:
            tensor = tensor.without([axis])
            cut = with_sizes(
                tensor.local(rt.mesh).placed(axis, placement), rt.mesh.rank_values(rt.coordinate)
            )
            parts = cut.placement(axis).parts_of(cut.shape[placement.dim])
            (local,) = rt.all_gather(
                axis, [local], [cast(Any, (placement.dim, *itertools.chain(*parts)))], 0
            ).wait()
    return local


def own_part(tensor: Tensor) -> Tensor:
    """What this rank holds of any tensor."""
    return internals.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def whole_of(tensor: Tensor) -> Tensor:
    """The whole value of any tensor, outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if any(placement.is_partial() for placement in tensor.placements):
        return cast(DTensor, tensor.detach()).full_tensor()
    local = internals.local_of(tensor).detach()
    return gather(local, type_with(tensor, layout_of(tensor) or ()), Communicator.on(tensor.device_mesh))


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


def blocks_of(tensor: Tensor) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """The `boxes` of any tensor on this rank."""
    if not isinstance(tensor, DTensor):
        return boxes(type_with(tensor), Mesh(), ())
    coordinate = tuple(tensor.device_mesh.get_coordinate() or ())
    return boxes(type_with(tensor, layout_of(tensor) or ()), mesh_of(tensor.device_mesh), coordinate)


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
