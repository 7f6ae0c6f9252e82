"""The vendors' attention ops, which all import as one."""

import math
from typing import Any

from ...dialects.literals import Scalar
from ...dialects.ops import Value, type_of
from ...dialects.primitive import require
from ...dialects.primitives import Attention, AttentionBackward
from ...sharding.sizes import divide
from ..trace import aten
from .context import Context, imports


def _repeated(b: Context, shared: Value, q: Value) -> Value:
    """A head for each query. Splitting is freer that way, and a later pass shares them again."""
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


def _inputs(b: Context, q: Value, k: Value, v: Value, mask: Value | None) -> list[Value]:
    require(type_of(q).rank == type_of(k).rank == 4, "it needs a dimension of heads")
    masks = [] if mask is None else [b.reshape(mask, (1,) * (4 - type_of(mask).rank) + type_of(mask).shape)]
    return [q, _repeated(b, k, q), _repeated(b, v, q), *(b.cast(mask, type_of(q).dtype) for mask in masks)]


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
