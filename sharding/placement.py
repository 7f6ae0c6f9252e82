"""What one mesh axis does to a tensor."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from .sizes import Size, call, divide, total

REDUCTIONS = ("sum", "avg", "max", "min")


class Part(NamedTuple):
    """A stretch of a dimension, seen as `outer x count x inner`, of which `count` is chunked."""

    outer: Size
    count: Size
    inner: Size

    @property
    def size(self) -> Size:
        return self.outer * self.count * self.inner


class Placement(NamedTuple):
    """What one axis does to a tensor. `kind` is "whole", "split", "varying", or a pending reduction.

    A split cuts dimension `dim`, as a row of `parts` or, with none, as `torch.chunk` does. With a `home`,
    that rank along the axis has all of the dimension, and the others have none.
    """

    kind: str
    dim: int = -1
    parts: tuple[Part, ...] = ()
    home: int | None = None

    @property
    def is_split(self) -> bool:
        return self.kind == "split"

    @property
    def is_partial(self) -> bool:
        return self.kind in REDUCTIONS

    @property
    def is_contiguous(self) -> bool:
        """Whether each rank's piece of the dimension is one run."""
        return not self.parts or (len(self.parts) == 1 and self.parts[0].outer == 1)

    def on_dim(self, dim: int) -> "Placement":
        return Placement(self.kind, dim, self.parts, self.home)

    def parts_of(self, size: Size) -> tuple[Part, ...]:
        return self.parts or (Part(1, size, 1) if self.home is None else Part(1, 1, size),)

    def piece_of(self, index: Size, ways: int) -> Size:
        """Which chunk of each part a rank has."""
        return call("mod", index + ways - self.home, ways) if self.home else index

    def local_size(self, size: Size, ways: int, index: Size) -> Size:
        index = self.piece_of(index, ways)
        return total(p.outer * call("chunk", p.count, ways, index) * p.inner for p in self.parts_of(size))

    def local_start(self, size: Size, ways: int, index: Size) -> Size:
        """Where a contiguous piece begins."""
        (part,) = self.parts_of(size)
        return call("chunk_start", part.count, ways, index) * part.inner


# The axes along which a tensor is not whole, each with its placement.
Layout: TypeAlias = tuple[tuple[str, Placement], ...]

WHOLE = Placement("whole")
VARYING = Placement("varying")
SUM = Placement("sum")


def split(dim: int, parts: Iterable[Part] = (), ways: int = 1) -> Placement:
    """The canonical split, so that the same cut of a dimension has one spelling."""
    merged: list[Part] = []
    for part in parts:
        if divide(part.count, ways) is not None:
            part = Part(part.outer, part.count * part.inner, 1)
        if merged and merged[-1][1:] == part[1:]:
            part = part._replace(outer=merged.pop().outer + part.outer)
        merged.append(part)
    plain = len(merged) == 1 and merged[0].outer == 1 and merged[0].inner == 1
    return Placement("split", dim, () if plain else tuple(merged))


def at_home(rank: int) -> Placement:
    """The placement of a tensor that only one stage of a pipeline holds."""
    return Placement("split", 0, (), rank)


def stripe_sizes(size: Size, count: int) -> list[Size]:
    """`count` stretches of a dimension, of which the last takes the remainder."""
    each = call("div", size, count)
    return [*[each] * (count - 1), size - each * (count - 1)]


def striped(dim: int, size: Size, count: int, ways: int) -> Placement:
    """The split that gives each rank a piece of each of `count` stretches."""
    return split(dim, [Part(1, stretch, 1) for stretch in stripe_sizes(size, count)], ways)


def rescaled(placement: Placement, size: Size, new_size: Size, ways: int) -> Placement | None:
    """The same cut when each item becomes `new_size / size` items, if it falls between items."""
    if size == new_size:
        return placement
    parts = []
    for part in placement.parts_of(size):
        outer, count, inner = coarsest(part, ways)
        if (new_inner := divide(inner * new_size, size)) is None:
            return None
        parts.append(Part(outer, count, new_inner))
    return split(placement.dim, parts, ways)


def coarsest(part: Part, ways: int) -> Part:
    """The same part with `inner` as large as it can be."""
    share = divide(part.count, ways)
    return part if share is None else Part(part.outer, ways, share * part.inner)
