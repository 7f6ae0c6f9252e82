"""Attention through the vendor's kernels."""

from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _rows_dense(x: Tensor) -> Tensor:
    """The kernels take any strides but the last, and do not check that one."""
    return x if x.stride(-1) == 1 else x.contiguous()


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    if not q.numel() or not k.numel():
        wide = torch.promote_types(q.dtype, torch.float32)
        return q.new_zeros((*q.shape[:3], v.shape[3])), q.new_zeros(q.shape[:3], dtype=wide)
    inputs = map(_rows_dense, (q, k, v))
    return aten._scaled_dot_product_flash_attention_for_cpu.default(
        *inputs, 0.0, causal, attn_mask=mask, scale=scale
    )


def attention_backward(
    grad: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
) -> tuple[Tensor, ...]:
    if not q.numel() or not k.numel():
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    inputs = map(_rows_dense, (grad, q, k, v, output))
    return aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *inputs, log_sum_exp, 0.0, causal, attn_mask=mask, scale=scale
    )
