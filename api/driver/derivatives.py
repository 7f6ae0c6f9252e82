"""Backward passes that a step's own cannot give: with a graph, or up to an output that feeds others.

Each is a program of its own, which repeats forward with the call's tensors and seed. What the capture's own
backward does not hold is traced from the model again. The results are plain, so a parameter's first hook
averages them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...errors import BackwardError
from ...frontend.capture import Capture
from ...frontend.derivative import (
    Derivative,
    bypassed_by,
    capture_derivative,
    chain_of,
    gradient_name,
    with_given_totals,
    with_totals,
)
from ...frontend.python.guards import Match, autocast_state
from ...runtime.step.autograd import Executable, Sizes
from ...runtime.step.observers import Gradients, Upstream
from ..ranks.facts import digest
from .compilation import compiling
from .kept_arguments import restored
from .overwritten import Overwritten
from .owner import Owner


class Derivatives:
    """Those of one capture, which may itself be a derivative of a call.

    `inputs` are those of its inputs that the step takes, and `compile` makes a `Program`.
    """

    def __init__(
        self, capture: Capture, owner: Owner, inputs: Sequence[int], compile: Callable[..., Any]
    ) -> None:
        self._capture, self._owner, self._inputs, self._compile = capture, owner, inputs, compile
        self.names = [capture.inputs[index].name for index in inputs]
        self.bypassed = bypassed_by(capture)
        self._autocast = autocast_state() or [(False, None)] * 2
        self._programs: dict[Derivative, list[Any]] = {}
        self._edited: dict[tuple[object, ...], Any] = {}
        self._upstream: dict[int, Upstream] = {}

    def upstream(self, slot: int) -> Upstream:
        if slot not in self._upstream:
            trace = self._capture.trace
            absent = trace.absent_without([slot])
            reached = {index for index, gradient in trace.gradients.items() if gradient not in absent}
            self._upstream[slot] = Upstream(
                [place for place, index in enumerate(self._inputs) if index in reached],
                {other for other, total in trace.totals.items() if total not in absent},
            )
        return self._upstream[slot]

    def edited(self, slots: tuple[int, ...], replaced: Collection[int], totals: Sequence[int] = ()) -> Any:
        """A program from the backward that is traced already, in which hooks have `replaced` some totals.

        With `totals` it gives the whole gradients of those outputs, and none for the inputs.
        """
        if replaced and self._capture.backward_effects is not None:
            raise BackwardError(
                "a hook changes the gradient of an output that feeds others, but backward also has hooks "
                "with effects.\n  Register the hook inside forward."
            )
        program = self._edited.get(key := (slots, tuple(replaced), tuple(totals)))
        if program is None or not program.still_fits_parameters():
            captured = with_given_totals(self._capture, [*replaced]) if replaced else self._capture
            captured = with_totals(captured, totals) if totals else captured
            program = self._edited[key] = self._agreed(captured, {tuple(captured.outputs): slots}, key)
        return program

    def totals(
        self, call: "ProgramCall", incoming: Gradients, replaced: Gradients, of_slots: Sequence[int]
    ) -> list[Tensor | None]:
        """The whole gradients of some outputs."""
        trace, incoming = self._capture.trace, {**incoming, **replaced}
        slots, reached = tuple(sorted(incoming)), [slot for slot in of_slots if slot in trace.totals]
        program = self.edited(slots, replaced, reached)
        made = program.backward_outputs(slots, call.given, call.sizes, call.seed, incoming) if reached else {}
        totals = {slot: made.get(len(trace.outputs) + index) for index, slot in enumerate(reached)}
        return [*map(totals.get, of_slots)]

    def _agreed(self, captured: Capture, gradient_slots: dict[object, tuple[int, ...]], key: object) -> Any:
        """A new program, once the ranks that it talks to have asked for it too."""
        with torch.no_grad():
            program = self._compile(captured, last_gradient_slots=gradient_slots)
        if (rt := self._owner.communicator()).store is not None and program.traffic:
            change = "it takes a second derivative, or the gradient of an output"
            rt.store.await_agreement(digest(key), rt.ranks_beside(()), change)
        return program

    def run(self, call: "ProgramCall", derivative: Derivative, gradients: list[Tensor]) -> Any:
        args, kwargs = restored(call.passed)
        with ExitStack() as modes:
            if call.overwritten is not None:
                modes.enter_context(call.overwritten.undone((args, kwargs)))
            modes.enter_context(torch.enable_grad())
            for kind, (is_on, dtype) in zip(("cpu", "cuda"), self._autocast):
                modes.enter_context(torch.autocast(kind, dtype, enabled=is_on))
            self._require_repeatable(self._capture.guard(args, kwargs), call.sizes)
            program, (tensors, sizes, objects) = self._find(derivative, args, kwargs)
        given = {item.name: tensor for item, tensor in zip(self._capture.inputs, call.given)}
        given |= {gradient_name(len(chain_of(self._capture)), index): x for index, x in enumerate(gradients)}
        tensors = [given.get(item.name, x) for item, x in zip(program.capture.inputs, tensors)]
        return program((tensors, sizes, objects), args, kwargs, call)

    def _require_repeatable(self, match: Match | None, sizes: Sizes) -> None:
        parameters = [item.example for item in self._capture.inputs if item.role == "param"]
        if match is None or match[1] != sizes:
            cause = "an argument or an attribute that it reads has changed since"
        elif self._capture.backward_effects is not None:
            cause = "its backward has hooks with effects"
        elif self._owner.settings.info.local_axes and not all(isinstance(p, DTensor) for p in parameters):
            cause = "it uses a parameter that is not sharded"
        else:
            return
        raise BackwardError(
            f"double backward must trace forward again, but {cause}.\n  Take the gradient inside forward."
        )

    def _find(self, derivative: Derivative, args: Any, kwargs: Any) -> tuple[Any, Match]:
        programs = self._programs.setdefault(derivative, [])
        for program in programs:
            if (match := program.guard(args, kwargs)) is not None:
                if program.still_fits_parameters():
                    return program, match
                programs.remove(program)
                break
        with compiling():
            program = self._agreed(
                capture_derivative(self._capture, derivative, args, kwargs), {}, derivative
            )
        programs.append(program)
        return program, program.guard(args, kwargs)


class ProgramCall(NamedTuple):
    """A `StepCall`. `given` is what the step got for the capture's inputs, and `passed` the arguments."""

    derivatives: Derivatives
    given: list[Tensor]
    sizes: Sizes
    seed: Tensor | None
    passed: Any
    overwritten: Overwritten | None
    after_backward: Callable[[dict[int, Tensor]], None] | None

    def upstream(self, slot: int) -> Upstream:
        return self.derivatives.upstream(slot)

    def step_with(self, slots: tuple[int, ...], replaced: Collection[int]) -> Executable:
        return self.derivatives.edited(slots, replaced).executable(slots)

    @property
    def bypassed(self) -> Collection[int]:
        return self.derivatives.bypassed

    def totals(self, incoming: Gradients, replaced: Gradients, slots: Sequence[int]) -> list[Tensor | None]:
        return self.derivatives.totals(self, incoming, replaced, slots)

    def derivative(
        self,
        incoming: Gradients,
        replaced: Gradients,
        watched: Mapping[int, Tensor],
        of_slots: Sequence[int],
        of_arguments: Sequence[int],
    ) -> list[Tensor | None]:
        given = [*incoming.values(), *replaced.values(), *watched.values()]
        given = [(x.full_tensor() if isinstance(x, DTensor) else x).contiguous() for x in given]
        flags = tuple(x.requires_grad for x in given)
        names = tuple(self.derivatives.names[index] for index in of_arguments)
        derivative = Derivative((*incoming,), (*replaced,), (*watched,), flags, (*of_slots,), names)
        return self.derivatives.run(self, derivative, given)
