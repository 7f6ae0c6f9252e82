"""`sw-schedule`: splits each collective into a start and a wait, with other work in between."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Operation

from ...dialects.analysis.purposes import delivered_gradients, relayed
from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, collective_of, primitive_of, producer, type_of, types_of
from ...dialects.primitives import Average, Collective, ExpertsGradient, Grad, Wait
from ...dialects.primitives.stages import ONCE
from ...sharding.dtypes import DTYPES
from ...sharding.schedules import BACKWARD, FORWARD
from ..analysis.traffic import is_parameter_gather
from ..func_pass import FuncPass

_AVERAGES = (Average, ExpertsGradient)


def _delivers_gradients(ops: Sequence[Op]) -> set[Op]:
    """The ops after which a gradient is only moved, never computed with."""
    gradients = delivered_gradients(ops)
    return {
        op
        for op in ops
        if isinstance(op.primitive, Grad) or (op.primitive.relays and all(x in gradients for x in op.results))
    }


def _hoisted(ops: Sequence[Op], movable: set[Op]) -> list[Op]:
    """The ops, with each movable one right after the last op that it reads."""
    followers: dict[Op | None, list[Op]] = defaultdict(list)
    anchors: dict[Op, Op | None] = {}
    position = {op: index for index, op in enumerate(ops)}
    for op in ops:
        if op in movable:
            makers = [
                anchors.get(m, m) for v in op.operands if isinstance(m := v.owner, Op) and m in position
            ]
            anchors[op] = max(filter(None, makers), key=position.__getitem__, default=None)
            followers[anchors[op]].append(op)
    return [*followers[None], *(item for op in ops if op not in movable for item in (op, *followers[op]))]


def _overlapped(ops: Sequence[Op], blocking: set[Op]) -> list[Op]:
    """The ops, with work that no blocking collective needs put off until just after the next one starts.

    In backward that is the weights' gradients, which then hide the activations' all-reduces.
    """
    needed: set[Op] = set(blocking)
    for op in reversed(ops):
        if op in needed:
            needed.update(maker for value in op.operands if isinstance(maker := value.owner, Op))
    order: list[Op] = []
    put_off: list[Op] = []
    remaining = len(blocking)
    for op in ops:
        (order if op in needed or not remaining else put_off).append(op)
        if op in blocking:
            order += put_off
            put_off.clear()
            remaining -= 1
    return order


class _Gathers:
    """A phase's gathers of parameters. One that rests split along several axes has a step for each.

    Another step reads each of the `inner` ones, and those that read none are `first`.
    """

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = [op for op in ops if is_parameter_gather(op)]
        self.inner, later = set[Op](), set[Op]()
        sources: dict[Value, Op] = {value: op for op in self.ops for value in op.results}
        for op in ops:
            read = {sources[value] for value in op.operands if value in sources}
            if read and is_parameter_gather(op):
                self.inner |= read
                later.add(op)
            elif len(read) == 1 and op.primitive.relays and not collective_of(op):
                sources.update(dict.fromkeys(op.results, *read))
        self.first = self.inner - later

    def reach(self, used: int, buckets: int) -> int:
        """How many have started when these many buckets are fetched beyond those `used`."""
        left = buckets
        while used < len(self.ops) and (left or (buckets and self.ops[used] in self.first)):
            left -= self.ops[used] not in self.inner
            used += 1
        return used


def _fixed_order(
    ops: Sequence[Op], gathers: _Gathers, deliveries: set[Op], prefetch: int, lag: int
) -> list[Op]:
    """An order for the `gathers` of parameters, tokens and gradients' reductions that no layout changes.

    A reduction follows the last gather that its gradients depend on, those that are fetched ahead, and `lag`
    buckets more.
    """
    needs = {op: count for count, op in enumerate(gathers.ops, 1)}
    order: list[Op] = []
    # The steps after a reduction's first, which start just before the next one does.
    later_steps: list[Op] = []
    reduced, waiting = set[Op](), deque(gathers.ops)

    def start_gathers(before: Op, buckets: int) -> None:
        while len(gathers.ops) - len(waiting) < gathers.reach(needs[before], buckets):
            order.append(waiting.popleft())

    for op in ops:
        makers = [maker for value in op.operands if isinstance(maker := value.owner, Op)]
        needs.setdefault(op, max((needs.get(maker, 0) for maker in makers), default=0))
        collective = collective_of(op)
        if not reduced.isdisjoint(makers):
            reduced.add(op)
            later_steps += [op] if collective else []
        elif op.primitive.moves_tokens:
            start_gathers(op, prefetch)
            order.append(op)
        elif op in deliveries and collective and _is_averaged(op):
            start_gathers(op, prefetch + lag)
            order += [*later_steps, op]
            reduced.add(op)
            later_steps.clear()
    return [*order, *waiting, *later_steps]


def _is_averaged(op: Op) -> bool:
    """Whether it is the first collective after an `sw.average`."""
    value = op.operands[0]
    while (primitive := primitive_of(value)) is not None and not isinstance(
        primitive, (*_AVERAGES, Collective)
    ):
        if not primitive.relays:
            return False
        value = relayed(value)
    return isinstance(primitive, _AVERAGES)


def _narrows(op: Operation) -> bool:
    """Whether it is a step, other than the last and a cast to a wider type, on a gradient's way."""
    if isinstance(op, Op) and op.primitive.is_cast:
        before, after = (DTYPES[type_of(values[0]).dtype].bytes for values in (op.operands, op.results))
        return after < before
    return not (isinstance(op, Op) and isinstance(op.primitive, Grad))


