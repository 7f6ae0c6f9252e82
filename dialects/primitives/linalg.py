"""Matrix products and reductions: the ops that leave a reduction pending."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ...sharding.dtypes import DTYPES, HALVES, is_float
from ...sharding.rules import FactorRule, Rule
from ...sharding.sizes import Size
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require, require_dim, shapes
from ..traits import Magnitudes


@primitive
class Matmul(Primitive):
    """`[..., m, k]` times `[k, n]`, or times `[..., k, n]` with the same leading dimensions.

    With the `dtype` f32, a product of two 16-bit matrices need not be rounded to their type.
    """

    names = ("matmul",)
    arity = (2, 2)
    is_row_major = True
    dtype: str = ""

    def signature(self, operands: Types) -> Types:
        left, right = operands
        fits = min(left.rank, right.rank) >= 2 and left.shape[-1] == right.shape[-2]
        fits = fits and right.shape[:-2] in ((), left.shape[:-2]) and left.dtype == right.dtype
        require(fits, f"cannot multiply {left} by {right}")
        widens = self.dtype == "f32" and self.giving_f32(operands) is not None
        require(widens or not self.dtype, "with a dtype it takes 16-bit matrices, and gives f32")
        return [TensorType(self.dtype or left.dtype, (*left.shape[:-1], right.shape[-1]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        batch = list(range(operands[0].rank - 2))
        labels = [[*batch, "m", "k"], [*batch[: operands[1].rank - 2], "k", "n"], [*batch, "m", "n"]]
        return FactorRule(shapes(operands), shapes(results), labels, linear=((0,), (1,)))

    def gain(self, ports: tuple[int, ...], operands: Sequence[Magnitudes]) -> float:
        return operands[1 - ports[0]].most

    def giving_f32(self, operands: Types) -> Self | None:
        return replace(self, dtype="f32") if operands[0].dtype in HALVES and operands[0].rank == 2 else None

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * results[0].numel * operands[0].shape[-1]


@primitive
class GroupedMatmul(Primitive):
    """A product for each group of rows, such as an expert's tokens. The i32 `ends` say where each group ends.

    `[m, k]` times `[groups, k, n]` gives `[m, n]`, of which rows past the last end are unset.
    `[k, m]` times `[m, n]` sums over each group's rows, and gives `[groups, k, n]`.
    Float8 factors come with an f32 scalar, which the sums are multiplied by on their way to `dtype`.
    """

    names = ("grouped_matmul",)
    arity = (3, 4)
    dtype: str = ""

    def signature(self, operands: Types) -> Types:
        left, right, ends, *scale = operands
        if self.dtype or scale:
            is_float8 = left.dtype.startswith("f8") and right.dtype.startswith("f8")
            require(
                is_float8 and scale == [TensorType("f32", ())], "with a dtype it takes float8 and an f32[]"
            )
            require(self.dtype in DTYPES and is_float(self.dtype), f"it cannot give {self.dtype!r}")
        require(ends.dtype == "i32" and ends.rank == 1, f"{ends} are not the ends of groups")
        fits = left.rank == 2 <= right.rank and right.shape[:-2] in ((), ends.shape)
        fits = fits and left.shape[1] == right.shape[-2] and (left.dtype == right.dtype or scale)
        require(fits, f"cannot multiply {left} by {right} in groups")
        groups = ends.shape if right.rank == 2 else ()
        return [TensorType(self.dtype or left.dtype, (*groups, left.shape[0], right.shape[-1]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        others = [[None], []][: len(operands) - 2]
        of_rows = [[None, "k"], [None, "k", "n"], *others, [None, "n"]]
        of_groups = [["k", None], [None, "n"], *others, [None, "k", "n"]]
        return FactorRule(shapes(operands), shapes(results), of_rows if operands[1].rank == 3 else of_groups)

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * operands[0].numel * operands[1].shape[-1]


@primitive
class Reduce(Primitive):
    """Reduces `dims`, which stay with size 1. An empty shard gives the reduction's identity."""

    names = ("sum", "max", "min")
    is_reduction = is_fusible = True
    kind: str
    dims: tuple[int, ...]

    def summing_in_f32(self) -> Self:
        return self

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        for dim in self.dims:
            require_dim(tensor, dim)
        require(self.dims and list(self.dims) == sorted(set(self.dims)), "it needs dims in rising order")
        require(DTYPES[tensor.dtype].kind in ("float", "int"), f"it does not take {tensor.dtype}")
        shape = tuple(1 if dim in self.dims else size for dim, size in enumerate(tensor.shape))
        return [TensorType(tensor.dtype, shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = [range(operands[0].rank)] * 2
        linear = ((0,),) if self.kind == "sum" else ()
        return FactorRule(shapes(operands), shapes(results), labels, self.kind, linear=linear)
