"""Scaled dot-product attention on `[batch, heads, sequence, features]`, for any vendor's kernel."""

from collections.abc import Callable
from dataclasses import replace

from ...sharding.dtypes import accumulator, is_float
from ...sharding.rules import FactorRule, Rule
from ...sharding.sizes import Size, divide
from ...sharding.tensor_type import TensorType
from ..literals import Scalar
from ..primitive import Piece, Primitive, Types, primitive, require, shapes
from ..traits import Order
from .formulas import formula_type, functions_in

# The vendors' kernels keep the heads of one position together.
_HEADS_INSIDE = (0, 2, 1, 3)
# Causal attention skips the blocks above the diagonal, of about this many keys.
_BLOCK = 512
_MOST_HEADS = 1024


def _forward_results(operands: Types, dropout: Scalar | None, formula: tuple[object, ...]) -> Types:
    q, k, v, *masks = operands
    if dropout is not None:
        require(isinstance(dropout.value, float) and 0 < dropout.value < 1, "its dropout is not a chance")
        require(masks[:1] == [TensorType("i64", ())], "with dropout it takes a seed")
        masks = masks[1:]
    if formula:
        require(all(tensor.rank in (0, 4) for tensor in masks), "its mask takes scalars and four dimensions")
        mask = formula_type(formula, masks)
        masks = [mask._replace(dtype=q.dtype) if mask.dtype == "bool" else mask]
    require(len(masks) < 2, "it takes one mask at most")
    fits = all(tensor.rank == 4 and tensor.dtype == q.dtype for tensor in (q, k, v, *masks)) and is_float(
        q.dtype
    )
    fits = fits and k.shape[:3] == v.shape[:3] and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    fits = fits and (q.shape[1] == k.shape[1] or divide(q.shape[1], k.shape[1]) is not None)
    require(fits, f"cannot attend with {q}, {k} and {v}")
    for mask in masks:
        scores = (*q.shape[:3], k.shape[2])
        require(all(size in (1, full) for size, full in zip(mask.shape, scores)), f"{mask} is no mask here")
    return [TensorType(q.dtype, (*q.shape[:3], v.shape[3])), TensorType(accumulator(q.dtype), q.shape[:3])]


@primitive
class AttentionBase(Primitive):
    """What attention and its backward share."""

    scale: Scalar
    causal: bool = False
    dropout: Scalar | None = None
    of_scores: bool = False
    stream: int = 0
    start: tuple[Size, Size] = (0, 0)
    formula: tuple[object, ...] = ()

    is_attention = True

    def result_order(self, rank: int) -> Order | None:
        return _HEADS_INSIDE if rank == 4 else None

    def __post_init__(self) -> None:
        require(not (self.formula and self.causal), "a formula leaves no room for causal")

    @property
    def query_port(self) -> int:
        """Where `q` stands among the operands. `k` and `v` follow it."""
        return 0

    @property
    def mask_port(self) -> int:
        """Where the mask, or the operands of its formula, begin."""
        return self.query_port + 3 + bool(self.dropout)

    @property
    def is_ordered(self) -> bool:
        """Whether it is causal, or has a mask that compares positions as a causal one does."""
        return self.causal or not {"le", "lt", "ge", "gt"}.isdisjoint(functions_in(self.formula))

    def computed_share(self, operands: Types, estimate: Callable[[Size], int]) -> float:
        length = max(1, estimate(operands[self.query_port + 1].shape[2]))
        return min(1, (1 + _BLOCK / length) / 2) if self.is_ordered else 1

    def rule(self, operands: Types, results: Types) -> Rule:
        # Grouped heads are cut in proportion, so each query stays with its keys.
        of_keys = {self.query_port + 1, self.query_port + 2}
        of_keys |= {len(operands) + 1, len(operands) + 2} if self.query_port else set()
        labels = [
            ["batch", "heads", None if self.causal or port in of_keys else "query", None][: tensor.rank]
            for port, tensor in enumerate((*operands, *results))
        ]
        contiguous = ["batch", "heads", "query"] if self.dropout else []
        return FactorRule(shapes(operands), shapes(results), labels, contiguous=contiguous)

    def localized(self, piece: Piece) -> Primitive:
        head = piece.start(0, 1) + _MOST_HEADS * piece.start(0, 2)
        start = (self.start[0] + piece.start(0, 0), self.start[1] + head)
        return replace(self, start=start) if self.dropout else self


@primitive
class Attention(AttentionBase):
    """From `q, k, v` and an optional additive mask, the output and each query's log-sum-exp.

    With `dropout`, the seed comes before the mask. What is dropped follows from it, from `stream`, and from
    where the shard starts. `of_scores` says that its backward may have that set. With a `formula`, the mask
    is that of the remaining operands, and a query that sees no key has a log-sum-exp of -inf.
    """

    names = ("attention",)
    arity = (3, None)

    def signature(self, operands: Types) -> Types:
        return _forward_results(operands, self.dropout, self.formula)

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * (operands[0].numel + results[0].numel) * operands[1].shape[2]


@primitive
class AttentionBackward(AttentionBase):
    """From `grad, output, log_sum_exp` and the forward operands, the gradients of `q, k, v`.

    With `of_scores` there is a fourth: that of the scores, and so of a mask that is learned.
    """

    names = ("attention_backward",)
    arity = (6, None)

    @property
    def query_port(self) -> int:
        return 3

    def signature(self, operands: Types) -> Types:
        require(not (self.formula and self.of_scores), "a formula has no gradient")
        output, log_sum_exp = _forward_results(operands[3:], self.dropout, self.formula)
        require(list(operands[:3]) == [output, output, log_sum_exp], "its first operands do not fit q, k, v")
        scores = TensorType(output.dtype, (*output.shape[:3], operands[4].shape[2]))
        return [*operands[3:6], scores] if self.of_scores else operands[3:6]

    def flops(self, operands: Types, results: Types) -> Size:
        return 2 * (3 * operands[3].numel + 2 * operands[0].numel) * operands[4].shape[2]
