"""The named grid of ranks that a program is laid out on."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import ShardingError
from .limits import MAX_MESH_AXES, MAX_MESH_RANKS
from .sizes import Expr, symbol

RANK_PREFIX = "rank_"
# A pipeline's micro-batches are a last axis, whose "ranks" are turns of one process.
MICROBATCH = "_microbatch"


@dataclass(frozen=True)
class Mesh:
    """Axis names and sizes, outermost first. It holds no process group."""

    axes: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(set(self.axes)) != len(self.axes):
            raise ShardingError(f"the mesh {self} names an axis twice.\n  Give each axis its own name.")
        if not all(type(size) is int and size > 0 for size in self.sizes):
            raise ShardingError(f"the mesh {self} has a size that is not a positive integer.")
        if len(self.axes) != len(self.sizes):
            raise ShardingError("a mesh needs one size for each axis.")
        if len(self.real_axes) > MAX_MESH_AXES or self.ranks > MAX_MESH_RANKS:
            raise ShardingError(
                f"the mesh is too large.\n  Use at most {MAX_MESH_AXES} axes and {MAX_MESH_RANKS:,} ranks."
            )

    def __str__(self) -> str:
        return "(" + ", ".join(f"{axis}={size}" for axis, size in zip(self.axes, self.sizes)) + ")"

    def index(self, axis: str) -> int:
        if axis not in self.axes:
            remedy = f"Use one of {', '.join(map(repr, self.axes))}." if self.axes else "Pass a mesh with it."
            raise ShardingError(f"the mesh {self} has no axis {axis!r}.\n  {remedy}")
        return self.axes.index(axis)

    def size(self, axis: str) -> int:
        return self.sizes[self.index(axis)]

    @property
    def real_axes(self) -> tuple[str, ...]:
        """The axes along which there are processes."""
        return self.axes[:-1] if self.axes[-1:] == (MICROBATCH,) else self.axes

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes[: len(self.real_axes)])

    def with_microbatches(self, count: int) -> "Mesh":
        return Mesh((*self.axes, MICROBATCH), (*self.sizes, count))

    def rank_symbol(self, axis: str) -> Expr:
        """The symbol for a rank's coordinate along `axis`, as it appears in local sizes."""
        plain = axis.isascii() and axis.isidentifier()
        return symbol(RANK_PREFIX + (axis if plain else str(self.index(axis))))

    def rank_values(self, coordinate: tuple[int, ...]) -> dict[str, int]:
        return {str(self.rank_symbol(axis)): index for axis, index in zip(self.axes, coordinate)}

    def coordinates(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.sizes))
