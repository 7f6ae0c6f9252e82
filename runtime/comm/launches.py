"""Starts the messages of a collective through a process group, in one launch where its backend can.

NCCL runs the calls of one group as one kernel. Torch holds on to their tensors until the wait, and does not
record them on NCCL's stream, as it does those of a send. So the caching allocator hands a buffer out again as
soon as it is freed, however far the host is ahead of the GPU, and no buffers need be kept here.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ... import torch_internals as internals
from .torch_transport import as_bytes, waiting
from .transport import Pending

# The dense tensor that a result arrives in, and the one that is sent for it.
Pair: TypeAlias = tuple[Tensor, Tensor]

# Newer releases renamed these, and warn about the old names.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _as_numbers(dense: Tensor) -> Tensor:
    return (torch.view_as_real(dense) if dense.is_complex() else dense).view(-1)


class CollectiveLauncher:
    """The calls of `group` for tensors on `device`. Each starts all that it is given, and returns a wait."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self._device = group, device
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        backend = backends.get(device.type)
        # NCCL's average over a single rank may be wrong.
        self.can_average = backend in ("nccl", "fake") and group.size() > 1
        has_groups = backend in ("nccl", "fake") or (backend, device.type) == ("gloo", "cpu")
        # At this level torch wraps the backend, and the wrapper of some releases has no grouped calls.
        self._has_groups = has_groups and dist.get_debug_level() != dist.DebugLevel.DETAIL

    def _is_group(self, sent: Sequence[Tensor]) -> bool:
        # NCCL's grouped calls do not check where a tensor is.
        return self._has_groups and len(sent) > 1 and all(x.device == self._device for x in sent)

    def all_gather(self, pairs: Sequence[Pair]) -> Pending:
        wholes, pieces = ([as_bytes(pair[side]) for pair in pairs if pair[1].numel()] for side in (0, 1))
        if self._is_group(pieces):
            return waiting([internals.grouped_all_gather(self.group, wholes, pieces)], pairs)
        return waiting([_all_gather(*pair, self.group, async_op=True) for pair in zip(wholes, pieces)], pairs)

    def reduce_scatter(self, pairs: Sequence[Pair], op: Any) -> Pending:
        pieces, wholes = ([_as_numbers(pair[side]) for pair in pairs if pair[1].numel()] for side in (0, 1))
        if self._is_group(wholes):
            return waiting([internals.grouped_reduce_scatter(self.group, pieces, wholes, op)], pairs)
        works = [_reduce_scatter(*pair, op, self.group, async_op=True) for pair in zip(pieces, wholes)]
        return waiting(works, pairs)

    def all_reduce(self, tensors: Sequence[Tensor], op: Any) -> Pending:
        """Reduce in place. The tensors must have one dtype."""
        terms = [_as_numbers(tensor) for tensor in tensors if tensor.numel()]
        if self._is_group(terms):
            return waiting([internals.grouped_all_reduce(self.group, terms, op)])
        return waiting([dist.all_reduce(term, op, self.group, async_op=True) for term in terms])

    def all_to_all(self, pairs: Sequence[Pair]) -> Pending:
        """Trade rows of equal length. Torch has no grouped form of this call."""
        works = [
            dist.all_to_all_single(as_bytes(arriving), as_bytes(sent), group=self.group, async_op=True)
            for arriving, sent in pairs
            if sent.numel()
        ]
        return waiting(works, pairs)

    def exchange_rows(self, pairs: Sequence[Pair], sent: Sequence[int], arriving: Sequence[int]) -> Pending:
        """Trade these many rows with each rank. All ranks take part, even with none."""
        works = []
        for whole, own in pairs:
            row = whole.shape[1:].numel() * whole.element_size()
            ours, theirs = ([count * row for count in side] for side in (arriving, sent))
            works.append(
                dist.all_to_all_single(as_bytes(whole), as_bytes(own), ours, theirs, self.group, True)
            )
        return waiting(works, pairs)
