"""Elementwise ops, with torch's type promotion spelled out as casts."""

from functools import partial
from typing import Any

import torch

from ...dialects.ops import Value, type_of
from ...dialects.primitive import require
from ...sharding.dtypes import DTYPES, is_float
from ...sharding.sizes import Expr
from ..trace import aten
from .context import HANDLERS, Context, dtype_name, imports


def _as(b: Context, dtype: str, operand: Any) -> Value:
    require(
        not isinstance(operand, complex) and (DTYPES[dtype].bytes if is_float(dtype) else 0) != 1,
        "no such pointwise op",
    )
    return b.cast(operand, dtype) if isinstance(operand, Value) else b.constant(operand, dtype)  # pyright: ignore


def promoted(kind: str, b: Context, *operands: Any) -> Value:
    dtype = b.result.dtype
    scalars = [type_of(x).dtype for x in operands if isinstance(x, Value) and not type_of(x).rank]
    # Eager scales a half tensor by a wider scalar without rounding that scalar first.
    if kind in ("mul", "div") and dtype in ("f16", "bf16") and set(scalars) - {dtype, "bool"}:
        dtype = "f32"
    return b.cast(b.apply(kind, *(_as(b, dtype, operand) for operand in operands)), b.result.dtype)


def _compared(kind: str, b: Context, *operands: Any) -> Value:
    def stand_in(operand: Any) -> Any:
        if not isinstance(operand, Value):
            return 0 if isinstance(operand, Expr) else operand
        dtype = getattr(torch, DTYPES[type_of(operand).dtype].torch_name)
        return torch.empty((1,) if type_of(operand).rank else (), dtype=dtype, device="meta")

    dtype = dtype_name(torch.result_type(*map(stand_in, operands)))
    return b.apply(kind, *(_as(b, dtype, operand) for operand in operands))


def _logical(kind: str, b: Context, *operands: Value) -> Value:
    return b.apply(kind, *(b.cast(operand, "bool") for operand in operands))


_SAME_NAME = (
    "mul neg abs relu pow maximum minimum exp log sqrt rsqrt reciprocal sin cos tanh erf sigmoid silu"
)
_SAME_NAME += " expm1 log1p floor ceil"
_BACKWARD = "silu_backward tanh_backward sigmoid_backward"
HANDLERS.update(
    {getattr(aten, name): partial(promoted, name) for name in f"{_SAME_NAME} {_BACKWARD}".split()}
)
HANDLERS.update(
    {getattr(aten, name): partial(_compared, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
)
for _name in ("and", "or", "xor", "not"):
    HANDLERS[getattr(aten, f"bitwise_{_name}")] = partial(promoted, _name)
    HANDLERS[getattr(aten, f"logical_{_name}")] = partial(_logical, _name)
HANDLERS.update(dict.fromkeys((aten.div.Tensor, aten.div.Scalar), partial(promoted, "div")))


def _times(b: Context, operand: Any, scale: Any) -> Any:
    if scale == 1:
        return operand
    require(b.result.dtype not in ("f16", "bf16") or not isinstance(operand, Value), "it would round twice")
    return promoted("mul", b, operand, scale) if isinstance(operand, Value) else operand * scale


@imports(aten.add.Tensor, aten.add.Scalar)
def _add(b: Context, x: Any, y: Any, scale: Any) -> Value:
    return promoted("add", b, x, _times(b, y, scale))


@imports(aten.sub.Tensor, aten.sub.Scalar)
def _sub(b: Context, x: Any, y: Any, scale: Any) -> Value:
    return promoted("sub", b, x, _times(b, y, scale))


@imports(aten.rsub)
def _rsub(b: Context, x: Any, y: Any, scale: Any) -> Value:
    return _sub(b, y, x, scale)


@imports(aten.gelu)
def _gelu(b: Context, x: Value, approximate: str) -> Value:
    return promoted("gelu_tanh" if approximate == "tanh" else "gelu", b, x)


@imports(aten.gelu_backward)
def _gelu_backward(b: Context, grad: Value, x: Value, approximate: str) -> Value:
    return promoted("gelu_tanh_backward" if approximate == "tanh" else "gelu_backward", b, grad, x)


@imports(aten.threshold_backward)
def _threshold_backward(b: Context, grad: Value, x: Value, threshold: object) -> Value | None:
    return promoted("relu_backward", b, grad, x) if threshold == 0 else None


@imports(aten.where.self)
def _where(b: Context, condition: Value, x: Any, y: Any) -> Value:
    return b.apply("where", b.cast(condition, "bool"), _as(b, b.result.dtype, x), _as(b, b.result.dtype, y))


@imports(aten.masked_fill)
def _masked_fill(b: Context, x: Value, mask: Value, value: Any) -> Value:
    return _where(b, mask, value, x)


@imports(aten.clamp, aten.clamp_min)
def _clamp(b: Context, x: Value, low: Any, high: Any = None) -> Value:
    x = x if low is None else promoted("maximum", b, x, low)
    return x if high is None else promoted("minimum", b, x, high)


@imports(aten.clamp_max)
def _clamp_max(b: Context, x: Value, high: Any) -> Value:
    return _clamp(b, x, None, high)
