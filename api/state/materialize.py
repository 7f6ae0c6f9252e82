"""`materialize`: gives a module that was built on the meta device its values, a shard on each rank."""

import difflib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...errors import ShardingError, ShardwrightError
from ...runtime.comm.rank_group import RankGroup
from ...runtime.progress import progress
from ...runtime.tensors.initializers import initial_values
from ...runtime.tensors.lazy import LazyTensor
from ...runtime.tensors.parameters import install
from ...runtime.tensors.subclasses import empty_on
from ...runtime.tensors.weights import read_into, stored_tensors
from ..driver.compiled import uncompiled
from ..entry import owner_of
from . import adapters, conversions, quantized
from .hub import weights_path

_Module = TypeVar("_Module", bound=nn.Module)
_Load = tuple[str, Tensor, LazyTensor]
_LISTED = 8


class PersistentTensor(NamedTuple):
    """A tensor of a module with all its names, of which tied weights have several."""

    tensor: Tensor
    names: list[str]


def persistent_tensors(module: nn.Module) -> list[PersistentTensor]:
    found: dict[int, PersistentTensor] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            found.setdefault(id(tensor), PersistentTensor(tensor, [])).names.append(name)
    return list(found.values())


def own_tensors(module: nn.Module) -> set[int]:
    """The ids of its parameters and buffers. Hooks and `get_extra_state` put others in a state dict."""
    return {id(tensor) for tensor in (*module.parameters(), *module.buffers())}


def require_values(module: nn.Module, action: str) -> None:
    for tensor, names in persistent_tensors(module):
        if tensor.is_meta:
            raise ShardwrightError(
                f"cannot {action} {names[0]!r}, which is on the meta device.\n  Fill it with sw.materialize."
            )


def refuse(source: object, problems: list[str], remedy: str) -> None:
    if problems:
        lines = [f"{source} does not fit the module: {problems[0]}", *problems[1:_LISTED]]
        if len(problems) > _LISTED:
            lines.append(f"And {len(problems) - _LISTED} more.")
        raise ShardwrightError("\n  ".join([*lines, f"Nothing was changed. {remedy}"]))


def mismatch(name: str, shape: Any, key: str | None, shapes: Mapping[str, Any]) -> list[str]:
    """What is wrong with the stored tensor `key` as the value of `name`, if anything is."""
    if key is None:
        close = difflib.get_close_matches(name, [k for k in shapes if k[-8:] == name[-8:]][:50], 1, 0.9)
        return [f"{name!r} is missing{f' (there is {close[0]!r})' if close else ''}."]
    if tuple(shapes[key]) != tuple(shape):
        return [f"{name!r} is stored with shape {list(shapes[key])}, but should be {list(shape)}."]
    return []


def require_settled_layouts(module: nn.Module) -> None:
    """Refuse a module on the meta device whose layouts are still to be inferred.

    Each rank would be filled with whole parameters, and split them at the first call.
    """
    owner = owner_of(module)
    if owner is None or owner.is_inferred or not any(parameter.is_meta for parameter in module.parameters()):
        return
    info, choices = owner.planned.info, owner.choices
    has_stages = any(p.home is not None for choice in choices.values() for _, p in choice.layout)
    for name, parameter in module.named_parameters():
        pins = choices[id(parameter)].pins if id(parameter) in choices else {}
        open_ = [axis for axis in info.layout_axes if axis not in pins or pins[axis].how != "fixed"]
        for axis in filter(None, [*open_, None if has_stages else info.pipeline_axis]):
            raise ShardingError(
                f"cannot fill {name!r} yet: its layout along {axis!r} is still to be inferred.\n"
                "  Pass example_inputs to sw.compile."
            )


