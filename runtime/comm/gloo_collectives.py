"""Collectives for gloo, and for any other backend whose own are not known to be good."""

from collections.abc import Sequence

from torch import Tensor

from ...sharding.costs import trades_terms
from ..allocation import empty
from .backend_collectives import BackendCollectives, in_order
from .collectives import (
    OWN_MESSAGE_BYTES,
    Finish,
    combined,
    could_drop_nan,
    message_plan,
    packed,
)


class GlooCollectives(BackendCollectives):
    """Messages between pairs of ranks, and gloo's own all-reduce where that is better."""

    def all_reduce(
        self, tensors: Sequence[Tensor], reductions: Sequence[str], tag: int, spent: Sequence[int]
    ) -> Finish:
        if self.size > 2 and could_drop_nan(tensors, reductions):
            return super().all_reduce(tensors, reductions, tag, spent)
        if not trades_terms(self.size, reductions, sum(tensor.nbytes for tensor in tensors)):
            return self.native_all_reduce(tensors, reductions, spent, OWN_MESSAGE_BYTES)
        # Two ranks trade their terms in one round, and each adds them up.
        plan = message_plan([(t.numel(), t.dtype) for t in tensors], OWN_MESSAGE_BYTES, reductions)
        own = [packed([tensors[index] for index in members]) for members in plan]
        theirs = [empty(message.shape, message) for message in own]
        sends, receives = ([(self.peers[0], m) for m in side if m.numel()] for side in (own, theirs))
        wait = self.transport.transfer(sends, receives, tag)

        def finish() -> list[Tensor]:
            wait()
            totals = []
            for (first, *_), mine, other in zip(plan, own, theirs):
                is_ours = first in spent or mine is not tensors[first]
                totals.append(combined(reductions[first], (mine, other), out=mine if is_ours else None))
            theirs.clear()
            return in_order(plan, totals, tensors)

        return finish
