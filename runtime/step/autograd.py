"""A compiled step as one node of torch's autograd graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import BackwardError
from ..comm.communicator import Communicator
from ..tensors.dtensors import whole_of
from ..tensors.requests import fate_at
from .accumulation import prepare_backward, spare_hooks, watch_held
from .meetings import RanksApart
from .observers import StepCall, gradients_of, observe, wanted_arguments
from .phase import Phase

Sizes: TypeAlias = tuple[int, ...]


@dataclass
class Executable:
    """Generated functions, and how their local tensors relate to the caller's.

    Backward takes the gradients of the outputs in `slots`. `variant` gives the executable for
    another choice, which has the same arguments and outputs. `apart` gives the one that gathers experts, for
    ranks on different paths.
    """

    forward: Phase
    backward: Phase | None
    rt: Communicator
    names: Sequence[str]
    slots: tuple[int, ...]
    variant: Callable[[tuple[int, ...]], "Executable"]
    apart: Callable[[], "Executable"]
    # The arguments that are DTensors, or that lie on another device.
    distributed: Sequence[int]
    elsewhere: Sequence[int]
    # By slot or by argument: what turns a local tensor into the caller's, and a caller's gradient back.
    wrap_output: dict[int, Callable[[Tensor, Sizes], Tensor]]
    unwrap_incoming: dict[int, Callable[[Tensor, Sizes], Tensor]]
    wrap_gradient: dict[int, Callable[[Tensor, Sizes], Tensor]]
    constant_slots: Sequence[int]
    backward_slots: Sequence[int]
    gradients: Sequence[int]
    overwritten: Sequence[int] | None
    saved_arguments: Sequence[int]
    saved_slots: Sequence[int]
    # The arguments that must be as they were if forward runs again for this backward.
    needed_arguments: Sequence[int]
    # See `OutputGraph`. `is_last` says whether this backward leaves no other possible.
    feeding: Sequence[int]
    conflicts: Mapping[int, frozenset[int]]
    is_last: bool

    def run(self, tensors: Sequence[Tensor], sizes: Sizes) -> tuple["Executable", list[Tensor], list[Tensor]]:
        """Run forward outside autograd. Return what has run, the outputs, and what its backward needs."""
        try:
            return self, *self._forward(tensors, sizes)
        except RanksApart:
            pass
        return self.apart().run(tensors, sizes)

    def run_backward(
        self,
        sizes: Sizes,
        saved: list[Tensor],
        grads: list[Tensor],
        again: Callable[[], Sequence[Tensor]],
        fates: Any,
    ) -> tuple[list[Tensor], list[Any]]:
        """The outputs and gradients of backward. `again` gives the arguments, if forward must be repeated."""
        assert self.backward is not None
        try:
            if not internals.any_autocast_enabled():
                return self.backward(self.rt, sizes, saved, grads, fates=fates)
            with internals.without_autocast():
                return self.backward(self.rt, sizes, saved, grads, fates=fates)
        except RanksApart:
            saved.clear()
        step, _, saved = self.apart().run(again(), sizes)
        outputs, made = step.run_backward(sizes, saved, grads, again, fates)
        by_index = dict(zip(step.gradients, made))
        by_slot = dict(zip(step.backward_slots, outputs))
        return [by_slot[slot] for slot in self.backward_slots], [by_index[index] for index in self.gradients]

    def _forward(self, tensors: Sequence[Tensor], sizes: Sizes) -> tuple[list[Tensor], list[Tensor]]:
        if self.distributed or self.elsewhere:
            tensors = list(tensors)
            for index in self.distributed:
                tensors[index] = internals.local_of(tensors[index])  # pyright: ignore[reportArgumentType]
            for index in self.elsewhere:
                tensors[index] = tensors[index].to(self.rt.device)
        if internals.any_autocast_enabled():
            # The casts are in the graph already.
            with internals.without_autocast():
                outputs, saved = self.forward(self.rt, sizes, tensors)
        else:
            outputs, saved = self.forward(self.rt, sizes, tensors)
        # Detached, they are no views in autograd's eyes, and so the caller may write to them.
        outputs = [*map(Tensor.detach, outputs)]
        for slot, wrap in self.wrap_output.items():
            outputs[slot] = wrap(outputs[slot], sizes)
        return outputs, saved

    def unwrapped(self, slots: Sequence[int], incoming: Any, sizes: Sizes) -> list[Tensor]:
        """The caller's gradients for the outputs in `slots`, as the local tensors that backward takes."""
        grads = [incoming[slot] for slot in slots]
        for index, slot in enumerate(slots):
            if slot in self.unwrap_incoming:
                grads[index] = self.unwrap_incoming[slot](grads[index], sizes)
            elif type(grads[index]) is not Tensor:
                # As from a loss that was added into a weight penalty.
                grads[index] = whole_of(grads[index])
        return grads


