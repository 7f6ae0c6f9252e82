"""Backward passes that a step's own cannot give: with a graph, or up to an output that feeds others.

Each is a program of its own, which repeats forward with the call's tensors and seed. What the capture's own
backward does not hold is traced from the model again. The results are plain, so a parameter's first hook
averages them.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...errors import BackwardError
from ...frontend.capture import Capture
from ...frontend.derivative import Derivative, capture_derivative, gradient_name, with_totals
from ...frontend.python.guards import Match, autocast_state
from ...runtime.step.autograd import Sizes
from ...runtime.step.observers import Gradients
from .compilation import compiling
from .kept_arguments import restored
from .owner import Owner


class Derivatives:
    """Those of one capture, which is itself the `chain` of derivatives of a call of `target`.

    `inputs` are those of its inputs that the step takes, and `compile` makes a `Program`.
    """

    def __init__(
        self, capture: Capture, owner: Owner, inputs: Sequence[int], compile: Callable[..., Any]
    ) -> None:
        self._capture, self._owner, self._compile = capture, owner, compile
        self.target, self.chain = capture.target, list[Derivative]()
        self.names = [capture.inputs[index].name for index in inputs]
        self._autocast = autocast_state() or [(False, None)] * 2
        self._programs: dict[Derivative, list[Any]] = {}
        self._totals: dict[tuple[object, ...], Any] = {}

    def totals(
        self, call: "ProgramCall", incoming: Gradients, of_slots: Sequence[int]
    ) -> list[Tensor | None]:
        """The whole gradients of some outputs, from the backward that is traced already."""
        trace, slots = self._capture.trace, tuple(incoming)
        if not incoming.keys() <= trace.incoming.keys():
            raise BackwardError(f"backward could not be compiled: {self._capture.backward_error}")
        reached = [slot for slot in of_slots if slot in trace.totals]
        program = self._totals.get(key := (slots, *reached))
        if program is None or not program.still_fits_parameters():
            captured = with_totals(self._capture, reached)
            program = self._totals[key] = self._agreed(captured, {tuple(captured.outputs): slots}, key)
        made = program.backward_outputs(slots, call.given, call.sizes, call.seed, incoming)
        totals = {slot: made.get(len(trace.outputs) + index) for index, slot in enumerate(reached)}
        return [*map(totals.get, of_slots)]

    def _agreed(self, captured: Capture, gradient_slots: dict[object, tuple[int, ...]], key: object) -> Any:
        """A new program, once the ranks that it talks to have asked for it too."""
        with torch.no_grad():
            program = self._compile(captured, last_gradient_slots=gradient_slots)
        return program

    def run(self, call: "ProgramCall", derivative: Derivative, gradients: list[Tensor]) -> Any:
        args, kwargs = restored(call.passed)
        with ExitStack() as modes:
            modes.enter_context(torch.enable_grad())
            for kind, (is_on, dtype) in zip(("cpu", "cuda"), self._autocast):
                modes.enter_context(torch.autocast(kind, dtype, enabled=is_on))
            self._require_repeatable(self._capture.guard(args, kwargs), call.sizes)
            program, (tensors, sizes, objects) = self._find(derivative, args, kwargs)
        given = {item.name: tensor for item, tensor in zip(self._capture.inputs, call.given)}
        given |= {gradient_name(len(self.chain), index): x for index, x in enumerate(gradients)}
        tensors = [given.get(item.name, x) for item, x in zip(program.capture.inputs, tensors)]
        return program((tensors, sizes, objects), args, kwargs, call.seed)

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
            "double backward, or a hook that changes an output's gradient, must trace forward again, "
            f"but {cause}.\n  Take the gradient, or register the hook, inside forward."
        )

    def _find(self, derivative: Derivative, args: Any, kwargs: Any) -> tuple[Any, Match]:
        programs = self._programs.setdefault(derivative, [])
        for program in programs:
            if (match := program.guard(args, kwargs)) is not None:
                if program.still_fits_parameters():
                    return program, match
                programs.remove(program)
                break
        symbols, chain = self._capture.symbols, [*self.chain, derivative]
        with compiling():
            history = copy.deepcopy(symbols.history)
            captured = capture_derivative(self.target, chain, args, kwargs, history, symbols.reach)
            program = self._agreed(captured, {}, derivative)
        program.derivatives.target, program.derivatives.chain = self.target, chain
        programs.append(program)
        return program, program.guard(args, kwargs)


class ProgramCall(NamedTuple):
    """A `StepCall`. `given` is what the step got for the capture's inputs, and `passed` the arguments."""

    derivatives: Derivatives
    given: list[Tensor]
    sizes: Sizes
    seed: Tensor | None
    passed: Any
    after_backward: Callable[[dict[int, Tensor]], None] | None

    def gradients(
        self, incoming: Gradients, replaced: Gradients, of_slots: Sequence[int], of_arguments: Sequence[int]
    ) -> list[Tensor | None]:
        if not replaced and not of_arguments and not torch.is_grad_enabled():
            return self.derivatives.totals(self, incoming, of_slots)
        given = [*incoming.values(), *replaced.values()]
        given = [(x.full_tensor() if isinstance(x, DTensor) else x).contiguous() for x in given]
        creates_graph = torch.is_grad_enabled()
        flags = tuple(creates_graph and x.requires_grad for x in given)
        names = tuple(self.derivatives.names[index] for index in of_arguments)
        derivative = Derivative(
            tuple(incoming), tuple(replaced), flags, tuple(of_slots), names, creates_graph
        )
        return self.derivatives.run(self, derivative, given)
