"""`sw-float8`: the three matmuls of each linear layer take float8 operands, with one scale for each tensor.

It runs once every value has a layout. A tensor's largest magnitude is then a reduction like any other, so
all shards get one scale, and a weight is quantized where it rests and gathered afterwards. Experts are
quantized by the rank that multiplies with them, once its rows are known.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from xdsl.ir import BlockArgument

from ...dialects.builder import Builder, Rewriter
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
from ...dialects.primitives.experts import ExpertProduct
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
        elif isinstance(primitive_of(value), Matmul | ExpertProduct):
            found.append(producer(value))
    return found


def _is_linear(op: Op) -> bool:
    right = type_of(op.operands[1]) if isinstance(op.primitive, Matmul | ExpertProduct) else None
    return right is not None and (right.rank == 2 or op.primitive.is_routed) and right.dtype in _WIDE


def _largest(b: Builder, value: Value) -> Value:
    return b.reduce("max", b.apply("abs", value), range(type_of(value).rank))


def _scale(b: Builder, largest: Value, dtype: str) -> _Scale:
    largest = b.apply("maximum", b.cast(b.reshape(largest, ()), "f32"), _LEAST_MAGNITUDE)
    return _Scale(b.apply("div", _LARGEST[dtype], largest), b.apply("div", largest, _LARGEST[dtype]))


def _rounded(b: Builder, value: Value, scale: _Scale, dtype: str) -> Value:
    return b.cast(b.apply("mul", b.cast(value, "f32"), scale.factor), dtype)


class OwnScales:
    """Quantizes a rank's own tensors, each once, with no regard for other ranks."""

    def __init__(self, b: Builder) -> None:
        self._b, self._low = b, dict[tuple[Value, str], tuple[Value, Value]]()

    def quantized(self, value: Value, dtype: str) -> tuple[Value, Value]:
        """The value in float8, and what that must be multiplied by."""
        if isinstance(view := primitive_of(value), Transpose):
            low, inverse = self.quantized(producer(value).operands[0], dtype)
            return self._b.one(view, low), inverse
        if (value, dtype) not in self._low:
            scale = _scale(self._b, _largest(self._b, value), dtype)
            self._low[value, dtype] = _rounded(self._b, value, scale, dtype), scale.inverse
        return self._low[value, dtype]


class _Quantizer(Rewriter):
    def __init__(self, func: FuncOp, weights: Sequence[Value]) -> None:
        super().__init__(func)
        self.low: dict[Value, tuple[Value, _Scale]] = {}
        # All at the start, where their reductions over ranks merge into one.
        largest = [_largest(self, self.values[weight]) for weight in weights]
        self.weights = {weight: self._scale(value, VALUES) for weight, value in zip(weights, largest)}

    def _scale(self, largest: Value, dtype: str) -> _Scale:
        return _scale(self, self.reshard(largest, _unsplit(largest)), dtype)

    def quantized(self, old: Value, dtype: str) -> tuple[Value, _Scale]:
        """A value in float8, and its scale. Views are taken afterwards, so all uses share one tensor."""
        if old in self.low:
            return self.low[old]
        through = _CARRIES_WEIGHTS if _origin(old, _CARRIES_WEIGHTS) in self.weights else _REARRANGES
        if not isinstance(primitive := primitive_of(old), through):
            value = self.reshard(self.values[old], type_of(old).settled())
            scale = self.weights.get(old) or self._scale(_largest(self, value), dtype)
            self.low[old] = _rounded(self, value, scale, dtype), scale
            return self.low[old]
        value, scale = self.quantized(producer(old).operands[0], dtype)
        if isinstance(primitive, Reshard):
            results = [self.reshard(value, primitive.to._replace(dtype=dtype))]
        else:
            results = [value] if isinstance(primitive, Cast) else self.emit(primitive, value)
        self.low.update({result: (new, scale) for result, new in zip(producer(old).results, results)})
        return self.low[old]

    def multiply(self, op: Op, dtypes: list[str]) -> None:
        if isinstance(op.primitive, ExpertProduct):
            self.bind(op, self.emit(replace(op.primitive, float8=tuple(dtypes)), *self.operands(op)))
            return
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

    def _takes(self, func: FuncOp, value: Value, rank: int) -> bool:
        if not isinstance(value, BlockArgument):
            return False
        argument, tensor = func.info.arguments[value.index], type_of(value)
        is_tiled = tensor.rank == rank and all(
            isinstance(n, int) and n % _TILE == 0 for n in tensor.shape[-2:]
        )
        is_named = any(fnmatchcase(argument.name, pattern) for pattern in self.weights)
        return argument.is_trained and tensor.dtype in _WIDE and is_tiled and is_named

    def run(self, func: FuncOp) -> None:
        require_plannable(func, self.name)
        ops = self.unfused_ops(func)
        linears = {
            op: weight
            for op in filter(_is_linear, ops)
            for weight in (_origin(operand, _CARRIES_WEIGHTS) for operand in op.operands)
            if self._takes(func, weight, 3 if op.primitive.is_routed else 2)
        }
        weights = [value for value in func.block.args if value in set(linears.values())]
        names = {argument.name for value, argument in func.arguments if value in weights}
        chosen = set(linears)
        for op in ops:
            if isinstance(op.primitive, Grad) and op.primitive.of in names:
                chosen.update(filter(_is_linear, _summed_products(op.operands[0])))
        rewriter = _Quantizer(func, [weight for weight in weights if type_of(weight).rank == 2])
        gradients: set[Value] = set()
        for op in ops:
            if isinstance(op.primitive, Backward) or not gradients.isdisjoint(op.operands):
                gradients.update(op.results)
            # No hardware multiplies two operands of the gradients' type.
            if op in chosen and not gradients.issuperset(factors := op.operands[:2]):
                rewriter.multiply(op, [GRADIENTS if value in gradients else VALUES for value in factors])
            else:
                rewriter.copy(op)
        rewriter.finish()
