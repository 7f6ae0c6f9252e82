"""What the collectives on gloo and on NCCL share: the backend's own all-reduce."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .collectives import Collectives, Finish, average_of, message_plan, packed, term_scale, unpacked
from .torch_transport import TorchTransport, waiting
from .transport import Pending

_REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}


def in_order(plan: list[list[int]], messages: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that `plan` packed into `messages`, in the order and the shapes of `like`."""
    results = {}
    for members, message in zip(plan, messages):
        results.update(zip(members, unpacked(message, [like[index].shape for index in members])))
    return [results[index] for index in range(len(like))]


class BackendCollectives(Collectives):
    """Collectives that may also call those of their transport's process group."""

    def __init__(self, transport: TorchTransport) -> None:
        super().__init__(transport)
        self.group, self.timeout = transport.group, transport.timeout

    def reduce_op(self, reduction: str) -> Any:
        return _REDUCE_OPS[reduction]

    def sums_for_average(self, reduction: str) -> bool:
        return reduction == "avg" and self.reduce_op(reduction) == dist.ReduceOp.SUM

    def averaged(self, total: Tensor, reduction: str) -> Tensor:
        return average_of(total, self.size) if self.sums_for_average(reduction) else total

    def start_all_reduce(self, messages: Sequence[Tensor], reductions: Sequence[str]) -> list[Pending]:
        """Start reducing dense messages in place."""
        works = [
            dist.all_reduce(message, self.reduce_op(kind), self.group, async_op=True)
            for message, kind in zip(messages, reductions)
        ]
        return [waiting(works, timeout=self.timeout)]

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
        for message, kind in zip(messages, kinds):
            if self.sums_for_average(kind):
                message.mul_(term_scale(self.size))
        waits = self.start_all_reduce(messages, kinds)

        def finish() -> list[Tensor]:
            for wait in waits:
                wait()
            return in_order(plan, [*map(self.averaged, messages, kinds)], tensors)

        return finish
