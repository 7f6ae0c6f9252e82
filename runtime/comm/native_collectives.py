"""Collectives along one mesh axis through the backend's own calls, as suits NCCL.

A bucket is one launch. In it, a large tensor is a message of its own, which is not copied if each rank's
piece is one run of its memory. Small ones share a message, since each pays the latency of a whole ring.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .backend_collectives import BackendCollectives
from .collectives import Finish, could_drop_nan, message_plan, packed, term_scale
from .cuts import Cut, geometry, has_home
from .launches import CollectiveLauncher
from .torch_transport import BatchedTransport
from .transport import Pending

# A tensor is large if it has the first of these sizes, or if one rank's piece has the second.
OWN_CALL_BYTES, OWN_PIECE_BYTES = 4 << 20, 256 << 10

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")

_OVER_RANKS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda terms: terms.sum(0, dtype=terms.dtype),
    "avg": lambda terms: terms.mean(0),
    "max": lambda terms: terms.amax(0),
    "min": lambda terms: terms.amin(0),
}


def _by_key(keys: Iterable[_Key], items: Iterable[_Item]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for key, item in zip(keys, items):
        groups[key].append(item)
    return groups


def _side_by_side(plan: list[list[int]], blocks: Sequence[Tensor]) -> list[Tensor]:
    """The messages for tensors that have a row for each rank."""
    return [
        torch.cat([blocks[i] for i in ids], 1) if len(ids) > 1 else packed([blocks[ids[0]]]) for ids in plan
    ]


def _columns(plan: list[list[int]], messages: Sequence[Tensor], widths: Sequence[int]) -> list[Tensor]:
    """Each tensor's part of the last dimension of its message."""
    parts = {}
    for members, message in zip(plan, messages):
        parts.update(zip(members, message.split_with_sizes([widths[index] for index in members], -1)))
    return [parts[index] for index in range(len(widths))]


