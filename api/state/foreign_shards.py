"""Keeps `load_state_dict` from taking one rank's saved shards for another's."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import ShardingError
from ...runtime.comm.rank_group import RankGroup
from ..ranks.attendance import require_all_ranks

# The meshes of state dicts that have passed, so that submodules do not ask the other ranks again.
_passed: Any = WeakIdKeyDictionary()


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


def _require_own_shards(module: nn.Module, state: dict[str, Any], prefix: str, *details: object) -> None:
    mesh = next((p.device_mesh for p in module.parameters() if isinstance(p, DTensor)), None)
    unknown = {
        name: value
        for name, value in state.items()
        if name.startswith(prefix) and is_split(value)
        if value.device_mesh is not mesh and value.device_mesh not in _passed
    }
    if not unknown or mesh is None:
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


def refuse_foreign_shards(root: nn.Module) -> None:
    """Add the check to every module, since `load_state_dict` may be called on any."""
    for module in root.modules():
        if not vars(module).get("_checks_loaded_shards"):
            module.register_load_state_dict_pre_hook(_require_own_shards)
            vars(module)["_checks_loaded_shards"] = True
