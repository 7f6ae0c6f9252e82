"""Captures a backward pass as a forward, so that it can have a backward of its own or stop half-way."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from .capture import Capture, CapturedInput, CapturedOutput, Capturer, CaptureTarget, restarting
from .output_graph import edges_behind
from .python.effects import Effects
from .symbolic import Symbols
from .trace import Traced


class Derivative(NamedTuple):
    """A backward pass of a call that makes a graph.

    The outputs in `slots` get gradients, and those in `replaced` have their total gradient replaced, as by a
    hook. A later backward stops at the `watched` outputs, and hands their gradients to the caller's tensors.
    All these are further inputs, in this order, and `differentiable` says which of them are. It returns the
    gradients of the outputs in `of_slots`, and then of the inputs named in `of_inputs`.
    """

    slots: tuple[int, ...]
    replaced: tuple[int, ...]
    watched: tuple[int, ...]
    differentiable: tuple[bool, ...]
    of_slots: tuple[int, ...]
    of_inputs: tuple[str, ...]


@dataclass
class _DerivativeCapture(Capture):
    """The last of a `chain` of derivatives of `call`, each of the one before."""

    call: CaptureTarget
    chain: tuple[Derivative, ...]
    bypassed: frozenset[int]


def chain_of(capture: Capture) -> tuple[Derivative, ...]:
    """The derivatives that lead from a model's call to `capture`."""
    return capture.chain if isinstance(capture, _DerivativeCapture) else ()


def bypassed_by(capture: Capture) -> frozenset[int]:
    """The outputs of the call before a derivative that its own backward passes without a stop."""
    return capture.bypassed if isinstance(capture, _DerivativeCapture) else frozenset()


def gradient_name(order: int, index: int) -> str:
    """The name of a further input of the derivative of this order. The guard gives None for these."""
    return f"<gradient {order}.{index}>"


def _hand_over(leaf: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A hook that makes a gradient that of `leaf`, and lets none of it go on."""
    leaf.grad = gradient
    return None if gradient is None else torch.zeros_like(gradient)


class _DerivativeCapturer(Capturer):
    def __init__(self, target: CaptureTarget, symbols: Symbols, chain: Sequence[Derivative]) -> None:
        super().__init__(target, symbols)
        self._chain = chain
        self.reuse.is_allowed = False
        self.bypassed = frozenset[int]()
        # The watched outputs, by the names of the inputs that take their gradients.
        self._watched: dict[str, torch.Tensor] = {}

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
        slots = zip((*derivative.slots, *derivative.replaced, *derivative.watched), derivative.differentiable)
        given = [
            self._gradient_input(gradient_name(order, index), outputs[slot], flag)
            for index, (slot, flag) in enumerate(slots)
        ]
        leaves = {item.name: leaf for item, leaf in zip(self.inputs, self._leaves)}
        wanted = [outputs[slot] for slot in derivative.of_slots]
        wanted += [self._watched.get(name, leaves[name]) for name in derivative.of_inputs]
        with ExitStack() as stack:
            for slot, total in zip(derivative.replaced, given[len(derivative.slots) :]):
                stack.enter_context(outputs[slot].register_hook(lambda _, total=total: total))
            for context in (self._running(), internals.without_autocast(), torch.enable_grad()):
                stack.enter_context(context)
            roots = [outputs[slot] for slot in derivative.slots]
            found = torch.autograd.grad(
                roots, wanted, given[: len(roots)], create_graph=True, allow_unused=True
            )
            names = [*(None for _ in derivative.of_slots), *derivative.of_inputs]
            found = [leaves[name].grad if name in self._watched else x for name, x in zip(names, found)]
            gradients = [None if gradient is None else gradient.clone() for gradient in found]
        for name in self._watched:
            leaves[name].grad = None
        for index, slot in enumerate(derivative.watched, len(given) - len(derivative.watched)):
            self._watched[gradient_name(order, index)] = outputs[slot]
            # Before the hooks that forward registered, which the first step runs.
            outputs[slot].register_hook(lambda gradient: None)
            internals.set_first_hook(outputs[slot], partial(_hand_over, given[index]))
        passed = edges_behind([gradient for gradient in gradients if gradient is not None])
        reached = {slot for slot, x in enumerate(outputs) if (x.grad_fn, x.output_nr) in passed and x.grad_fn}
        self.bypassed = frozenset(reached.difference(derivative.watched))
        self.target = replace(self.target, outputs="whole")
        return self._only_returning(gradients)


def capture_derivative(
    capture: Capture, derivative: Derivative, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Capture:
    """Trace the call behind `capture` again, and then each derivative in turn, with none of their effects."""
    call = capture.call if isinstance(capture, _DerivativeCapture) else capture.target
    chain, symbols = (*chain_of(capture), derivative), capture.symbols
    history = copy.deepcopy(symbols.history)

    def trace() -> Capture:
        capturer = _DerivativeCapturer(call, Symbols(history, symbols.reach), chain)
        fields = vars(capturer.run(args, kwargs))
        return _DerivativeCapture(**fields, call=call, chain=chain, bypassed=capturer.bypassed)

    return restarting(trace)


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