class NativeCollectives(BackendCollectives):
    """The backend's own all-gather, reduce-scatter, all-reduce and all-to-all, on padded tensors."""

    def __init__(self, transport: BatchedTransport) -> None:
        super().__init__(transport)
        self.launcher = CollectiveLauncher(self.group, transport.device)

    def reduce_op(self, reduction: str) -> Any:
        is_native = reduction == "avg" and self.launcher.can_average
        return dist.ReduceOp.AVG if is_native else super().reduce_op(reduction)

    def _plan(
        self, tensors: Sequence[Tensor], widths: Sequence[int], reductions: Sequence[str] = ()
    ) -> list[list[int]]:
        """Which tensors share a message, given how many elements a rank's piece of each has."""
        sizes = [(width * self.size, tensor.dtype) for width, tensor in zip(widths, tensors)]
        return message_plan(sizes, min(OWN_CALL_BYTES, OWN_PIECE_BYTES * self.size), reductions)

    def all_gather(self, tensors: Sequence[Tensor], cuts: Sequence[Cut], tag: int) -> Finish:
        if any(map(has_home, cuts)):
            # Padding would make every rank send as much as the one that has it.
            return super().all_gather(tensors, cuts, tag)
        shapes = [geometry(cut, self.size) for cut in cuts]
        flats = [shape.pad(tensor, self.index).reshape(-1) for tensor, shape in zip(tensors, shapes)]
        widths = [*map(len, flats)]
        plan = self._plan(tensors, widths)
        sent = [packed([flats[index] for index in members]) for members in plan]
        gathered = [message.new_empty((self.size, len(message))) for message in sent]
        wait = self.launcher.all_gather([*zip(gathered, sent)])

        def finish() -> list[Tensor]:
            wait()
            blocks = _columns(plan, gathered, widths)
            return [shape.from_blocks(rows, like) for shape, rows, like in zip(shapes, blocks, tensors)]

        return finish

    def reduce_scatter(
        self, tensors: Sequence[Tensor], details: Sequence[tuple[str, Cut]], tag: int
    ) -> Finish:
        reductions = [reduction for reduction, _ in details]
        if could_drop_nan(tensors, reductions):
            return super().reduce_scatter(tensors, details, tag)
        shapes = [geometry(cut, self.size) for _, cut in details]
        blocks = [shape.to_blocks(tensor) for tensor, shape in zip(tensors, shapes)]
        widths = [rows.shape[1] for rows in blocks]
        plan = self._plan(tensors, widths, reductions)
        sent, kinds = _side_by_side(plan, blocks), [reductions[members[0]] for members in plan]
        del blocks
        for index, kind in enumerate(kinds):
            if self.sums_for_average(kind):
                sent[index] = sent[index] * term_scale(self.size)
        reduced = [message.new_empty(message.shape[1]) for message in sent]
        launches = _by_key(kinds, zip(reduced, sent)).items()
        waits = [self.launcher.reduce_scatter(pairs, self.reduce_op(kind)) for kind, pairs in launches]

        def finish() -> list[Tensor]:
            for wait in waits:
                wait()
            flats = _columns(plan, [*map(self.averaged, reduced, kinds)], widths)
            return [shape.unpad(flat, like, self.index) for shape, flat, like in zip(shapes, flats, tensors)]

        return finish

    def all_to_all(self, tensors: Sequence[Tensor], cuts: Sequence[tuple[Cut, Cut]], tag: int) -> Finish:
        if any(before[0] == after[0] for before, after in cuts):
            return super().all_to_all(tensors, cuts, tag)
        befores, afters = ([geometry(pair[side], self.size) for pair in cuts] for side in (0, 1))
        padded = [before.pad(tensor, self.index) for tensor, before in zip(tensors, befores)]
        blocks = [after.to_blocks(tensor) for tensor, after in zip(padded, afters)]
        block_shapes = [after.shape(tensor, 0) for tensor, after in zip(padded, afters)]
        widths = [rows.shape[1] for rows in blocks]
        plan = self._plan(tensors, widths)
        sent = _side_by_side(plan, blocks)
        del padded, blocks
        arrived = [message.new_empty(message.shape) for message in sent]
        wait = self.launcher.all_to_all([*zip(arrived, sent)])

        def finish() -> list[Tensor]:
            wait()
            results = []
            for rows, shape, before, after in zip(
                _columns(plan, arrived, widths), block_shapes, befores, afters
            ):
                joined = before.from_blocks(rows, rows[0].view(shape))
                results.append(after.unpad(joined, joined, self.index))
            return results

        return finish

    def exchange_rows(
        self, tensors: Sequence[Tensor], sent: Sequence[int] | None, arriving: Sequence[int], tag: int
    ) -> Finish:
        if sent is None and len(set(arriving)) == 1:
            return self.all_gather(tensors, [(0, 1, sum(arriving), 1)] * len(tensors), tag)
        if sent is None:
            sent, tensors = [len(tensors[0])] * self.size, [torch.cat([x] * self.size) for x in tensors]
        wholes = [tensor.new_empty((sum(arriving), *tensor.shape[1:])) for tensor in tensors]
        wait = self.launcher.exchange_rows(
            [(x, packed([y])) for x, y in zip(wholes, tensors)], sent, arriving
        )

        def finish() -> list[Tensor]:
            wait()
            return wholes

        return finish

    def all_reduce(
        self, tensors: Sequence[Tensor], reductions: Sequence[str], tag: int, spent: Sequence[int]
    ) -> Finish:
        if could_drop_nan(tensors, reductions):
            gathered = self.all_gather([x[None] for x in tensors], [(0, 1, self.size, 1)] * len(tensors), tag)
            return lambda: [_OVER_RANKS[kind](terms) for kind, terms in zip(reductions, gathered())]
        return self.native_all_reduce(tensors, reductions, spent, OWN_PIECE_BYTES)

    def start_all_reduce(self, messages: Sequence[Tensor], reductions: Sequence[str]) -> list[Pending]:
        launches = _by_key(zip(reductions, (message.dtype for message in messages)), messages)
        return [
            self.launcher.all_reduce(terms, self.reduce_op(kind)) for (kind, _), terms in launches.items()
        ]
