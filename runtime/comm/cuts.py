"""Taking a tensor apart along one axis, and putting it together.

A cut is `(dim, outer, count, inner, ...)`: the dimension is a row of parts, each seen as
`outer x count x inner`, and each rank has a chunk of every `count`. The cut `(dim, 1, 1, size, home)`
gives one rank all of it.
"""

from collections.abc import Iterator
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
    def is_rows(self) -> bool:
        """Whether the whole is the pieces one after another in memory, as native collectives have it.

        Only the last pieces can be short, so all padding then comes after the whole.
        """
        return self.dim == 0 and self.starts is not None

    def pad(self, piece: Tensor, index: int) -> Tensor:
        """A piece that is as large as the first rank's."""
        if self.lengths[index] == self.lengths[0]:
            return piece
        padded = piece.new_zeros(self.shape(piece, 0))
        for target, source in zip(self._factored(padded, 0), self._factored(piece, index)):
            target.narrow(self.dim + 1, 0, source.shape[self.dim + 1]).copy_(source)
        return padded

    def unpad(self, flat: Tensor, like: Tensor, index: int) -> Tensor:
        padded = flat.view(self.shape(like, 0))
        if self.lengths[index] == self.lengths[0]:
            return padded
        piece = flat.new_empty(self.shape(like, index))
        for target, source in zip(self._factored(piece, index), self._factored(padded, 0)):
            target.copy_(source.narrow(self.dim + 1, 0, target.shape[self.dim + 1]))
        return piece

    def _same_items(self, whole: Tensor, blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views that pair each item of `whole` with its place in `blocks`, which has a row for each rank."""
        stacked, dim = blocks.view(self.ways, *self.shape(whole, 0)), self.dim + 1
        for part, rows in zip(self._factored(whole, None), self._replace(dim=dim)._factored(stacked, 0)):
            ranks, width = rows.movedim(0, dim), rows.shape[dim + 1]
            full, rest = divmod(part.shape[dim], max(1, width))
            yield part.narrow(dim, 0, full * width).unflatten(dim, (full, width)), ranks.narrow(dim, 0, full)
            if rest:
                yield part.narrow(dim, full * width, rest), ranks.select(dim, full).narrow(dim, 0, rest)

    def to_blocks(self, whole: Tensor) -> Tensor:
        """A row for each rank, which holds its padded piece."""
        count = torch.Size(self.shape(whole, 0)).numel()
        if self.is_rows:
            if spare_rows := self.ways * self.lengths[0] - self.size:
                whole = torch.cat([whole, whole.new_zeros((spare_rows, *whole.shape[1:]))])
            return whole.reshape(self.ways, count)
        is_padded = self.ways * self.lengths[0] > self.size
        blocks = (whole.new_zeros if is_padded else whole.new_empty)((self.ways, count))
        for source, target in self._same_items(whole, blocks):
            target.copy_(source)
        return blocks

    def from_blocks(self, blocks: Tensor, like: Tensor) -> Tensor:
        if self.is_rows:
            # A strided view would keep the whole message alive, with the other tensors in it.
            padded = blocks.contiguous().view(self.ways * self.lengths[0], *like.shape[1:])
            return padded if len(padded) == self.size else padded[: self.size]
        whole = blocks.new_empty(self.shape(like))
        for target, source in self._same_items(whole, blocks):
            target.copy_(source)
        return whole


def has_home(cut: Cut) -> bool:
    return len(cut) % 3 == 2


@lru_cache(maxsize=4096)
def geometry(cut: Cut, ways: int) -> Geometry:
    parts = tuple(zip(cut[1::3], cut[2::3], cut[3::3]))
    if has_home(cut):
        dim, _, _, size, home = cut
        return Geometry(dim, parts, ways, size, tuple(size * (i == home) for i in range(ways)), (0,) * ways)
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
