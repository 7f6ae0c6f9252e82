"""Weighs a rank's loss, so that the mean over the ranks is the loss of the global batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import RankError
from ...runtime.comm.intents import users_line
from ..driver import loss_terms
from ..driver.loss_terms import MEAN, TOTAL, WEIGHED, LossTerms, Summand
from .batch_ranks import BatchRanks


def _weights(terms: Sequence[Summand], ranks: BatchRanks) -> Sequence[float]:
    """What each batch's value of one term counts for in the global batch's. The default goes by rows."""
    if any(term.kind == WEIGHED for term in terms):
        return [1 / ranks.count] * len(terms)
    # A program may put a zero in place of the mean over no items.
    counts = [term.count if term.value or term.kind == MEAN else 0 for term in terms]
    counted = [term for term, count in zip(terms, counts) if count]
    kinds = {term.kind for term in counted}
    # A factor that differs is a weight of the program's own.
    if counted and kinds <= {MEAN, TOTAL} and len({term.factor for term in counted}) == 1:
        if TOTAL not in kinds or len({term.count for term in counted}) > 1:
            return [count / sum(counts) for count in counts]
        if not counted[0].may_be_penalty or len({term.value for term in terms}) > 1:
            return [1.0] * len(terms)
    return [share for share in ranks.shares if share]


def _own_weights(terms: Sequence[Summand], ranks: BatchRanks) -> list[float]:
    with torch.no_grad():
        batches = ranks.gather_items([tuple(map(float, term)) for term in terms], "weigh their losses")
    if ranks.is_filler or len(set(map(len, batches))) > 1:
        by_rows = ranks.shares[ranks.index] * ranks.count
        return [1.0 if term.kind == WEIGHED else by_rows for term in terms]
    columns: Any = zip(*batches)
    return [_weights([Summand(*x) for x in column], ranks)[ranks.index] * ranks.count for column in columns]


def _times(value: Any, weight: float) -> Any:
    # The mean over no items is NaN.
    return value * weight if weight or not isinstance(value, Tensor) else value.nan_to_num(0, 0, 0) * 0


class LossWeigher:
    """Weighs the losses of one step, whose `terms` are being followed."""

    def __init__(self, terms: LossTerms, ranks: BatchRanks, batch_size: int) -> None:
        self._terms, self._ranks, self._has_weighed = terms, ranks, False
        terms.sizes.add(batch_size)
        terms.before_backward = self.final
        if len(set(ranks.shares)) > 1:
            terms.before_all_gather = self._require_equal_shapes

    def _require_equal_shapes(self, tensor: Tensor) -> None:
        """Gloo would abort the process, and NCCL would hang."""
        shapes = self._ranks.everyone.gather(tuple(getattr(tensor, "shape", ())), "run an all-gather")
        if len(set(shapes)) > 1:
            raise RankError(
                f"the all-gather at {users_line()} has the shapes {shapes}, since the batch is short.\n"
                "  Use accelerator.gather, or pass dataloader_drop_last=True."
            )

    def _weighed(self, loss: Tensor) -> Tensor:
        with loss_terms.paused():
            terms = [Summand(0.0)] if loss.dim() else self._terms.of(loss)
            weights = _own_weights(terms, self._ranks)
            # Always from the terms, so that the same outputs of a compiled module get gradients.
            if len(weights) == 1:
                return _times(loss, weights[0])
            return torch.as_tensor(sum(_times(term.value, w) for term, w in zip(terms, weights))).to(loss)

    def computed(self, loss: Tensor) -> Tensor:
        """The result of `compute_loss`, weighed."""
        loss, self._has_weighed = self._weighed(loss), True
        self._terms.note(loss, [Summand(loss.clone(), WEIGHED)])
        return loss

    def final(self, loss: Tensor) -> Tensor:
        """A loss for backward or the log, of which any terms may have come from `computed`."""
        is_weighed = {term.kind == WEIGHED for term in self._terms.of(loss)}
        return loss if self._has_weighed and len(is_weighed) == 1 else self._weighed(loss)

    def of_global_batch(self, loss: Tensor) -> Tensor:
        losses = self._ranks.gather_items(float(self._weighed(loss)), "add their losses")
        return loss.new_tensor(sum(losses) / self._ranks.count)
