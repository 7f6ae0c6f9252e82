"""`save_checkpoint` and `load_checkpoint`, in the format of `torch.distributed.checkpoint`."""

import os
import pickle
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors import checkpoint_files as files
from ...runtime.tensors.parameters import install
from ...runtime.tensors.subclasses import empty_on
from .materialize import (
    computed_values,
    mismatch,
    persistent_tensors,
    refuse,
    require_settled_layouts,
    require_values,
)
from .optimizer_state import StoredOptimizer, named_state

_RANKS = "ranks"
_REMEDY = "Pass a checkpoint of this model and optimizer."


def _generators(device: torch.device) -> dict[str, tuple[Any, Any]]:
    """The functions that get and set the state of each global generator, by its name."""
    found = {"python": (random.getstate, random.setstate), "cpu": (torch.get_rng_state, torch.set_rng_state)}
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        found[device.type] = accelerator.get_rng_state, accelerator.set_rng_state
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    return found


def save_checkpoint(
    folder: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, /, **extras: Any
) -> None:
    """Save a module, its optimizer and the random state. Call it on all ranks.

    The checkpoint that `folder` held stays whole until the new one is. `extras` are saved for each rank:
    plain values such as `step=100`, and objects with a `state_dict` such as a scheduler or a scaler.
    """
    group = RankGroup.of(module)
    optimizer = extras.pop("optimizer", optimizer)
    with group.sharing_io_errors(f"save to {folder}"):
        require_values(module, "save")
        model = module.state_dict()
        own = {
            "extra state": {name: value for name, value in model.items() if not isinstance(value, Tensor)},
            "random": {name: get() for name, (get, _) in _generators(group.device).items()},
            "objects": {name: x.state_dict() for name, x in extras.items() if hasattr(x, "state_dict")},
            "values": {name: x for name, x in extras.items() if not hasattr(x, "state_dict")},
        }
        state = {"model": model, _RANKS: {str(group.rank): pickle.dumps(own)}}
        if optimizer is not None:
            state["optimizer"] = named_state(module, optimizer)
    # With local batches each rank has its own running statistics. DDP keeps the first rank's too.
    has_buffers = any(not isinstance(tensor, nn.Parameter) for tensor, _ in persistent_tensors(module))
    files.write(Path(folder), state, group, from_first=has_buffers)


def _model_prefix(names: set[str], paths: Mapping[str, tuple[Any, ...]]) -> str:
    """The prefix of the model's keys. Other programs save it under a key of their own choice, or none."""
    counts = Counter(key.removesuffix(path[-1]) for key, path in paths.items() if path[-1] in names)
    return "model." if "model." in counts else max(counts, key=counts.__getitem__, default="")


def _model_keys(
    module: nn.Module, prefix: str, entries: Mapping[str, Any]
) -> tuple[dict[str, Tensor], list[str]]:
    """The module's tensors by their keys in the checkpoint, and what does not fit."""
    shapes = {key: entry.size for key, entry in entries.items() if hasattr(entry, "size")}
    found, problems = {}, []
    for tensor, names in persistent_tensors(module):
        key = next((prefix + name for name in names if prefix + name in shapes), None)
        problems += mismatch(names[0], tensor.shape, key, shapes)
        found[key or ""] = tensor
    return found, problems


def load_checkpoint(
    folder: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, /, **objects: Any
) -> dict[str, Any]:
    """Resume from a checkpoint, whatever plan and number of ranks saved it. Call it on all ranks.

    The module may be on the meta device. Each of `objects` gets the state that was saved under its
    name, and the plain values that were saved are returned. If a tensor is missing or has another
    shape, nothing is changed. Checkpoints hold pickles, so load only those that you trust.
    """
    group, folder = RankGroup.of(module), Path(folder)
    optimizer = objects.pop("optimizer", optimizer)
    require_settled_layouts(module)
    with group.sharing_io_errors(f"read {folder}"):
        metadata = files.read_metadata(folder)
        entries = metadata.state_dict_metadata
        paths = {key: (key,) for key in entries} | dict(metadata.planner_data or {})
        tensors, problems = _model_keys(module, _model_prefix(set(module.state_dict()), paths), entries)
        stored = StoredOptimizer(module, optimizer, paths, entries) if optimizer is not None else None
        ranks = sum(path[0] == _RANKS and len(path) == 2 for path in paths.values())
        own_key = f"{_RANKS}.{group.rank % ranks}" if ranks else ""
        small: dict[str, Any] = {own_key: None} if ranks else {}
        small |= stored.blank_settings() if stored else {}
        problems += files.damaged(folder, metadata, [*tensors, *small, *(stored.states if stored else ())])
        refuse(folder, problems, _REMEDY)
    files.read(folder, small, group)
    with group.sharing_io_errors(f"read {folder}"):
        own = pickle.loads(small[own_key] or b"") if ranks else defaultdict(dict)
        problems = [f"it has no state for {name!r}." for name in objects if name not in own["objects"]]
        refuse(folder, problems + (stored.problems(small) if stored else []), _REMEDY)
    values = computed_values(module, set(map(id, tensors.values())), group)
    values |= {id(tensor): empty_on(tensor, group.device) for tensor in tensors.values() if tensor.is_meta}
    large = {key: values.get(id(tensor), tensor).detach() for key, tensor in tensors.items()}
    large |= stored.blank_states(group.device) if stored else {}
    files.read(folder, large, group)
    install(module, values)
    for name, value in own["extra state"].items():
        module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
    if stored:
        stored.restore(small | large)
    for name, target in objects.items():
        target.load_state_dict(own["objects"][name])
    for name, (_, restore) in _generators(group.device).items():
        if name in own["random"]:
            restore(own["random"][name])
    return own["values"]
