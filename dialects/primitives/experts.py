"""The ops of a mixture of experts.

Each token has some slots, and each slot names an expert. A token in one of its slots is a *pair*. Until the
program is partitioned, pairs lie in the order of their tokens, so they split like any batch.
`sw-route-tokens` then sorts them by expert, into *rows*.
"""

from collections.abc import Sequence

from ...sharding.dtypes import is_float
from ...sharding.rules import FactorRule, Rule
from ...sharding.sizes import Shape, Size
from ...sharding.tensor_type import TensorType
from ..indexing import Position, Read, variable
from ..primitive import Primitive, Types, primitive, require, shapes


def require_choices(choices: TensorType) -> None:
    fits = choices.rank == 2 and choices.dtype == "i64" and isinstance(choices.shape[1], int)
    require(fits, f"{choices} is not an i64 for each token and each of a fixed number of slots")


@primitive
class ExpertProduct(Primitive):
    """The base of the products in which each pair has its expert's matrix. The last operand has the experts.

    With `float8`, the two factors are rounded to those types, each with a scale of the rank's own.
    """

    arity = (3, 3)
    is_routed = True
    float8: tuple[str, ...] = ()

    def _require_pairs(self, operands: Types) -> None:
        left, right, choices = operands
        require_choices(choices)
        require(left.rank == 2 and left.shape[0] == choices.numel, f"{left} has no row for each of {choices}")
        require(left.dtype == right.dtype and is_float(left.dtype), f"cannot multiply {left} by {right}")
        is_float8 = [dtype in ("f8e4m3", "f8e5m2") for dtype in self.float8]
        require(is_float8 in ([], [True, True]), "float8 needs a float8 type for each factor")

    def _token(self, operands: Types) -> str | None:
        """The label of the tokens. The pairs of a single one cannot part."""
        return None if operands[2].shape[0] == 1 else "token"


@primitive
class ExpertMatmul(ExpertProduct):
    """`[pairs, k]` times `[experts, k, n]` gives `[pairs, n]`. A pair with no such expert is unset."""

    names = ("expert_matmul",)

    def signature(self, operands: Types) -> Types:
        self._require_pairs(operands)
        left, right, _ = operands
        require(right.rank == 3 and left.shape[1] == right.shape[1], f"cannot multiply {left} by {right}")
        return [TensorType(left.dtype, (left.shape[0], right.shape[2]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        token = self._token(operands)
        labels = [[token, "k"], [None, "k", "n"], [token, None], [token, "n"]]
        return FactorRule(shapes(operands), shapes(results), labels)

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * results[0].numel * operands[0].shape[1]


@primitive
class ExpertMatmulGrad(ExpertProduct):
    """From `[pairs, k]` and `[pairs, n]`, the sum of outer products over each expert's pairs."""

    names = ("expert_matmul_grad",)
    experts: Size = 1

    def signature(self, operands: Types) -> Types:
        self._require_pairs(operands)
        left, right, _ = operands
        require(right.rank == 2 and left.shape[0] == right.shape[0], f"cannot multiply {left} by {right}")
        return [TensorType(left.dtype, (self.experts, left.shape[1], right.shape[1]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        token = self._token(operands)
        labels = [[token, "k"], [token, "n"], [token, None], [None, "k", "n"]]
        return FactorRule(shapes(operands), shapes(results), labels)

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * operands[0].numel * operands[1].shape[1]


@primitive
class SortPairs(Primitive):
    """Sorts by expert the `rows` pairs that chose one of `count` experts from `first` on, out of `experts`.

    It gives each row's pair and token, the i32 ends of the experts' rows, and each pair's row or -1.
    A pair with no such expert lies past the end of the nearest.
    """

    names = ("sort_pairs",)
    experts: Size
    first: Size
    count: Size
    rows: Size

    def signature(self, operands: Types) -> Types:
        require_choices(operands[0])
        by_row = TensorType("i64", (self.rows,))
        return [by_row, by_row, TensorType("i32", (self.count,)), operands[0]]


def _row_read(shape: Shape, at: Position) -> Read:
    return Read(0, (variable("label", shape[0]), *at[1:]))


@primitive
class TakeRows(Primitive):
    """The rows of its first operand at an i64 vector of places, all of which must exist."""

    names = ("take_rows",)
    arity = (2, 2)
    selects = is_fusible = is_row_major = True

    def signature(self, operands: Types) -> Types:
        rows, places = operands
        require(rows.rank and places.rank == 1 and places.dtype == "i64", "it takes rows and an i64 vector")
        return [TensorType(rows.dtype, (*places.shape, *rows.shape[1:]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        rest = range(1, operands[0].rank)
        return FactorRule(shapes(operands), shapes(results), [[None, *rest], [0], [0, *rest]], linear=((0,),))

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return _row_read(shapes[0], at), Read(1, at[:1])


@primitive
class SumRows(Primitive):
    """For each line of the i64 `[n, slots]`, the sum of the rows at its places. A place of -1 adds nothing.

    16-bit floats are added in f32.
    """

    names = ("sum_rows",)
    arity = (2, 2)
    is_costly = is_fusible = is_row_major = True

    def signature(self, operands: Types) -> Types:
        rows, places = operands
        require_choices(places)
        require(rows.rank, "it takes rows")
        return [TensorType(rows.dtype, (places.shape[0], *rows.shape[1:]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        rest = range(1, operands[0].rank)
        labels = [[None, *rest], [0, None], [0, *rest]]
        return FactorRule(shapes(operands), shapes(results), labels, linear=((0,),))

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return _row_read(shapes[0], at), Read(1, (at[0], variable("slot", shapes[1][1])))
