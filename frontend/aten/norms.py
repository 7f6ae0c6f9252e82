"""Softmax and the normalizations."""

from collections.abc import Sequence
from typing import Any

from ...dialects.literals import Scalar
from ...dialects.ops import Value, type_of
from ...dialects.primitives import LayerNorm, LayerNormBackward, Softmax, SoftmaxBackward
from ...sharding.dtypes import accumulator
from ...sharding.sizes import Shape, Size, product
from ..trace import aten
from .context import Context, imports, wrapped
from .linalg import mean, variance


@imports(aten._softmax, aten._log_softmax, aten._safe_softmax)
def _softmax(b: Context, x: Value, dim: int, option: object) -> Value:
    kind = b.call.op.overloadpacket.__name__.lstrip("_")
    return b.one(Softmax(kind, wrapped(dim, x)), b.cast(x, b.result.dtype))


@imports(aten._softmax_backward_data)
def softmax_backward(b: Context, grad: Value, output: Value, dim: int, dtype: object) -> Value:
    kind = b.call.op.overloadpacket.__name__.lstrip("_").removesuffix("_data")
    return b.cast(b.one(SoftmaxBackward(kind, wrapped(dim, grad)), grad, output), b.result.dtype)


def as_in_eager(b: Context, values: Sequence[Value | None]) -> list[Value]:
    """The `values` that the call returns, in the types that eager gives them."""
    results = [
        (value, b.type_of(result)) for value, result in zip(values, b.call.results) if result and value
    ]
    return [
        b.constant(0, tensor.dtype, tensor.shape)
        if tensor.numel == 0
        else b.reshape(b.cast(value, tensor.dtype), tensor.shape)
        for value, tensor in results
    ]


def _rows(x: Value, normalized: Sequence[Size]) -> Shape:
    return (*type_of(x).shape[: -len(normalized)], product(type_of(x).shape[-len(normalized) :]))


def _compute_type(x: Value, weight: Value | None) -> str:
    dtype = type_of(x).dtype
    return dtype if weight is None or type_of(weight).dtype == dtype else accumulator(dtype)


def _vector(b: Context, value: Value | None, default: float, dtype: str, size: Size) -> Value:
    return b.constant(default, dtype, (size,)) if value is None else b.reshape(b.cast(value, dtype), (size,))


@imports(aten.native_layer_norm)
def _layer_norm(
    b: Context, x: Value, normalized: list[Size], weight: Any, bias: Any, eps: float
) -> list[Value]:
    shape, dtype = _rows(x, normalized), _compute_type(x, weight or bias)
    vectors = [_vector(b, weight, 1, dtype, shape[-1]), _vector(b, bias, 0, dtype, shape[-1])]
    stats = b.type_of(b.call.results[1] or b.call.arguments[0]).dtype if dtype == type_of(x).dtype else dtype
    return as_in_eager(
        b, b.emit(LayerNorm(Scalar.of(eps), stats), b.reshape(b.cast(x, dtype), shape), *vectors)
    )


@imports(aten.native_layer_norm_backward)
def _layer_norm_backward(
    b: Context,
    grad: Value,
    x: Value,
    normalized: list[Size],
    center: Value,
    rstd: Value,
    weight: Any,
    *rest: Any,
) -> list[Value]:
    shape, dtype = _rows(x, normalized), _compute_type(x, weight or rest[0])
    rows = [b.reshape(b.cast(value, dtype), shape) for value in (grad, x)]
    stats = [b.reshape(value, (*shape[:-1], 1)) for value in (center, rstd)]
    if dtype != type_of(x).dtype:
        stats = [b.cast(value, dtype) for value in stats]
    return as_in_eager(b, b.emit(LayerNormBackward(), *rows, *stats, _vector(b, weight, 1, dtype, shape[-1])))


def _wide(b: Context, x: Value) -> Value:
    return b.cast(x, accumulator(type_of(x).dtype))


def _times(b: Context, x: Value, factor: Value | None) -> Value:
    return x if factor is None else b.apply("mul", x, b.cast(factor, type_of(x).dtype))


