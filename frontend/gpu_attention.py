"""Traces attention as a GPU runs it, for a prediction from the meta device.

Such a trace is made on the CPU, where torch spells attention out if it has dropout or narrower values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .trace import aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The result of a GPU's kernel, unless the CPU has one too or a GPU has none."""
    inputs, dtype = (query, key, value), query.dtype
    if not query.is_cpu or not (dropout_p or query.shape[-1] != value.shape[-1]) or dtype == torch.float64:
        return None
    if any(x.dim() != 4 or len(x) != len(query) for x in inputs) or key.shape[1] != value.shape[1]:
        return None
    if query.shape[1] != key.shape[1] and not enable_gqa:
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = bias.to(dtype).expand(*query.shape[:3], key.shape[2])
    kernel = aten._scaled_dot_product_efficient_attention
    return kernel(*(x.to(dtype) for x in inputs), attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class GpuAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fused = _attention(*args, **kwargs or {}) if func is F.scaled_dot_product_attention else None
        return func(*args, **kwargs or {}) if fused is None else fused
