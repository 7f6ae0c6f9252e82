"""Matrix products and reductions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...dialects.ops import Value, type_of
from ...dialects.primitive import require
from ...dialects.primitives import GroupedMatmul, Matmul
from ...sharding.dtypes import accumulator, is_float
from ...sharding.sizes import product
from ..trace import aten
from .context import HANDLERS, Context, imports, wrapped


@imports(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(b: Context, x: Value, y: Value) -> Value:
    left, right = type_of(x), type_of(y)
    x = b.reshape(x, (1, *left.shape)) if left.rank == 1 else x
    y = b.reshape(y, (*right.shape, 1)) if right.rank == 1 else y
    return b.reshape(b.one(Matmul(), x, y), b.result.shape)


@imports(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _addmm(b: Context, bias: Value, x: Value, y: Value, beta: Any, alpha: Any) -> Value:
    """Import a matmul and a separate add, so that the bias is added once however the product is split."""
    require(is_float(b.result.dtype), "only floats have these ops")
    if b.result.dtype == "f16" and (alpha != 1 or beta not in (0, 1)):
        # Eager scales before it rounds, so the terms may lie beyond f16's range.
        bias, x, y = (b.cast(value, "f32") for value in (bias, x, y))
    result = b.apply("mul", _matmul(b, x, y), alpha) if alpha != 1 else _matmul(b, x, y)
    if beta != 0:
        result = b.apply("add", result, b.apply("mul", bias, beta) if beta != 1 else bias)
    return b.cast(result, b.result.dtype)


def reduced_dims(x: Value, dims: Sequence[int] | int | None) -> list[int]:
    """The dimensions that a reduction names. If it names none, that is all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(type_of(x).rank)
    return [wrapped(dim, x) for dim in listed] if type_of(x).rank else []


def mean(b: Context, x: Value, dims: Sequence[int]) -> Value:
    return b.apply("div", b.reduce("sum", x, dims), product(type_of(x).shape[dim] for dim in dims))


@imports(aten.sum.default, aten.sum.dim_IntList)
def _sum(b: Context, x: Value, *options: Any) -> Value:
    dims = reduced_dims(x, options[0] if len(options) > 1 else None)
    return b.reshape(b.reduce("sum", b.cast(x, b.result.dtype), dims), b.result.shape)


@imports(aten.mean.default, aten.mean.dim)
def _mean(b: Context, x: Value, *options: Any) -> Value:
    require(is_float(b.result.dtype), "only floats have this op")
    dims = reduced_dims(x, options[0] if len(options) > 1 else None)
    wide = b.cast(b.cast(x, b.result.dtype), accumulator(b.result.dtype))
    return b.reshape(b.cast(mean(b, wide, dims), b.result.dtype), b.result.shape)


def _extreme(kind: str, b: Context, x: Value, dims: Any = None, keep: bool = False) -> Value:
    return b.reshape(b.reduce(kind, x, reduced_dims(x, dims)), b.result.shape)


HANDLERS.update(dict.fromkeys((aten.amax.default, aten.max.default), partial(_extreme, "max")))
HANDLERS.update(dict.fromkeys((aten.amin.default, aten.min.default), partial(_extreme, "min")))


def variance(b: Context, x: Value, dims: Sequence[int], correction: Any = 0) -> tuple[Value, Value, Value]:
    """The variance, the mean and the deviations from it, in two passes for accuracy."""
    center = mean(b, x, dims)
    deviations = b.apply("sub", x, center)
    count = product(type_of(x).shape[dim] for dim in dims)
    require(b.hint(count) > correction and correction in (0, 1), "it has no degrees of freedom")
    squares = b.reduce("sum", b.apply("mul", deviations, deviations), dims)
    return b.apply("div", squares, count - int(correction)), center, deviations


@imports(aten.var.correction, aten.var_mean.correction, aten.std.correction, aten.std_mean.correction)
def _variance(b: Context, x: Value, dims: Any, correction: Any, keep: bool) -> list[Value]:
    dtype = type_of(x).dtype
    require(is_float(dtype), "only floats have this op")
    wide = b.cast(x, accumulator(dtype))
    spread, center, _ = variance(b, wide, reduced_dims(x, dims), 1 if correction is None else correction)
    spread = b.apply("sqrt", spread) if "std" in str(b.call.op) else spread
    return [
        b.reshape(b.cast(value, dtype), b.result.shape) for value in (spread, center)[: len(b.call.results)]
    ]


@imports(aten.linalg_vector_norm.default)
def _vector_norm(b: Context, x: Value, order: Any, dims: Any, *options: object) -> Value | None:
    if order != 2 or not is_float(type_of(x).dtype):
        return None
    wide = b.cast(x, accumulator(b.result.dtype))
    squares = b.reduce("sum", b.apply("mul", wide, wide), reduced_dims(x, dims))
    return b.reshape(b.cast(b.apply("sqrt", squares), b.result.dtype), b.result.shape)


@imports(aten._grouped_mm.default)
def _grouped_mm(
    b: Context, left: Value, right: Value, ends: Value | None, bias: Value | None, dtype: object
) -> Value | None:
    if ends is None or bias is not None or type_of(left).rank != 2:
        return None
    return b.one(GroupedMatmul(), left, right, ends)
