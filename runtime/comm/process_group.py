"""Moves a group's messages through `torch.distributed`."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...errors import CommunicationError
from ..allocation import Scratch
from .groups import (
    COMBINE,
    OWN_MESSAGE_BYTES,
    Finish,
    Group,
    Message,
    could_drop_nan,
    message_plan,
    packed,
    unpacked,
)

_ALIGN = 64
_REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}


def _in_order(plan: list[list[int]], messages: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    results = {}
    for members, message in zip(plan, messages):
        results.update(zip(members, unpacked(message, [like[index].shape for index in members])))
    return [results[index] for index in range(len(like))]


class ProcessGroup(Group):
    """For gloo, and any other backend whose own collectives are not known to be good.

    With a `timeout`, waiting blocks the host for at most that long.
    """

    def __init__(self, group: Any, timeout: timedelta | None = None) -> None:
        super().__init__(dist.get_world_size(group), dist.get_rank(group))
        self.group, self.timeout = group, timeout
        self.scratch = Scratch()

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Callable[[], None]:
        try:
            # Receives go first: gloo sends nothing until the receiver says that it is ready.
            works = [dist.irecv(t, group=self.group, tag=tag, group_src=peer) for peer, t in receives]
            works += [dist.isend(t, group=self.group, tag=tag, group_dst=peer) for peer, t in sends]
        except RuntimeError as error:
            raise CommunicationError.of("a message", error) from error
        return waiting(works, sends, self.timeout)

    def all_reduce(
        self, tensors: Sequence[Tensor], reductions: Sequence[str], tag: int, spent: Sequence[int]
    ) -> Finish:
        if self.size > 2 and could_drop_nan(tensors, reductions):
            return super().all_reduce(tensors, reductions, tag, spent)
        if self.size > 2:
            return self.native_all_reduce(tensors, reductions, spent, OWN_MESSAGE_BYTES)
        # Two ranks trade their terms in one round, and each adds them up.
        plan = message_plan([(t.numel(), t.dtype) for t in tensors], OWN_MESSAGE_BYTES, reductions)
        own = [packed([tensors[index] for index in members]) for members in plan]
        starts = [0, *itertools.accumulate(-(-message.nbytes // _ALIGN) * _ALIGN for message in own)]
        buffer = self.scratch.take(starts[-1], own[0])
        theirs = [buffer[at : at + m.nbytes].view(m.dtype).view(m.shape) for at, m in zip(starts, own)]
        sends, receives = ([(self.peers[0], m) for m in side if m.numel()] for side in (own, theirs))
        wait = self.transfer(sends, receives, tag)

        def finish() -> list[Tensor]:
            wait()
            totals = []
            for (first, *_), mine, other in zip(plan, own, theirs):
                is_ours = first in spent or mine is not tensors[first]
                total = COMBINE[reductions[first]](mine, other, out=mine if is_ours else None)
                totals.append(self.averaged(total, reductions[first]))
            self.scratch.give_back(buffer)
            return _in_order(plan, totals, tensors)

        return finish

    def reduce_op(self, reduction: str) -> Any:
        return _REDUCE_OPS[reduction]

    def averaged(self, total: Tensor, reduction: str) -> Tensor:
        is_undivided = reduction == "avg" and self.reduce_op(reduction) == dist.ReduceOp.SUM
        return total.div_(self.size) if is_undivided else total

    def native_all_reduce(
        self, tensors: Sequence[Tensor], reductions: Sequence[str], spent: Sequence[int], limit: int
    ) -> Finish:
        plan = message_plan([(tensor.numel(), tensor.dtype) for tensor in tensors], limit, reductions)
        # Always dense: gloo reduces a strided view wrongly, and says nothing.
        messages = [packed([tensors[index] for index in members]) for members in plan]
        messages = [
            m.clone() if m is tensors[ids[0]] and ids[0] not in spent else m for m, ids in zip(messages, plan)
        ]
        kinds = [reductions[members[0]] for members in plan]
        works = [
            dist.all_reduce(m, self.reduce_op(kind), self.group, async_op=True)
            for m, kind in zip(messages, kinds)
        ]

        def finish() -> list[Tensor]:
            waiting(works, timeout=self.timeout)()
            return _in_order(plan, [*map(self.averaged, messages, kinds)], tensors)

        return finish


def waiting(
    works: Sequence[Any], keep_alive: object = None, timeout: timedelta | None = None
) -> Callable[[], None]:
    """On CUDA, waiting only orders the current stream after the collective, so buffers may then be freed."""
    limit, unfinished = () if timeout is None else (timeout,), list(works)

    def wait(_: object = keep_alive) -> None:
        try:
            # Waiting twice for one of gloo's messages would wait for the next.
            while unfinished:
                unfinished.pop().wait(*limit)
        except RuntimeError as error:
            raise CommunicationError.of("a collective", error) from error

    return wait
