"""How values flow through forward, as far as that decides where it can be cut into stages."""

import itertools
from collections.abc import Collection
from functools import cached_property

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives import Output
from ...sharding.sizes import symbols_of

# A value whose size is found while the step runs cannot be awaited, so it counts as this many bytes.
_UNSENDABLE = 1 << 80


def is_free_view(op: Op) -> bool:
    """Whether it is a view that has all of its operand, so that any stage which has that can make it."""
    primitive = op.primitive
    is_whole = primitive.keeps_elements or primitive.declared is not None
    return primitive.is_view and is_whole and not primitive.relays


def staged_arguments(func: FuncOp, axis: str = "") -> list[Value]:
    """The arguments that get a stage. Scalars stay on all ranks, as do parameters that are pinned there."""
    return [
        value
        for value, a in func.arguments
        if a.home is not None or (a.role == "param" and type_of(value).rank and not a.pin(axis))
    ]


class ForwardFlow:
    """Sorts forward's values by what they depend on: the arguments that are `staged`, and the inputs.

    `weights` come from the first alone, and `activations` from both. Any stage can make the others.
    """

    def __init__(self, func: FuncOp, staged: Collection[Value]) -> None:
        self.func, self.ops = func, func.forward_ops()
        from_inputs = {value for value, argument in func.arguments if argument.role == "input"}
        self.weights = {value: frozenset([value]) for value in staged if value not in from_inputs}
        self.activations = from_inputs.intersection(staged)
        # The position at which each staged parameter first meets an activation or an input, in that order.
        self.first_uses: dict[Value, int] = {}
        for position, op in enumerate(self.ops):
            owners = frozenset[Value]().union(*(self.weights.get(value, ()) for value in op.operands))
            if from_inputs.isdisjoint(op.operands):
                self.weights.update(dict.fromkeys(op.results if owners else (), owners))
                continue
            from_inputs.update(op.results)
            if owners or not self.activations.isdisjoint(op.operands):
                self.activations.update(op.results)
            for owner in sorted(owners.difference(self.first_uses), key=lambda value: value.index):  # pyright: ignore
                self.first_uses[owner] = position

    @cached_property
    def trailing(self) -> set[Op]:
        """The outputs, and the ops that only bring a value into their form. They stay where it was made."""
        found: set[Op] = set()
        forward = set(self.ops)
        for op in reversed(self.ops):
            users = [use.operation for value in op.results for use in value.uses if use.operation in forward]
            is_passed_on = (op.primitive.relays or op.primitive.is_view) and len(op.operands) == 1
            if isinstance(op.primitive, Output) or (is_passed_on and users and found.issuperset(users)):
                found.add(op)
        return found

    @cached_property
    def bases(self) -> dict[Value, Value]:
        """For each result of a free view, the value that it shows."""
        bases: dict[Value, Value] = {}
        for op in filter(is_free_view, self.func.ops()):
            bases[op.results[0]] = bases.get(op.operands[0], op.operands[0])
        return bases

    @cached_property
    def crossing(self) -> list[int]:
        """For each position, the bytes of the activations that a cut just before it would send."""
        made, last = dict[Value, int](), dict[Value, int]()
        for position, op in enumerate(self.ops):
            if not is_free_view(op) and op not in self.trailing:
                made.update(dict.fromkeys(self.activations.intersection(op.results), position))
                last.update({self.bases.get(value, value): position for value in op.operands})
        late = {name for op in self.ops for name in op.primitive.bound_symbols}
        changes = [0] * (len(self.ops) + 1)
        for value in made.keys() & last.keys():
            tensor = type_of(value)
            is_late = late and not late.isdisjoint(symbols_of(tensor.numel))
            count = _UNSENDABLE if is_late else self.func.info.costs.local_bytes(tensor)
            changes[made[value] + 1] += count
            changes[last[value] + 1] -= count
        return list(itertools.accumulate(changes))

    @cached_property
    def cuts(self) -> dict[Value, int]:
        """For each parameter, the position at which a stage that begins with it sends the least."""
        cuts, before = {}, -1
        for position, group in itertools.groupby(self.first_uses.items(), lambda item: item[1]):
            best = min(range(before + 1, position + 1), key=self.crossing.__getitem__)
            cuts.update({parameter: best for parameter, _ in group})
            before = position
        return cuts

    def can_cut(self, position: int) -> bool:
        return self.crossing[position] < _UNSENDABLE
