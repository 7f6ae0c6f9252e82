"""Moves what collectives do locally, taking a shard and packing a message, to where kernels can do it."""

from collections.abc import Sequence
from dataclasses import replace

from ...dialects.builder import Rewriter
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import (
    Broadcast,
    Collective,
    Matmul,
    Pointwise,
    Shard,
    Slice,
    Wait,
)
from ..analysis.orders import Order, inverse
from .graph import users, viewed


def _computes(primitive: Primitive) -> bool:
    return primitive.is_reduction or (primitive.is_elementwise and not primitive.is_cast)


def as_slice(rewriter: Rewriter, op: Op, shard: Shard) -> Sequence[Value] | None:
    """A shard that is only computed with, as a view: its operand then need not be in memory."""
    if len(op.operands) != 1:
        return None
    (axis,), mesh, piece = shard.axes, rewriter.mesh, type_of(op.results[0])
    cut = shard.to[0].placement(axis)
    is_computed_with = all(_computes(user.primitive) for user, _ in users(op.results[0]))
    if not (cut.is_split and cut.is_contiguous and is_computed_with):
        return None
    (x,) = rewriter.operands(op)
    start = cut.local_start(type_of(x).shape[cut.dim], mesh.size(axis), mesh.rank_symbol(axis))
    # The broadcast repeats nothing. It declares that the ranks' values differ.
    return [rewriter.one(Broadcast(piece), rewriter.one(Slice(cut.dim, start, piece.shape[cut.dim]), x))]


def _is_made_by_kernel(value: Value) -> bool:
    source = viewed(value)
    if (primitive := primitive_of(source)) is None:
        return False
    if primitive == Pointwise("add"):
        return not any(isinstance(primitive_of(x), Matmul) for x in producer(source).operands)
    if primitive.is_cast:
        # Between the steps of a gradient's delivery, a cast stays as it is.
        before = primitive_of(producer(source).operands[0])
        return before is None or not before.relays
    return primitive.is_elementwise or primitive.has_branches


def _scattered_first(scatter: Collective) -> Order:
    first = scatter.to[0].placement(scatter.axes[0]).dim
    return first, *(dim for dim in range(scatter.to[0].rank) if dim != first)


def packed(rewriter: Rewriter, op: Op, scatter: Collective) -> Sequence[Value] | None:
    """A reduce-scatter with its scattered dimension outermost, so that each part is sent with no copy.

    Along an axis whose ranks may compile different programs, a message's form must not change.
    """
    (axis, *_), info = scatter.axes, rewriter.func.info
    if (
        scatter.kind != "reduce_scatter"
        or len(op.operands) != 1
        or axis in (*info.resting_axes, *info.local_axes)
    ):
        return None
    (value,), cut = op.operands, scatter.to[0].placement(axis)
    if cut.dim == 0 or cut.parts or not value.has_one_use() or not _is_made_by_kernel(value):
        return None
    order = _scattered_first(scatter)
    turned = replace(
        scatter, source=(scatter.source[0].permuted(order),), to=(scatter.to[0].permuted(order),)
    )
    result = rewriter.one(turned, rewriter.transpose(rewriter.operands(op)[0], order))
    return [result if scatter.start else rewriter.transpose(result, inverse(order))]


def unpacked(rewriter: Rewriter, op: Op) -> Sequence[Value] | None:
    """The wait for a message that `packed` turned, with the result turned back."""
    (pending, *_), start = rewriter.operands(op), producer(op.operands[0]).primitive
    if primitive_of(pending) == start or not isinstance(start, Collective):
        return None
    return [rewriter.transpose(rewriter.one(Wait(), pending), inverse(_scattered_first(start)))]
