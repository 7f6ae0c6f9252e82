"""What communication costs, by a latency and a bandwidth for each mesh axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from .mesh import RANK_PREFIX, Mesh
from .sizes import Size, evaluate
from .tensor_type import TensorType

UNKNOWN_SIZE = 128
# From this size on, malloc tends to hand back new pages and not ones that the last step freed.
LARGE_BYTES = 8 << 20
_LARGEST = 1 << 96
# The seconds of a hop in NCCL's own model of its LL128 protocol.
NVLINK_HOP, NETWORK_HOP = 1.9e-6, 4e-6


class Link(NamedTuple):
    latency: float  # seconds for one collective between two ranks
    bandwidth: float  # bytes a second that one rank sends
    hop: float = 0.0  # seconds for each further rank that a collective's data passes through


@dataclass(frozen=True)
class Network:
    """The links between ranks, which are numbered along the mesh.

    `node_ranks` neighbours share the fast one. Each rank has its own share of the slow one, such as a card.
    """

    within_node: Link = Link(8e-6, 360e9, NVLINK_HOP)
    between_nodes: Link = Link(25e-6, 45e9, NETWORK_HOP)
    node_ranks: int = 8

    def ranks_in_node(self, mesh: Mesh, axis: str) -> int:
        """How many of the ranks of one group along `axis` share a node."""
        stride = math.prod(mesh.sizes[mesh.index(axis) + 1 : len(mesh.real_axes)])
        return min(mesh.size(axis), max(1, self.node_ranks // stride))

    def crosses_nodes(self, mesh: Mesh, axis: str) -> bool:
        return self.ranks_in_node(mesh, axis) < mesh.size(axis)

    def link(self, mesh: Mesh, axis: str, kind: str = "all_gather") -> Link:
        """What a collective along `axis` gets, by NCCL's algorithms.

        Rings run side by side, and each leaves a node by another member's card. So the bandwidth grows with
        the members in a node, and the latency with the hops of a ring, or of an all-reduce's tree.
        """
        inner, outer = self.within_node, self.between_nodes
        ways, members = mesh.size(axis), self.ranks_in_node(mesh, axis)
        nodes = -(-ways // members)
        first = outer if nodes > 1 else inner
        bandwidth = inner.bandwidth if nodes == 1 else members * outer.bandwidth
        if kind in ("all_to_all", "permute"):
            # Each piece goes straight to its rank, through the sender's own card.
            share = (ways - 1) / (ways - members) if nodes > 1 and kind == "all_to_all" else 1
            return Link(first.latency, min(bandwidth, share * first.bandwidth))
        if kind == "all_reduce":
            hops = 2 * ((members - 1) * inner.hop + (nodes - 1).bit_length() * outer.hop - first.hop)
        else:
            hops = (ways - nodes) * inner.hop + (nodes - 1) * outer.hop - first.hop
        return Link(
            first.latency + max(0, hops), min(bandwidth, inner.bandwidth) if members > 1 else bandwidth
        )


def trades_terms(ways: int, reductions: Iterable[str], count: int) -> bool:
    """Whether an all-reduce of `count` bytes on gloo is one exchange, which needs a buffer as large.

    Gloo's own needs none and takes more rounds. That suits large buckets of gradients.
    """
    kinds = set(reductions)
    return ways == 2 and (
        bool(kinds & {"max", "min"}) or count < (2 << 20 if "avg" in kinds else LARGE_BYTES)
    )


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

    @cached_property
    def _hints(self) -> dict[str, int]:
        return dict(self.hints)

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh.sizes, *self._hints.values(), self.network))

    def __hash__(self) -> int:
        # A deep mixture has hundreds of hints, and each cached answer hashes them.
        return self._hash

    def estimate(self, size: Size) -> int:
        """A typical value on the first rank, which holds the largest shards."""
        if not isinstance(size, int):
            hints = self._hints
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
        # Small messages share a bucket's latency, so a tree's lower one must not buy more bytes.
        latency, link = self.network.link(self.mesh, axis).latency, self.network.link(self.mesh, axis, kind)
        return latency + sent_bytes(kind, before, after, self.mesh.size(axis)) / link.bandwidth


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"
