"""Local identities. Each takes an op that is about to be built, and may build something cheaper."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...dialects.builder import Builder
from ...dialects.literals import Scalar
from ...dialects.ops import Value, primitive_of, producer, type_of, types_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Matmul,
    Pad,
    Pointwise,
    Reshape,
    Slice,
    Transpose,
)
from ...dialects.primitives.pointwise import broadcast_shape
from ...sharding.dtypes import DTYPES, is_float
from ...sharding.sizes import Size

Fold: TypeAlias = Callable[..., Value | None]


def source(value: Value) -> Value:
    return producer(value).operands[0]


def number(value: Value) -> object:
    """The number that fills a constant, or None."""
    match primitive_of(value):
        case Constant(value=Scalar() as scalar):
            return scalar.value
        case Constant(value=int() as integer):
            return integer
    return None


def is_function(value: Value, kind: str) -> bool:
    return primitive_of(value) == Pointwise(kind)


def _view_of_constant(b: Builder, op: Primitive, x: Value) -> Value | None:
    constant = primitive_of(x)
    if isinstance(constant, Constant):
        return b.one(constant.declaring(op.infer([type_of(x)], b.mesh)[0]))
    return None


def _reshape(b: Builder, op: Reshape, x: Value) -> Value | None:
    if type_of(x).shape == op.shape:
        return x
    return b.reshape(source(x), op.shape) if isinstance(primitive_of(x), Reshape) else None


def _transpose(b: Builder, op: Transpose, x: Value) -> Value | None:
    match primitive_of(x):
        case Transpose(inner):
            return b.transpose(source(x), [inner[dim] for dim in op.order])
        case Matmul() if op.order == (1, 0) and _is_transposed_weight_gradient(x):
            left, right = producer(x).operands
            return b.one(Matmul(), b.transpose(right, (1, 0)), b.transpose(left, (1, 0)))
    return None


def _is_transposed_weight_gradient(product: Value) -> bool:
    """Whether it is `xᵀ g` with no other reader, so that `gᵀ x` gives the rows in order for free."""
    return product.first_use is None and isinstance(primitive_of(source(product)), Transpose)


def _broadcast(b: Builder, op: Broadcast, x: Value) -> Value | None:
    return b.one(op, source(x)) if isinstance(primitive_of(x), Broadcast) else None


def _slice(b: Builder, op: Slice, x: Value) -> Value | None:
    return x if op.step == 1 and op.length == type_of(x).shape[op.dim] else None


def _pad(b: Builder, op: Pad, x: Value) -> Value | None:
    return x if op.before == op.after == 0 else None


def _concat(b: Builder, op: Concat, *pieces: Value) -> Value | None:
    kept = [piece for piece in pieces if type_of(piece).shape[op.dim] != 0]
    if len(kept) == 1:
        return kept[0]
    return b.one(op, *kept) if 0 < len(kept) < len(pieces) else None


def _cast(b: Builder, op: Cast, x: Value) -> Value | None:
    if type_of(x).dtype == op.dtype:
        return x
    if isinstance(primitive_of(x), Cast):
        first, middle = type_of(source(x)).dtype, type_of(x).dtype
        if is_float(first) and is_float(middle) and DTYPES[middle].bytes > DTYPES[first].bytes:
            return b.cast(source(x), op.dtype)
    return None


def _neutral_operand(b: Builder, op: Pointwise, *operands: Value) -> Value | None:
    if op.kind in ("mul", "div", "pow") and number(operands[1]) == 1:
        return b.broadcast(operands[0], broadcast_shape(types_of(operands)))
    # Adding 0.0 turns -0.0 into 0.0, so only integers may skip it.
    if op.kind in ("add", "sub") and number(operands[1]) == 0 and not is_float(type_of(operands[0]).dtype):
        return b.broadcast(operands[0], broadcast_shape(types_of(operands)))
    if op.kind == "and" and True in map(number, operands) and type_of(operands[0]).dtype == "bool":
        other = operands[number(operands[0]) is True]
        return b.broadcast(other, broadcast_shape(types_of(operands)))
    return None


def _late_broadcast(b: Builder, op: Primitive, *operands: Value) -> Value | None:
    """Compute on the small operands, and repeat the result only if that is still needed."""

    def small(value: Value) -> Value:
        primitive, tensor = primitive_of(value), type_of(value)
        if isinstance(primitive, Constant) and tensor.rank:
            return b.one(primitive.declaring(tensor.whole._replace(shape=())))
        return source(value) if isinstance(primitive, Broadcast) else value

    smaller = tuple(map(small, operands))
    if smaller == operands:
        return None
    return b.broadcast(b.one(op, *smaller), broadcast_shape(types_of(operands)))


def _has_room_for(row: Value, scale: float) -> bool:
    """Whether `row * scale` is exact and cannot overflow, as `row` was divided by at least as much."""
    while isinstance(primitive_of(row), Reshape | Broadcast):
        row = source(row)
    divisor = number(producer(row).operands[1]) if is_function(row, "div") else None
    is_power_of_two = abs(math.frexp(scale)[0]) == 0.5
    return is_power_of_two and isinstance(divisor, int | float) and 1 <= abs(scale) <= abs(divisor)


def _scale_smaller_operand(b: Builder, op: Pointwise, *operands: Value) -> Value | None:
    """Turn `row * (x * 2)` into `(row * 2) * x`, one pass fewer over `x` in a mean square's gradient."""
    if op.kind != "mul" or type_of(operands[0]).dtype not in ("f32", "f64"):
        return None
    for row, scaled in (operands, operands[::-1]):
        if is_function(scaled, "mul") and type_of(row).shape[-1:] == (1,) != type_of(scaled).shape[-1:]:
            x, factor = producer(scaled).operands
            if isinstance(scale := number(factor), float) and _has_room_for(row, scale):
                return b.apply("mul", b.apply("mul", row, factor), x)
    return None