def computed_values(
    module: nn.Module, given: Collection[int], group: RankGroup, last: Callable[[Any], object] | None = None
) -> dict[int, Tensor]:
    """The initializers' value, by id, for each tensor on the meta device that is not `given`."""
    named = (*module.named_parameters(), *module.named_buffers())
    wanted = {id(tensor): name for name, tensor in named if tensor.is_meta and id(tensor) not in given}
    has_adapters = adapters.is_wrapper(module) and any(id(p) in wanted for p in module.parameters())
    more: list[Callable[[Any], object]] = [adapters.initialize] if has_adapters else []
    if last:
        more.append(last)
    # An initializer may call a submodule, as one does that reads a parametrized weight.
    with uncompiled(module):
        values = initial_values(module, wanted, group, more) if wanted else {}
    if unset := [name for key, name in wanted.items() if key not in values]:
        raise ShardwrightError(
            f"nothing gives {', '.join(map(repr, unset[:_LISTED]))} a value: what a constructor "
            "computes on the meta device is lost.\n  Set it in a reset_parameters() method of its module, "
            "or assign a real tensor to it first. Nothing was changed."
        )
    return values


def _sources(module: nn.Module, path: Path, strict: bool) -> tuple[list[_Load], list[Any] | None]:
    """What to read into each tensor, and the mappings of transformers that this takes."""
    is_wrapped, tensors = adapters.is_wrapper(module), persistent_tensors(module)
    base, own_names = adapters.base_of(module), [name for _, names in tensors for name in names]
    in_base = {name: adapters.name_in_base(module, name) if is_wrapped else name for name in own_names}
    base_names = set(filter(None, in_base.values()))
    in_files = quantized.dequantized(stored_tensors(path), path, base_names)
    stored, mappings = conversions.from_files(base, in_files, base_names)
    shapes = {key: entry.shape for key, entry in stored.items()}
    # Hugging Face saves a model with or without the head that wraps it.
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    optional = getattr(base, "_keys_to_ignore_on_save", None) or ()
    found, problems = [], []
    for tensor, names in tensors:
        known = [name for name in map(in_base.get, names) if name is not None]
        spellings = [*names, *known, *(n.removeprefix(prefix) for n in known), *(prefix + n for n in known)]
        key = next((name for name in spellings if name in stored), None)
        if key is not None or (strict and known and known[0] not in optional):
            problems += mismatch(names[0], tensor.shape, key, shapes)
        if key is not None:
            found.append((names[0], tensor, stored[key]))
    quantized.require_unquantized(in_files, found, path)
    refuse(path, problems, "Pass this model's weights, or strict=False to initialize what they lack.")
    return found, mappings


def materialize(
    module: _Module,
    source: str | os.PathLike[str] | Callable[[_Module], object] | None = None,
    *,
    strict: bool = True,
) -> _Module:
    """Fill a module in place, and return it. Call it on all ranks, after `compile` or `shard`.

    Args:
        source: A safetensors file, a Hugging Face folder or a hub name. Each rank reads its own slices.
            With None, the module's own initializers fill what is on the meta device, with the same
            values under any plan. A function is called with the module after them, as one more.
        strict: If false, tensors that the files lack are initialized, or keep the values they have.
    """
    group, sources, mappings = RankGroup.of(module), [], None
    require_settled_layouts(module)
    if source is not None and not callable(source):
        with group.sharing_io_errors(f"read {source}"):
            sources, mappings = _sources(module, weights_path(source), strict)
    given, own = {id(tensor) for _, tensor, _ in sources}, own_tensors(module)
    values = computed_values(module, given, group, source if callable(source) else None)
    total = sum(stored.nbytes for _, _, stored in sources)
    with (
        # A function's text has its address, which differs between ranks.
        group.sharing_io_errors("fill the module" if callable(source) else f"read {source}"),
        torch.no_grad(),
        progress("Loading", total, not group.rank) as bar,
    ):
        for _, tensor, stored in sources:
            if tensor.is_meta or id(tensor) not in own:
                values[id(tensor)] = empty_on(tensor, group.device if tensor.is_meta else tensor.device)
            read_into(values.get(id(tensor), tensor), stored)
            bar.update(stored.nbytes)
    install(module, values)
    if mappings is not None:
        conversions.note_loaded(adapters.base_of(module), mappings)
    if derived := {name: values[id(tensor)] for name, tensor, _ in sources if id(tensor) not in own}:
        with group.sharing_io_errors(f"read {source}"):
            module.load_state_dict(derived, strict=False)
    return module
