"""What communication costs, by a latency and a bandwidth for each mesh axis."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .mesh import RANK_PREFIX, Mesh
from .sizes import Size, evaluate
from .tensor_type import TensorType

UNKNOWN_SIZE = 128
# From this size on, malloc tends to hand back new pages and not ones that the last step freed.
LARGE_BYTES = 8 << 20
_LARGEST = 1 << 96


class Link(NamedTuple):
    latency: float  # seconds for one collective
    bandwidth: float  # bytes a second that one rank sends


@dataclass(frozen=True)
class Network:
    """The links between ranks, which are numbered along the mesh.

    `node_ranks` neighbours share the fast one.
    """

    within_node: Link = Link(8e-6, 360e9)
    between_nodes: Link = Link(25e-6, 45e9)
    node_ranks: int = 8

    def link(self, mesh: Mesh, axis: str) -> Link:
        span = Mesh(mesh.axes[mesh.index(axis) :], mesh.sizes[mesh.index(axis) :]).ranks
        return self.within_node if span <= self.node_ranks else self.between_nodes


def sent_bytes(kind: str, before: float, after: float, ways: int) -> float:
    """What a rank sends in a collective, from the bytes that it holds before and after."""
    share = (ways - 1) / ways
    return {
        "shard": 0.0,
        "all_gather": after * share,
        "reduce_scatter": before * share,
        "all_reduce": 2 * before * share,
        "all_to_all": max(before, after) * share,
        "permute": max(before, after),
    }[kind]


@dataclass(frozen=True)
class CostModel:
    """Estimates for one program. `hints` gives typical values of its symbolic sizes."""

    mesh: Mesh
    hints: tuple[tuple[str, int], ...] = ()
    network: Network = Network()

    def estimate(self, size: Size) -> int:
        """A typical value on the first rank, which holds the largest shards."""
        if not isinstance(size, int):
            hints = dict(self.hints)
            try:
                size = evaluate(
                    size, lambda name: hints.get(name, 0 if name.startswith(RANK_PREFIX) else UNKNOWN_SIZE)
                )
            except ZeroDivisionError:
                size = UNKNOWN_SIZE
        # A guess for a symbol may be one that the program never meets.
        return size if 0 <= size <= _LARGEST else 0 if size < 0 else _LARGEST

    @lru_cache(maxsize=1 << 14)  # noqa: B019 - equal models share their answers
    def local_bytes(self, tensor: TensorType) -> int:
        return self.estimate(tensor.local(self.mesh).bytes)

    def seconds(self, kind: str, axis: str, before: float, after: float) -> float:
        if kind == "shard":
            return 0.0
        link = self.network.link(self.mesh, axis)
        return link.latency + sent_bytes(kind, before, after, self.mesh.size(axis)) / link.bandwidth


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"