@imports(aten._fused_rms_norm)
def _rms_norm(b: Context, x: Value, normalized: list[Size], weight: Any, eps: float | None) -> list[Value]:
    wide, rank = _wide(b, x), type_of(x).rank
    eps = 2.0 ** (-52 if type_of(wide).dtype == "f64" else -23) if eps is None else eps
    squares = mean(b, b.apply("mul", wide, wide), range(rank - len(normalized), rank))
    rstd = b.apply("rsqrt", b.apply("add", squares, eps))
    return as_in_eager(b, [_times(b, b.apply("mul", wide, rstd), weight), rstd])


@imports(aten._fused_rms_norm_backward)
def _rms_norm_backward(
    b: Context, grad: Value, x: Value, normalized: list[Size], rstd: Value, weight: Any, mask: object
) -> list[Value]:
    grad, lead = _wide(b, grad), type_of(x).rank - len(normalized)
    unit, scaled = _times(b, _wide(b, x), rstd), _times(b, grad, weight)
    along = mean(b, b.apply("mul", scaled, unit), range(lead, type_of(x).rank))
    of_x = _times(b, b.apply("sub", scaled, b.apply("mul", unit, along)), rstd)
    return as_in_eager(b, [of_x, b.reduce("sum", b.apply("mul", grad, unit), range(lead))])


def _per_channel(b: Context, x: Value, *vectors: Value | None) -> list[Any]:
    dtype, rank = accumulator(type_of(x).dtype), type_of(x).rank
    return [vector and b.along(b.cast(vector, dtype), 1, rank) for vector in vectors]


def _but_channels(x: Value) -> list[int]:
    return [dim for dim in range(type_of(x).rank) if dim != 1]


@imports(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, aten.cudnn_batch_norm.default)
def _batch_norm(b: Context, x: Value, *arguments: Any) -> list[Value]:
    """Import batch norm as sums, which then give the statistics of the whole batch however it is split."""
    training, momentum, eps = arguments[4:]
    weight, bias, running_mean, running_variance = _per_channel(b, x, *arguments[:4])
    updated = []
    if training:
        spread, center, deviations = variance(b, _wide(b, x), _but_channels(x))
        count = product(type_of(x).shape[dim] for dim in _but_channels(x))
        unbiased = b.apply("div", b.apply("mul", spread, count), count - 1)
        for old, new in ((running_mean, center), (running_variance, unbiased)):
            if old is not None:
                updated.append(
                    b.apply("add", b.apply("mul", old, 1 - momentum), b.apply("mul", new, momentum))
                )
    else:
        spread, center, deviations = running_variance, running_mean, b.apply("sub", _wide(b, x), running_mean)
    rstd = b.apply("rsqrt", b.apply("add", spread, eps))
    output = b.apply("mul", deviations, _times(b, rstd, weight))
    output = output if bias is None else b.apply("add", output, bias)
    workspace = [x] if b.call.op is aten.cudnn_batch_norm.default else []
    return as_in_eager(b, [output, center, rstd, *workspace, *updated])


@imports(aten.native_batch_norm_backward.default)
def _batch_norm_backward(b: Context, grad: Value, x: Value, weight: Any, *arguments: Any) -> list[Value]:
    running, saved, (training, eps) = arguments[:2], arguments[2:4], arguments[4:6]
    weight, center, rstd = _per_channel(b, x, weight, *(saved if training else running))
    rstd = rstd if training else b.apply("rsqrt", b.apply("add", rstd, eps))
    grad, dims = _wide(b, grad), _but_channels(x)
    deviations = b.apply("sub", _wide(b, x), center)
    of_bias = b.reduce("sum", grad, dims)
    of_weight = b.apply("mul", b.reduce("sum", b.apply("mul", grad, deviations), dims), rstd)
    if training:
        count = product(type_of(x).shape[dim] for dim in dims)
        along = b.apply("mul", deviations, b.apply("div", b.apply("mul", of_weight, rstd), count))
        grad = b.apply("sub", b.apply("sub", grad, b.apply("div", of_bias, count)), along)
    return as_in_eager(b, [b.apply("mul", grad, _times(b, rstd, weight)), of_weight, of_bias])


@imports(aten.cudnn_batch_norm_backward.default)
def _cudnn_batch_norm_backward(
    b: Context, x: Value, grad: Value, weight: Value, *arguments: Any
) -> list[Value]:
    return _batch_norm_backward(b, grad, x, weight, *arguments[:4], True, arguments[4])
