"""Taking a tensor apart along one axis, and putting it together.

A cut is `(dim, outer, count, inner, ...)`: the dimension is a row of parts, each seen as
`outer x count x inner`, and each rank has a chunk of every `count`.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...sharding.sizes import chunk, chunk_start

Cut: TypeAlias = tuple[int, ...]


class Geometry(NamedTuple):
    """Where the pieces of a cut lie when `ways` ranks share a dimension of this `size`."""

    dim: int
    parts: tuple[tuple[int, int, int], ...]
    ways: int
    size: int
    # Each rank's length along the dimension and, if every piece is one run, its start.
    lengths: tuple[int, ...]
    starts: tuple[int, ...] | None

    def shape(self, tensor: Tensor, index: int | None = None) -> list[int]:
        """The shape of rank `index`'s piece, or of the whole, given any other piece or the whole."""
        shape = list(tensor.shape)
        shape[self.dim] = self.size if index is None else self.lengths[index]
        return shape

    def _factored(self, tensor: Tensor, index: int | None) -> list[Tensor]:
        """Views of the parts of a piece, or of the whole, with their three factors as dimensions."""
        parts = [(o, n if index is None else chunk(n, self.ways, index), i) for o, n, i in self.parts]
        pieces = tensor.split_with_sizes([outer * count * inner for outer, count, inner in parts], self.dim)
        return [piece.unflatten(self.dim, part) for piece, part in zip(pieces, parts)]

    def _chunks(self, whole: Tensor, index: int) -> list[Tensor]:
        return [
            part.narrow(self.dim + 1, chunk_start(count, self.ways, index), chunk(count, self.ways, index))
            for part, (_, count, _) in zip(self._factored(whole, None), self.parts)
        ]

    def view(self, whole: Tensor, index: int) -> Tensor | None:
        return (
            None if self.starts is None else whole.narrow(self.dim, self.starts[index], self.lengths[index])
        )

    def take(self, whole: Tensor, index: int) -> Tensor:
        if (piece := self.view(whole, index)) is None:
            piece = whole.new_empty(self.shape(whole, index))
            for target, source in zip(self._factored(piece, index), self._chunks(whole, index)):
                target.copy_(source)
        return piece

    def put(self, whole: Tensor, index: int, piece: Tensor) -> None:
        if (view := self.view(whole, index)) is not None:
            view.copy_(piece)
            return
        for target, source in zip(self._chunks(whole, index), self._factored(piece, index)):
            target.copy_(source)

    @property
    def is_even_rows(self) -> bool:
        """Whether the whole is the pieces one after another in memory, as native collectives have it."""
        return self.dim == 0 and self.starts is not None and len(set(self.lengths)) == 1

    def pad(self, piece: Tensor, index: int) -> Tensor:
        """A piece, flat and as large as the first rank's."""
        if self.lengths[index] == self.lengths[0]:
            return piece.reshape(-1)
        padded = piece.new_zeros(self.shape(piece, 0))
        for target, source in zip(self._factored(padded, 0), self._factored(piece, index)):
            target.narrow(self.dim + 1, 0, source.shape[self.dim + 1]).copy_(source)
        return padded.view(-1)

    def unpad(self, flat: Tensor, like: Tensor, index: int) -> Tensor:
        padded = flat.view(self.shape(like, 0))
        if self.lengths[index] == self.lengths[0]:
            return padded
        piece = flat.new_empty(self.shape(like, index))
        for target, source in zip(self._factored(piece, index), self._factored(padded, 0)):
            target.copy_(source.narrow(self.dim + 1, 0, target.shape[self.dim + 1]))
        return piece

    def _as_ranks(self, blocks: Tensor, like: Tensor) -> list[Tensor]:
        """Views of `blocks`, a row for each rank, with the ranks beside the factor that they chunk."""
        stacked = blocks.view(self.ways, *self.shape(like, 0))
        parts = self._replace(dim=self.dim + 1)._factored(stacked, 0)
        return [part.movedim(0, self.dim + 1) for part in parts]

    def to_blocks(self, whole: Tensor) -> Tensor:
        """A row for each rank, which holds its padded piece."""
        count = torch.Size(self.shape(whole, 0)).numel()
        if self.is_even_rows:
            return whole.reshape(self.ways, count)
        blocks = whole.new_empty((self.ways, count))
        for target, source in zip(self._as_ranks(blocks, whole), self._factored(whole, None)):
            width = target.shape[self.dim + 2]
            spare = [0, 0] * (source.dim() - self.dim - 2) + [
                0,
                self.ways * width - source.shape[self.dim + 1],
            ]
            padded = torch.constant_pad_nd(source, spare) if spare[-1] else source
            target.copy_(padded.unflatten(self.dim + 1, (self.ways, width)))
        return blocks

    def from_blocks(self, blocks: Tensor, like: Tensor) -> Tensor:
        if self.is_even_rows:
            # A strided view would keep the whole message alive, with the other tensors in it.
            return blocks.reshape(self.shape(like)).contiguous()
        whole = blocks.new_empty(self.shape(like))
        for target, source in zip(self._factored(whole, None), self._as_ranks(blocks, like)):
            joined = source.flatten(self.dim + 1, self.dim + 2)
            target.copy_(joined.narrow(self.dim + 1, 0, target.shape[self.dim + 1]))
        return whole


@lru_cache(maxsize=4096)
def geometry(cut: Cut, ways: int) -> Geometry:
    parts = tuple(zip(cut[1::3], cut[2::3], cut[3::3]))
    lengths = tuple(sum(o * chunk(n, ways, index) * i for o, n, i in parts) for index in range(ways))
    is_one_run = len(parts) == 1 and parts[0][0] == 1
    starts = tuple(chunk_start(parts[0][1], ways, index) * parts[0][2] for index in range(ways))
    return Geometry(cut[0], parts, ways, sum(lengths), lengths, starts if is_one_run else None)


class Route(NamedTuple):
    """The places of the items to send to each rank, and how many arrive from it. `order` sorts those."""

    sent: list[Tensor]
    arriving: list[int]
    order: Tensor


@lru_cache(maxsize=128)
def _route(source: Cut, target: Cut, ways: int, index: int, device: torch.device) -> Route:
    before, after = (geometry((0, *cut[1:]), ways) for cut in (source, target))
    items = torch.arange(before.size, device="cpu")

    def places(holder: Tensor, other: Tensor) -> Tensor:
        return torch.isin(holder, other).nonzero()[:, 0]

    had, gets = before.take(items, index), after.take(items, index)
    sent = [places(had, after.take(items, rank)).to(device) for rank in range(ways)]
    arrived = [places(gets, before.take(items, rank)) for rank in range(ways)]
    return Route(sent, [*map(len, arrived)], torch.cat(arrived).argsort().to(device))


# A CUDA graph goes on reading these, and holds no reference to them.
_CAPTURED: dict[int, Route] = {}


def recut_route(source: Cut, target: Cut, ways: int, index: int, device: torch.device) -> Route:
    """Rank `index`'s route between two cuts of a dimension. It is cached, since a copy to a GPU waits."""
    route = _route(source, target, ways, index, device)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _CAPTURED[id(route)] = route
    return route
