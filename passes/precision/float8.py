"""`sw-float8`: the three matmuls of each linear layer take float8 operands, with one scale for each tensor.

It runs once every value has a layout. A tensor's largest magnitude is then a reduction like any other, so
all shards get one scale, and a weight is quantized where it rests and gathered afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from xdsl.ir import BlockArgument

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import (
    Average,
    Backward,
    Cast,
    Grad,
    Matmul,
    Pointwise,
    Reshape,
    Reshard,
    ScaledMatmul,
    Slice,
    Split,
    Transpose,
)
from ...sharding.dtypes import is_float
from ...sharding.tensor_type import TensorType
from ..func_pass import FuncPass
from ..propagate.relayout import require_plannable

# Gradients need range more than precision.
VALUES, GRADIENTS = "f8e4m3", "f8e5m2"
_LARGEST = {VALUES: 448.0, GRADIENTS: 57344.0}
# Keeps the scale of a tensor of zeros finite.
_LEAST_MAGNITUDE = 1e-12
# The hardware's matmul needs sizes that are multiples of this.
_TILE = 16
_WIDE = ("f32", "bf16", "f16")
_REARRANGES = (Transpose, Reshape)
_CARRIES_WEIGHTS = (*_REARRANGES, Slice, Split, Reshard, Cast)


class _Scale(NamedTuple):
    factor: Value
    inverse: Value


def _origin(value: Value, through: tuple[type, ...]) -> Value:
    while isinstance(primitive_of(value), through) and is_float(type_of(value).dtype):
        value = producer(value).operands[0]
    return value


def _summed_products(gradient: Value) -> list[Op]:
    """The matmuls whose results are added up to `gradient`."""
    found, queue = [], [gradient]
    while queue:
        value = _origin(queue.pop(), (*_REARRANGES, Reshard, Average, Cast))
        if primitive_of(value) == Pointwise("add"):
            queue += producer(value).operands
        elif isinstance(primitive_of(value), Matmul):
            found.append(producer(value))
    return found


def _is_linear(op: Op) -> bool:
    right = type_of(op.operands[1]) if isinstance(op.primitive, Matmul) else None
    return right is not None and right.rank == 2 and right.dtype in _WIDE


class _Quantizer(Rewriter):
    def __init__(self, func: FuncOp, weights: Sequence[Value]) -> None:
        super().__init__(func)
        self.low: dict[Value, tuple[Value, _Scale]] = {}
        # All at the start, where their reductions over ranks merge into one.
        largest = [self._largest(self.values[weight]) for weight in weights]
        self.weights = {weight: self._scale(value, VALUES) for weight, value in zip(weights, largest)}

    def _largest(self, value: Value) -> Value:
        return self.reduce("max", self.apply("abs", value), range(type_of(value).rank))

    def _scale(self, largest: Value, dtype: str) -> _Scale:
        agreed = self.reshard(largest, _unsplit(largest))
        largest = self.apply("maximum", self.cast(self.reshape(agreed, ()), "f32"), _LEAST_MAGNITUDE)
        return _Scale(
            self.apply("div", _LARGEST[dtype], largest), self.apply("div", largest, _LARGEST[dtype])
        )

    def quantized(self, old: Value, dtype: str) -> tuple[Value, _Scale]:
        """A value in float8, and its scale. Views are taken afterwards, so all uses share one tensor."""
        if old in self.low:
            return self.low[old]
        through = _CARRIES_WEIGHTS if _origin(old, _CARRIES_WEIGHTS) in self.weights else _REARRANGES
        if not isinstance(primitive := primitive_of(old), through):
            value = self.reshard(self.values[old], type_of(old).settled())
            scale = self.weights.get(old) or self._scale(self._largest(value), dtype)
            self.low[old] = self.cast(self.apply("mul", self.cast(value, "f32"), scale.factor), dtype), scale
            return self.low[old]
        value, scale = self.quantized(producer(old).operands[0], dtype)
        if isinstance(primitive, Reshard):
            results = [self.reshard(value, primitive.to._replace(dtype=dtype))]
        else:
            results = [value] if isinstance(primitive, Cast) else self.emit(primitive, value)
        self.low.update({result: (new, scale) for result, new in zip(producer(old).results, results)})
        return self.low[old]

    def multiply(self, op: Op, dtypes: list[str]) -> None:
        self.location, result = op.location, type_of(op.results[0])
        (left, first), (right, second) = map(self.quantized, op.operands, dtypes)
        product = self.one(ScaledMatmul(result.dtype), left, right, first.inverse, second.inverse)
        self.bind(op, [self.reshard(product, result)])


def _unsplit(value: Value) -> TensorType:
    tensor = type_of(value).settled()
    return tensor.without(axis for axis, placement in tensor.layout if placement.is_split)


@dataclass(frozen=True)
class Float8Pass(FuncPass):
    """Multiplies in float8 by the matrices that match one of `weights` and have sizes in multiples of 16."""

    name = "sw-float8"
    weights: tuple[str, ...] = ("*",)

    def _takes(self, func: FuncOp, value: Value) -> bool:
        if not isinstance(value, BlockArgument):
            return False
        argument, tensor = func.info.arguments[value.index], type_of(value)
        is_tiled = tensor.rank == 2 and all(isinstance(n, int) and n % _TILE == 0 for n in tensor.shape)
        is_named = any(fnmatchcase(argument.name, pattern) for pattern in self.weights)
        return argument.is_trained and tensor.dtype in _WIDE and is_tiled and is_named

    def run(self, func: FuncOp) -> None:
        require_plannable(func, self.name)
        ops = self.unfused_ops(func)
        linears = {
            op: weight
            for op in filter(_is_linear, ops)
            for weight in (_origin(operand, _CARRIES_WEIGHTS) for operand in op.operands)
            if self._takes(func, weight)
        }
        weights = [value for value in func.block.args if value in set(linears.values())]
        names = {argument.name for value, argument in func.arguments if value in weights}
        chosen = set(linears)
        for op in ops:
            if isinstance(op.primitive, Grad) and op.primitive.of in names:
                chosen.update(filter(_is_linear, _summed_products(op.operands[0])))
        rewriter = _Quantizer(func, weights)
        gradients: set[Value] = set()
        for op in ops:
            if isinstance(op.primitive, Backward) or not gradients.isdisjoint(op.operands):
                gradients.update(op.results)
            # No hardware multiplies two operands of the gradients' type.
            if op in chosen and not gradients.issuperset(op.operands):
                rewriter.multiply(op, [GRADIENTS if value in gradients else VALUES for value in op.operands])
            else:
                rewriter.copy(op)
        rewriter.finish()
