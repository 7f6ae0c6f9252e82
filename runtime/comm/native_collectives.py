"""Collectives along one mesh axis through the backend's own calls, as suits NCCL."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .backend_collectives import BackendCollectives
from .collectives import Finish, could_drop_nan, message_plan, packed, term_scale
from .cuts import Cut, geometry
from .torch_transport import TorchTransport, as_bytes, waiting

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


class NativeCollectives(BackendCollectives):
    """The backend's own all-gather, reduce-scatter and all-reduce, on packed and padded tensors."""

    def __init__(self, transport: TorchTransport) -> None:
        super().__init__(transport)
        self._can_average = "nccl" in dist.get_backend(self.group)

    def reduce_op(self, reduction: str) -> Any:
        return dist.ReduceOp.AVG if reduction == "avg" and self._can_average else super().reduce_op(reduction)

    def all_gather(self, tensors: Sequence[Tensor], cuts: Sequence[Cut], tag: int) -> Finish:
        shapes = [geometry(cut, self.size) for cut in cuts]
        flats = [shape.pad(tensor, self.index) for tensor, shape in zip(tensors, shapes)]
        plan = message_plan([(len(flat) * self.size, flat.dtype) for flat in flats], OWN_CALL_BYTES)
        sent = [packed([flats[index] for index in members]) for members in plan]
        gathered = [message.new_empty((self.size, len(message))) for message in sent]
        pairs = [
            (as_bytes(blocks), as_bytes(message)) for blocks, message in zip(gathered, sent) if len(message)
        ]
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
        sent = [
            message * term_scale(self.size) if self.sums_for_average(kinds[members[0]]) else message
            for message, members in zip(sent, plan)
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
