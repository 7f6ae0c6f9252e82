"""Chains of ops that one ATen call does, which saves the host a call and sometimes memory a pass."""

from typing import TYPE_CHECKING, NamedTuple

from ..dialects.ops import Op, Value, type_of
from ..dialects.primitives import Matmul, Pointwise, Reduce, Reshape, Transpose
from ..sharding.costs import LARGE_BYTES
from ..sharding.dtypes import is_float
from ..sharding.tensor_type import TensorType

if TYPE_CHECKING:
    from .host import HostWriter

# From these rows and bytes of weight on, a linear layer has a routine of its own.
WIDE_ROWS, WIDE_BYTES = 128, 2 << 20


class Merged(NamedTuple):
    """An op with the ops before it that it `absorbs`. `form` is "sum", "product" or "linear"."""

    form: str
    reads: list[Value]
    absorbs: list[Op]


def _just_before(op: Op, value: Value) -> Op | None:
    """Only then is it sure that nothing has written over that op's operands in between."""
    maker = value.owner
    return maker if maker is op.prev_op and isinstance(maker, Op) and value.has_one_use() else None


def _product(op: Op | None) -> Merged | None:
    if op is None or not isinstance(op.primitive, Matmul) or type_of(op.results[0]).rank != 2:
        return None
    left, right = op.operands
    view = right.owner
    if isinstance(view, Op) and view.primitive == Transpose((1, 0)) and right.has_one_use():
        return Merged("linear", [left, view.operands[0]], [view])
    return Merged("product", [left, right], [])


def merged(op: Op) -> Merged | None:
    tensor = type_of(op.results[0]).whole if len(op.results) == 1 else None
    if tensor is None or not is_float(tensor.dtype):
        return None
    if isinstance(op.primitive, Reshape) and (reduce := _just_before(op, op.operands[0])):
        if isinstance(sums := reduce.primitive, Reduce) and sums.kind == "sum":
            kept = tuple(
                size for dim, size in enumerate(type_of(op.operands[0]).shape) if dim not in sums.dims
            )
            return Merged("sum", [*reduce.operands], [reduce]) if kept == tensor.shape else None
    elif op.primitive == Pointwise("add"):
        for value, addend in (op.operands, op.operands[::-1]):
            matmul = _just_before(op, value)
            if (
                matmul
                and (product := _product(matmul))
                and type_of(value).whole == tensor
                and type_of(addend).rank
            ):
                return Merged(product.form, [*product.reads, addend], [*product.absorbs, matmul])
    return _product(op)


def is_merged_away(op: Op) -> bool:
    user = op.results[0].get_user_of_unique_use() if len(op.results) == 1 else None
    return isinstance(user, Op) and (found := merged(user)) is not None and op in found.absorbs


def _is_wide(x: TensorType, weight: TensorType) -> bool:
    """Only at fixed sizes: the library that this is for keeps code for each shape that it has seen."""
    rows, count = x.shape[0], weight.bytes
    if not isinstance(rows, int) or not isinstance(count, int):
        return False
    return x.dtype == "f32" and rows >= WIDE_ROWS and count >= WIDE_BYTES


def merged_call(w: "HostWriter", op: Op, call: Merged) -> str:
    if isinstance(sums := call.absorbs and call.absorbs[0].primitive, Reduce):
        return f"{w.name(call.reads[0])}.sum({sums.dims[0] if len(sums.dims) == 1 else sums.dims})"
    (left, right, *addends), tensor = call.reads, type_of(op.results[0])
    factors = w.names([left, right]) + ".t()" * (call.form == "linear")
    is_linear = call.form == "linear" and all(type_of(addend).shape == tensor.shape[1:] for addend in addends)
    if is_linear and _is_wide(type_of(left), type_of(right)):
        return f"ops.wide_linear({w.names(call.reads)})"
    if not addends and w.func.info.costs.estimate(tensor.bytes) >= LARGE_BYTES:
        return f"ops.large_mm({factors})"
    for addend in addends:
        is_apart = all(w.buffers.of(addend).isdisjoint(w.buffers.of(factor)) for factor in (left, right))
        if type_of(addend).whole == tensor.whole and is_apart and w.take(addend, op):
            return f"{w.name(addend)}.addmm_({factors})"
    if is_linear:
        return f"ops.linear({w.names(call.reads)})"
    return f"torch.addmm({w.names(addends)}, {factors})" if addends else f"torch.mm({factors})"
