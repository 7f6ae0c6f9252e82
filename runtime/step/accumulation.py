"""The gradients that `no_sync` holds back: which may be held, when they are cleared, and when sent."""

from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ..comm.communicator import Communicator
from ..tensors.dtensors import layout_of, own_part, type_with
from ..tensors.requests import OwnGradient, averaged, request_average
from ..tensors.sources import named
from ..tensors.subclasses import with_shard


class GradWatch:
    """Tells what the caller has done to a parameter's `.grad`, apart from accumulating into it."""

    def __init__(self, rt: Communicator, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:
            # Adding to it changes nothing, and yet its bits show whether it was zeroed.
            parameter.grad = with_shard(torch.full_like(own_part(parameter), -0.0), parameter)
        self._rt, self._name, self.parameter, self._grad = rt, name, parameter, parameter.grad
        self._version, self._was_cleared = internals.version_of(self._grad), False
        self._hooks = [
            parameter.register_hook(self._look),
            parameter.register_post_accumulate_grad_hook(self._accept),
        ]

    def _accept(self, parameter: Tensor) -> None:
        self._version = internals.version_of(self._grad)
        if self._rt.syncing:
            # This backward may run no compiled code at all.
            internals.after_backward(partial(send_held, self._rt))

    def _look(self, gradient: Tensor | None = None) -> None:
        if self.parameter.grad is not self._grad:
            self._was_cleared = True
        elif not self._was_cleared and internals.version_of(self._grad) != self._version:
            self._was_cleared = True
            shard = own_part(self._grad)
            if shard.any() or shard.signbit().any():
                raise UnsupportedError(
                    f"the gradient of {self._name!r} was edited while no_sync held a part of it back, so "
                    "that part is dropped.\n  Edit gradients after the last backward, outside no_sync."
                )

    def was_cleared(self) -> bool:
        self._look()
        return self._was_cleared

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def drop_cleared(rt: Communicator) -> None:
    for name, watch in list(rt.watches.items()):
        if name not in rt.held or watch.was_cleared():
            rt.held.pop(name, None)
            rt.watches.pop(name).close()


def require_nothing_held(rt: Communicator) -> None:
    drop_cleared(rt)
    if rt.held and rt.syncing:
        name = next(iter(rt.held))
        rt.held.clear()
        raise never_sent(name)


def never_sent(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the gradient of {name!r} was accumulated under no_sync and never sent, so it is dropped.\n"
        "  Run the last backward of each step outside no_sync."
    )


def take_held(rt: Communicator, parameters: Set[Tensor]) -> dict[Tensor, Tensor]:
    """What is held for any of `parameters`, which the caller is to send."""
    drop_cleared(rt)
    held = {}
    for name in sorted(rt.watches):
        if (watch := rt.watches[name]).parameter in parameters:
            rt.watches.pop(name).close()
            held[watch.parameter] = rt.take_held(name)
    return held


def _is_ours(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), GradWatch | _AfterGradient)


def _is_hooked(parameter: Tensor) -> bool:
    return not all(map(_is_ours, internals.tensor_hooks(parameter)))


class _UnlessAbsent(NamedTuple):
    """A user's hook that is not called with None."""

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.hook(gradient)


class _AfterGradient:
    """A user's post-accumulate hook that is not called if nothing came to accumulate."""

    def __init__(self, hook: Callable[[Tensor], None], parameter: Tensor) -> None:
        self._hook, self._has_come = hook, True
        parameter.register_hook(self._look)

    def _look(self, gradient: Tensor | None) -> None:
        self._has_come = gradient is not None

    def __call__(self, parameter: Tensor) -> None:
        return self._hook(parameter) if self._has_come else None


def _spared(hook: Any) -> Any:
    if internals.is_counting_hook(hook):
        internals.skip_if_all_absent(hook)
        return hook
    return hook if isinstance(hook, _UnlessAbsent) or _is_ours(hook) else _UnlessAbsent(hook)


def spare_hooks(arguments: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    """Keep autograd from calling the hooks of arguments that get no gradient, as it would not in eager."""
    for argument, gradient in zip(arguments, gradients):
        if gradient is None and argument.requires_grad:
            internals.replace_hooks(argument, _spared)
            after = internals.post_accumulate_hooks(argument)
            for key, hook in after.items():
                if not isinstance(hook, _AfterGradient) and not _is_ours(hook):
                    after[key] = _AfterGradient(hook, argument)


def prepare_backward(
    rt: Communicator, names: Sequence[str], arguments: Sequence[Tensor], nodes: Sequence[Any]
) -> None:
    """Say which gradients of a compiled backward skip what is held. `nodes` are autograd's for them.

    Only one that is headed for `.grad` unseen may join it: not what `autograd.grad` returns or a hook reads.
    """
    drop_cleared(rt)
    accumulates = [*map(internals.will_accumulate, nodes)]
    rt.direct = {name for name, x, adds in zip(names, arguments, accumulates) if not adds or _is_hooked(x)}
    if rt.syncing and any(
        adds and isinstance(x, torch.nn.Parameter) for x, adds in zip(arguments, accumulates)
    ):
        internals.after_backward(partial(send_held, rt))


def send_held(rt: Communicator) -> None:
    """Deliver the gradients that the last backward has not taken along, since it used other parameters."""
    held = take_held(rt, {watch.parameter for watch in rt.watches.values()})
    sources = {
        named(getattr(parameter, "contents", None), rt.everyone): own for parameter, own in held.items()
    }
    if held and rt.has_other_batches and None not in sources:
        request_average(rt, cast(Any, sources), False)
        return
    for parameter, own in held.items():
        resting, gradient = type_with(parameter, layout_of(parameter) or ()), cast(Tensor, parameter.grad)
        with rt.agreed(rt.local_axes, f"the average of a gradient {list(parameter.shape)}"), torch.no_grad():
            mean = averaged({None: OwnGradient(rt, resting, own, own.dtype)})[None]
            gradient.add_(with_shard(mean.to(gradient.device, gradient.dtype), parameter))


def watch_held(rt: Communicator, names: Sequence[str], arguments: Sequence[Tensor]) -> None:
    """Start watching the parameters whose gradients a backward with these arguments has held back."""
    rt.direct = ()
    drop_cleared(rt)
    for name, argument in zip(names, arguments):
        if name in rt.held and name not in rt.watches and argument.is_leaf:
            rt.watches[name] = GradWatch(rt, name, argument)
