"""Captures a backward pass as a forward, so that it can have a backward of its own or stop half-way."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from .capture import Capture, CapturedInput, CapturedOutput, Capturer, CaptureTarget
from .python.effects import Effects
from .symbolic import Symbols
from .trace import Traced


class Derivative(NamedTuple):
    """A backward pass of a call that makes a graph.

    The outputs in `slots` get gradients, and those in `replaced` have their total gradient replaced, as by a
    hook. These are further inputs, in this order, and `differentiable` says which of them are. It returns the
    gradients of the outputs in `of_slots`, and then of the inputs named in `of_inputs`.
    """

    slots: tuple[int, ...]
    replaced: tuple[int, ...]
    differentiable: tuple[bool, ...]
    of_slots: tuple[int, ...]
    of_inputs: tuple[str, ...]


@dataclass
class _DerivativeCapture(Capture):
    """The last of a `chain` of derivatives of `call`, each of the one before."""

    call: CaptureTarget
    chain: tuple[Derivative, ...]


def chain_of(capture: Capture) -> tuple[Derivative, ...]:
    """The derivatives that lead from a model's call to `capture`."""
    return capture.chain if isinstance(capture, _DerivativeCapture) else ()


def gradient_name(order: int, index: int) -> str:
    """The name of a further input of the derivative of this order. The guard gives None for these."""
    return f"<gradient {order}.{index}>"


class _DerivativeCapturer(Capturer):
    def __init__(self, target: CaptureTarget, symbols: Symbols, chain: Sequence[Derivative]) -> None:
        super().__init__(target, symbols)
        self._chain = chain

    def _gradient_input(self, name: str, like: torch.Tensor, is_differentiable: bool) -> torch.Tensor:
        example = torch.empty(0, dtype=like.dtype, device=like.device, requires_grad=is_differentiable)
        item = CapturedInput(name, "input", example)
        return self._add_input(item, "None", list(like.shape), internals.dense_strides(like.shape))

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effects:
        effects = super()._forward(args, kwargs)
        for order, derivative in enumerate(self._chain):
            effects = self._differentiate(order, derivative)
        return effects

    def _differentiate(self, order: int, derivative: Derivative) -> Effects:
        outputs = [slot.tensor for slot in self._slots]
        slots = zip((*derivative.slots, *derivative.replaced), derivative.differentiable)
        given = [
            self._gradient_input(gradient_name(order, index), outputs[slot], flag)
            for index, (slot, flag) in enumerate(slots)
        ]
        for slot, gradient in zip(derivative.replaced, given[len(derivative.slots) :]):
            outputs[slot].register_hook(lambda _, gradient=gradient: gradient)
        leaves = {item.name: leaf for item, leaf in zip(self.inputs, self._leaves)}
        wanted = [outputs[slot] for slot in derivative.of_slots] + [leaves[x] for x in derivative.of_inputs]
        with self._running(), internals.without_autocast(), torch.enable_grad():
            gradients = torch.autograd.grad(
                [outputs[slot] for slot in derivative.slots],
                wanted,
                given[: len(derivative.slots)],
                create_graph=True,
                allow_unused=True,
            )
            gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        self.target = replace(self.target, outputs="whole")
        return self._only_returning(gradients)


def capture_derivative(
    capture: Capture, derivative: Derivative, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Capture:
    """Trace the call behind `capture` again, and then each derivative in turn, with none of their effects."""
    call = capture.call if isinstance(capture, _DerivativeCapture) else capture.target
    chain, symbols = (*chain_of(capture), derivative), capture.symbols
    capturer = _DerivativeCapturer(call, Symbols(copy.deepcopy(symbols.history), symbols.reach), chain)
    return _DerivativeCapture(**vars(capturer.run(args, kwargs)), call=call, chain=chain)


def with_totals(capture: Capture, slots: Sequence[int]) -> Capture:
    """A capture whose backward gives only the whole gradients of these outputs, as further outputs."""
    trace = capture.trace
    totals = [trace.totals[slot] for slot in slots]
    return replace(
        capture,
        trace=replace(trace, outputs=[*trace.outputs, *totals], gradients={}),
        outputs=[*capture.outputs, *(CapturedOutput("state", None, False) for _ in totals)],
    )


def with_given_totals(capture: Capture, slots: Sequence[int]) -> Capture:
    """A capture whose backward takes the gradients of these outputs for their whole ones, as from a hook."""
    trace = capture.trace
    given = {slot: trace.totals[slot].again() for slot in slots}
    new = {old[slot]: given[slot] for slot in slots for old in (trace.incoming, trace.totals)}

    def renamed(argument: Any) -> Any:
        if isinstance(argument, list | tuple) and any(isinstance(item, Traced) for item in argument):
            return type(argument)(map(renamed, argument))
        return new.get(argument, argument) if isinstance(argument, Traced) else argument

    backward = []
    for call in trace.backward:
        # A value knows its call, so each is made anew. What led to a replaced total is left unused.
        results = [result and result.again() for result in call.results]
        arguments, mutates = [*map(renamed, call.arguments)], [*map(renamed, call.mutates)]
        backward.append(replace(call, arguments=arguments, results=results, mutates=mutates))
        for old, result in zip(filter(None, call.results), filter(None, results)):
            new.setdefault(old, result)
    trace = replace(
        trace,
        backward=backward,
        incoming=trace.incoming | given,
        gradients={index: renamed(value) for index, value in trace.gradients.items()},
        totals={slot: renamed(value) for slot, value in trace.totals.items()},
    )
    return replace(capture, trace=trace)
