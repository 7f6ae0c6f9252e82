"""Softmax and layer norm, kept whole because each has a fast kernel."""

from typing import Self

from ...sharding.dtypes import DTYPES, is_float
from ...sharding.rules import FactorRule, Rule, aligned
from ...sharding.tensor_type import TensorType
from ..literals import Scalar
from ..primitive import Primitive, Types, primitive, require, require_dim, shapes
from ..traits import Magnitudes


@primitive
class _AlongDim(Primitive):
    kind: str
    dim: int

    def signature(self, operands: Types) -> Types:
        require_dim(operands[0], self.dim)
        require(is_float(operands[0].dtype) and len(set(operands)) == 1, "it takes floats of one type")
        return operands[:1]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = aligned(shapes([*operands, *results]), [self.dim])
        return FactorRule(shapes(operands), shapes(results), labels)


@primitive
class Softmax(_AlongDim):
    """Softmax along `dim`. `safe_softmax` gives zeros for a row that is all -inf."""

    names = ("softmax", "safe_softmax", "log_softmax")

    @property
    def magnitudes(self) -> Magnitudes:
        return Magnitudes() if self.kind == "log_softmax" else Magnitudes(0.0, 1.0)


@primitive
class SoftmaxBackward(_AlongDim):
    """The gradient of a softmax, from that of its result and the result itself."""

    names = ("softmax_backward", "log_softmax_backward")
    arity = (2, 2)


def _row_rule(operands: Types, results: Types, vectors: tuple[int, ...]) -> Rule:
    """A rule by which rows may be split. `vectors` are the ports with only the normalized dimension."""
    rows = [*range(operands[0].rank - 1), None]
    labels = [[None] if port in vectors else rows for port in range(len(operands) + len(results))]
    return FactorRule(shapes(operands), shapes(results), labels)


@primitive
class LayerNorm(Primitive):
    """Normalizes the last dimension of `x`, given `weight` and `bias`.

    The results are the output, and each row's mean and reciprocal deviation as `stats`.
    """

    names = ("layer_norm",)
    arity = (3, 3)
    eps: Scalar
    stats: str = "f32"

    def signature(self, operands: Types) -> Types:
        x, weight, bias = operands
        fits = x.rank and is_float(x.dtype) and weight == bias == TensorType(x.dtype, x.shape[-1:])
        require(fits, f"its weight and bias must fit the last dimension of {x}")
        require(self.stats in DTYPES and is_float(self.stats), "its statistics must be floats")
        return [x, *[TensorType(self.stats, (*x.shape[:-1], 1))] * 2]

    def rule(self, operands: Types, results: Types) -> Rule:
        return _row_rule(operands, results, (1, 2))


@primitive
class LayerNormBackward(Primitive):
    """From `grad, x, mean, rstd, weight`, the gradients of `x`, the weight and the bias."""

    names = ("layer_norm_backward",)
    arity = (5, 5)

    def summing_in_f32(self) -> Self:
        return self

    def signature(self, operands: Types) -> Types:
        grad, x, mean, rstd, weight = operands
        fits = x.rank and is_float(x.dtype) and grad == x and weight == TensorType(x.dtype, x.shape[-1:])
        require(fits and mean == rstd and mean.shape == (*x.shape[:-1], 1), f"its operands do not fit {x}")
        return [x, weight, weight]

    def rule(self, operands: Types, results: Types) -> Rule:
        return _row_rule(operands, results, (4, 6, 7))
