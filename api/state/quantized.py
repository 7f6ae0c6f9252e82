"""Stored weights that come with scales: float8 ones are multiplied by them, and all others refused."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...runtime.tensors.lazy import Box, LazyTensor

_SUFFIX = "_scale_inv"
_SCALES = re.compile(r"(^|\.)(weight_scale\w*|scale_weight|\w*scales|\w*_scale_inv|absmax|SCB)$")


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _read_scaled(weight: LazyTensor, scales: LazyTensor, block: Sequence[int], box: Box) -> Tensor:
    indices = [torch.arange(part.start, part.stop) // size for part, size in zip(box, block)]
    return weight.read(box).float() * scales.whole().float()[torch.meshgrid(*indices, indexing="ij")]


def _block_size(path: Path) -> list[int] | None:
    config = (path if path.is_dir() else path.parent) / "config.json"
    settings = json.loads(config.read_bytes()).get("quantization_config") if config.is_file() else None
    return (settings or {}).get("weight_block_size")


def dequantized(
    stored: Mapping[str, LazyTensor], path: Path, names: Collection[str]
) -> dict[str, LazyTensor]:
    """`stored` with block-wise float8 weights multiplied by their scales, unless the module holds those."""
    found = dict(stored)
    keys = [key for key in stored if key + _SUFFIX in stored and key + _SUFFIX not in names]
    size = _block_size(path) if keys else None
    for key in keys:
        weight, scales = stored[key], stored[key + _SUFFIX]
        if not (_is_float8(weight) and scales.is_floating_point()):
            continue
        block = [*[1] * (weight.dim() - len(size)), *size] if size else []
        if scales.numel() == 1:
            block, scales = weight.shape, cast(LazyTensor, scales.reshape([1] * weight.dim()))
        if block and [-(-length // step) for length, step in zip(weight.shape, block)] == list(scales.shape):
            like = torch.empty(weight.shape, dtype=torch.float32, device="meta")
            found[key] = LazyTensor.of(like, partial(_read_scaled, weight, scales, block), [key])
            del found[key + _SUFFIX]
    return found


def require_unquantized(
    stored: Mapping[str, LazyTensor], loads: Sequence[tuple[str, Tensor, LazyTensor]], path: Path
) -> None:
    """Refuse `loads` that would take quantized numbers for the weights, or leave scales unread."""
    unread = stored.keys() - {key for _, _, source in loads for key in source.sources}
    reasons = [f"{key!r} holds scales" for key in sorted(unread) if _SCALES.search(key)]
    beside_unread = {key.rpartition(".")[0] for key in unread}
    for name, tensor, source in loads:
        has_more = any(key.rpartition(".")[0] in beside_unread for key in source.sources)
        is_coded = not source.is_floating_point() or (_is_float8(source) and has_more)
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and is_coded:
            reasons.append(f"{name!r} is stored as {source.dtype}")
    if reasons:
        raise UnsupportedError(
            f"{path} is quantized: {reasons[0]}.\n  Nothing was changed. Only float8 weights with "
            "weight_scale_inv are read. Pass the unquantized model, or dequantize it with transformers first."
        )
