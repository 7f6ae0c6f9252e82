"""`sw-cut-stages`: the function becomes the tasks of its stages, with their messages and their order."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from xdsl.dialects.builtin import UnknownLoc

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.literals import Scalar
from ...dialects.ops import Op, Value, primitive_of, producer, type_of, types_of
from ...dialects.primitives import (
    AssumedGradient,
    Backward,
    Cast,
    Collective,
    Constant,
    Grad,
    JoinMicrobatches,
    Output,
    Pointwise,
    Receive,
    Send,
    Task,
)
from ...dialects.program_info import ANY, EQUAL, NEAR, Pipelining
from ...errors import IRError
from ...sharding.dtypes import DTYPES, accumulator, is_float
from ...sharding.schedules import SCHEDULES
from ..analysis.linearity import multiples_of
from ..func_pass import FuncPass
from .graph import Placed, TaskGraph, TaskKey
from .order import orders_of
from .placement import EVERYWHERE, OpStages, is_join, leads_to_join

_MUL = Pointwise("mul")


def runs_ahead(func: FuncOp) -> bool:
    """Whether the call can do backward's work: only a loss gets a gradient, and nothing observes that."""
    pipelining, (_, marker, backward) = func.info.pipelining, func.phases()
    if pipelining is None or marker is None or not SCHEDULES[pipelining.schedule].runs_ahead:
        return False
    is_loss = [(tensor.numel, is_float(tensor.dtype)) for tensor in types_of(marker.results)] == [(1, True)]
    effects = (op.primitive for op in cast(list[Op], backward) if op.primitive.has_effect)
    return is_loss and all(isinstance(effect, Grad) for effect in effects)


def _assumption(func: FuncOp) -> str:
    """How far the loss's gradient may be from the assumed one, if multiplying is to make up for it."""
    _, marker, ops = func.phases()
    backward = cast(list[Op], ops)
    scaled = multiples_of(cast(Op, marker).results[0], backward)
    if scaled is None or any(
        op.operands[0] not in scaled for op in backward if isinstance(op.primitive, Grad)
    ):
        return EQUAL
    if func.info.expert_axis in func.info.local_axes and any(op.primitive.moves_tokens for op in backward):
        # An expert's gradient has terms from ranks that may each weigh their loss otherwise.
        return EQUAL
    return NEAR if any(type_of(value).dtype == "f16" for value in scaled) else ANY


def _joining_early(nodes: list[Placed]) -> list[Placed]:
    """A task's nodes, with each join right after what it reads, so that one call can add up a product."""
    positions: dict[Placed | None, int] = {}
    for position, node in enumerate(nodes):
        follows = leads_to_join(cast(Op, node.op))
        positions[node] = positions.get(node.sources[0], position) if follows else position
    return sorted(nodes, key=positions.__getitem__)


