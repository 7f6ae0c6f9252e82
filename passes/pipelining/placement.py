"""Which stage runs each op. Any answer would be right, since what a stage lacks is sent to it.

Forward is cut by position. An op of backward goes where the values of forward that it reads are.
"""

import bisect
from collections import defaultdict
from typing import cast

from xdsl.ir import BlockArgument

from ...dialects.analysis.purposes import gradient_tail
from ...dialects.attributes import Origin
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, collective_of, type_of
from ...dialects.primitives import BindSize, Check, Grad, Output
from ...dialects.program_info import Pipelining
from ...sharding.mesh import MICROBATCH
from ...sharding.placement import WHOLE
from .flow import ForwardFlow, is_free_view

# In place of a stage: the op runs on all ranks.
EVERYWHERE = -1


def is_join(op: Op) -> bool:
    collective = collective_of(op)
    return collective is not None and collective.axes == (MICROBATCH,)


def leads_to_join(op: Op) -> bool:
    """Whether it joins micro-batches or casts for that. Then one message can stand for one of each."""
    user = op.results[0].get_user_of_unique_use() if op.primitive.is_cast else None
    return is_join(op) or (isinstance(user, Op) and is_join(user))


class ForwardStages:
    """`fixed` has the stage of each op of forward that has one. The others run wherever they are needed."""

    def __init__(self, func: FuncOp, flow: ForwardFlow | None = None) -> None:
        stages = cast(Pipelining, func.info.pipelining).stages
        self.func, self.ranks = func, [stage.rank for stage in stages]
        self.flow = flow or ForwardFlow(func, [value for value, a in func.arguments if a.home is not None])
        cuts = {
            func.info.arguments[cast(BlockArgument, x).index].name: at for x, at in self.flow.cuts.items()
        }
        starts = [(cuts[stage.first], number) for number, stage in enumerate(stages) if stage.first in cuts]
        self._starts = [(0, 0), *sorted(starts)]
        self.fixed: dict[Op, int] = {}
        self._homes: dict[Value, int] = {}
        for value, argument in func.arguments:
            if argument.home is not None:
                self._homes[value] = self.on_rank(argument.home, self._at(self.flow.first_uses.get(value, 0)))
        for position, op in enumerate(self.flow.ops):
            if (stage := self._stage(op, position)) is not None:
                self.fixed[op] = stage

    def _at(self, position: int) -> int:
        return self._starts[bisect.bisect(self._starts, position, key=lambda start: start[0]) - 1][1]

    def on_rank(self, rank: int | None, preferred: int | None) -> int:
        """A stage on `rank`, or `EVERYWHERE` for none."""
        if rank is None:
            return EVERYWHERE
        return (
            preferred if preferred is not None and self.ranks[preferred] == rank else self.ranks.index(rank)
        )

    def of_value(self, value: Value) -> int | None:
        """The stage that makes or holds a value, unless any could."""
        value = self.flow.bases.get(value, value)
        stage = self._homes.get(value, self.fixed.get(cast(Op, value.owner)))
        return None if stage == EVERYWHERE else stage

    def _stage(self, op: Op, position: int) -> int | None:
        latest = max(
            (stage for value in op.operands if (stage := self.of_value(value)) is not None), default=None
        )
        if isinstance(op.primitive, Output):
            return self.on_rank(op.primitive.home, latest)
        if isinstance(op.primitive, BindSize | Check) or (latest is None and op.primitive.has_effect):
            return EVERYWHERE
        if latest is None or is_free_view(op):
            return None
        is_of_weights = any(value in self.flow.weights for value in op.results)
        return (
            latest if is_of_weights or op in self.flow.trailing or leads_to_join(op) else self._at(position)
        )

    def crossing(self) -> set[Value]:
        """The values that another stage's forward reads."""
        pairs = ((value, stage) for op, stage in self.fixed.items() for value in op.operands)
        return {value for value, stage in pairs if self.of_value(value) not in (None, stage, EVERYWHERE)}


def _is_whole_batch(op: Op) -> bool:
    return all(type_of(value).placement(MICROBATCH) == WHOLE for value in op.operands)


class OpStages(ForwardStages):
    """The same for all ops. `tails` are the ops that deliver gradients, each with whether it is the first."""

    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        _, marker, backward = func.phases()
        self.tails: dict[Op, bool] = {}
        self._gradients = set(marker.results if marker else ())
        # The stages that have a value of forward, or could make one of backward from those.
        self._at_hand: dict[Value, set[int]] = defaultdict(set)
        self._by_origin: dict[Origin, set[int]] = defaultdict(set)
        self._readers: dict[Value, set[int]] = defaultdict(set)
        for op, stage in self.fixed.items():
            if stage != EVERYWHERE:
                self._by_origin[op.origin].add(stage)
                for value in (*op.operands, *op.results):
                    if (own := self.of_value(value)) is not None:
                        self._at_hand[self.flow.bases.get(value, value)].update((own, stage))
                    else:
                        self._readers[self.flow.bases.get(value, value)].add(stage)
        for value, stage in self._homes.items():
            self._at_hand[value].add(stage)
        ops = cast(list[Op], backward)
        self._add_tails(ops)
        for op in ops:
            self._add_backward(op)

    def _add_tails(self, backward: list[Op]) -> None:
        arguments, within = {a.name: value for value, a in self.func.arguments}, set(backward)
        for sink in backward:
            if isinstance(sink.primitive, Grad):
                tail = gradient_tail(sink)
                start = max(
                    (i + 1 for i, op in enumerate(tail) if op not in within or not _is_whole_batch(op)),
                    default=0,
                )
                self.tails.update({op: op is tail[start] for op in tail[start:]})
                self.fixed.update(
                    dict.fromkeys(tail[start:], self._homes.get(arguments[sink.primitive.of], EVERYWHERE))
                )

    def _add_backward(self, op: Op) -> None:
        operands = [self.flow.bases.get(value, value) for value in op.operands]
        if is_gradient := not self._gradients.isdisjoint(operands):
            self._gradients.update(op.results)
        if op in self.tails or is_free_view(op):
            return
        places = [self._at_hand[x] for x in operands if x not in self._gradients and x in self._at_hand]
        before = [stage for x in operands if x in self._gradients and (stage := self.of_value(x)) is not None]
        at_hand = (set[int].intersection(*places) or set[int]().union(*places)) if places else set[int]()
        if isinstance(op.primitive, Output | Check) or (op.primitive.has_effect and not (at_hand or before)):
            self.fixed[op] = self.on_rank(getattr(op.primitive, "home", None), None)
        elif before and leads_to_join(op):
            self.fixed[op] = before[0]
        elif (is_gradient and (at_hand or before)) or op.primitive.has_effect:
            limit, same_line = min(before, default=len(self.ranks)), self._by_origin.get(op.origin, set())
            readers = same_line & set[int]().union(*(self._readers.get(x, ()) for x in operands))
            choices = (at_hand & same_line, at_hand) if at_hand else (readers, same_line, {limit})
            earlier = (max((stage for stage in stages if stage <= limit), default=None) for stages in choices)
            self.fixed[op] = next((stage for stage in earlier if stage is not None), min(at_hand, default=0))
        elif at_hand:
            self._at_hand.update(dict.fromkeys(op.results, at_hand))
