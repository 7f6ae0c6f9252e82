"""`save_checkpoint` and `load_checkpoint`, in the format of `torch.distributed.checkpoint`."""

import os
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...runtime.comm.random_state import random_states, restore_random_states
from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors import checkpoint_files as files
from ...runtime.tensors.parameters import rebind
from ...sharding.paths import local_path
from .materialize import persistent_tensors, refuse, require_settled_layouts, require_values
from .model_state import StoredModel, extra_state
from .optimizer_state import StoredOptimizer, named_state
from .rank_state import StoredRank, packed
from .rollback import undone_on_failure

_REMEDY = "Pass a checkpoint of this model and optimizer."


def save_checkpoint(
    folder: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, /, **extras: Any
) -> None:
    """Save a module, its optimizer and the random state. Call it on all ranks.

    The checkpoint that `folder` held stays whole until the new one is. `extras` are saved for each rank:
    plain values such as `step=100`, and objects with a `state_dict` such as a scheduler or a scaler.
    """
    group = RankGroup.of(module)
    optimizer = extras.pop("optimizer", None) if optimizer is None else optimizer
    with group.sharing_io_errors(f"save to {folder}"):
        path = local_path(folder)
        require_values(module, "save")
        state: dict[str, Any] = {"model": module.state_dict()}
        own = {
            "extra state": extra_state(state["model"]),
            "random": random_states(group.device),
            "objects": {name: x.state_dict() for name, x in extras.items() if hasattr(x, "state_dict")},
            "values": {name: x for name, x in extras.items() if not hasattr(x, "state_dict")},
        }
        if optimizer is not None:
            own["optimizer"] = named_state(module, optimizer)
            state["optimizer"] = {key: own["optimizer"].pop(key) for key in ("state", "param_groups")}
        state |= packed(own, group)
    # With local batches each rank has its own running statistics. DDP keeps the first rank's too.
    has_buffers = any(not isinstance(tensor, nn.Parameter) for tensor, _ in persistent_tensors(module))
    files.write(path, state, group, from_first=has_buffers)


def load_checkpoint(
    folder: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, /, **objects: Any
) -> dict[str, Any]:
    """Resume from a checkpoint, whatever plan and number of ranks saved it. Call it on all ranks.

    The module may be on the meta device. Each of `objects` gets the state that was saved under its
    name, and the plain values that were saved are returned. If the load fails, nothing is changed.
    Checkpoints hold pickles, so load only those that you trust.
    """
    group, what = RankGroup.of(module), f"read {folder}"
    optimizer = objects.pop("optimizer", None) if optimizer is None else optimizer
    require_settled_layouts(module)
    with group.sharing_io_errors(what):
        folder = local_path(folder)
        metadata = files.read_metadata(folder)
        entries = metadata.state_dict_metadata
        paths = {key: (key,) for key in entries} | dict(metadata.planner_data or {})
        model, rank = StoredModel(module, paths, entries), StoredRank(module, group, paths, entries)
        stored = StoredOptimizer(module, optimizer, paths, entries) if optimizer is not None else None
        small = rank.blank() | (stored.blank_settings() if stored else {})
        keys = [*model.keys, *small, *rank.sharded_keys(objects), *(stored.states if stored else ())]
        refuse(folder, model.problems + files.damaged(folder, metadata, keys), _REMEDY)
    files.verify(folder, metadata, keys, group)
    files.read(folder, small, group)
    with group.sharing_io_errors(what):
        own, sharded = rank.unpacked(small, objects)
        refuse(folder, rank.problems(own, objects) + (stored.problems(small) if stored else []), _REMEDY)
    files.read(folder, sharded, group)
    with undone_on_failure([module, optimizer, *objects.values()], group, what):
        model.load(folder, own["extra state"], group)
        if stored:
            with group.sharing_io_errors(what):
                states = stored.blank_states(group.device)
            files.read(folder, states, group)
            with group.sharing_io_errors(what):
                stored.restore(small | states, own["optimizer"])
        for name, target in objects.items():
            with group.sharing_io_errors(f"restore {name!r} from {folder}"):
                target.load_state_dict(own["objects"][name])
                if isinstance(target, Optimizer):
                    rebind(target)
        with group.sharing_io_errors(what):
            restore_random_states(group.device, own["random"])
    return own["values"]