class _Cutter(Rewriter):
    def __init__(self, func: FuncOp, stages: OpStages, graph: TaskGraph, assumes: str) -> None:
        super().__init__(func)
        self._stages, self._graph, self._assumes, self._marker = stages, graph, assumes, func.phases()[1]
        self._made: dict[Placed, Sequence[Value]] = {}
        self._outputs: dict[int, Value] = {}
        # The numbers that are known to be 1, and what the present task multiplies gradients by.
        self._ones: set[Value] = set()
        self._factors: dict[str, Value] = {}

    def _assumed(self) -> Value:
        (incoming,) = cast(Op, self._marker).results
        if self._assumes != ANY:
            return self.emit(AssumedGradient(type_of(incoming)), like=[incoming])[0]
        self._ones.add(one := self.emit(Constant(type_of(incoming), Scalar.of(1.0)), like=[incoming])[0])
        return one

    def _read(self, value: Value, source: Placed | None) -> Value:
        if source is None:
            return self._assumed() if self._assumes and value.owner is self._marker else self.values[value]
        return self._made[source][0 if source.op is None else source.op.results.index(value)]

    def _scaled(self, value: Value, like: Value) -> Value:
        """A gradient that was computed for the assumed one, for the true one."""
        dtype, wide = type_of(value).dtype, accumulator(type_of(value).dtype)
        if wide not in self._factors:
            factor = self.cast(self.reshape(self.values[cast(Op, self._marker).results[0]], ()), wide)
            if self._assumes == NEAR:
                assumed = self.cast(self.reshape(self._assumed(), ()), wide)
                # Both may be 0.
                is_same = self.apply("eq", factor, assumed)
                factor = self.apply("where", is_same, 1, self.apply("div", factor, assumed))
            self._factors[wide] = factor
        if dtype == wide:
            return self.emit(_MUL, value, self._factors[wide], like=[like])[0]
        return self.emit(
            Cast(dtype), self.one(_MUL, self.cast(value, wide), self._factors[wide]), like=[like]
        )[0]

    def _join(self, op: Op, collective: Collective, piece: Value) -> Value:
        source, cast_ = collective.source[0], primitive_of(piece)
        if collective.kind == "all_reduce" and isinstance(cast_, Cast) and is_float(source.dtype):
            narrow = type_of(original := producer(piece).operands[0]).dtype
            if is_float(narrow) and 1 < DTYPES[narrow].bytes < DTYPES[source.dtype].bytes:
                # Adding widens it.
                piece, source = original, source._replace(dtype=narrow)
        return self.emit(JoinMicrobatches(source, collective.to[0].dtype), piece, like=op.results)[0]

    def _copy(self, node: Placed, op: Op) -> Sequence[Value]:
        self.location, primitive = op.location, op.primitive
        operands = [*map(self._read, op.operands, node.sources)]
        if node.is_join:
            return [self._join(op, cast(Collective, primitive), operands[0])]
        if self._assumes in (ANY, NEAR) and self._stages.tails.get(op):
            operands = [self._scaled(operands[0], op.operands[0])]
        if isinstance(primitive, Output):
            self._outputs[primitive.slot] = operands[0]
        if primitive == _MUL and operands[1] in self._ones and operands[0].type == op.results[0].type:
            return operands[:1]
        results = self.emit(primitive, *operands, like=op.results)
        if (primitive.is_view or primitive.is_cast) and self._ones.issuperset(operands):
            self._ones.update(results)
        return results

    def _end_forward(self, marker: Op) -> None:
        self.location, slots = marker.location, cast(Backward, marker.primitive).slots
        self.bind(
            marker, self.emit(marker.primitive, *map(self._outputs.__getitem__, slots), like=marker.results)
        )

    def run(self) -> None:
        tasks: dict[TaskKey, list[Placed]] = defaultdict(list)
        messages: dict[tuple[TaskKey, TaskKey], list[Placed]] = defaultdict(list)
        for node in self._graph.nodes:
            if node.is_receive:
                messages[cast(Placed, node.sources[0]).place, node.place].append(node)
            tasks[node.place] += [node] if node.op else []
        sent, received = defaultdict(list), defaultdict(list)
        for channel, (source, target) in enumerate(sorted(messages)):
            sent[source].append((channel, messages[source, target]))
            received[target].append((channel, messages[source, target]))
        carried: dict[int, list[Value]] = {}
        marker = self._marker
        for place in sorted(tasks) or [TaskKey(0, 0, 0, EVERYWHERE)]:
            if place.phase and marker:
                marker = self._end_forward(marker)
            self._factors.clear()
            self.location = UnknownLoc()
            self.emit(Task(self._graph.work(place), None if place.stage == EVERYWHERE else place.stage))
            for channel, nodes in received[place]:
                self.location = getattr(carried[channel][0].owner, "location", UnknownLoc())
                results = self.emit(Receive(channel, types_of(carried[channel])), like=carried[channel])
                self._made.update({node: [value] for node, value in zip(nodes, results)})
            for node in _joining_early(tasks[place]):
                self._made[node] = self._copy(node, cast(Op, node.op))
            for channel, nodes in sent[place]:
                ends = [(cast(Value, node.value), cast(Placed, node.sources[0]).sources[0]) for node in nodes]
                carried[channel] = [*itertools.starmap(self._read, ends)]
                self.location = getattr(carried[channel][0].owner, "location", UnknownLoc())
                self.emit(Send(channel), *carried[channel])
        if marker:
            self._end_forward(marker)
        self.finish()


@dataclass(frozen=True)
class CutStagesPass(FuncPass):
    """Sorts the ops into each stage's tasks, sends what another rank reads, and writes the ranks' orders.

    If one loss gets a gradient, all of backward but the delivery of gradients moves into the call.
    """

    name = "sw-cut-stages"

    def run(self, func: FuncOp) -> None:
        ops, pipelining = self.unfused_ops(func), func.info.pipelining
        if pipelining is None or func.info.has_tasks:
            return
        is_merged = any(isinstance(op.primitive, Collective) and op.primitive.start for op in ops)
        if not func.info.partitioned or is_merged or any(len(op.operands) > 1 for op in ops if is_join(op)):
            raise IRError(f"{self.name} must run after sw-partition, and before sw-bucket.")
        schedule, assumes = SCHEDULES[pipelining.schedule], _assumption(func) if runs_ahead(func) else ""
        stages = OpStages(func)
        _Cutter(func, stages, TaskGraph(stages, bool(assumes), schedule.splits_backward), assumes).run()
        func.info = replace(func.info, pipelining=replace(pipelining, assumes=assumes))
        orders = orders_of(func.tasks(), schedule)
        func.info = replace(
            func.info, pipelining=replace(cast(Pipelining, func.info.pipelining), orders=orders)
        )
