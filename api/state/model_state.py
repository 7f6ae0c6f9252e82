"""A module's part of a checkpoint. It goes in through `load_state_dict`, so that hooks see it."""

import inspect
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals as internals
from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors import checkpoint_files as files
from ...runtime.tensors.dtensors import own_part
from ...runtime.tensors.parameters import install
from ...runtime.tensors.subclasses import empty_on
from .key_paths import KeyPath, put
from .materialize import computed_values, mismatch, own_tensors, refuse

logger = logging.getLogger("shardwright")


def _is_extra(name: str, value: object) -> bool:
    return not isinstance(value, Tensor) or name.rpartition(".")[2] == "_extra_state"


def extra_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state dict holds besides weights. Each rank keeps its own."""
    return {name: value for name, value in state.items() if _is_extra(name, value)}


def _model_root(names: Mapping[str, Any], paths: Mapping[str, KeyPath]) -> KeyPath:
    """Where the model's keys lie. Other programs save it under a key of their own choice, or none."""
    counts = Counter(path[:-1] for path in paths.values() if path[-1] in names)
    if ("model",) in counts or (not counts and any(path[0] == "model" for path in paths.values())):
        return ("model",)
    return max(counts, key=counts.__getitem__, default=())


class StoredModel:
    """Matches a module's state dict with a checkpoint. `problems` says what does not fit."""

    def __init__(self, module: nn.Module, paths: Mapping[str, KeyPath], entries: Mapping[str, Any]) -> None:
        self.module, self.entries, self.state = module, entries, module.state_dict(keep_vars=True)
        root = _model_root(self.state, paths)
        inside = {key: path[len(root) :] for key, path in paths.items() if path[: len(root)] == root}
        keys = {path[0]: key for key, path in inside.items() if len(path) == 1}
        shapes = {name: entries[key].size for name, key in keys.items() if hasattr(entries[key], "size")}
        # These may rename or resize what is stored, so only they can tell whether it fits.
        loaders = tuple(
            f"{path}." if path else ""
            for path, part in module.named_modules(remove_duplicate=False)
            if internals.has_own_loading(part)
        )
        extras, tied = extra_state(self.state), dict[int, list[str]]()
        for name, tensor in self.state.items():
            if name not in extras:
                tied.setdefault(id(tensor), []).append(name)
        # By key, the names of a tensor that is read in the layout that it has in the module.
        self.matched: dict[str, list[str]] = {}
        self.problems: list[str] = []
        self.doubts: dict[str, list[str]] = {}
        for names in tied.values():
            stored = next((name for name in names if name in shapes), None)
            if not (problems := mismatch(names[0], self.state[names[0]].shape, stored, shapes)):
                self.matched[keys[stored]] = names
            elif names[0].startswith(loaders):
                self.doubts[names[0]] = problems
            else:
                self.problems += problems
        taken = {name for names in self.matched.values() for name in names}
        # By key, the place in the state dict of what is read whole, as it was stored.
        self.unmatched = {
            key: path
            for key, path in inside.items()
            if path[0] in extras or (len(path) == 1 and path[0] not in taken and path[0].startswith(loaders))
        }
        self.keys = [*self.matched, *self.unmatched]

    def _blank(self, key: str, name: str, device: torch.device) -> Tensor | None:
        entry, model = self.entries[key], self.state.get(name)
        if not hasattr(entry, "size"):
            return None
        if not isinstance(model, Tensor):
            return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        device = device if model.is_meta else model.device
        if key in self.matched:
            return empty_on(model, device)
        if model.shape == entry.size:
            return empty_on(model, device, entry.properties.dtype)
        return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)

    def load(self, folder: Path, extras: Mapping[str, Any], group: RankGroup) -> None:
        """Read the tensors beside the module's own, and then load them and this rank's `extras`."""
        what, module = f"load {folder}", self.module
        with group.sharing_io_errors(what):
            unmatched = {key: path for key, path in self.unmatched.items() if path[0] not in extras}
            names = {key: found[0] for key, found in (self.matched | unmatched).items()}
            loaded = {key: self._blank(key, name, group.device) for key, name in names.items()}
        files.read(folder, loaded, group)
        before, own = dict(self.state), own_tensors(module)
        # The module's own dictionary is filled, since it carries the versions of the submodules.
        self.state.clear()
        self.state.update({name: loaded[key] for key, names in self.matched.items() for name in names})
        for key, path in unmatched.items():
            put(self.state, path, loaded[key])
        self.state.update(extras)
        given = {
            id(before[name]): value
            for name, value in self.state.items()
            if id(before.get(name)) in own and before[name].is_meta and name not in self.doubts
        }
        values = computed_values(module, given, group) | given
        with group.sharing_io_errors(what):
            install(module, values)
            self._load_state(folder, before, own)

    def _load_state(self, folder: Path, before: Mapping[str, Any], own: set[int]) -> None:
        load = self.module.load_state_dict
        # A hook may leave tensors out of the state dict, so what is missing is judged here.
        options = {"strict": False} if {"strict", "kwargs"} & set(inspect.signature(load).parameters) else {}
        result, state = load(self.state, **options), self.state
        missing, unexpected = result if isinstance(result, tuple) else ((), ())
        problems = [problem for name in missing for problem in self.doubts.get(name, ())]
        for name in (name for name in unexpected if isinstance(before.get(name), Tensor)):
            if id(before[name]) in own and name not in self.doubts:
                # A hook renames it on the way out, and none renames it back.
                own_part(before[name]).detach().copy_(own_part(state[name]))
            elif name in self.doubts or any(other not in before for other in missing):
                problems += self.doubts.get(name, [f"load_state_dict has no place for {name!r}."])
        refuse(folder, problems, "Pass a checkpoint of this model.")
        if lost := [name for name in extra_state(before) if name not in state]:
            logger.warning("the checkpoint has no extra state for %s", ", ".join(lost))
