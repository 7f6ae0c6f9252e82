"""Embedding and the parts of cross-entropy: the ops that can be split by vocabulary.

Each works on entries `start` onward of a vocabulary, and an index outside them gives zero. The
vocabulary then counts as a reduced factor.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...sharding.dtypes import is_float
from ...sharding.rules import FactorRule, Rule
from ...sharding.sizes import Shape, Size
from ...sharding.tensor_type import TensorType
from ..indexing import Position, Read, variable
from ..primitive import Piece, Primitive, Types, primitive, require, shapes
from .factories import Declaring

_FLOPS_PER_EXP = 8


def _vocabulary_rule(operands: Types, results: Types, *labels: Sequence[str | int]) -> Rule:
    return FactorRule(shapes(operands), shapes(results), labels, contiguous=["vocabulary"])


def _require_logits(logits: TensorType, *others: tuple[TensorType, str]) -> None:
    """Require a matrix, with `others` that are each a "column", a "vector" or the "labels" for it."""
    require(logits.rank == 2 and is_float(logits.dtype), f"{logits} is not a matrix of logits")
    for tensor, role in others:
        shape = (logits.shape[0], 1) if role == "column" else logits.shape[:1]
        wanted = TensorType("i64" if role == "labels" else logits.dtype, shape)
        require(tensor == wanted, f"it takes {wanted} where it has {tensor}")


@primitive
class Embedding(Primitive):
    """The rows of `table` at `indices`, which must lie below `entries`."""

    names = ("embedding",)
    arity = (2, 2)
    selects = is_lookup = is_row_major = True
    entries: Size
    start: Size = 0

    def signature(self, operands: Types) -> Types:
        table, indices = operands
        require(table.rank == 2 and indices.dtype == "i64", "it takes a matrix and i64 indices")
        return [TensorType(table.dtype, (*indices.shape, table.shape[1]))]

    def rule(self, operands: Types, results: Types) -> Rule:
        batch: list[str | int] = [*range(operands[1].rank)]
        return _vocabulary_rule(operands, results, ["vocabulary", "width"], batch, [*batch, "width"])

    def localized(self, piece: Piece) -> Primitive:
        return replace(self, start=self.start + piece.start(0, 0))


@primitive
class EmbeddingBackward(Declaring):
    """Adds each row of `grad` into the table's row at its index, except for the `padding` index."""

    names = ("embedding_backward",)
    arity = (2, 2)
    entries: Size
    padding: int = -1
    start: Size = 0

    def signature(self, operands: Types) -> Types:
        grad, indices = operands
        fits = self.type.rank == 2 and indices.dtype == "i64"
        require(fits and grad.shape == (*indices.shape, self.type.shape[1]), "its operands do not fit")
        return [TensorType(grad.dtype, self.type.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        batch: list[str | int] = [*range(operands[1].rank)]
        return _vocabulary_rule(operands, results, [*batch, "width"], batch, ["vocabulary", "width"])

    def localized(self, piece: Piece) -> Primitive:
        return replace(self, type=piece.results[0], start=self.start + piece.start(2, 0))


@primitive
class Pick(Primitive):
    """Each row's logit at its label, or zero where the label is `ignore`."""

    names = ("pick",)
    arity = (2, 2)
    selects = is_fusible = True
    entries: Size
    ignore: int = -100
    start: Size = 0

    def signature(self, operands: Types) -> Types:
        logits, labels = operands
        _require_logits(logits, (labels, "labels"))
        return [TensorType(logits.dtype, labels.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        return _vocabulary_rule(operands, results, ["row", "vocabulary"], ["row"], ["row"])

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return Read(0, (at[0], variable("label", shapes[0][1]))), Read(1, at)

    def localized(self, piece: Piece) -> Primitive:
        return replace(self, start=self.start + piece.start(0, 1))


@primitive
class CheckLabels(Primitive):
    """Refuses labels that are out of range, which an `sw.pick` inside a kernel cannot do."""

    names = ("check_labels",)
    has_effect = True
    entries: Size
    ignore: int = -100

    def signature(self, operands: Types) -> Types:
        require(operands[0].dtype == "i64", "it takes i64 labels")
        return []


@primitive
class SumExp(Primitive):
    """Each row's sum of `exp(logits - shift)`, with no tensor of the logits' size in between."""

    names = ("sum_exp",)
    arity = (2, 2)

    def signature(self, operands: Types) -> Types:
        _require_logits(operands[0], (operands[1], "column"))
        return operands[1:]

    def rule(self, operands: Types, results: Types) -> Rule:
        return _vocabulary_rule(operands, results, *[["row", "vocabulary"]] * 3)

    def flops(self, operands: Types, results: Types) -> Size:
        return _FLOPS_PER_EXP * operands[0].numel


@primitive
class CrossEntropyGrad(Primitive):
    """From `logits, shift, sums, labels, scale`: `(exp(logits - shift) / sums - one_hot) * scale`."""

    names = ("cross_entropy_grad",)
    arity = (5, 5)
    start: Size = 0

    def signature(self, operands: Types) -> Types:
        _require_logits(operands[0], *zip(operands[1:], ("column", "column", "labels", "vector")))
        return operands[:1]

    def rule(self, operands: Types, results: Types) -> Rule:
        matrix: list[str | int] = ["row", "vocabulary"]
        return _vocabulary_rule(operands, results, matrix, matrix, matrix, ["row"], ["row"], matrix)

    def overwritable_ports(self) -> tuple[int, ...]:
        return (0,)

    def flops(self, operands: Types, results: Types) -> Size:
        return _FLOPS_PER_EXP * operands[0].numel

    def localized(self, piece: Piece) -> Primitive:
        return replace(self, start=self.start + piece.start(0, 1))
