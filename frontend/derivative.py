"""Captures a backward pass as a forward, so that it can have a backward of its own or stop half-way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from .capture import Capture, CapturedInput, CapturedOutput, Capturer, CaptureTarget, restarting
from .python.effects import Effects
from .symbolic import History, Symbols


class Derivative(NamedTuple):
    """A backward pass of a call.

    The outputs in `slots` get gradients, and those in `replaced` have their total gradient replaced, as by a
    hook. These are further inputs, in this order, and `differentiable` says which of them are. It returns the
    gradients of the outputs in `of_slots`, and then of the inputs named in `of_inputs`.
    """

    slots: tuple[int, ...]
    replaced: tuple[int, ...]
    differentiable: tuple[bool, ...]
    of_slots: tuple[int, ...]
    of_inputs: tuple[str, ...]
    creates_graph: bool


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
        with self._running(), internals.without_autocast(), torch.set_grad_enabled(derivative.creates_graph):
            gradients = torch.autograd.grad(
                [outputs[slot] for slot in derivative.slots],
                wanted,
                given[: len(derivative.slots)],
                create_graph=derivative.creates_graph,
                allow_unused=True,
            )
            gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        self.target = replace(self.target, outputs="whole")
        return self._only_returning(gradients)


def capture_derivative(
    target: CaptureTarget,
    chain: Sequence[Derivative],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: History,
    reach: str,
) -> Capture:
    """Trace one call of `target` and then each derivative of the one before, with none of their effects."""
    return restarting(lambda: _DerivativeCapturer(target, Symbols(history, reach), chain).run(args, kwargs))


def with_totals(capture: Capture, slots: Sequence[int]) -> Capture:
    """A capture whose backward gives only the whole gradients of these outputs, as further outputs."""
    trace = capture.trace
    totals = [trace.totals[slot] for slot in slots]
    return replace(
        capture,
        trace=replace(trace, outputs=[*trace.outputs, *totals], gradients={}),
        outputs=[*capture.outputs, *(CapturedOutput("state", None, False) for _ in totals)],
    )
