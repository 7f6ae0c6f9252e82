"""Makes DTensors for any layout, each of the class that its use needs."""

from functools import lru_cache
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
from .dtensors import layout_of, own_part, placements_of, shard_of, type_with, whole_of
from .forms import ParameterRule, contents_of, form_of
from .held import HeldDTensor
from .references import current
from .whole import WholeDTensor, patch_dtensor


class ShardWrapper:
    """Makes DTensors of one type from their shards.

    Their class is `usual`, or `WholeDTensor` if that is a rule or placements cannot express the type.
    """

    def __init__(self, tensor: TensorType, device_mesh: DeviceMesh, usual: Any) -> None:
        patch_dtensor()
        placements, exact = placements_of(tensor, mesh_of(device_mesh))
        shape, rule = cast(Any, tensor.shape), usual if isinstance(usual, ParameterRule) else None
        if exact and rule is None:
            dtype = getattr(torch, DTYPES[tensor.dtype].torch_name)
            spec = internals.new_spec(device_mesh, placements, shape, dtype)
            self._wrap: Any = lambda local: internals.new_dtensor(usual, local, spec)
        else:
            self._wrap = form_of(shape, tensor.layout, device_mesh, rule).wrap

    def __call__(self, local: Tensor) -> DTensor:
        if (offset := local.storage_offset()) and not local.is_meta:
            # A view into a bucket. Saving or copying it would take the whole bucket along.
            storage = local.untyped_storage()[offset * local.element_size() :]
            local = local.new_empty(0).set_(storage, 0, local.shape, local.stride())
        return self._wrap(local)


@lru_cache(maxsize=2048)
def _wrapper(tensor: TensorType, device_mesh: DeviceMesh, usual: Any, identity: int) -> ShardWrapper:
    return ShardWrapper(tensor, device_mesh, usual)


def wrapper(
    tensor: TensorType, device_mesh: DeviceMesh, usual: type[DTensor] | ParameterRule | None = None
) -> ShardWrapper:
    # Equal meshes may have different process groups.
    return _wrapper(tensor, device_mesh, usual or DTensor, id(device_mesh))


def rule_of(tensor: Tensor) -> ParameterRule | None:
    """The rule of a parameter, or of a tensor that comes from one."""
    return contents.home.rule if (contents := contents_of(tensor)) else None


def distribute(
    whole: Tensor, layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule | None = None
) -> DTensor:
    """A DTensor from a tensor that all ranks have. Nothing is sent."""
    coordinate = tuple(device_mesh.get_coordinate() or ())
    local = shard_of(whole.detach(), layout, mesh_of(device_mesh), coordinate)
    return wrapper(type_with(whole, layout), device_mesh, rule)(local)


def in_layout(
    tensor: Tensor, layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule | None = None
) -> DTensor:
    """`tensor` itself if it is laid out like this and has any `rule` given, and otherwise one that is."""
    is_settled = (
        isinstance(tensor, DTensor)
        and not any(placement.is_partial() for placement in tensor.placements)
        and ((contents := contents_of(tensor)) is None or contents.form is not None)
    )
    if not isinstance(tensor, DTensor) or not is_settled:
        return distribute(whole_of(tensor), layout, device_mesh, rule)
    if tensor.device_mesh != device_mesh or layout_of(tensor) != layout:
        return distribute(whole_of(tensor), layout, device_mesh, rule)
    if rule is None or rule_of(tensor) == rule:
        return tensor
    return wrapper(type_with(tensor, layout), device_mesh, rule)(own_part(tensor).detach())


def like(tensor: Tensor, model: DTensor) -> DTensor:
    return in_layout(tensor, layout_of(model) or (), model.device_mesh, rule_of(model))


def empty_on(model: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """New memory for a tensor that is laid out like `model`, which may be on the meta device."""
    local = own_part(model)
    empty = torch.empty(local.shape, dtype=dtype or model.dtype, device=device)
    return with_shard(empty, model)


def with_shard(local: Tensor, model: Tensor) -> Tensor:
    """`local` as this rank's part of a tensor that is laid out like `model`."""
    if not isinstance(model, DTensor):
        return local
    if isinstance(model, WholeDTensor):
        return model.contents.home.wrap(local, model.contents.origin)
    spec = internals.new_spec(model.device_mesh, model.placements, tuple(model.shape), local.dtype)
    return internals.new_dtensor(DTensor, local, spec)


for _stored in (HeldDTensor, WholeDTensor, Placement, Part, internals.StridedShard, current):
    patches.allow_loading(_stored, released_names.old_names_of(_stored))
