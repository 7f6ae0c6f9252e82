"""Transformers' renames and merges between a model's tensors and those in its files, applied lazily."""

import copy
import sys
from collections.abc import Collection, Mapping
from typing import Any

from ...errors import UnsupportedError
from ...runtime.tensors.lazy import LazyTensor

Tensors = dict[str, LazyTensor]


def _converts(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    is_pretrained = modeling is not None and isinstance(model, modeling.PreTrainedModel)
    return is_pretrained and "transformers.core_model_loading" in sys.modules


def _lazy(name: str, converted: Any) -> LazyTensor:
    tensor = converted[0] if isinstance(converted, list) else converted
    if not isinstance(tensor, LazyTensor):
        raise UnsupportedError(
            f"transformers computes {name!r} in a way that cannot be followed shard by shard.\n"
            "  Use from_pretrained and save_pretrained."
        )
    return tensor


def from_files(model: Any, stored: Tensors, names: Collection[str]) -> tuple[Tensors, list[Any] | None]:
    """What `from_pretrained` would make of `stored` for a model with these `names`, and the mappings used."""
    if not _converts(model):
        return stored, None
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mappings: list[Any] = get_model_conversion_mapping(model)
    renamings = [mapping for mapping in mappings if isinstance(mapping, loading.WeightRenaming)]
    converters = [mapping for mapping in mappings if isinstance(mapping, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known, found, merges = dict.fromkeys(names, True), dict(stored), {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name in known and pattern is None:
            found[name] = stored[key]
        elif name in known and pattern is not None:
            merges[name] = merges.get(name) or copy.deepcopy(by_pattern[pattern])
            merges[name].add_tensor(name, key, pattern, stored[key])
    for first, merge in merges.items():
        converted = merge.convert(first, model=model, config=model.config)
        found |= {name: _lazy(name, tensor) for name, tensor in converted.items()}
    return found, [mapping for mapping in mappings if mapping.was_used()]


def note_loaded(model: Any, mappings: list[Any]) -> None:
    """Make saving write the names that were read, and no quantization that has been undone."""
    vars(model)["_weight_conversions"] = mappings
    if not getattr(model, "is_quantized", False):
        vars(model.config).pop("quantization_config", None)


def for_files(model: Any, tensors: Mapping[str, LazyTensor]) -> Tensors:
    """The tensors that `save_pretrained` would write."""
    if not _converts(model):
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    left_out = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept: Any = {name: tensor for name, tensor in tensors.items() if name not in left_out}
    return {name: _lazy(name, tensor) for name, tensor in revert_weight_conversion(model, kept).items()}
