"""Merges nodes into kernels, greedily by the traffic that each merge saves.

Anchors keep their order, so a kernel's place is a *slot*: the position of the anchor that it precedes.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...dialects.ops import Value, producer, type_of
from .graph import Graph, users
from .members import Members, Walk

# Moving work across more anchors than this would keep its results alive for too long.
MAX_DISTANCE = 16
MAX_NODES, MAX_SOURCES = 24, 24


@dataclass(eq=False)
class Cluster:
    """One kernel's nodes. They stood from slot `first` to `last`, and can run `earliest` to `latest`."""

    nodes: list[Value]
    walk: Walk
    earliest: int
    latest: int
    first: int
    last: int
    needs: dict["Cluster", None] = field(default_factory=dict)
    feeds: dict["Cluster", None] = field(default_factory=dict)

    @property
    def slot(self) -> int:
        return max(self.earliest, min(self.last, self.latest))


class Grouper:
    def __init__(self, graph: Graph, members: Members) -> None:
        self.graph, self.members = graph, members
        self.group_of: dict[Value, Cluster] = {}
        # No node moves up across these: they begin a phase or a task, bind a size, or must not be delayed.
        fences = [
            op
            for op in graph.anchors
            if op.primitive.communicates or op.primitive.bound_symbols or op.primitive.is_fence
        ]
        self._fences = [self.graph.slot(op) for op in fences]
        self._readers: dict[Value, list[Value]] = {}

    def groups(self) -> list[Cluster]:
        deadlines = self._deadlines()
        for node in self.graph.nodes:
            self._add(node, deadlines[node])
            self._grow(node, side_by_side=False)
        # Only now, since a kernel with parts of different sizes can take in no reduction.
        for node in self.graph.nodes:
            self._grow(node, side_by_side=True)
        return list(dict.fromkeys(self.group_of.values()))

    def _deadlines(self) -> dict[Value, int]:
        graph, deadlines = self.graph, {}
        ends = [*(self.graph.slot(op) for op in graph.anchors if op.primitive.is_fence), len(graph.anchors)]
        for node, expression in graph.nodes.items():
            slots = [self.graph.slot(op) for op, _ in users(node) if op in graph.anchors]
            slots.append(graph.last_cheap_slot(node, expression))
            deadlines[node] = min([ends[bisect_left(ends, self.graph.slot(producer(node)))], *slots])
        for node in reversed(graph.nodes):
            for source in graph.sources(node):
                if source in deadlines:
                    deadlines[source] = min(deadlines[source], deadlines[node])
        return deadlines

    def _add(self, node: Value, deadline: int) -> None:
        slot, sources = self.graph.slot(producer(node)), self.graph.sources(node)
        needs = dict.fromkeys(self.group_of[source] for source in sources if source in self.group_of)
        behind = [
            self.graph.slot(producer(source)) for source in sources if source.owner in self.graph.anchors
        ]
        behind += self._fences[: bisect_left(self._fences, slot)][-1:]
        earliest = max([0, *(anchor + 1 for anchor in behind), *(group.earliest for group in needs)])
        walk = self.members.walk([node])
        assert walk is not None
        group = self.group_of[node] = Cluster([node], walk, earliest, deadline, slot, slot, needs)
        for other in needs:
            other.feeds[group] = None
        for source in sources:
            self._readers.setdefault(source, []).append(node)

    def _neighbours(self, group: Cluster) -> Iterable[Cluster]:
        sources = dict.fromkeys(source for node in group.nodes for source in self.graph.sources(node))
        siblings = [node for source in sources if type_of(source).rank for node in self._readers[source]]
        return dict.fromkeys([*group.needs, *group.feeds, *map(self.group_of.__getitem__, siblings)])

    def _grow(self, node: Value, side_by_side: bool) -> None:
        while True:
            group = self.group_of[node]
            offers = [
                (*offer, other)
                for other in self._neighbours(group)
                if other is not group and (offer := self._offer(group, other, side_by_side))
            ]
            if not offers:
                return
            _, walk, other = max(offers, key=lambda offer: offer[0])
            self._merge(other, group, walk)

    def _offer(self, group: Cluster, other: Cluster, side_by_side: bool) -> tuple[int, Walk] | None:
        """The bytes that merging saves, and the merged kernel's walk."""
        if max(group.earliest, other.earliest) > min(group.latest, other.latest):
            return None
        if max(group.first - other.last, other.first - group.last) > MAX_DISTANCE:
            return None
        nodes = sorted(group.nodes + other.nodes, key=lambda node: self.graph.position[producer(node)])
        sources = {source for node in nodes for source in self.graph.sources(node)}.difference(nodes)
        if len(nodes) > MAX_NODES or len(sources) > MAX_SOURCES:
            return None
        if (walk := self.members.walk(nodes)) is None or _has_detour(group, other):
            return None
        if walk.space is None and len({type_of(node).numel for node in nodes}) > 1:
            return (0, walk) if side_by_side else None
        saved = self.members.shared_bytes(group.nodes, other.nodes, walk)
        return (saved, walk) if saved or (side_by_side and walk.space is None) else None

    def _merge(self, kept: Cluster, gone: Cluster, walk: Walk) -> None:
        kept.nodes, kept.walk = list(walk.roles), walk
        kept.first, kept.last = min(kept.first, gone.first), max(kept.last, gone.last)
        self.group_of.update(dict.fromkeys(gone.nodes, kept))
        for other in gone.needs:
            del other.feeds[gone]
            if other is not kept:
                other.feeds[kept] = kept.needs[other] = None
        for other in gone.feeds:
            del other.needs[gone]
            if other is not kept:
                other.needs[kept] = kept.feeds[other] = None
        kept.earliest, kept.latest = max(kept.earliest, gone.earliest), min(kept.latest, gone.latest)
        _tighten(kept)


def _tighten(group: Cluster) -> None:
    pending = [group]
    while pending:
        group = pending.pop()
        for later in group.feeds:
            if later.earliest < group.earliest:
                later.earliest = group.earliest
                pending.append(later)
        for earlier in group.needs:
            if earlier.latest > group.latest:
                earlier.latest = group.latest
                pending.append(earlier)


def _has_detour(first: Cluster, second: Cluster) -> bool:
    """Whether one needs the other by way of a third, which would have to run in the middle of the merge."""
    for start, goal in ((first, second), (second, first)):
        pending, seen = [group for group in start.feeds if group is not goal], set()
        while pending:
            group = pending.pop()
            if group is goal:
                return True
            if group not in seen and group.earliest <= goal.earliest:
                seen.add(group)
                pending += group.feeds
    return False
