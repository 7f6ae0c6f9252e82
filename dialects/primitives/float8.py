"""The matrix product of float8 operands."""

from ...sharding.dtypes import DTYPES, is_float
from ...sharding.rules import FactorRule, Rule
from ...sharding.sizes import Size
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require, shapes


@primitive
class ScaledMatmul(Primitive):
    """`[..., m, k]` times `[k, n]`, summed in f32, times two f32 scalars, and rounded once to `dtype`."""

    names = ("scaled_matmul",)
    arity = (4, 4)
    dtype: str

    def signature(self, operands: Types) -> Types:
        left, right, *scales = operands
        fits = left.rank >= 2 and right.rank == 2 and left.shape[-1] == right.shape[0]
        require(fits, f"cannot multiply {left} by {right}")
        require(left.dtype.startswith("f8") and right.dtype.startswith("f8"), "it multiplies float8")
        require(scales == [TensorType("f32", ())] * 2, "its scales must be f32[]")
        require(self.dtype in DTYPES and is_float(self.dtype), f"it cannot give {self.dtype!r}")
        return [TensorType(self.dtype, (*left.shape[:-1], right.shape[1]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        rows = list(range(operands[0].rank - 1))
        return FactorRule(shapes(operands), shapes(results), [[*rows, "k"], ["k", "n"], [], [], [*rows, "n"]])

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * results[0].numel * operands[0].shape[-1]
