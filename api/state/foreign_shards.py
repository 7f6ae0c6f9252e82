"""Keeps `load_state_dict` from taking one rank's saved shards for another's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ... import patches
from ...errors import ShardingError
from ...runtime.comm.rank_group import RankGroup
from ..ranks.attendance import require_all_ranks

# The meshes of state dicts that have passed, so that submodules do not ask the other ranks again.
_passed: Any = WeakIdKeyDictionary()
# The meshes that modules are sharded over. Optimizers on any other are left alone.
_in_use: Any = WeakIdKeyDictionary()


def is_split(tensor: object) -> bool:
    """Whether other ranks hold parts of it that this one lacks."""
    return isinstance(tensor, DTensor) and any(
        size > 1 and not placement.is_replicate()
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements)
    )


def foreign_shard(tensor: DTensor) -> str | None:
    """What an unpickled tensor holds, if that is not this rank's part. Its mesh remembers who saved it."""
    if not is_split(tensor):
        return None
    saved, shape = tuple(tensor.device_mesh.get_coordinate() or ()), tuple(tensor.device_mesh.shape)
    if dist.is_initialized():
        ranks = tensor.device_mesh.mesh
        places = (ranks == dist.get_rank()).nonzero().tolist()
        if places and ranks.max() < dist.get_world_size():
            pairs = zip(saved, places[0], tensor.placements)
            if all(theirs == ours or placement.is_replicate() for theirs, ours, placement in pairs):
                return None
    return f"only the shard of the rank at {saved} in a mesh of shape {shape}"


def _require_own_shards(tensors: Mapping[str, Any], mesh: DeviceMesh) -> None:
    unknown = {
        name: value
        for name, value in tensors.items()
        if is_split(value) and value.device_mesh is not mesh and value.device_mesh not in _passed
    }
    if not unknown:
        return
    # The rank that saved the file sees nothing wrong with it, so it must hear from the others.
    group = RankGroup.on(mesh)
    require_all_ranks(
        group, "load_state_dict", "Each rank must load its own shards, or use sw.load_checkpoint."
    )
    with group.sharing_errors("load a state dict"):
        for name, value in unknown.items():
            if held := foreign_shard(value):
                raise ShardingError(
                    f"{name!r} in the state dict holds {held}.\n  Use sw.save_checkpoint or sw.export on all "
                    "ranks, or let each rank save and load a file of its own."
                )
    for value in unknown.values():
        _passed[value.device_mesh] = True


def _mesh_of(parameters: Iterable[object]) -> DeviceMesh | None:
    return next((p.device_mesh for p in parameters if isinstance(p, DTensor)), None)


def _before_module_load(module: nn.Module, state: dict[str, Any], prefix: str, *details: object) -> None:
    if (mesh := _mesh_of(module.parameters())) is not None:
        _require_own_shards({name: x for name, x in state.items() if name.startswith(prefix)}, mesh)


def _before_optimizer_load(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    mesh = _mesh_of(p for group in optimizer.param_groups for p in group["params"])
    if mesh is not None and mesh in _in_use:
        entries = [(key, entry) for key, entry in state.get("state", {}).items() if isinstance(entry, dict)]
        _require_own_shards({f"{key}.{kind}": x for key, entry in entries for kind, x in entry.items()}, mesh)


def refuse_foreign_shards(root: nn.Module, mesh: DeviceMesh) -> None:
    """Add the check to optimizers and to every module, since `load_state_dict` may be called on any."""
    _in_use[mesh] = True
    patches.before_optimizer_loads(_before_optimizer_load)
    for module in root.modules():
        if not vars(module).get("_checks_loaded_shards"):
            module.register_load_state_dict_pre_hook(_before_module_load)
            vars(module)["_checks_loaded_shards"] = True
