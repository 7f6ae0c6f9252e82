"""The ops that are kept whole for sharding, as the pointwise ops and reductions that kernels hold."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..sharding.dtypes import accumulator
from ..sharding.sizes import Size
from .builder import Builder
from .ops import Value, type_of
from .primitive import resized
from .primitives import (
    CheckLabels,
    Concat,
    CrossEntropyGrad,
    LayerNorm,
    LayerNormBackward,
    Pad,
    Pick,
    Softmax,
    SoftmaxBackward,
    SumExp,
)


def _wide(b: Builder, x: Value) -> Value:
    return b.cast(x, accumulator(type_of(x).dtype))


def _like(b: Builder, value: Value, other: Value) -> Value:
    return b.reshape(b.cast(value, type_of(other).dtype), type_of(other).shape)


def _row_mean(b: Builder, x: Value) -> Value:
    return b.apply("div", b.reduce("sum", x, [type_of(x).rank - 1]), type_of(x).shape[-1])


def _softmax(b: Builder, op: Softmax, x: Value) -> list[Value]:
    wide = _wide(b, x)
    top = b.reduce("max", wide, [op.dim])
    shifted = b.apply("sub", wide, top)
    powers = b.apply("exp", shifted)
    sums = b.reduce("sum", powers, [op.dim])
    if op.kind == "log_softmax":
        return [_like(b, b.apply("sub", shifted, b.apply("log", sums)), x)]
    result = b.apply("mul", powers, b.apply("reciprocal", sums))
    if op.kind == "safe_softmax":
        result = b.apply("where", b.apply("eq", top, -math.inf), 0, result)
    return [_like(b, result, x)]


def _softmax_backward(b: Builder, op: SoftmaxBackward, grad: Value, output: Value) -> list[Value]:
    wide, result = _wide(b, grad), _wide(b, output)
    if op.kind == "log_softmax_backward":
        spread = b.apply("mul", b.apply("exp", result), b.reduce("sum", wide, [op.dim]))
        return [_like(b, b.apply("sub", wide, spread), grad)]
    along = b.reduce("sum", b.apply("mul", wide, result), [op.dim])
    return [_like(b, b.apply("mul", b.apply("sub", wide, along), result), grad)]


def _layer_norm(b: Builder, op: LayerNorm, x: Value, weight: Value, bias: Value) -> list[Value]:
    wide = _wide(b, x)
    mean = _row_mean(b, wide)
    centered = b.apply("sub", wide, mean)
    variance = _row_mean(b, b.apply("mul", centered, centered))
    rstd = b.apply("rsqrt", b.apply("add", variance, op.eps.value.real))
    scaled = b.apply("mul", b.apply("mul", centered, rstd), _wide(b, weight))
    return [
        _like(b, b.apply("add", scaled, _wide(b, bias)), x),
        b.cast(mean, op.stats),
        b.cast(rstd, op.stats),
    ]


def _layer_norm_backward(b: Builder, op: LayerNormBackward, *operands: Value) -> list[Value]:
    dtype = accumulator(type_of(operands[0]).dtype)
    grad, x, mean, rstd, weight = (b.cast(value, dtype) for value in operands)
    unit, scaled = b.apply("mul", b.apply("sub", x, mean), rstd), b.apply("mul", grad, weight)
    along = b.apply("mul", unit, _row_mean(b, b.apply("mul", scaled, unit)))
    of_x = b.apply("mul", b.apply("sub", b.apply("sub", scaled, _row_mean(b, scaled)), along), rstd)
    sums = [
        b.reduce("sum", value, range(type_of(x).rank - 1)) for value in (b.apply("mul", grad, unit), grad)
    ]
    return [_like(b, of_x, operands[1]), *(_like(b, value, operands[4]) for value in sums)]


def _is_label(b: Builder, logits: Value, labels: Value, start: Size) -> Value:
    """The one-hot labels. Comparing as i32 is half the work, and holds any label that is in range."""
    rows, columns = type_of(logits).shape
    local = b.cast(b.apply("sub", labels, start) if start != 0 else labels, "i32")
    return b.apply("eq", b.cast(b.iota(columns), "i32"), b.reshape(local, (rows, 1)))


def _pick(b: Builder, op: Pick, logits: Value, labels: Value) -> list[Value]:
    """The lookup, after a check of its own, since a kernel cannot raise an error."""
    b.emit(CheckLabels(op.entries, op.ignore), labels)
    return [b.one(op, logits, labels)]


def _sum_exp(b: Builder, op: SumExp, logits: Value, shift: Value) -> list[Value]:
    return [b.reduce("sum", b.apply("exp", b.apply("sub", logits, shift)), [1])]


def _cross_entropy_grad(b: Builder, op: CrossEntropyGrad, *operands: Value) -> list[Value]:
    logits, shift, sums, labels, scale = operands
    scale = b.reshape(scale, type_of(sums).shape)
    spread = b.apply("mul", b.apply("exp", b.apply("sub", logits, shift)), b.apply("div", scale, sums))
    return [b.apply("sub", spread, b.apply("where", _is_label(b, logits, labels, op.start), scale, 0))]


def _pad(b: Builder, op: Pad, x: Value) -> list[Value]:
    tensor = type_of(x)
    before, after = (
        [b.constant(0, tensor.dtype, resized(tensor.shape, op.dim, size))] if size != 0 else []
        for size in (op.before, op.after)
    )
    return [b.one(Concat(op.dim), *before, x, *after)]


DECOMPOSITIONS: dict[type[Any], Callable[..., Sequence[Value]]] = {
    Softmax: _softmax,
    SoftmaxBackward: _softmax_backward,
    LayerNorm: _layer_norm,
    LayerNormBackward: _layer_norm_backward,
    Pick: _pick,
    SumExp: _sum_exp,
    CrossEntropyGrad: _cross_entropy_grad,
    Pad: _pad,
}
