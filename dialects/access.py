"""Which elements of its operands an op reads for one element of its result."""

from functools import lru_cache
from typing import NamedTuple

from ..sharding.dtypes import DTYPES
from ..sharding.sizes import Shape, Size, product, total
from .indexing import ZERO, Index, Position, is_nonnegative, reshaped, unflatten, variable
from .ops import Op, Value, producer, type_of, types_of
from .primitive import Primitive
from .primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Iota,
    Pick,
    Pointwise,
    Random,
    Reduce,
    Reshape,
    Slice,
    Split,
    Transpose,
)

VIEWS = (Reshape, Transpose, Broadcast, Slice, Split)
FACTORIES = (Constant, Iota)
_FUSIBLE = (*VIEWS, *FACTORIES, Pointwise, Cast, Random, Concat, Reduce, Pick)
KERNEL_DTYPES = frozenset("f64 f32 f16 bf16 f8e4m3 f8e5m2 i64 i32 i16 i8 u8 bool".split())


class Bound(NamedTuple):
    """`index < limit`, or with `is_lower`, `index >= limit`."""

    index: Index
    limit: Size
    is_lower: bool


class Read(NamedTuple):
    """The operand at `port` is read at `position`, wherever `bounds` hold."""

    port: int
    position: Position
    bounds: tuple[Bound, ...] = ()


def has_kernel_types(op: Op) -> bool:
    ports = types_of([*op.operands, *op.results])
    return all(tensor.dtype in KERNEL_DTYPES and 0 not in tensor.shape for tensor in ports)


def fits_in_kernel(op: Op) -> bool:
    if not isinstance(op.primitive, _FUSIBLE) or not has_kernel_types(op):
        return False
    dtype = DTYPES[type_of(op.results[0]).dtype]
    is_float8 = dtype.kind == "float" and dtype.bytes == 1
    return not (is_float8 and isinstance(op.primitive, Reduce))


def reads(value: Value, position: Position) -> tuple[Read, ...]:
    """For the result of any op that fits in a kernel, apart from a reduction."""
    op = producer(value)
    shapes = tuple(tensor.shape for tensor in types_of(op.operands))
    return _reads(op.primitive, shapes, op.results.index(value), position)


@lru_cache(maxsize=1 << 14)
def _reads(primitive: Primitive, shapes: tuple[Shape, ...], result: int, at: Position) -> tuple[Read, ...]:
    match primitive:
        case Reshape(shape):
            return (Read(0, reshaped(at, shape, shapes[0])),)
        case Transpose(order):
            return (Read(0, tuple(at[order.index(dim)] for dim in range(len(order)))),)
        case Slice(dim, start, _, step):
            return (Read(0, _with(at, dim, at[dim].moved(start, step))),)
        case Split(dim, sizes):
            return (Read(0, _with(at, dim, at[dim].moved(total(sizes[:result])))),)
        case Pick():
            return Read(0, (at[0], variable("label", shapes[0][1]))), Read(1, at)
        case Concat(dim):
            return _pieces([shape[dim] for shape in shapes], dim, at)
    return tuple(Read(port, _broadcast_from(at, shape)) for port, shape in enumerate(shapes))


def _with(position: Position, dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])


def _broadcast_from(position: Position, shape: Shape) -> Position:
    return tuple(ZERO if size == 1 else i for i, size in zip(position[len(position) - len(shape) :], shape))


def _pieces(sizes: list[Size], dim: int, at: Position) -> tuple[Read, ...]:
    index, found = at[dim], []
    for port, size in enumerate(sizes):
        start = total(sizes[:port])
        bounds = [Bound(index, start, True)] * (port > 0 and not is_nonnegative(index.offset - start))
        if port < len(sizes) - 1 and not is_nonnegative(start + size - 1 - index.highest):
            bounds.append(Bound(index, start + size, False))
        found.append(Read(port, _with(at, dim, ZERO if size == 1 else index.moved(-start)), tuple(bounds)))
    return tuple(found)


def reduced_sizes(op: Op) -> tuple[Size, Size]:
    """How many results a reduction has, and how many elements go into each."""
    assert isinstance(op.primitive, Reduce)
    shape = type_of(op.operands[0]).shape
    return type_of(op.results[0]).numel, product(shape[dim] for dim in op.primitive.dims)


def reduced_position(op: Op, kept: Index, along: Index) -> Position:
    """Where a reduction reads element number `along` of those that make its result number `kept`."""
    assert isinstance(op.primitive, Reduce)
    dims, shape = op.primitive.dims, type_of(op.operands[0]).shape
    inner = dict(zip(dims, unflatten(along, tuple(shape[dim] for dim in dims))))
    outer = unflatten(kept, type_of(op.results[0]).shape)
    return tuple(inner.get(dim, index) for dim, index in enumerate(outer))