def _add_before_reshape(b: Builder, op: Pointwise, *operands: Value) -> Value | None:
    """Bring the matmuls of a sum next to each other, where they can accumulate in place."""
    if op.kind != "add" or not all(isinstance(primitive_of(x), Reshape) for x in operands):
        return None
    sources = [source(x) for x in operands]
    same = len(set(types_of(sources))) == len(set(types_of(operands))) == 1
    if same and any(isinstance(primitive_of(x), Matmul) for x in sources):
        return b.reshape(b.one(op, *sources), type_of(operands[0]).shape)
    return None


def _padded_pieces(value: Value) -> tuple[int, list[tuple[Size, Value]]] | None:
    """The dimension along which a sum of pads pads, and its pieces with their offsets."""
    primitive = primitive_of(value)
    if isinstance(primitive, Pad):
        return primitive.dim, [(primitive.before, source(value))]
    return _joined_pieces(producer(value).operands) if is_function(value, "add") else None


def _joined_pieces(operands: Sequence[Value]) -> tuple[int, list[tuple[Size, Value]]] | None:
    if len(set(types_of(operands))) > 1 or not any(isinstance(primitive_of(x), Pad) for x in operands):
        return None
    left, right = map(_padded_pieces, operands)
    return (left[0], left[1] + right[1]) if left and right and left[0] == right[0] else None


def _pads_to_concat(b: Builder, op: Pointwise, *operands: Value) -> Value | None:
    """Turn the gradients of slices that tile a dimension into one concatenation."""
    found = _joined_pieces(operands) if op.kind == "add" else None
    if found is None:
        return None
    dim, pieces = found
    by_offset, row = dict(pieces), []
    offset: Size = 0
    while offset in by_offset:
        row.append(by_offset.pop(offset))
        offset = offset + type_of(row[-1]).shape[dim]
    tiled = len(row) == len(pieces) and offset == type_of(operands[0]).shape[dim]
    return b.one(Concat(dim), *row) if tiled else None


FOLDS: dict[type[Any], tuple[Fold, ...]] = {
    Reshape: (_view_of_constant, _reshape),
    Transpose: (_view_of_constant, _transpose),
    Broadcast: (_view_of_constant, _broadcast),
    Slice: (_view_of_constant, _slice),
    Pad: (_pad,),
    Concat: (_concat,),
    Cast: (_cast, _late_broadcast),
    Pointwise: (
        _neutral_operand,
        _late_broadcast,
        _scale_smaller_operand,
        _pads_to_concat,
        _add_before_reshape,
    ),
}
