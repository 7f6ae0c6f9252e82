"""Rebuilds a function with each group as an `sw.kernel`."""

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects.builtin import LocationAttr

from ...dialects.builder import Builder, Rewriter
from ...dialects.kernel import KernelInfo, KernelOp, is_odd_row
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Yield
from ..analysis.orders import inverse
from .graph import Graph, is_view, users
from .groups import Cluster
from .members import Members


class Outliner(Rewriter):
    def __init__(self, graph: Graph, members: Members, groups: Sequence[Cluster]) -> None:
        super().__init__(graph.func)
        self.graph, self.orders, self.groups = graph, members.orders, groups
        # Each written node as its kernel returns it, with its dimensions in the order of memory.
        self._written: dict[Value, Value] = {}
        self._placed: set[Cluster] = set()
        self._provided: set[Value] = set()
        self._shared = {
            source
            for group in groups
            for node in group.nodes
            for source in graph.sources(node)
            if source not in group.walk.roles
        }

    def run(self) -> None:
        by_slot: dict[int, list[Cluster]] = {}
        anchors = list(self.graph.anchors)
        for group in self.groups:
            # Nothing may come between a matmul and the addition that ends it.
            is_inside = group.slot < len(anchors) and self.graph.ends_matmul(anchors[group.slot])
            by_slot.setdefault(group.slot - (is_inside and group.earliest < group.slot), []).append(group)
        for slot, op in enumerate([*anchors, None]):
            for group in by_slot.get(slot, ()):
                self._place(group)
            if op is None:
                break
            ending = [other for other in anchors[slot + 1 : slot + 2] if self.graph.ends_matmul(other)]
            for operand in [value for user in (op, *ending) for value in user.operands]:
                if operand.owner is not op:
                    self._provide(operand)
            self.copy(op)
            if op.primitive.returns_operand:
                self._provided.difference_update(op.operands)
            if op.primitive.is_fence and self.func.info.has_tasks:
                # The next task may run on another rank.
                while self._provided:
                    del self.values[self._provided.pop()]
        self.finish()

    def _provide(self, value: Value) -> None:
        """Make a view or a constant where an anchor first needs it."""
        if value in self.values:
            return
        op = producer(value)
        self._provided.update(op.results)
        if value in self.graph.nodes:
            self.location = op.location
            self.values[value] = self.transpose(self._written[value], inverse(self.orders[value]))
            return
        for operand in op.operands:
            self._provide(operand)
        self.copy(op)

    def _place(self, group: Cluster) -> None:
        pending = [group]
        while pending:
            if missing := [other for other in pending[-1].needs if other not in self._placed]:
                pending += reversed(missing)
            elif (ready := pending.pop()) not in self._placed:
                self._placed.add(ready)
                self._emit_kernel(ready)

    def _is_written(self, node: Value) -> bool:
        return node in self._shared or any(op in self.graph.anchors for op, _ in users(node))

    def _contents(self, group: Cluster) -> tuple[list[Op], list[Value]]:
        """The ops of its body, and the values that it reads from memory."""
        # By use and not by position, so that repeated layers come out the same.
        ops: dict[Op, None] = {}
        pending = [producer(node) for node in reversed(group.nodes)]
        while pending:
            inlined = [producer(value) for value in pending[-1].operands if self.graph.is_inlined(value)]
            if missing := [op for op in inlined if op not in ops]:
                pending += reversed(missing)
            else:
                ops[pending.pop()] = None
        return list(ops), list(dict.fromkeys(x for op in ops for x in op.operands if x.owner not in ops))

    def _is_row_major(self, source: Value) -> bool:
        """Whether a kernel takes it row-major. Odd rows are made so, to be loaded as vectors."""
        *rows, columns = type_of(source).shape
        if rows and isinstance(columns, int) and is_odd_row(columns):
            return True
        ends_matmul = isinstance(source.owner, Op) and self.graph.ends_matmul(source.owner)
        primitive = primitive_of(source)
        return source in self._written or ends_matmul or (primitive is not None and primitive.is_row_major)

    def _emit_kernel(self, group: Cluster) -> None:
        ops, sources = self._contents(group)
        operands = [self._written.get(source) or self.values[source] for source in sources]
        body = Builder(self.mesh, is_local=self.is_local)
        arguments = [body.add_argument(type_of(operand), like=operand) for operand in operands]
        inner: dict[Value, Value] = {
            source: body.transpose(argument, inverse(self.orders[source]))
            if source in self._written
            else argument
            for source, argument in zip(sources, arguments)
        }
        for op in ops:
            body.location = op.location
            results = body.emit(op.primitive, *map(inner.__getitem__, op.operands), like=op.results)
            inner.update(zip(op.results, results))
        written = list(filter(self._is_written, group.nodes))
        body.emit(Yield(), *[body.transpose(inner[node], self.orders[node]) for node in written])
        space, roles = group.walk
        info = KernelInfo(
            space=None if space is None else (space.rows, space.columns),
            roles=() if space is None else tuple(roles[node] for node in written),
            strided=tuple(i for i, x in enumerate(sources) if type_of(x).rank and not self._is_row_major(x)),
        )
        kernel = KernelOp.of(info, operands, body.block, self._location(ops))
        self.block.add_op(kernel)
        self._written.update(zip(written, kernel.results))

    def _location(self, ops: Sequence[Op]) -> LocationAttr:
        """The location of the module that does most of the work, where a reduction counts for much."""
        computing = [op for op in ops if op.operands and not is_view(op)]
        votes: Counter[str] = Counter()
        for op in computing:
            votes[op.origin.module] += 4 if op.primitive.is_reduction else 1
        return max(reversed(computing), key=lambda op: votes[op.origin.module]).location
