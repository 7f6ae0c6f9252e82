"""What each op of a lowered function allocates, reads and writes on the fullest rank.

The IR has no strides, but whether a reshape copies depends on them, so they are followed here.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.func import FuncOp
from ...dialects.kernel import KernelOp
from ...dialects.ops import Op, Value, type_of, types_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import (
    Attention,
    AttentionBackward,
    Average,
    Broadcast,
    Cast,
    Collective,
    Embedding,
    Grad,
    Opaque,
    Output,
    Pick,
    Pointwise,
    Reshape,
    Slice,
    Split,
    Transpose,
    Wait,
)
from ...sharding.costs import CostModel
from ...sharding.dtypes import DTYPES
from ...sharding.tensor_type import TensorType


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes

    @property
    def stored_bytes(self) -> int:
        """Without the repeats of a broadcast."""
        return (
            math.prod(size for size, stride in zip(self.shape, self.strides) if stride) * self.element_bytes
        )

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])

    def dense(self, order: Sequence[int] = ()) -> "Strided":
        strides, step = [0] * len(self.shape), 1
        for dim in reversed(order or range(len(self.shape))):
            strides[dim], step = step, step * max(1, self.shape[dim])
        return Strided(self.shape, tuple(strides), self.element_bytes)

    def is_dense(self, order: Sequence[int] = ()) -> bool:
        pairs = zip(self.strides, self.dense(order).strides)
        return all(size < 2 or ours == theirs for size, (ours, theirs) in zip(self.shape, pairs))


class Footprint(NamedTuple):
    """`views` gives, for each result, the operand whose memory it shares, or None if it has its own."""

    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]
    views: tuple[int | None, ...]
    # The bytes that it reads and writes.
    traffic: int


@lru_cache(maxsize=1 << 12)
def _fresh(tensor: TensorType, costs: CostModel) -> Strided:
    shape = tuple(map(costs.estimate, tensor.local(costs.mesh).shape))
    return Strided(shape, (), DTYPES[tensor.dtype].bytes).dense()


def _viewed(source: Strided, target: Strided) -> Strided | None:
    """A reshape is a view if each run of dimensions that is dense becomes a run of the new shape."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(source.shape[::-1], source.strides[::-1]):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides, left, stride = [], 1, 1
    for size in target.shape[::-1] if source.bytes else ():
        if left == 1 and runs:
            left, stride = runs.pop(0)
        if not size or left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return target._replace(strides=tuple(strides[::-1])) if source.bytes else target


def _view(primitive: Primitive, source: Strided, target: Strided) -> Strided | None:
    match primitive:
        case Reshape():
            return _viewed(source, target)
        case Transpose(order):
            return target._replace(strides=tuple(source.strides[dim] for dim in order))
        case Broadcast():
            strides = tuple(stride * (size != 1) for size, stride in zip(source.shape, source.strides))
            return target._replace(strides=(0,) * (len(target.shape) - len(strides)) + strides)
        case Slice() | Split() | Average() | Wait():
            return target._replace(strides=source.strides)
        case Collective(kind="shard"):
            is_one_run = all(tensor.placement(primitive.axes[0]).is_contiguous for tensor in primitive.to)
            return target._replace(strides=source.strides) if is_one_run else None
    return target if primitive.is_view or (isinstance(primitive, Opaque) and primitive.aliases) else None


def _made(primitive: Primitive | None, operands: Sequence[Strided], target: Strided) -> Strided:
    if isinstance(primitive, Attention | AttentionBackward) and len(target.shape) == 4:
        return target.dense((0, 2, 1, 3))
    if isinstance(primitive, Pointwise | Cast):
        models = (item for item in operands if item.shape == target.shape and 0 not in item.strides)
        return target.dense(next(models, target).order)
    return target


@lru_cache(maxsize=1 << 14)
def _footprint(
    primitive: Primitive | None,
    operands: tuple[Strided, ...],
    types: tuple[TensorType, ...],
    costs: CostModel,
) -> Footprint:
    results, views = [], []
    for index, tensor in enumerate(types):
        target, port = _fresh(tensor, costs), index * isinstance(primitive, Wait | Collective)
        view = _view(primitive, operands[port], target) if primitive is not None and operands else None
        results.append(view or _made(primitive, operands, target))
        views.append(None if view is None else port)
    written = sum(result.bytes for result, view in zip(results, views) if view is None)
    read = sum(operand.stored_bytes for operand in operands)
    if isinstance(primitive, Output | Grad):
        is_ready = operands[0].is_dense(primitive.order if isinstance(primitive, Output) else ())
        traffic = 0 if is_ready else read + operands[0].bytes
    else:
        traffic = written and written + (written if isinstance(primitive, Embedding | Pick) else read)
    return Footprint(operands, tuple(results), tuple(views), traffic)


def footprints(func: FuncOp) -> Iterator[tuple[Operation, Primitive | None, Footprint]]:
    """Each op with its primitive, which a kernel lacks."""
    costs = func.info.costs
    known: dict[Value, Strided] = {value: _fresh(type_of(value), costs) for value in func.block.args}
    for op in func.block.ops:
        primitive = op.primitive if isinstance(op, Op) else None
        operands = tuple([known[value] for value in op.operands])
        footprint = _footprint(primitive, operands, types_of(op.results), costs)
        if isinstance(op, KernelOp):
            footprint = footprint._replace(traffic=op.bytes_read(costs) + op.bytes_written(costs))
        known.update(zip(op.results, footprint.results))
        yield op, primitive, footprint
