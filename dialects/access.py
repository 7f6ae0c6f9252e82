"""Which elements of its operands an op reads for one element of its result."""

from functools import lru_cache

from ..sharding.dtypes import DTYPES
from ..sharding.sizes import Shape, Size, product
from .indexing import Index, Position, Read, unflatten
from .ops import Op, Value, producer, type_of, types_of
from .primitive import Primitive
from .primitives import Reduce

KERNEL_DTYPES = frozenset("f64 f32 f16 bf16 f8e4m3 f8e5m2 i64 i32 i16 i8 u8 bool".split())


def has_kernel_types(op: Op) -> bool:
    ports = types_of([*op.operands, *op.results])
    return all(tensor.dtype in KERNEL_DTYPES and 0 not in tensor.shape for tensor in ports)


def fits_in_kernel(op: Op) -> bool:
    if not op.primitive.is_fusible or not has_kernel_types(op):
        return False
    dtype = DTYPES[type_of(op.results[0]).dtype]
    is_float8 = dtype.kind == "float" and dtype.bytes == 1
    return not (is_float8 and op.primitive.is_reduction)


def reads(value: Value, position: Position) -> tuple[Read, ...]:
    """Where the op that makes `value` reads its operands. It must fit in a kernel, and not reduce."""
    op = producer(value)
    shapes = tuple(tensor.shape for tensor in types_of(op.operands))
    return _reads(op.primitive, shapes, op.results.index(value), position)


@lru_cache(maxsize=1 << 14)
def _reads(primitive: Primitive, shapes: tuple[Shape, ...], result: int, at: Position) -> tuple[Read, ...]:
    return primitive.reads(shapes, result, at)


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
