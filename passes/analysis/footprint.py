"""What each op of a lowered function allocates, reads and writes on the fullest rank.

The IR has no strides, but whether a reshape copies depends on them, so they are followed here.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.analysis.merges import merged
from ...dialects.func import FuncOp
from ...dialects.kernel import KernelOp
from ...dialects.ops import Op, Value, type_of, types_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import JoinMicrobatches, Receive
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
        """Its size without the repeats of a broadcast."""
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
    """What an op touches.

    `views` gives, for each result, the operand whose memory it shares, or None if it has its own.
    """

    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]
    views: tuple[int | None, ...]
    # The bytes that it reads and writes.
    traffic: int


@lru_cache(maxsize=1 << 12)
def _fresh(tensor: TensorType, costs: CostModel) -> Strided:
    shape = tuple(map(costs.estimate, tensor.local(costs.mesh).shape))
    return Strided(shape, (), DTYPES[tensor.dtype].bytes).dense()


def _view(primitive: Primitive, source: Strided, target: Strided) -> Strided | None:
    strides = primitive.view_strides(source.shape, source.strides, target.shape)
    return None if strides is None else target._replace(strides=strides)


def _made(primitive: Primitive | None, operands: Sequence[Strided], target: Strided) -> Strided:
    if primitive is None:
        return target
    if primitive.is_elementwise:
        models = (item for item in operands if item.shape == target.shape and 0 not in item.strides)
        return target.dense(next(models, target).order)
    return target.dense(primitive.result_order(len(target.shape)) or ())


@lru_cache(maxsize=1 << 14)
def _footprint(
    primitive: Primitive | None,
    operands: tuple[Strided, ...],
    types: tuple[TensorType, ...],
    costs: CostModel,
) -> Footprint:
    results, views = [], []
    for index, tensor in enumerate(types):
        target, port = _fresh(tensor, costs), primitive and primitive.viewed_port(index)
        view = None if primitive is None or port is None else _view(primitive, operands[port], target)
        results.append(view or _made(primitive, operands, target))
        views.append(None if view is None else port)
    written = sum(result.bytes for result, view in zip(results, views) if view is None)
    read = sum(operand.stored_bytes for operand in operands)
    if primitive is not None and primitive.returns_operand:
        is_ready = operands[0].is_dense(primitive.operand_order(0, len(operands[0].shape)) or ())
        traffic = 0 if is_ready else read + operands[0].bytes
    else:
        traffic = written and written + (written if primitive is not None and primitive.selects else read)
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
        elif isinstance(primitive, JoinMicrobatches):
            passes = 0 if merged(op) else 3 if primitive.reduction else 2
            footprint = footprint._replace(traffic=passes * operands[0].bytes)
        elif isinstance(primitive, Receive):
            footprint = footprint._replace(traffic=0)
        known.update(zip(op.results, footprint.results))
        yield op, primitive, footprint
