"""Spells out the ops that kernels compute in parts."""

from collections.abc import Sequence

from ...dialects.access import has_kernel_types
from ...dialects.builder import Rewriter
from ...dialects.decompositions import DECOMPOSITIONS
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, type_of, types_of
from ...dialects.primitives import Cast, Collective, Grad, Reduce, Shard, Transpose, Wait
from ...errors import IRError
from ...sharding.dtypes import accumulator, is_float
from ..analysis.orders import Orders
from .collectives import as_slice, packed, unpacked

# A reduction of more elements than this into each result is shared among several programs.
LONG_REDUCTION = 1 << 16


def _in_two_steps(rewriter: Rewriter, op: Op, reduce: Reduce, orders: Orders) -> Sequence[Value] | None:
    """Reduce the inner dimensions first, where few long sums, like batch norm's, would leave a GPU idle."""
    tensor, inner = type_of(op.operands[0]), []
    for dim in reversed(orders.of(op.operands[0])):
        if dim not in reduce.dims and tensor.shape[dim] != 1:
            break
        inner.append(dim)
    first, second = set(reduce.dims) & set(inner), set(reduce.dims) - set(inner)
    if not first or not second or rewriter.func.info.costs.estimate(tensor.numel) <= LONG_REDUCTION:
        return None
    (x,) = rewriter.operands(op)
    wide = rewriter.cast(x, accumulator(tensor.dtype)) if is_float(tensor.dtype) else x
    reduced = rewriter.reduce(reduce.kind, rewriter.reduce(reduce.kind, wide, first), second)
    return [rewriter.cast(reduced, tensor.dtype)]


def _parts(rewriter: Rewriter, op: Op, orders: Orders) -> Sequence[Value] | None:
    primitive = op.primitive
    if isinstance(primitive, Wait):
        return unpacked(rewriter, op)
    if isinstance(primitive, Shard):
        return as_slice(rewriter, op, primitive)
    if isinstance(primitive, Collective):
        return packed(rewriter, op, primitive)
    if isinstance(primitive, Grad) and isinstance(primitive_of(op.operands[0]), Transpose):
        # It leaves row-major, and a kernel makes that copy several times faster than ATen.
        (x,) = rewriter.operands(op)
        is_turned = orders.of(op.operands[0]) != tuple(range(type_of(x).rank))
        return rewriter.emit(primitive, rewriter.one(Cast(type_of(x).dtype), x)) if is_turned else None
    if not isinstance(primitive, (Reduce, *DECOMPOSITIONS)) or not has_kernel_types(op):
        return None
    if isinstance(primitive, Reduce):
        return _in_two_steps(rewriter, op, primitive, orders)
    try:
        results = DECOMPOSITIONS[type(primitive)](rewriter, primitive, *rewriter.operands(op))
    except IRError:
        return None
    return results if types_of(results) == types_of(op.results) else None


def decompose(func: FuncOp) -> None:
    ops = list(func.ops())
    rewriter, orders = Rewriter(func), Orders(ops)
    for op in ops:
        if (results := _parts(rewriter, op, orders)) is None:
            rewriter.copy(op)
        else:
            rewriter.bind(op, results)
    rewriter.finish()
