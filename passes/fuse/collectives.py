"""Moves what collectives do locally, taking a shard and packing a message, to where kernels can do it."""

from collections.abc import Sequence
from dataclasses import replace

from ...dialects.builder import Rewriter
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import (
    Average,
    Broadcast,
    Cast,
    Collective,
    Concat,
    Matmul,
    Pointwise,
    Reduce,
    Slice,
    Wait,
)
from ...sharding.tensor_type import TensorType
from ..analysis.orders import Order, inverse
from .graph import users, viewed


def as_slice(rewriter: Rewriter, op: Op, shard: Collective) -> Sequence[Value] | None:
    """A shard that is only computed with, as a view: its operand then need not be in memory."""
    if shard.kind != "shard" or len(op.operands) != 1:
        return None
    (axis,), mesh, piece = shard.axes, rewriter.mesh, type_of(op.results[0])
    cut = shard.to[0].placement(axis)
    is_computed_with = all(isinstance(user.primitive, Pointwise | Reduce) for user, _ in users(op.results[0]))
    if not (cut.is_split and cut.is_contiguous and is_computed_with):
        return None
    (x,) = rewriter.operands(op)
    start = cut.local_start(type_of(x).shape[cut.dim], mesh.size(axis), mesh.rank_symbol(axis))
    # The broadcast repeats nothing. It declares that the ranks' values differ.
    return [rewriter.one(Broadcast(piece), rewriter.one(Slice(cut.dim, start, piece.shape[cut.dim]), x))]


def _permuted(tensor: TensorType, order: Order) -> TensorType:
    result = TensorType(tensor.dtype, tuple(tensor.shape[dim] for dim in order))
    for axis, placement in tensor.layout:
        result = result.placed(
            axis, placement.on_dim(order.index(placement.dim)) if placement.is_split else placement
        )
    return result


def _is_made_by_kernel(value: Value) -> bool:
    source = viewed(value)
    if primitive_of(source) == Pointwise("add"):
        return not any(isinstance(primitive_of(x), Matmul) for x in producer(source).operands)
    if isinstance(primitive_of(source), Cast):
        # Between the steps of a gradient's delivery, a cast stays as it is.
        return not isinstance(primitive_of(producer(source).operands[0]), Average | Collective | Wait | Cast)
    return isinstance(primitive_of(source), Pointwise | Concat)


def _scattered_first(scatter: Collective) -> Order:
    first = scatter.to[0].placement(scatter.axes[0]).dim
    return first, *(dim for dim in range(scatter.to[0].rank) if dim != first)


def packed(rewriter: Rewriter, op: Op, scatter: Collective) -> Sequence[Value] | None:
    """With the scattered dimension outermost, each rank's part is one run and is sent with no copy.

    Along an axis whose ranks may compile different programs, a message's form must not change.
    """
    (axis, *_), info = scatter.axes, rewriter.func.info
    if (
        scatter.kind != "reduce_scatter"
        or len(op.operands) != 1
        or axis in (*info.axes("fsdp"), *info.local_axes)
    ):
        return None
    (value,), cut = op.operands, scatter.to[0].placement(axis)
    if cut.dim == 0 or cut.parts or not value.has_one_use() or not _is_made_by_kernel(value):
        return None
    order = _scattered_first(scatter)
    turned = replace(
        scatter, source=(_permuted(scatter.source[0], order),), to=(_permuted(scatter.to[0], order),)
    )
    result = rewriter.one(turned, rewriter.transpose(rewriter.operands(op)[0], order))
    return [result if scatter.start else rewriter.transpose(result, inverse(order))]


def unpacked(rewriter: Rewriter, op: Op) -> Sequence[Value] | None:
    """The wait for a message that `packed` turned, with the result turned back."""
    (pending, *_), start = rewriter.operands(op), producer(op.operands[0]).primitive
    if primitive_of(pending) == start or not isinstance(start, Collective):
        return None
    return [rewriter.transpose(rewriter.one(Wait(), pending), inverse(_scattered_first(start)))]
