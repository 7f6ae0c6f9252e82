"""The ATen forms of the primitives that take more than one call. Generated code knows this as `ops`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from ..allocation import large_mm
from ..seeding import seeded_generator
from .checks import Checks
from .cpu_linear import wide_linear
from .float8 import scaled_matmul
from .grouped import grouped_matmul
from .masks import Mask
from .routing import pack_tokens, route_totals, sort_pairs, sum_rows
from .sdpa import attention, attention_backward
from .tiled_sdpa import tiled_attention, tiled_attention_backward
from .vocabulary import check_labels, cross_entropy_grad, embedding, embedding_backward, pick, sum_exp
from .widened import widened_product

__all__ = [
    "Checks",
    "Mask",
    "attention",
    "attention_backward",
    "check_labels",
    "cross_entropy_grad",
    "embedding",
    "embedding_backward",
    "gelu",
    "grouped_matmul",
    "large_mm",
    "linear",
    "pack_tokens",
    "pick",
    "route_totals",
    "scaled_matmul",
    "silu",
    "sort_pairs",
    "sum_exp",
    "sum_rows",
    "tiled_attention",
    "tiled_attention_backward",
    "wide_linear",
    "widened_product",
]

aten: Any = torch.ops.aten

# SplitMix64's constants, as signed integers.
GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def silu_(x: Tensor) -> Tensor:
    return silu(x, inplace=True)


def copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def dense(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with no gaps, and with its dimensions in this order in memory."""
    return x.permute(list(order)).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def pad(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    length = x.shape[dim]
    padded = x.new_zeros((*x.shape[:dim], before + length + after, *x.shape[dim + 1 :]))
    padded.narrow(dim, before, length).copy_(x)
    return padded


def extreme(kind: str, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The "max" or "min" of a shard that may be empty."""
    if all(x.shape[dim] for dim in dims):
        return (x.amax if kind == "max" else x.amin)(dims, keepdim=True)
    limits = (
        (-math.inf, math.inf)
        if x.is_floating_point()
        else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )
    return x.new_full([1 if dim in dims else size for dim, size in enumerate(x.shape)], limits[kind == "min"])


def uniform(positions: Tensor, seed: Tensor, stream: int) -> Tensor:
    state = torch.add(seed ^ stream, positions, alpha=GAMMA)
    for shift, factor in _MIXERS:
        state.bitwise_xor_((state >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor)
    # SplitMix64's last step leaves the top bits as they are.
    return state.bitwise_right_shift_(40).bitwise_and_((1 << 24) - 1).to(torch.float32).mul_(2.0**-24)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, stats: torch.dtype) -> tuple[Tensor, ...]:
    output, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
    return output, mean.to(stats), rstd.to(stats)


def layer_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor, ...]:
    if not x.numel():
        return torch.zeros_like(x), torch.zeros_like(weight), torch.zeros_like(weight)
    stats = (mean.contiguous(), rstd.contiguous())
    return aten.native_layer_norm_backward.default(grad, x, weight.shape, *stats, weight, weight, wanted)


def operator(target: str) -> Any:
    namespace, name, overload = target.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


class Written(NamedTuple):
    """An operand that an opaque op writes to. The op gets a copy."""

    tensor: Tensor


def _flattened(value: object) -> list[Any]:
    return (
        [leaf for item in value for leaf in _flattened(item)] if isinstance(value, list | tuple) else [value]
    )


def only(returned: object) -> Tensor:
    return returned if isinstance(returned, Tensor) else _flattened(returned)[0]


def call(op: Callable[..., Any], picks: tuple[int, ...] | None, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """The op's flattened returns, then the copies that it wrote to; or those of them in `picks`."""
    copies: list[Tensor] = []

    def prepared(argument: Any) -> Any:
        if isinstance(argument, Written):
            copies.append(argument.tensor.clone())
            return copies[-1]
        return [prepared(item) for item in argument] if isinstance(argument, list) else argument

    returned = op(*map(prepared, args), **{name: prepared(value) for name, value in kwargs.items()})
    results = _flattened(returned) + copies
    return results if picks is None else [results[index] for index in picks]


def seeded(op: Callable[..., Any], seed: Tensor, stream: int) -> Callable[..., Any]:
    """`op`, drawing the same numbers on every rank that has the same seed."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with seeded_generator(seed, stream, f"the random op {op}"):
            return op(*args, **kwargs)

    return run
