"""A recording of ATen calls, free of mutation."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..dialects.attributes import Origin

aten: Any = torch.ops.aten

# What torch's generator is seeded with during a capture, on every rank.
CAPTURE_SEED = 0x5EED5EED5EED


@dataclass(eq=False)
class Traced:
    """A tensor's value at one moment, with the metadata that it had in eager."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    call: "AtenCall | None" = field(default=None, repr=False)

    @staticmethod
    def like(tensor: torch.Tensor) -> "Traced":
        return Traced(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device)

    def again(self) -> "Traced":
        return replace(self, call=None)


@dataclass(eq=False)
class AtenCall:
    """One recorded call of an op. `arguments` follow the op's schema, defaults included.

    `results` are its flattened returns, with None for what is no tensor, and then the new values of
    the operands in `mutates`. `stream` tells one random op's numbers from another's. If the program
    seeded the generator itself, the op `is_seeded`: its stream alone decides what it draws.
    It `binds` run-time symbols, each to a result's size: as the name, the result and the dimension.
    """

    op: Any
    arguments: list[Any]
    results: list[Traced | None]
    origin: Origin
    mutates: list[Traced] = field(default_factory=list)
    stream: int | None = None
    is_seeded: bool = False
    binds: list[tuple[str, int, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        for result in filter(None, self.results):
            result.call = self

    def operands(self) -> list[Traced]:
        found = []
        for argument in self.arguments:
            if type(argument) is Traced:
                found.append(argument)
            elif isinstance(argument, (list, tuple)):
                found += [item for item in argument if type(item) is Traced]
        return found


def certain_outcome(test: Traced) -> bool | None:
    """The value of `torch.rand([]) < 0`, with which models skip a layer at a chance that is set to zero."""
    outcomes = {aten.lt.Scalar: False, aten.ge.Scalar: True}
    if test.call is None or test.call.op not in outcomes:
        return None
    drawn, chance = test.call.arguments
    is_uniform = drawn.call is not None and drawn.call.op is aten.rand.default
    return outcomes[test.call.op] if is_uniform and type(chance) in (int, float) and chance <= 0 else None


# Calls that are not ATen's. Their arguments are `(base, new value, the call that took the view, index)`
# and `(value, gradient that it needs to have arrived)`.
WRITE_VIEW = "write_view"
AFTER = "after"
# These have no results. Their arguments are `(integer, the name of the symbol that gets its value)`
# and `(flag that must be true, the name of the check)`.
BIND_SIZE = "bind_size"
CHECK = "check"


@dataclass
class Trace:
    """Forward, and a backward for the case that every differentiable output gets a gradient."""

    inputs: list[Traced] = field(default_factory=list)
    forward: list[AtenCall] = field(default_factory=list)
    backward: list[AtenCall] = field(default_factory=list)
    outputs: list[Traced] = field(default_factory=list)
    # How many of the outputs forward makes. The others are effects of backward.
    forward_outputs: int = 0
    incoming: dict[int, Traced] = field(default_factory=dict)
    gradients: dict[int, Traced] = field(default_factory=dict)
    # By slot, the whole gradient of each output that feeds another.
    totals: dict[int, Traced] = field(default_factory=dict)

    def absent_without(self, slots: Collection[int]) -> set[Traced]:
        """What autograd would never compute if only the outputs in `slots` got gradients."""
        absent = {gradient for slot, gradient in self.incoming.items() if slot not in slots}
        present = {gradient for slot, gradient in self.incoming.items() if slot in slots}
        for call in self.backward if absent else ():
            operands = list(call.operands())
            if not present.isdisjoint(operands):
                present.update(filter(None, call.results))
            elif not absent.isdisjoint(operands):
                absent.update(filter(None, call.results))
        return absent

    def inputs_behind(self, values: Collection[Traced]) -> set[int]:
        """The indices of the inputs from which `values` are computed."""
        needed = set(values)
        for call in reversed([*self.forward, *self.backward]):
            if not needed.isdisjoint(call.results):
                needed.update(call.operands())
        return {index for index, value in enumerate(self.inputs) if value in needed}

    def cloned_inputs(self) -> set[int]:
        """The indices of the inputs of which forward calls `clone()`, on all or on a view."""
        index, cloned = {value: position for position, value in enumerate(self.inputs)}, set()
        for call in self.forward:
            if call.op is aten.clone.default and call.arguments[1] is not torch.contiguous_format:
                value = call.arguments[0]
                while value.call is not None and getattr(value.call.op, "is_view", False):
                    value = value.call.arguments[0]
                cloned.add(value)
        return {index[value] for value in cloned if value in index}


def late_origin(trace: Trace) -> Origin:
    """The first line at which a size gets its value at run time."""
    return next((call.origin for call in trace.forward if call.binds or call.op is BIND_SIZE), Origin())
