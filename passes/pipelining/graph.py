"""Sorts the ops into tasks, with a message wherever a value is read on another rank than it is made.

A task's place is (phase, level, lane, stage), and nothing reads from a later place. Even levels run once, and
odd ones for each micro-batch. Their lanes lead through the stages' forwards, back through their backwards,
and then through the gradients of their weights. A usual step has one odd level. What couples micro-batches
adds more.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from ...dialects.analysis.bindings import mentioned_symbols
from ...dialects.ops import Op, Value, producer, type_of
from ...dialects.primitives.stages import ONCE
from ...sharding.mesh import MICROBATCH
from ...sharding.placement import WHOLE
from ...sharding.schedules import BACKWARD, FORWARD, WEIGHTS
from ..analysis.layers import is_heavy
from .placement import EVERYWHERE, OpStages, is_join

# Gradients are delivered at this level, so that their buckets do not depend on how the batch is split.
_DELIVERY = 1 << 30


class TaskKey(NamedTuple):
    phase: int
    level: int
    lane: int
    stage: int


@dataclass(eq=False)
class Placed:
    """An op on one stage or, with none, an end of the message that carries `value`.

    `sources` has what makes each operand there, or None for an argument or an incoming gradient.
    """

    op: Op | None
    stage: int
    phase: int
    repeats: bool
    lane: int
    sources: list["Placed | None"]
    value: Value | None = None
    is_receive: bool = False
    # It runs as late as it can.
    is_lazy: bool = False
    # What else must come first: the ops that bind its sizes.
    binders: list["Placed"] = field(default_factory=list["Placed"])
    place: TaskKey = TaskKey(0, 0, 0, 0)

    @property
    def is_join(self) -> bool:
        return self.op is not None and is_join(self.op)

    @property
    def gives_each(self) -> bool:
        """Whether each micro-batch has its own results."""
        return self.repeats and not self.is_join


class TaskGraph:
    """The `nodes` of a function, in an order in which they can run.

    If it `runs_ahead`, the call has all of backward but the gradients' delivery.
    """

    def __init__(self, stages: OpStages, runs_ahead: bool, splits_backward: bool) -> None:
        self._stages, self._count = stages, len(stages.ranks)
        self.nodes: list[Placed] = []
        self._copies: dict[tuple[Op, int], Placed] = {}
        self._received: dict[tuple[Value, int, int], Placed] = {}
        self._binders: dict[str, Placed] = {}
        forward, self._marker, backward = stages.func.phases()
        ops, self._backward = cast(list[Op], [*forward, *backward]), set(backward)
        self._of_weights = self._weight_gradients(ops) if splits_backward else set[Op]()
        needed = self._needed_stages(ops)
        for op in ops:
            phase = int(op in stages.tails or (op in self._backward and not runs_ahead))
            for stage in sorted(needed[op]):
                self._add_op(op, stage, phase)
        self._put_off_lazy_nodes()

    def work(self, place: TaskKey) -> str:
        return (
            ONCE if place.level % 2 == 0 else (FORWARD, BACKWARD, WEIGHTS)[max(0, place.lane) // self._count]
        )

    def _needed_stages(self, ops: list[Op]) -> dict[Op, set[int]]:
        needed: dict[Op, set[int]] = defaultdict(set)
        for op in reversed(ops):
            if op in self._stages.fixed:
                needed[op] = {self._stages.fixed[op]}
            for value in op.operands:
                needed[producer(value)] |= needed[op]
        return needed

    def _weight_gradients(self, ops: list[Op]) -> set[Op]:
        """The heavy ops that only add to a sum over micro-batches, unless no other stage waits meanwhile."""
        found: set[Op] = set()
        for join in (op for op in ops if op in self._backward and is_join(op)):
            chain = [join]
            while (value := chain[-1].operands[0]).has_one_use() and value.owner in self._backward:
                chain.append(maker := producer(value))
                if is_heavy(maker) and len(maker.results) == 1 and self._stages.fixed.get(maker, 0) > 0:
                    found.update(chain)
                if not (maker.primitive.is_view or maker.primitive.is_cast):
                    break
        return found

    def _lane(self, op: Op, stage: int) -> int:
        if stage == EVERYWHERE or op not in self._backward:
            return stage
        return (3 if op in self._of_weights else 2) * self._count - 1 - stage

    def _add_op(self, op: Op, stage: int, phase: int) -> None:
        lane = self._lane(op, stage)
        sources = [self._source(value, stage, phase) for value in op.operands]
        names = mentioned_symbols(op) if self._binders else ()
        binders = [self._binders[name] for name in names if name in self._binders]
        repeats = any(node and node.gives_each for node in (*sources, *binders)) or any(
            type_of(value).placement(MICROBATCH) != WHOLE for value in op.results
        )
        is_lazy = op not in self._stages.fixed and not is_join(op)
        node = self._copies[op, stage] = Placed(
            op, stage, phase, repeats, lane, sources, None, False, is_lazy, binders
        )
        self._binders.update(dict.fromkeys(op.primitive.bound_symbols, node))
        self._add(node)
        if op in self._stages.tails:
            node.place = TaskKey(phase, _DELIVERY, 0, stage)

    def _source(self, value: Value, stage: int, phase: int) -> Placed | None:
        """The node from which a stage reads a value, after any message that this takes."""
        stages, op = self._stages, producer(value)
        if isinstance(op, Op) and op is not self._marker:
            origin = stages.fixed.get(op, stage)
            maker = self._copies[op, origin]
        else:
            maker, origin = None, EVERYWHERE if (home := stages.of_value(value)) is None else home
        if origin in (EVERYWHERE, stage) or (
            stage != EVERYWHERE and stages.ranks[origin] == stages.ranks[stage]
        ):
            return maker
        if (key := (value, stage, phase)) not in self._received:
            repeats = maker is not None and maker.gives_each
            lane = maker.lane if maker and maker.phase == phase else 2 * self._count - 1 - origin
            send = self._add(Placed(None, origin, phase, repeats, lane, [maker], value))
            self._received[key] = self._add(
                Placed(None, stage, phase, repeats, lane, [send], value, True, True)
            )
        return self._received[key]

    def _add(self, node: Placed) -> Placed:
        self._place(node)
        self.nodes.append(node)
        return node

    def _place(self, node: Placed) -> None:
        """Give it the first place that follows all that it needs."""
        level, lane = (1, node.lane) if node.repeats else (0, 0)
        for before in (*node.sources, *node.binders):
            if before is None or before.phase != node.phase:
                continue
            at = before.place
            if before.repeats != node.repeats:
                level, lane = max((level, lane), (at.level + 1, node.lane if node.repeats else 0))
            elif node.repeats:
                level = max(level, at.level + 2 * (before.is_join or at.lane > node.lane))
            else:
                level, lane = max((level, lane), (at.level, at.lane + (before.stage != node.stage)))
        node.place = TaskKey(node.phase, level, lane, node.stage)

    def _put_off_lazy_nodes(self) -> None:
        """Move what is recomputed, or received, to the first task that reads it."""
        first_reads: dict[Placed, TaskKey] = {}
        for node in reversed(self.nodes):
            read = first_reads.get(node)
            if (
                node.is_lazy
                and node.repeats
                and read
                and (read.phase, read.stage) == (node.phase, node.stage)
            ):
                node.place = read
            for before in filter(None, node.sources):
                first_reads[before] = min(first_reads.get(before, node.place), node.place)
