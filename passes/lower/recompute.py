"""`sw-recompute`: backward makes values again, so that forward need not keep them.

What is recomputed follows from the options and the graph's structure, never from its sizes. Ranks with
different batches therefore still gather the same parameters in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, collective_of, producer, types_of
from ...dialects.primitives import Output
from ...dialects.primitives.collectives import ACTIVATION
from ...errors import IRError
from ...sharding.mesh import MICROBATCH
from ..analysis.layers import Layers, is_heavy
from ..func_pass import FuncPass
from ..pipelining.placement import ForwardStages


def segments_of(func: FuncOp) -> list[list[Op]]:
    """Forward as runs of ops: one for each layer, and outside the layers one for each heavy op."""
    layers, previous = Layers(func), None
    segments: list[list[Op]] = []
    for op in func.forward_ops():
        layer = layers.of(op.origin.module).layer
        if layer != previous or (not layer and is_heavy(op)):
            segments.append([])
        segments[-1].append(op)
        previous = layer
    return segments


def _can_repeat(func: FuncOp, op: Op) -> bool:
    """Whether backward may run it again.

    Gathers of parameters are left to `sw-regather`, and a sum over ranks is cheaper to keep.
    """
    if (collective := collective_of(op)) and not collective.moves_tokens:
        is_along_data = not {*func.info.batch_axes, MICROBATCH}.isdisjoint(collective.axes)
        fetches = collective.purpose != ACTIVATION and collective.axes[0] in func.info.resting_axes
        return not (collective.reduces or is_along_data or fetches)
    return op.primitive.is_repeatable


def _is_view(op: Op) -> bool:
    return op.primitive.is_view and len(op.operands) == 1


class _Chooser:
    """Chooses among the values that own memory. A view is made again if what it views is."""

    def __init__(self, func: FuncOp, forward: Sequence[Op]) -> None:
        self.func, self.forward = func, forward
        self.owner: dict[Value, Value] = {value: value for value in func.block.args}
        for op in forward:
            self.owner.update({r: self.owner[op.operands[0]] if _is_view(op) else r for r in op.results})
        self.returned = {self.owner[op.operands[0]] for op in forward if isinstance(op.primitive, Output)}
        if func.info.pipelining:
            # Another stage could not make these again.
            self.returned.update(map(self.owner.__getitem__, ForwardStages(func).crossing()))
        self.dropped: set[Value] = set()

    def drop_inner_values(self, segments: Sequence[Sequence[Op]]) -> None:
        """Drop all that a segment makes, but for what other parts of forward read."""
        segment_of = {op: index for index, segment in enumerate(segments) for op in segment}
        inner: dict[Value, int] = {
            r: index for op, index in segment_of.items() if _can_repeat(self.func, op) for r in op.results
        }
        for op in self.forward:
            for value in (self.owner[operand] for operand in op.operands if not _is_view(op)):
                if inner.get(value) != segment_of.get(op):
                    inner.pop(value, None)
        self.dropped |= {value for value in inner if self.owner[value] is value} - self.returned

    def drop_cheap_values(self, backward: Sequence[Op]) -> None:
        """Drop the values that light ops make from what backward has anyway."""
        held = {self.owner[value] for op in backward for value in op.operands if value in self.owner}
        for op in reversed(self.forward):
            if not held.isdisjoint(self.dropped.intersection(op.results)):
                held.update(self.owner[value] for value in op.operands)
        at_hand = {*self.func.block.args, *held, *self.returned}
        for op in self.forward:
            is_free = not _is_view(op) and at_hand.issuperset(self.owner[value] for value in op.operands)
            if is_free and _can_repeat(self.func, op) and self._is_light(op):
                at_hand.update(op.results)
                self.dropped.update(set(op.results) - self.returned)

    def _is_light(self, op: Op) -> bool:
        """Sequence parallelism's gather is: only a weight's gradient needs it, so other work hides it."""
        if (collective := collective_of(op)) and collective.kind == "all_gather":
            return set(collective.axes) <= set(self.func.info.layout_axes)
        return not (is_heavy(op) or op.primitive.communicates)

    def redone(self) -> set[Value]:
        return {value for value, owner in self.owner.items() if owner in self.dropped}


@dataclass(frozen=True)
class RecomputePass(FuncPass):
    """Runs the first `layers` layers again in backward, `group` at a time. A pipeline's are spread evenly.

    In all layers, values that light ops make from other saved values are not saved themselves.
    """

    name = "sw-recompute"
    group: int = 1
    layers: int = 0

    def _groups(self, func: FuncOp) -> list[list[Op]]:
        layers = segments_of(func)[: None if func.info.pipelining else self.layers]
        starts = range(0, len(layers), self.group)
        count = min(len(starts), -(-self.layers // self.group))
        chosen = (starts[index * len(starts) // count] for index in range(count))
        return [[op for ops in layers[start : start + self.group] for op in ops] for start in chosen]

    def run(self, func: FuncOp) -> None:
        ops, count = self.unfused_ops(func), len(func.phases()[0])
        if self.group < 1 or self.layers < 0 or any(t.pending for op in ops for t in types_of(op.results)):
            raise IRError(f"{self.name} needs a group of 1 or more, and must run before sw-schedule.")
        chooser = _Chooser(func, ops[:count])
        chooser.drop_inner_values(self._groups(func))
        chooser.drop_cheap_values(ops[count + 1 :])
        redone, position = chooser.redone(), {op: index for index, op in enumerate(ops)}
        rewriter = Rewriter(func)
        for index, op in enumerate(ops):
            needed, queue = [], [op] if index > count else []
            while queue:
                for value in redone.intersection(queue.pop().operands):
                    if value in redone:
                        redone.difference_update(producer(value).results)
                        needed.append(producer(value))
                        queue.append(producer(value))
            for step in (*sorted(needed, key=position.__getitem__), op):
                rewriter.copy(step)
        rewriter.finish()
