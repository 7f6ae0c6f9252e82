"""Weighs a rank's loss, so that the mean over the ranks is the loss of the global batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..driver.loss_terms import MEAN, TOTAL, LossTerms, Summand
from .batch_ranks import BatchRanks


def _weights(terms: Sequence[Summand], shares: Sequence[float]) -> Sequence[float]:
    """What each batch's value of one term counts for in the global batch's. The default goes by rows."""
    values, kinds, counts, factors = zip(*terms)
    # A factor that differs is a weight of the program's own. A total that does not is no sum over the batch.
    if set(kinds) == {MEAN} and len(set(factors)) == 1 and sum(counts):
        return [count / sum(counts) for count in counts]
    return [1.0] * len(terms) if set(kinds) == {TOTAL} and len(set(values)) > 1 else shares


def _exchanged(
    terms: Sequence[Summand], ranks: BatchRanks
) -> list[tuple[Sequence[Summand], Sequence[float]]] | None:
    """For each term, all batches' numbers and weights. None if their losses are not made alike."""
    with torch.no_grad():
        numbers = [tuple(map(float, term)) for term in terms]
    batches = ranks.gather_items(numbers, "weigh their losses")
    if len(set(map(len, batches))) > 1:
        return None
    shares = [share for share in ranks.shares if share]
    columns = [[Summand(*numbers) for numbers in column] for column in zip(*batches)]  # pyright: ignore
    return [(column, _weights(column, shares)) for column in columns]


def _times(value: Any, weight: float) -> Any:
    # The mean over no items is NaN.
    return value * weight if weight or not isinstance(value, Tensor) else value.nan_to_num(0, 0, 0) * 0


def weighted(loss: Tensor, known: LossTerms, ranks: BatchRanks) -> Tensor:
    """The loss to run backward from."""
    terms = known.of(loss) if loss.dim() == 0 else []
    found = _exchanged(terms, ranks)
    if ranks.is_filler or not found:
        return _times(loss, ranks.shares[ranks.index] * ranks.count)
    own = [weights[ranks.index] * ranks.count for _, weights in found]
    if len(set(own)) == 1:
        return loss if own[0] == 1 else _times(loss, own[0])
    return torch.as_tensor(sum(_times(term.value, weight) for term, weight in zip(terms, own))).to(loss)


def global_loss(loss: Tensor, known: LossTerms, ranks: BatchRanks) -> Tensor:
    """The global batch's loss, on all ranks."""
    return loss.new_tensor(
        sum(ranks.gather_items(float(weighted(loss, known, ranks).mean()), "add their losses")) / ranks.count
    )
