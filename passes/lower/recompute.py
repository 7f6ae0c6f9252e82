"""`sw-recompute`: backward makes values again, so that forward need not keep them.

What is recomputed follows from the options and the graph's structure, never from its sizes. Ranks with
different batches therefore still gather the same parameters in the same order.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, producer, types_of
from ...dialects.primitives import Collective, Opaque, Output
from ...errors import IRError
from ..analysis.traffic import collective_of
from ..func_pass import FuncPass

# A module's path up to its first place in a list, such as "model.layers.3".
_REPEATED = re.compile(r"(.*?\.)??\d+(?=\.|$)")


def _is_heavy(op: Op) -> bool:
    primitive = op.primitive
    return primitive.flops(types_of(op.operands), types_of(op.results)) != 0 or bool(collective_of(op))


def layers_of(forward: Sequence[Op]) -> list[list[Op]]:
    """Runs of ops: one for each repeated module, and outside those one for each heavy op."""
    layers: list[list[Op]] = []
    previous = None
    for op in forward:
        name = match[0] if (match := _REPEATED.match(op.origin.module)) else ""
        if name != previous or (not name and _is_heavy(op) and not collective_of(op)):
            layers.append([])
        layers[-1].append(op)
        previous = name
    return layers


def _can_repeat(func: FuncOp, op: Op) -> bool:
    """Gathers of parameters are left to `sw-regather`, and a sum over ranks is cheaper to keep."""
    if collective := collective_of(op):
        return "reduce" not in collective.kind and not set(collective.axes) & set(
            func.info.axes("data", "fsdp")
        )
    is_custom = isinstance(op.primitive, Opaque) and not op.primitive.target.startswith("aten.")
    return not op.primitive.has_effect and not is_custom


def _is_view(op: Op) -> bool:
    primitive = op.primitive
    return len(op.operands) == 1 and (
        primitive.is_view or (isinstance(primitive, Collective) and primitive.kind == "shard")
    )


class _Chooser:
    """Works on the values that own memory. A view is made again if what it views is."""

    def __init__(self, func: FuncOp, forward: Sequence[Op]) -> None:
        self.func, self.forward = func, forward
        self.owner: dict[Value, Value] = {value: value for value in func.block.args}
        for op in forward:
            self.owner.update({r: self.owner[op.operands[0]] if _is_view(op) else r for r in op.results})
        self.returned = {self.owner[op.operands[0]] for op in forward if isinstance(op.primitive, Output)}
        self.dropped: set[Value] = set()

    def drop_inner_values(self, segments: Sequence[Sequence[Op]]) -> None:
        """A segment keeps what other parts of forward read, and nothing else."""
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
        """Those that light ops make from what backward has anyway."""
        held = {self.owner[value] for op in backward for value in op.operands if value in self.owner}
        for op in reversed(self.forward):
            if not held.isdisjoint(self.dropped.intersection(op.results)):
                held.update(self.owner[value] for value in op.operands)
        at_hand = {*self.func.block.args, *held, *self.returned}
        for op in self.forward:
            is_free = not _is_view(op) and at_hand.issuperset(self.owner[value] for value in op.operands)
            if is_free and _can_repeat(self.func, op) and not _is_heavy(op):
                at_hand.update(op.results)
                self.dropped.update(set(op.results) - self.returned)

    def redone(self) -> set[Value]:
        return {value for value, owner in self.owner.items() if owner in self.dropped}


@dataclass(frozen=True)
class RecomputePass(FuncPass):
    """The first `layers` layers run again in backward, `group` at a time.

    In all layers, values that light ops make from other saved values are not saved themselves.
    """

    name = "sw-recompute"
    group: int = 1
    layers: int = 0

    def run(self, func: FuncOp) -> None:
        ops, count = self.unfused_ops(func), len(func.phases()[0])
        if self.group < 1 or self.layers < 0 or any(t.pending for op in ops for t in types_of(op.results)):
            raise IRError(f"{self.name} needs a group of 1 or more, and must run before sw-schedule.")
        chooser, layers = _Chooser(func, ops[:count]), layers_of(ops[:count])[: self.layers]
        starts = range(0, len(layers), self.group)
        chooser.drop_inner_values([[op for ops in layers[i : i + self.group] for op in ops] for i in starts])
        chooser.drop_cheap_values(ops[count + 1 :])
        redone, position = chooser.redone(), {op: index for index, op in enumerate(ops)}
        rewriter = Rewriter(func)
        for index, op in enumerate(ops):
            needed, queue = [], [op] * (index > count)
            while queue:
                for value in redone.intersection(queue.pop().operands):
                    if value in redone:
                        redone.difference_update(producer(value).results)
                        needed.append(producer(value))
                        queue.append(producer(value))
            for step in (*sorted(needed, key=position.__getitem__), op):
                rewriter.copy(step)
        rewriter.finish()
