"""Each rank's own part of a checkpoint: a pickle of its random state and the extras.

DTensors in it are saved apart, as the model's are, so that any number of ranks can read them.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors.dtensors import layout_of
from ...runtime.tensors.subclasses import distribute, empty_on
from .foreign_shards import foreign_shard
from .key_paths import KeyPath
from .materialize import require_values

_RANKS, _SHARDED = "ranks", "sharded"


def _pickled(value: object, reference: Callable[[Any], object]) -> bytes:
    """A pickle in which `reference(x)`, unless it is None, stands for `x`."""

    class ReferencePickler(pickle.Pickler):
        persistent_id = staticmethod(reference)  # pyright: ignore[reportAssignmentType]

    ReferencePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _unpickled(content: bytes, resolve: Callable[[Any], object]) -> Any:
    class ReferenceUnpickler(pickle.Unpickler):
        persistent_load = staticmethod(resolve)  # pyright: ignore[reportAssignmentType]

    return ReferenceUnpickler(io.BytesIO(content)).load()


def _dtensors_in(value: object) -> list[DTensor]:
    found: dict[int, Tensor] = {}
    _pickled(value, lambda x: id(found.setdefault(id(x), x)) if isinstance(x, Tensor) else None)
    return [tensor for tensor in found.values() if isinstance(tensor, DTensor)]


def _axes(tensor: DTensor) -> tuple[Any, ...]:
    return tensor.device_mesh.mesh_dim_names, tuple(tensor.device_mesh.shape)


def packed(own: Mapping[str, Mapping[str, Any]], group: RankGroup) -> dict[str, Any]:
    """The entries to save for a rank's state, which is given by section and name."""
    references: dict[int, tuple[Any, ...]] = {}
    sharded: dict[str, Any] = {}
    for section, values in own.items():
        for name, value in values.items():
            for index, tensor in enumerate(_dtensors_in(value)):
                # Any other may differ between ranks that hold the same part of it.
                spans_group = tensor.device_mesh.size() == dist.get_world_size(group.process_group)
                is_settled = not any(placement.is_partial() for placement in tensor.placements)
                if spans_group and is_settled:
                    sharded.setdefault(section, {}).setdefault(name, {})[str(index)] = tensor.detach()
                    places = references.setdefault(id(tensor), (_axes(tensor), layout_of(tensor), []))[2]
                    places.append((section, name, index))
    content = _pickled(own, lambda x: references.get(id(x)))
    return {_RANKS: {str(group.rank): content}} | ({_SHARDED: sharded} if sharded else {})


class StoredRank:
    """The state that this rank resumes from. With more ranks than saved it, some read the same."""

    def __init__(
        self, module: nn.Module, group: RankGroup, paths: Mapping[str, KeyPath], entries: Mapping[str, Any]
    ) -> None:
        self.group, self.paths, self.entries = group, paths, entries
        self.parameter = next((p for p in module.parameters() if isinstance(p, DTensor)), None)
        ranks = sum(path[0] == _RANKS and len(path) == 2 for path in paths.values())
        self.key = f"{_RANKS}.{group.rank % ranks}" if ranks else None

    def blank(self) -> dict[str, Any]:
        return {self.key: None} if self.key else {}

    def sharded_keys(self, objects: Collection[str]) -> list[str]:
        paths = {key: path for key, path in self.paths.items() if path[0] == _SHARDED and len(path) == 4}
        return [key for key, path in paths.items() if path[1] != "objects" or path[2] in objects]

    def _blank_tensor(self, key: str, axes: Any, layout: Any, models: list[DTensor]) -> Tensor:
        """Memory laid out like the first of `models`, or else as it was saved, or else whole."""
        entry, device = self.entries[key], self.group.device
        whole = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        if models and models[0].shape == whole.shape:
            return empty_on(models[0], device, whole.dtype)
        if self.parameter is not None and _axes(self.parameter) == axes:
            return empty_on(distribute(whole, layout, self.parameter.device_mesh), device)
        return empty_on(whole, device)

    def unpacked(
        self, loaded: Mapping[str, Any], objects: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state by section and name, and by key the tensors in it that are still to be read."""
        blanks: dict[str, Any] = {}
        models: dict[str, list[DTensor]] = {}

        def resolve(reference: Any) -> Tensor | None:
            axes, layout, places = reference
            if not (places := [place for place in places if place[0] != "objects" or place[1] in objects]):
                return None
            section, name, index = places[0]
            if section == "objects" and name not in models:
                models[name] = _dtensors_in(getattr(objects[name], "state_dict", dict)())
            if (key := f"{_SHARDED}.{section}.{name}.{index}") not in blanks:
                like = models[name][index:] if section == "objects" else []
                blanks[key] = self._blank_tensor(key, axes, layout, like)
            return blanks[key]

        return defaultdict(dict, _unpickled(loaded[self.key], resolve) if self.key else {}), blanks

    def problems(self, own: Mapping[str, Any], objects: Mapping[str, Any]) -> list[str]:
        for target in objects.values():
            if isinstance(target, nn.Module):
                require_values(target, "restore")
        found = [f"it has no state for {name!r}." for name in objects if name not in own["objects"]]
        used = [*own["extra state"].items(), *own["values"].items()]
        used += [(name, value) for name, value in own["objects"].items() if name in objects]
        for name, value in used:
            reasons = filter(None, map(foreign_shard, _dtensors_in(value)))
            if reason := next(reasons, None):
                found.append(f"{name!r} holds {reason}.")
        return found