def _may_linger(op: Op) -> bool:
    """Whether a later step of gradients' way, such as HSDP's all-reduce, holds no more than they will."""
    users = [use.operation for value in op.results for use in value.uses]
    return op.primitive.name == "all_reduce" and not any(map(_narrows, users))


class _Scheduler(Rewriter):
    def __init__(self, func: FuncOp, prefetch: int, reductions: int) -> None:
        super().__init__(func)
        self.prefetch, self.reductions = prefetch, reductions
        # The steps of gradients' ways that wait for a collective, each with the number of its bucket.
        self.held: dict[Op, int] = {}
        # The collectives that are not waited for until the phase ends.
        self.lingering: set[Op] = set()
        self.in_flight: dict[Op, Sequence[Value]] = {}
        self.done: set[Op] = set()
        self.gathers: deque[Op] = deque()
        self.steps = _Gathers(())
        self.prefetched: set[Op] = set()
        # The collective that must have started before each, and those that have.
        self.previous: dict[Op, Op] = {}
        self.started: set[Op] = set()

    def run_phase(self, ops: Sequence[Op], is_backward: bool) -> None:
        self.steps = _Gathers(ops)
        self.gathers.extend(self.steps.ops)
        deliveries = _delivers_gradients(ops)
        blocking = {op for op in ops if collective_of(op)} - deliveries - set(self.gathers)
        gathers, local = set(self.gathers), self.func.info.local_axes
        if local and self.func.mesh.ranks > math.prod(map(self.func.mesh.size, local)):
            # What overlaps the other axes' collectives depends on the batch, and NCCL has no tags.
            tokens = {op for op in blocking if op.primitive.moves_tokens and is_backward}
            # Gradients are first summed along a context axis, which takes a bucket's time.
            lag = int(bool(self.func.info.context_axes))
            order = _fixed_order(_overlapped(ops, tokens), self.steps, deliveries, self.prefetch, lag)
            self.previous = dict(zip(order[1:], order))
        ops = _hoisted(ops, {op for op in blocking if not self._holds_much(op, gathers)})
        self._prefetch(may_wait=False)
        buckets = 0
        for op in _overlapped(ops, blocking) if is_backward else ops:
            if op in deliveries and any(
                v.owner in self.in_flight or v.owner in self.held for v in op.operands
            ):
                self.held[op] = buckets
                continue
            if op in deliveries and collective_of(op):
                # Only a few buckets of whole gradients are in flight at a time, which bounds their memory.
                buckets += 1
                self._advance(buckets - self.reductions)
            self.place(op)
            if op in self.previous or op in gathers:
                self._prefetch()
        # All that is left starts before anything else is waited for.
        for op in sorted(self.held, key=lambda op: not collective_of(op)):
            self.place(op)
        for op in list(self.in_flight):
            self.wait(op)

    def _holds_much(self, op: Op, gathers: set[Op]) -> bool:
        """Whether starting it early would hold a whole parameter, or a whole sequence, for long."""
        step = collective_of(op)
        if step and step.kind == "all_gather" and step.axes[0] in self.func.info.context_axes:
            return True
        return any(not isinstance(value.owner, Op) or value.owner in gathers for value in op.operands)

    def _advance(self, last: int) -> None:
        """Take the gradients of the buckets up to number `last` through the collectives that they are in."""
        unfinished = set(self.lingering)
        for op in [op for op, bucket in self.held.items() if bucket <= last]:
            if not any(value.owner in unfinished or value.owner in self.held for value in op.operands):
                del self.held[op]
                self.place(op)
                if collective_of(op):
                    unfinished.add(op)
                    self.lingering.update([op] if _may_linger(op) else [])

    def _prefetch(self, may_wait: bool = True) -> None:
        """Fetch the next buckets. A first step runs a bucket earlier still, so that the second hides too."""
        while self.gathers and self.prefetch:
            op = self.gathers[0]
            awaited = {value.owner for value in op.operands if value.owner in self.in_flight}
            if (
                (len(self.prefetched) >= self.prefetch and op not in self.steps.first)
                or self._is_early(op)
                or self._must_follow_current(op)
                or not awaited <= (self.steps.inner if may_wait else set())
            ):
                return
            self.place(op)

    def _is_early(self, op: Op) -> bool:
        return op in self.previous and self.previous[op] not in self.started

    def _must_follow_current(self, op: Op) -> bool:
        """Whether it is, or needs, an op that is being placed and still waits for its operands."""
        if op in self.done:
            return op not in self.in_flight
        missing = [value for value in op.operands if value not in self.values]
        return any(self._must_follow_current(producer(value)) for value in missing)

    def place(self, op: Op) -> None:
        earlier = [op]
        while op not in self.done and self._is_early(earlier[-1]):
            earlier.append(self.previous[earlier[-1]])
        for other in earlier[:0:-1]:
            self.place(other)
        if op in self.done:
            return
        self.done.add(op)
        if op in self.gathers:
            # Gathers start in one order on all ranks, whatever else their programs differ in.
            while self.gathers[0] is not op:
                self.place(self.gathers[0])
            self.gathers.popleft()
            self.prefetched.update({op} - self.steps.inner)
        for value in op.operands:
            if value not in self.values and primitive_of(value) is not None:
                self.place(producer(value))
                self.wait(producer(value))
        if collective := collective_of(op):
            self.in_flight[op] = self.emit(replace(collective, start=True), *self.operands(op))
            self.started.add(op)
        else:
            self.copy(op)

    def wait(self, op: Op) -> None:
        if op in self.in_flight:
            self.location = op.location
            self.bind(op, self.emit(Wait(), *self.in_flight.pop(op)))
            if op in self.prefetched:
                self.prefetched.remove(op)
                self._prefetch()


@dataclass(frozen=True)
class SchedulePass(FuncPass):
    """Starts collectives early and waits late.

    `prefetch` buckets of parameters are fetched ahead of use, and `reductions` buckets of gradients travel
    at a time. An all-reduce that follows their reduce-scatter runs until backward ends.
    """

    name = "sw-schedule"
    prefetch: int = 1
    reductions: int = 1

    def run(self, func: FuncOp) -> None:
        scheduled = any(tensor.pending for op in func.ops() for tensor in types_of(op.results))
        if scheduled or not any(map(collective_of, func.ops())):
            return
        self.unfused_ops(func)
        scheduler = _Scheduler(func, self.prefetch, self.reductions)
        for fence, ops in func.sections():
            if fence is not None:
                scheduler.copy(fence)
            is_forward = fence is None or getattr(fence.primitive, "work", BACKWARD) in (FORWARD, ONCE)
            scheduler.run_phase(ops, is_backward=not is_forward)
        scheduler.finish()