def _require_unchanged(ctx: Any, indices: Sequence[int], arguments: Sequence[Tensor] | None = None) -> None:
    now = internals.versions(ctx.arguments if arguments is None else arguments)
    for index in indices if now != ctx.versions else ():
        if now[index] != ctx.versions[index]:
            raise BackwardError(
                f"{ctx.step.names[index]!r} was modified by an inplace operation after forward, and backward "
                "needs it as it was.\n  Change it after backward, or change a clone."
            )


def _unchanged(ctx: Any, arguments: Sequence[Tensor], step: Executable) -> Sequence[Tensor]:
    _require_unchanged(ctx, step.needed_arguments, arguments)
    return arguments


class _StepFunction(torch.autograd.Function):
    """The autograd node of an `Executable`."""

    @staticmethod
    def forward(
        ctx: Any, step: Executable, sizes: Sizes, call: StepCall, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        step, outputs, saved = step.run(tensors, sizes)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if step.constant_slots:
            ctx.mark_non_differentiable(*[outputs[slot] for slot in step.constant_slots])
        ctx.step, ctx.sizes, ctx.step_call, ctx.arguments = step, sizes, call, tensors
        ctx.versions, ctx.spent, ctx.observers = internals.versions(tensors), (), None
        ctx.shown = None
        if step.saved_slots:
            ctx.shown = shown = [outputs[slot].detach() for slot in step.saved_slots]
            ctx.shown_versions = internals.versions(shown)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        for gradient in incoming:
            if gradient is not None and internals.is_batched(gradient):
                return tuple(internals.for_each_in_batch(partial(_backward, ctx), incoming))
        return _backward(ctx, incoming, False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise BackwardError(
            "forward-mode differentiation of a compiled module is not supported.\n  Use backward()."
        )


def _backward(ctx: Any, incoming: Sequence[Any], is_repeated: bool) -> tuple[Any, ...]:
    if len(incoming) == 1:
        slots = () if incoming[0] is None else (0,)
    else:
        slots = tuple([slot for slot, gradient in enumerate(incoming) if gradient is not None])
    if ctx.arguments is None or (ctx.spent and not ctx.spent.isdisjoint(slots)):
        raise BackwardError(
            "cannot backward through the graph a second time: its saved tensors are freed.\n"
            "  Pass retain_graph=True to the first backward."
        )
    gradients: list[Any] = [None] * (3 + len(ctx.arguments))
    if not slots:
        return tuple(gradients)
    given = ctx.arguments
    call, keeps_graph = ctx.step_call, is_repeated or internals.backward_keeps_graph()
    replaced: dict[int, Tensor] = {}
    if ctx.observers or torch.is_grad_enabled():
        _require_unchanged(ctx, range(len(ctx.arguments)))
        by_slot, wanted = {slot: incoming[slot] for slot in slots}, wanted_arguments(ctx)
        replaced = observe(ctx, call, by_slot, wanted)
        if not wanted:
            return tuple(gradients)
        if torch.is_grad_enabled():
            for index, gradient in zip(wanted, gradients_of(ctx, by_slot, replaced, (), wanted)):
                gradients[3 + index] = gradient
            if not keeps_graph:
                internals.release_saved_tensors(ctx)
                _spend(ctx, slots)
            spare_hooks(given, gradients[3:])
            return tuple(gradients)
        incoming = [replaced.get(slot, gradient) for slot, gradient in enumerate(incoming)]
        slots = tuple(sorted({*slots, *replaced}))
    arguments = ctx.arguments if ctx.step.rt.watches or not ctx.step.rt.syncing else None
    step, saved = _saved_for(ctx, slots, replaced, keeps_graph)
    if arguments is not None:
        prepare_backward(step.rt, step.names, arguments, [node for node, _ in ctx.next_functions])
    grads, sizes = step.unwrapped(slots, incoming, ctx.sizes), ctx.sizes
    fates = step.rt.everyone and partial(_fates, step, ctx)
    try:
        outputs, made = step.run_backward(sizes, saved, grads, partial(_unchanged, ctx, given, step), fates)
    finally:
        if arguments is not None:
            watch_held(step.rt, step.names, arguments)
    for index, gradient in zip(step.gradients, made):
        gradients[3 + index] = gradient
    for index, wrap in step.wrap_gradient.items():
        if (gradient := gradients[3 + index]) is not None:
            gradients[3 + index] = wrap(gradient, sizes)
    spare_hooks(given, gradients[3:])
    if call.after_backward is not None:
        call.after_backward(dict(zip(step.backward_slots, outputs)))
    return tuple(gradients)


def _fates(step: Executable, ctx: Any) -> dict[str, str]:
    nodes = ctx.next_functions
    return {step.names[index]: fate_at(nodes[index][0]) for index in step.gradients}


def _saved_for(
    ctx: Any, slots: tuple[int, ...], replaced: Collection[int], keeps_graph: bool
) -> tuple[Executable, list[Tensor]]:
    step: Executable = ctx.step
    is_intact = not ctx.spent and (not ctx.shown or internals.versions(ctx.shown) == ctx.shown_versions)
    if slots == step.slots and is_intact and not replaced:
        _require_unchanged(ctx, step.saved_arguments)
        saved = list(ctx.saved_tensors)
        overwritten = range(len(saved)) if step.overwritten is None else step.overwritten
        for index in overwritten if keeps_graph else ():
            saved[index] = saved[index].clone()
        if not keeps_graph:
            internals.release_saved_tensors(ctx)
    else:
        # Other outputs got gradients than forward assumed, or the caller wrote to one that was saved.
        step = ctx.step_call.step_with(slots, replaced) if replaced else step.variant(slots)
        _require_unchanged(ctx, step.needed_arguments)
        if not keeps_graph:
            internals.release_saved_tensors(ctx)
        step, _, saved = step.run(ctx.arguments, ctx.sizes)
    if not keeps_graph and step.is_last and (len(step.conflicts) == 1 or internals.is_whole_backward()):
        ctx.arguments = ctx.shown = ctx.step_call = None
    elif not keeps_graph:
        _spend(ctx, slots)
    return step, saved


def _spend(ctx: Any, slots: tuple[int, ...]) -> None:
    """Note a backward that frees its graph. Outputs that share none of it may still have their own."""
    conflicts = ctx.step.conflicts
    spent = frozenset[int]().union(*(conflicts[slot] for slot in slots))
    if not internals.is_whole_backward():
        # It has not gone past the outputs behind which nothing was wanted.
        wanted, upstream = set(wanted_arguments(ctx)), ctx.step_call.upstream
        spent = {slot for slot in spent if not wanted.isdisjoint(upstream(slot).arguments)} or {*slots}
    ctx.spent, ctx.shown = frozenset(ctx.spent).union(spent), None
    if len(ctx.spent) == len(conflicts):
        ctx.arguments = ctx.step_call = None


apply_step = internals.bare_apply(_StepFunction)
