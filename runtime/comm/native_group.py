"""Collectives along one mesh axis through the backend's own calls, as suits NCCL."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .cuts import Cut, geometry
from .groups import Finish, Message, could_drop_nan, message_plan, packed
from .process_group import ProcessGroup, waiting

# A tensor this large fills the links on its own, and then nothing is copied in or out.
OWN_CALL_BYTES = 4 << 20

# Newer releases renamed these, and warn about the old names.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_OVER_RANKS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda terms: terms.sum(0, dtype=terms.dtype),
    "avg": lambda terms: terms.mean(0),
    "max": lambda terms: terms.amax(0),
    "min": lambda terms: terms.amin(0),
}


def _bytes(dense: Tensor) -> Tensor:
    """Not every backend moves every element type."""
    return dense.view(-1).view(torch.uint8)


class NativeGroup(ProcessGroup):
    def __init__(self, group: Any, device: torch.device) -> None:
        super().__init__(group)
        self._device, self._is_connected = device, False
        self._can_average = "nccl" in dist.get_backend(group)

    def reduce_op(self, reduction: str) -> Any:
        return dist.ReduceOp.AVG if reduction == "avg" and self._can_average else super().reduce_op(reduction)

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Callable[[], None]:
        if not self._is_connected:
            # NCCL needs all ranks in a group's first call, and here some may have nothing to send.
            dist.all_reduce(torch.zeros(1, device=self._device), group=self.group)
            self._is_connected = True
        ops = [
            dist.P2POp(call, _bytes(tensor), group=self.group, group_peer=peer)
            for call, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ]
        return waiting(dist.batch_isend_irecv(ops) if ops else [], ops)

    def all_gather(self, tensors: Sequence[Tensor], cuts: Sequence[Cut], tag: int) -> Finish:
        shapes = [geometry(cut, self.size) for cut in cuts]
        flats = [shape.pad(tensor, self.index) for tensor, shape in zip(tensors, shapes)]
        plan = message_plan([(len(flat) * self.size, flat.dtype) for flat in flats], OWN_CALL_BYTES)
        sent = [packed([flats[index] for index in members]) for members in plan]
        gathered = [message.new_empty((self.size, len(message))) for message in sent]
        pairs = [(_bytes(blocks), _bytes(message)) for blocks, message in zip(gathered, sent) if len(message)]
        wait = waiting([_all_gather(*pair, self.group, async_op=True) for pair in pairs], pairs)

        def finish() -> list[Tensor]:
            wait()
            wholes = {}
            for members, blocks in zip(plan, gathered):
                for index, columns in zip(
                    members, blocks.split_with_sizes([len(flats[i]) for i in members], 1)
                ):
                    wholes[index] = shapes[index].from_blocks(columns, tensors[index])
            return [wholes[index] for index in range(len(tensors))]

        return finish

    def reduce_scatter(
        self, tensors: Sequence[Tensor], details: Sequence[tuple[str, Cut]], tag: int
    ) -> Finish:
        kinds = [kind for kind, _ in details]
        if could_drop_nan(tensors, kinds):
            return super().reduce_scatter(tensors, details, tag)
        shapes = [geometry(cut, self.size) for _, cut in details]
        blocks = [shape.to_blocks(tensor) for tensor, shape in zip(tensors, shapes)]
        plan = message_plan([(rows.numel(), rows.dtype) for rows in blocks], OWN_CALL_BYTES, kinds)
        sent = [
            torch.cat([blocks[i] for i in ids], 1) if len(ids) > 1 else packed([blocks[ids[0]]])
            for ids in plan
        ]
        reduced = [message.new_empty(message.shape[1]) for message in sent]
        works = [
            _reduce_scatter(
                total, message.view(-1), self.reduce_op(kinds[members[0]]), self.group, async_op=True
            )
            for total, message, members in zip(reduced, sent, plan)
            if len(total)
        ]
        wait = waiting(works, sent)

        def finish() -> list[Tensor]:
            wait()
            pieces = {}
            for members, total in zip(plan, reduced):
                flats = self.averaged(total, kinds[members[0]]).split_with_sizes(
                    [blocks[i].shape[1] for i in members]
                )
                pieces.update(
                    {i: shapes[i].unpad(flat, tensors[i], self.index) for i, flat in zip(members, flats)}
                )
            return [pieces[index] for index in range(len(tensors))]

        return finish

    def all_reduce(
        self, tensors: Sequence[Tensor], reductions: Sequence[str], tag: int, spent: Sequence[int]
    ) -> Finish:
        if could_drop_nan(tensors, reductions):
            gathered = self.all_gather([x[None] for x in tensors], [(0, 1, self.size, 1)] * len(tensors), tag)
            return lambda: [_OVER_RANKS[kind](terms) for kind, terms in zip(reductions, gathered())]
        return self.native_all_reduce(tensors, reductions, spent, OWN_CALL_BYTES)
