"""The ranks of a mesh as a trainer sees them: how many batches there are, and who shares each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...errors import RankError
from ...runtime.comm.process_groups import rendezvous_on
from ...runtime.comm.random_state import random_states, restore_random_states
from ...runtime.comm.rank_group import RankGroup

_Item = TypeVar("_Item")
Rows = tuple[int, ...]


class BatchRanks:
    """There are `count` batches in a step, and this rank has the one at `index`, as its peers do.

    While a global batch is being worked on, `rows` says how many of its rows each of them has. A rank with
    none runs a filler row, so that it takes part in the collectives, and that row counts for nothing.
    """

    def __init__(self, mesh: DeviceMesh, data_axes: Sequence[str]) -> None:
        names = list(mesh.mesh_dim_names or ())
        dims = sorted(range(mesh.ndim), key=lambda dim: names[dim] not in data_axes)
        self.count = torch.Size(mesh.size(names.index(axis)) for axis in data_axes).numel()
        table: list[list[int]] = mesh.mesh.permute(dims).reshape(self.count, -1).tolist()
        self.index = next(index for index, ranks in enumerate(table) if dist.get_rank() in ranks)
        self.peer_count, self._firsts, self._mesh = len(table[0]), [ranks[0] for ranks in table], mesh
        peers = rendezvous_on(mesh, table[self.index])
        self._peers = RankGroup(peers, self.everyone.device, peers)
        self.rows: Rows | None = None

    @property
    def everyone(self) -> RankGroup:
        return RankGroup.on(self._mesh)

    @contextmanager
    def working_on(self, rows: Rows | None) -> Iterator[None]:
        before, self.rows = self.rows, rows
        try:
            yield
        finally:
            self.rows = before

    @property
    def shares(self) -> list[float]:
        """Each batch's part of the global batch."""
        rows = self.rows or (1,) * self.count
        return [own / sum(rows) for own in rows]

    @property
    def is_filler(self) -> bool:
        return not self.shares[self.index]

    def _of_batches(self, by_rank: Sequence[_Item]) -> list[_Item]:
        return [by_rank[rank] for rank, share in zip(self._firsts, self.shares) if share]

    def gather_items(self, item: _Item, about: str) -> list[_Item]:
        """An item for each batch that has rows, from the first of its ranks."""
        return self._of_batches(self.everyone.gather(None if self._peers.rank else item, about))

    def gather(self, tensor: Tensor) -> Tensor:
        """The tensors of the batches that have rows, joined along the first dimension, which may differ."""
        tensor = torch.atleast_1d(tensor.detach())
        if self.count == 1:
            return tensor.clone()
        kinds = self.everyone.gather((tuple(tensor.shape), tensor.dtype), "gather a tensor")
        if len({(shape[1:], dtype) for shape, dtype in kinds}) > 1:
            raise RankError(
                f"cannot gather tensors of these shapes and types, by rank: {kinds}.\n"
                "  Only the first dimension may differ. Pad the others with accelerator.pad_across_processes."
            )
        longest = max(shape[0] for shape, _ in kinds)
        padded = tensor.new_zeros((longest, *tensor.shape[1:]), device=self.everyone.device)
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in kinds]
        dist.all_gather(parts, padded)
        return torch.cat(self._of_batches([part[: shape[0]] for part, (shape, _) in zip(parts, kinds)]))

    def from_first_peer(self, item: _Item) -> _Item:
        """The first peer's `item`. The others take its random state too, so that they sample alike."""
        if self.peer_count == 1:
            return item
        sent = None if self._peers.rank else (item, random_states(self._peers.device))
        theirs, states = self._peers.gather(sent, "take the next batch")[0]
        if not self._peers.rank:
            return item
        restore_random_states(self._peers.device, states)
        return theirs
