"""Lets `zero_grad` clear the gradients that `no_sync` holds back, although they are not in `.grad`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ..comm.communicator import Communicator
from ..tensors.dtensors import own_part
from ..tensors.subclasses import with_shard


class GradWatch:
    """Tells what the caller has done to a parameter's `.grad`, apart from accumulating into it."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:
            # Adding to it changes nothing, and yet its bits show whether it was zeroed.
            parameter.grad = with_shard(torch.full_like(own_part(parameter), -0.0), parameter)
        self._name, self._parameter, self._grad = name, parameter, parameter.grad
        self._version, self._was_cleared = internals.version_of(self._grad), False
        self._hooks = [
            parameter.register_hook(lambda _: self._look()),
            parameter.register_post_accumulate_grad_hook(lambda _: self._accept()),
        ]

    def _accept(self) -> None:
        self._version = internals.version_of(self._grad)

    def _look(self) -> None:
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

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def drop_cleared(rt: Communicator) -> None:
    for name, watch in list(rt.watches.items()):
        if name not in rt.held or watch.was_cleared():
            rt.held.pop(name, None)
            rt.watches.pop(name).close()


def watch_held(rt: Communicator, names: Sequence[str], arguments: Sequence[Tensor]) -> None:
    """Start watching the parameters whose gradients a backward with these arguments has held back."""
    drop_cleared(rt)
    for name, argument in zip(names, arguments):
        if name in rt.held and name not in rt.watches and argument.is_leaf:
            rt.watches[name] = GradWatch(name, argument)
