"""Attention through the vendors' kernels. The kernel is chosen here, for the shard and the form at hand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..seeding import kept_with, mixed, seeded_generator
from .sdpa_vendors import AttentionInputs, AttentionResult, CpuFlash, Cudnn, Efficient, Flash, Plain, Vendor

aten: Any = torch.ops.aten

CPU, FLASH, CUDNN, EFFICIENT, PLAIN = CpuFlash(), Flash(), Cudnn(), Efficient(), Plain()
_PREFERRED = {SDPBackend.FLASH_ATTENTION.value: FLASH, SDPBackend.CUDNN_ATTENTION.value: CUDNN}
_HALVES = (torch.float16, torch.bfloat16)
_MAX_REMEMBERED = 1024
_chosen: dict[object, Vendor] = {}


def _readable(x: Tensor) -> Tensor:
    """`x`, or a copy that the kernels can read.

    They take any strides but the last, and do not check it. On a GPU they also want alignment.
    """
    if x.stride(-1) == 1 and (x.is_cpu or not (x.data_ptr() % 16 or any(s % 8 for s in x.stride()[:-1]))):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _torch_prefers(p: AttentionInputs) -> Vendor | None:
    """Torch's own choice, asked with gradients: some kernels' backward takes less than their forward."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x.new_empty(x.shape).requires_grad_() for x in p[:3]]
        try:
            choice = aten._fused_sdp_choice.default(*inputs, p.mask, p.dropout, p.causal, enable_gqa=True)
        except RuntimeError:
            return None
    return _PREFERRED.get(choice)


def _gpu_vendor(p: AttentionInputs, of_scores: bool) -> Vendor:
    q, v = p.q, p.v
    if not of_scores and (preferred := _torch_prefers(p)):
        return preferred
    is_aligned = all(x.shape[3] * x.element_size() % 16 == 0 for x in (q, v))
    return EFFICIENT if is_aligned and q.dtype in (*_HALVES, torch.float32) else PLAIN


def vendor_for(p: AttentionInputs, of_scores: bool = False) -> Vendor:
    if p.q.is_cpu:
        return PLAIN if p.dropout or of_scores or p.q.shape[3] != p.v.shape[3] else CPU
    if not p.q.is_cuda:
        return PLAIN
    masked = None if p.mask is None else (p.mask.shape, p.mask.stride(3))
    key = (p.q.device, p.q.dtype, p.q.shape, p.k.shape, p.v.shape, masked, *p[5:], of_scores)
    if key not in _chosen:
        if len(_chosen) >= _MAX_REMEMBERED:
            _chosen.clear()
        _chosen[key] = _gpu_vendor(p, of_scores)
    return _chosen[key]


def _inputs_of(inputs: Sequence[Tensor], scale: float, causal: bool, dropout: float) -> AttentionInputs:
    q, k, v = map(_readable, inputs[:3])
    return AttentionInputs(q, k, v, next(iter(inputs[4 if dropout else 3 :]), None), scale, causal, dropout)


def _stream_of_shard(stream: int, start: Sequence[int]) -> int:
    return stream ^ mixed(start[0] << 32 | start[1])


def _with_dropout(
    p: AttentionInputs, seed: Tensor, stream: int, of_scores: bool
) -> tuple[Vendor, AttentionResult]:
    """Run forward with dropout, and return the vendor too.

    The kernels draw from torch's generator. What backward needs to draw the same stays with the seed.
    """
    kept = kept_with(seed)
    vendor = kept[stream][0] if stream in kept else vendor_for(p, of_scores)
    with seeded_generator(seed, stream, "dropout inside attention"):
        done = vendor.forward(p)
    # The plain form's state is its whole mask, which is better drawn again.
    kept[stream] = vendor, None if vendor is PLAIN else done.state
    return vendor, done


def attention(
    *inputs: Tensor,
    scale: float,
    causal: bool,
    dropout: float = 0.0,
    stream: int = 0,
    start: Sequence[int] = (0, 0),
    of_scores: bool = False,
) -> Sequence[Tensor]:
    """The output and the log-sum-exp. `inputs` are `q, k, v`, the seed if there is dropout, and any mask."""
    q, k, v = inputs[:3]
    if not q.numel() or not k.numel():
        wide = torch.promote_types(q.dtype, torch.float32)
        return q.new_zeros((*q.shape[:3], v.shape[3])), q.new_zeros(q.shape[:3], dtype=wide)
    p = _inputs_of(inputs, scale, causal, dropout)
    if dropout:
        return _with_dropout(p, inputs[3], _stream_of_shard(stream, start), of_scores)[1][:2]
    return vendor_for(p).forward(p)[:2]


def attention_backward(
    grad: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    *inputs: Tensor,
    scale: float,
    causal: bool,
    dropout: float = 0.0,
    stream: int = 0,
    start: Sequence[int] = (0, 0),
    of_scores: bool = False,
) -> Sequence[Tensor]:
    q, k, v = inputs[:3]
    if not q.numel() or not k.numel():
        zeros = [*map(torch.zeros_like, (q, k, v))]
        return [*zeros, q.new_zeros((*q.shape[:3], k.shape[2]))] if of_scores else zeros
    p, done = _inputs_of(inputs, scale, causal, dropout), AttentionResult(_readable(output), log_sum_exp)
    if dropout:
        seed, stream = inputs[3], _stream_of_shard(stream, start)
        vendor, state = kept_with(seed).get(stream, (PLAIN, None))
        if state is None:
            vendor, (*_, state) = _with_dropout(p, seed, stream, of_scores)
        done = done._replace(state=state)
    else:
        vendor = vendor_for(p, of_scores)
    return vendor.backward(p, _readable(grad), done, of_scores)[: 4 if of_scores else 3]
