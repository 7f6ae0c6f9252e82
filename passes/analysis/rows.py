"""How an op of a partitioned function runs on some of its rows, by its sharding rule.

Rows may span several dimensions, such as the batch and the sequence. A chunk of them keeps the tensor's
rank: the last of those dimensions has the chunk's length, and the others have size 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ...dialects.ops import Op, types_of
from ...dialects.primitive import Piece, Primitive, resized
from ...dialects.primitives import Collective, LayoutStep, Reshape
from ...sharding.mesh import MICROBATCH
from ...sharding.placement import SUM, WHOLE, split
from ...sharding.sizes import Shape, Size, product
from ...sharding.tensor_type import TensorType

# The dimensions that a tensor's rows span. An operand with none is read whole, and such a result is a sum.
RowDims: TypeAlias = tuple[int, ...]


class RowForm(NamedTuple):
    """The rows of each port. The operands in `repeated` lack some, and are first broadcast to a shape."""

    ports: tuple[RowDims, ...]
    repeated: tuple[tuple[int, Shape], ...] = ()


def chunk_type(tensor: TensorType, dims: RowDims, length: Size) -> TensorType:
    sizes = dict.fromkeys(dims, 1) | dict.fromkeys(dims[-1:], length)
    return tensor._replace(shape=tuple(sizes.get(dim, size) for dim, size in enumerate(tensor.shape)))


def _reshaped(shape: Shape, dims: RowDims, other: Shape) -> RowDims | None:
    """The same rows in another shape, if both have them in front."""
    rows = product(shape[dim] for dim in dims)
    if product(shape[: dims[-1] + 1]) != rows:
        return None
    count = next((count for count in range(len(other) + 1) if product(other[:count]) == rows), None)
    return None if count is None else tuple(dim for dim in range(count) if other[dim] != 1)


def _are_neighbours(dims: RowDims, shape: Shape) -> bool:
    return [*dims] == [dim for dim in range(dims[0], dims[-1] + 1) if shape[dim] != 1]


def _by_rule(op: Op, port: int, dims: RowDims) -> RowForm | None:
    count, types = len(op.operands), types_of((*op.operands, *op.results))
    rule = op.primitive.rule(types[:count], types[count:])
    options = [next(rule.spread(port, split(dim), 2), None) for dim in dims]
    if None in options:
        return None
    ports, repeated, sizes = [], [], [types[port].shape[dim] for dim in dims]
    for index, (tensor, cuts) in enumerate(zip(types, zip(*filter(None, options)))):
        found = tuple(cut.dim for cut in cuts if cut == split(cut.dim))
        if set(cuts) == {WHOLE if index < count else SUM}:
            found = ()
        elif len(found) < len(dims) and index < count and op.primitive.is_elementwise:
            found, shape = dims, (1,) * (types[port].rank - tensor.rank) + tensor.shape
            repeated.append(
                (index, tuple(types[port].shape[d] if d in dims else n for d, n in enumerate(shape)))
            )
        elif [tensor.shape[dim] for dim in found] != sizes or not _are_neighbours(found, tensor.shape):
            return None
        ports.append(found)
    return RowForm(tuple(ports), tuple(repeated))


def keeps_rows_apart(step: LayoutStep, dims: RowDims) -> bool:
    """Whether it moves an activation along one axis, which alone splits any dimension that it does."""
    if step.axes == (MICROBATCH,):
        return False
    if step.source[1:] or step.axes[1:] or step.moves_tokens or (isinstance(step, Collective) and step.of):
        return False
    cuts = [(side, side.placement(step.axes[0])) for side in (*step.source, *step.to)]
    return all(
        cut.dim not in dims and side.axes_of(cut.dim) == step.axes for side, cut in cuts if cut.is_split
    )


def row_form(op: Op, port: int, dims: RowDims) -> RowForm | None:
    """How the op runs on chunks, when `port`, of its operands and then its results, has these rows."""
    primitive, types = op.primitive, types_of((*op.operands, *op.results))
    if isinstance(primitive, LayoutStep):
        return RowForm((dims, dims)) if keeps_rows_apart(primitive, dims) else None
    if primitive.has_effect or primitive.bound_symbols or getattr(primitive, "stream", None) is not None:
        return None
    if isinstance(primitive, Reshape):
        other = _reshaped(types[port].shape, dims, types[1 - port].shape)
        return RowForm((other, dims) if port else (dims, other)) if other else None
    # A factory counts positions from the first row.
    return None if primitive.is_factory and hasattr(primitive, "start") else _by_rule(op, port, dims)


def on_chunk(
    primitive: Primitive, operands: Sequence[TensorType], results: Sequence[TensorType]
) -> Primitive:
    """The op for chunks of these types."""
    if not isinstance(primitive, LayoutStep):
        return primitive.localized(Piece(operands, results, {}))

    def along_axis(chunk: TensorType, side: TensorType) -> tuple[TensorType]:
        cut = side.placement(primitive.axes[0])
        shape = resized(chunk.shape, cut.dim, side.shape[cut.dim]) if cut.is_split else chunk.shape
        return (chunk._replace(shape=shape).placed(primitive.axes[0], cut),)

    return replace(
        primitive,
        source=along_axis(operands[0], primitive.source[0]),
        to=along_axis(results[0], primitive.to[0]),
    )
