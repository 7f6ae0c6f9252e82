"""The vendors' attention ops, which all import as one."""

import math
from typing import Any, NamedTuple

from ... import torch_internals as internals
from ...dialects.literals import Scalar
from ...dialects.ops import Value, primitive_of, producer, type_of
from ...dialects.primitive import require
from ...dialects.primitives import Attention, AttentionBackward, Broadcast, Concat, Pad, Slice
from ...sharding.sizes import divide
from ..trace import aten
from .context import Context, imports


def _repeated(b: Context, shared: Value, q: Value) -> Value:
    """Keys or values with a head for each query. They split more freely, and a pass shares them again."""
    batch, groups, *rest = type_of(shared).shape
    copies = divide(type_of(q).shape[1], groups)
    require(copies is not None, "its heads do not form groups")
    spaced = b.broadcast(b.reshape(shared, (batch, groups, 1, *rest)), (batch, groups, copies or 1, *rest))
    return shared if copies == 1 else b.reshape(spaced, (batch, type_of(q).shape[1], *rest))


def _summed(b: Context, gradient: Value, shared: Value) -> Value:
    batch, groups, *rest = type_of(shared).shape
    copies = divide(type_of(gradient).shape[1], groups) or 1
    summed = b.reduce("sum", b.reshape(gradient, (batch, groups, copies, *rest)), [2])
    return b.reshape(summed, type_of(shared).shape)


def _inputs(b: Context, q: Value, k: Value, v: Value, mask: Value | None, *seeds: Value) -> list[Value]:
    require(type_of(q).rank == type_of(k).rank == 4, "it needs a dimension of heads")
    masks = [] if mask is None else [b.reshape(mask, (1,) * (4 - type_of(mask).rank) + type_of(mask).shape)]
    masks = [b.cast(mask, type_of(q).dtype) for mask in masks]
    return [q, _repeated(b, k, q), _repeated(b, v, q), *seeds, *masks]


def _scale(b: Context, q: Value, scale: float | None) -> Scalar:
    width = type_of(q).shape[-1]
    require(scale is not None or (isinstance(width, int) and width), "its scale depends on a symbol")
    return Scalar.of(1 / math.sqrt(b.hint(width)) if scale is None else float(scale))


@imports(aten._scaled_dot_product_flash_attention_for_cpu)
def _attention(
    b: Context, q: Value, k: Value, v: Value, dropout: float, causal: bool, mask: Any, scale: Any
) -> Any:
    return b.emit(Attention(_scale(b, q, scale), causal), *_inputs(b, q, k, v, mask))


@imports(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _attention_backward(
    b: Context, grad: Value, q: Value, k: Value, v: Value, *arguments: Any
) -> list[Value]:
    output, log_sum_exp, _, causal, mask, scale = arguments
    primitive = AttentionBackward(_scale(b, q, scale), causal)
    of_q, of_k, of_v = b.emit(primitive, grad, output, log_sum_exp, *_inputs(b, q, k, v, mask))
    return [of_q, _summed(b, of_k, k), _summed(b, of_v, v)]


_FLASH = aten._scaled_dot_product_flash_attention.default
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_ON_GPU = ("flash", "efficient", "cudnn")


class _Forward(NamedTuple):
    """What a GPU form's backward needs, in place of the vendor's padded statistics and random state."""

    primitive: Attention
    seeds: list[Value]
    log_sum_exp: Value


def _named(b: Context, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {spec.name: value for spec, value in zip(internals.schema(b.call.op).arguments, arguments)}


def _as_given(mask: Value | None) -> Value | None:
    """The mask before torch expanded it and padded its rows for alignment."""
    while mask is not None and isinstance(primitive_of(mask), Broadcast):
        mask = producer(mask).operands[0]
    if mask is not None and isinstance(cut := primitive_of(mask), Slice) and (cut.start, cut.step) == (0, 1):
        padded = producer(mask).operands[0]
        if primitive_of(padded) == Concat(cut.dim):
            first = next((x for x in producer(padded).operands if type_of(x).shape[cut.dim] != 0), mask)
            return first if type_of(first) == type_of(mask) else mask
    return mask


@imports(*(getattr(aten, f"_scaled_dot_product_{vendor}_attention").default for vendor in _ON_GPU))
def _gpu_attention(b: Context, *arguments: Any) -> list[Value]:
    named, (q, k, v) = _named(b, arguments), arguments[:3]
    require(not named.get("return_debug_mask"), "its mask is the vendor's own")
    # Flash attention aligns a causal mask with the last key, and all others with the first.
    is_square = type_of(q).shape[-2] == type_of(k).shape[-2]
    require(is_square or not named["is_causal"] or b.call.op is not _FLASH, "its causal mask is shifted")
    dropout = Scalar.of(float(named["dropout_p"])) if named["dropout_p"] else None
    # Only one kernel gives a mask's gradient, and after dropout backward cannot change kernels.
    of_scores = bool(dropout) and b.call.op is _EFFICIENT and named["attn_bias"] is not None
    scale = _scale(b, q, named["scale"])
    primitive = Attention(scale, named["is_causal"], dropout, of_scores, b.call.stream or 0)
    seeds = [b.seed] if dropout else []
    output, log_sum_exp = b.emit(primitive, *_inputs(b, q, k, v, _as_given(named.get("attn_bias")), *seeds))
    b.notes[b.call] = _Forward(primitive, seeds, log_sum_exp)
    others = [b.type_of(result) for result in b.call.results[1:] if result]
    made = [b.constant(0, tensor.dtype, tensor.shape) for tensor in others]
    if b.call.results[1] and others[0].numel != 0:
        spare = others[0].shape[2] - type_of(q).shape[2]
        made[0] = b.reshape(b.one(Pad(2, 0, spare), log_sum_exp), others[0].shape)
    return [output, *made]


@imports(*(getattr(aten, f"_scaled_dot_product_{vendor}_attention_backward").default for vendor in _ON_GPU))
def _gpu_attention_backward(b: Context, *arguments: Any) -> list[Value] | None:
    named, (grad, q, k, v) = _named(b, arguments), arguments[:4]
    forward = b.notes.get(_named(b, tuple(b.call.arguments))["logsumexp"].call)
    if not isinstance(forward, _Forward):
        return None
    made, of_scores = forward.primitive, any(b.call.results[3:])
    primitive = AttentionBackward(made.scale, made.causal, made.dropout, of_scores, made.stream)
    inputs = _inputs(b, q, k, v, _as_given(named.get("attn_bias")), *forward.seeds)
    of_q, of_k, of_v, *scores = b.emit(primitive, grad, named["out"], forward.log_sum_exp, *inputs)
    gradients = [of_q, _summed(b, of_k, k), _summed(b, of_v, v)]
    if scores:
        shape = type_of(named["attn_bias"]).shape
        repeated = [dim for dim, size in enumerate((1,) * (4 - len(shape)) + shape) if size == 1]
        gradients.append(b.reshape(b.reduce("sum", scores[0], repeated), shape))
    return [gradient for gradient, result in zip(gradients, b.call.results) if result]
