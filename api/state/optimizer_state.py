"""An optimizer's state in a checkpoint, keyed by parameter names as FSDP2's is.

What to load is read from the checkpoint's metadata, so no optimizer step is needed to shape it.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ...errors import ShardwrightError
from ...runtime.tensors.parameters import rebind
from ...runtime.tensors.subclasses import distribute, empty_on
from .key_paths import KeyPath, put
from .materialize import mismatch

logger = logging.getLogger("shardwright")


def _named_groups(module: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    if not isinstance(optimizer, Optimizer):
        raise ShardwrightError(f"{optimizer!r} is not an optimizer.\n  Pass other objects by keyword.")
    rebind(optimizer)
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ShardwrightError(
            "the optimizer trains a tensor that is no parameter of the module, so it has no name to be saved "
            "under.\n  Pass a module that holds all of them, such as an nn.ModuleDict."
        )
    return [{names[id(p)]: p for p in group["params"]} for group in optimizer.param_groups]


def named_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict`, with names for the numbers of parameters."""
    groups, packed = _named_groups(module, optimizer), optimizer.state_dict()
    names = {
        i: name for g, named in zip(packed["param_groups"], groups) for i, name in zip(g["params"], named)
    }
    return packed | {
        "state": {names[index]: state for index, state in packed["state"].items()},
        "param_groups": [
            group | {"params": [*named]} for group, named in zip(packed["param_groups"], groups)
        ],
    }


class StoredOptimizer:
    """An optimizer's part of a checkpoint. `paths` says where each key lay in the saved dictionaries."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        paths: Mapping[str, KeyPath],
        entries: Mapping[str, Any],
    ) -> None:
        self.optimizer, self.entries, self.groups = optimizer, entries, _named_groups(module, optimizer)
        self.parameters = {name: parameter for group in self.groups for name, parameter in group.items()}
        roots = [path[:-3] for path in paths.values() if path[-3::2] == ("param_groups", "params")]
        root = next((root for root in roots if root == ("optimizer",)), roots[0] if roots else None)
        inside = {
            k: path[len(root) :]
            for k, path in paths.items()
            if root is not None and path[: len(root)] == root
        }
        self.settings = {key: path for key, path in inside.items() if path[0] == "param_groups"}
        self.states = {key: path for key, path in inside.items() if path[0] == "state" and len(path) > 2}
        self.states = {key: path for key, path in self.states.items() if path[1] in self.parameters}
        self._shapes = {key: entries[key].size for key in self.states if hasattr(entries[key], "size")}
        votes = Counter[KeyPath]()
        for key, shape in self._shapes.items():
            name, kind = self.states[key][1], self.states[key][2:]
            votes[kind] += 1 if shape == self.parameters[name].shape else -1
        # The kinds of state that have a value for each element of their parameter.
        self._per_element = {kind for kind, count in votes.items() if count >= 0 and kind != ("step",)}

    def blank_settings(self) -> dict[str, Any]:
        return {key: self._blank(key) for key in self.settings}

    def _tree(self, paths: Mapping[str, KeyPath], loaded: Mapping[str, Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {"state": {}, "param_groups": []}
        for key, path in paths.items():
            put(tree, path, loaded[key])
        return tree

    def problems(self, loaded: Mapping[str, Any]) -> list[str]:
        """What does not fit the optimizer, given the loaded settings."""
        saved = self._tree(self.settings, loaded)["param_groups"]
        if len(saved) != len(self.groups):
            return [f"it has {len(saved)} parameter groups of an optimizer, not {len(self.groups)}."]
        kinds: dict[str, dict[KeyPath, str]] = {}
        for key, path in self.states.items():
            kinds.setdefault(path[1], {})[path[2:]] = key
        found = []
        for index, (ours, theirs, live) in enumerate(zip(self.groups, saved, self.optimizer.param_groups)):
            found += [
                f"the optimizer's group {index} has {name!r} on one side only."
                for name in sorted(ours.keys() ^ set(theirs["params"]))
            ]
            if self.optimizer.defaults.keys() - theirs.keys() and theirs.keys() - live.keys() - {
                "initial_lr"
            }:
                found.append(f"its settings are not those of {type(self.optimizer).__name__}.")
            # State that is factored over rows and columns exists only for some ranks of tensor.
            usual = {(ours[name].dim() > 1, kind) for name in ours if name in kinds for kind in kinds[name]}
            for name in (name for name in ours if name in kinds):
                for kind in sorted((k for wide, k in usual if wide == (ours[name].dim() > 1)), key=str):
                    key, label = kinds[name].get(kind), ".".join(map(str, (name, *kind)))
                    if key is None or (kind in self._per_element and key in self._shapes):
                        found += mismatch(label, ours[name].shape, key, self._shapes if key else {})
            if kinds and (fresh := [name for name in ours if name not in kinds and ours[name].requires_grad]):
                logger.warning("the checkpoint has no optimizer state for %s", ", ".join(fresh))
        return found

    def _blank(self, key: str, parameter: Tensor | None = None, device: Any = "cpu") -> Any:
        if not hasattr(entry := self.entries[key], "size"):
            return None
        if parameter is not None and self.states[key][2:] in self._per_element:
            return empty_on(parameter, device, entry.properties.dtype)
        blank = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        if isinstance(parameter, DTensor) and blank.dim():
            return distribute(blank.to(device), (), parameter.device_mesh)
        return blank

    def blank_states(self, device: torch.device) -> dict[str, Any]:
        """Empty tensors to load the state into. The old state goes first, so that a rank never holds two."""
        self.optimizer.state.clear()
        return {key: self._blank(key, self.parameters[path[1]], device) for key, path in self.states.items()}

    def restore(self, loaded: Mapping[str, Any], added: Mapping[str, Any]) -> None:
        """Load the state, and what hooks or a subclass had `added` beside it."""
        tree = self._tree(self.settings | self.states, loaded)
        index = {name: position for position, name in enumerate(self.parameters)}
        groups = [
            live | saved | {"params": [index[name] for name in named]}
            for live, saved, named in zip(self.optimizer.param_groups, tree["param_groups"], self.groups)
        ]
        state = {index[name]: state for name, state in tree["state"].items()}
        self.optimizer.load_state_dict({**added, "state": state, "param_groups": groups})
