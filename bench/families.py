"""The kinds of work between matmuls, each as a plain function with inputs of a training step's size."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from decoder import Sizes, rotated
from torch import Tensor


def residual_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def residual_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
    total = x + residual
    return total, F.layer_norm(total, weight.shape, weight, bias)


def swiglu(gate: Tensor, up: Tensor) -> Any:
    return (F.silu(gate) * up,)


def bias_gelu(x: Tensor, bias: Tensor) -> Any:
    return (F.gelu(x + bias, approximate="tanh"),)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return tuple(rotated(x.transpose(1, 2), cos, sin) for x in (q, k))


def dropout_residual(x: Tensor, residual: Tensor) -> Any:
    return (residual + F.dropout(x, 0.1),)


def cross_entropy(logits: Tensor, labels: Tensor) -> Any:
    return (F.cross_entropy(logits.float(), labels),)


def softmax(x: Tensor) -> Any:
    return (x.softmax(-1),)


def transposed_sum(x: Tensor, y: Tensor) -> Any:
    return (x + y.t(),)


Family = tuple[Callable[..., Any], Callable[[], tuple[Tensor, ...]]]


def families(sizes: Sizes, batch: int, length: int, device: str) -> dict[str, Family]:
    """The families by name, each as its function and a maker of its bf16 inputs."""

    def learned(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)

    def hidden(width: int = sizes.hidden) -> Tensor:
        return learned(batch, length, width)

    def labelled(entries: int) -> tuple[Tensor, Tensor]:
        return learned(length, entries), torch.randint(entries, (length,), device=device)

    def heads() -> tuple[Tensor, ...]:
        tables = (learned(length, sizes.head).detach() for _ in range(2))
        return *(learned(batch, length, n, sizes.head) for n in (sizes.heads, sizes.key_heads)), *tables

    width, tokens = sizes.hidden, batch * length
    return {
        "residual + RMSNorm": (residual_rms_norm, lambda: (hidden(), hidden(), learned(width))),
        "residual + LayerNorm": (
            residual_layer_norm,
            lambda: (hidden(), hidden(), learned(width), learned(width)),
        ),
        "SwiGLU": (swiglu, lambda: (hidden(sizes.inner), hidden(sizes.inner))),
        "bias + GELU": (bias_gelu, lambda: (hidden(sizes.inner), learned(sizes.inner))),
        "rotary embedding": (rotary, heads),
        "dropout + residual": (dropout_residual, lambda: (hidden(), hidden())),
        "cross-entropy": (cross_entropy, lambda: labelled(sizes.vocabulary)),
        "cross-entropy, odd rows": (cross_entropy, lambda: labelled(sizes.vocabulary // 2 + 1)),
        "softmax": (softmax, lambda: (hidden(),)),
        "transposed operand": (transposed_sum, lambda: (learned(tokens, width), learned(width, tokens))),
    }
