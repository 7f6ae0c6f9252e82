"""The gradients that `no_sync` holds back: which may be held, when they are cleared, and when sent."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ..comm.communicator import Communicator
from ..tensors.dtensors import cut_of, layout_of, own_part, type_with
from ..tensors.subclasses import with_shard


class GradWatch:
    """Tells what the caller has done to a parameter's `.grad`, apart from accumulating into it."""

    def __init__(self, rt: Communicator, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:
            # Adding to it changes nothing, and yet its bits show whether it was zeroed.
            parameter.grad = with_shard(torch.full_like(own_part(parameter), -0.0), parameter)
        self._rt, self._name, self._parameter, self._grad = rt, name, parameter, parameter.grad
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
        if self._parameter.grad is not self._grad:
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

    def send(self, held: Tensor) -> None:
        """Average a gradient that lies as the parameter does in use, and add it to `.grad`."""
        rt, resting = self._rt, type_with(self._parameter, layout_of(self._parameter) or ())
        tensor, held = resting.without(rt.local_axes), held.contiguous()
        for axis, placement in resting.layout:
            if axis in rt.local_axes:
                (held,) = rt.reduce_scatter(
                    axis, [held], [("avg", cut_of(tensor, axis, placement, rt))], 0
                ).wait()
                tensor = tensor.placed(axis, placement)
        for axis in rt.local_axes:
            if not resting.placement(axis).is_split:
                (held,) = rt.all_reduce(axis, [held], ["avg"], 0).wait()
        with torch.no_grad():
            self._grad.add_(with_shard(held.to(self._grad.device, self._grad.dtype), self._parameter))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def drop_cleared(rt: Communicator) -> None:
    for name, watch in list(rt.watches.items()):
        if name not in rt.held or watch.was_cleared():
            rt.held.pop(name, None)
            rt.watches.pop(name).close()


def _is_hooked(parameter: Tensor) -> bool:
    owners = (getattr(hook, "__self__", None) for hook in internals.tensor_hooks(parameter))
    return not all(isinstance(owner, GradWatch) for owner in owners)


class _UnlessAbsent(NamedTuple):
    """A user's hook that is not called with None."""

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.hook(gradient)


def _spared(hook: Any) -> Any:
    is_ours = isinstance(hook, _UnlessAbsent) or isinstance(getattr(hook, "__self__", None), GradWatch)
    if internals.is_counting_hook(hook):
        internals.skip_if_all_absent(hook)
        return hook
    return hook if is_ours else _UnlessAbsent(hook)


def spare_hooks(arguments: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    """Keep autograd from calling the hooks of arguments that get no gradient, as it would not in eager."""
    for argument, gradient in zip(arguments, gradients):
        if gradient is None and argument.requires_grad:
            internals.replace_hooks(argument, _spared)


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
    drop_cleared(rt)
    for name in sorted(rt.watches):
        watch = rt.watches.pop(name)
        watch.close()
        watch.send(rt.held.pop(name))


def watch_held(rt: Communicator, names: Sequence[str], arguments: Sequence[Tensor]) -> None:
    """Start watching the parameters whose gradients a backward with these arguments has held back."""
    rt.direct = ()
    drop_cleared(rt)
    for name, argument in zip(names, arguments):
        if name in rt.held and name not in rt.watches and argument.is_leaf:
            rt.watches[name] = GradWatch(rt, name, argument)
