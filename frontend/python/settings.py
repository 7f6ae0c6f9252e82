"""What steers a program without being among its objects: torch's modes and switches, and libraries' names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import torch_internals as internals
from .ambient import AmbientState
from .guards import BY_VALUE, UNIQUE, GuardWriter, autocast_state


def _modes() -> object:
    autocast = autocast_state(), torch.is_autocast_cache_enabled()
    return (
        autocast,
        internals.function_modes(),
        torch.is_inference_mode_enabled(),
        internals.recomputed_region(),
    )


def _reading(read: Callable[..., object], args: Sequence[object]) -> object:
    try:
        value = read(*args)
    except (TypeError, RuntimeError):  # It was no switch, but a function of some operand.
        return None
    return repr(value) if isinstance(value, (*UNIQUE, *BY_VALUE, list, dict)) else None


class AmbientSettings:
    """The present values of all such settings that a capture has seen in use."""

    def __init__(self, guards: GuardWriter, ambient: Sequence[AmbientState]) -> None:
        self._ambient, self._switches, self._names = list(ambient), guards.switches(), guards.library_names()
        self._values, self._objects = self._read(), self._look_up()

    def _read(self) -> list[object]:
        return [_modes(), *(kept.read() for kept in self._ambient), *(_reading(*x) for x in self._switches)]

    def _look_up(self) -> list[Any]:
        return [vars(owner).get(name) for owner, name in self._names]

    def still_hold(self) -> bool:
        return all(a is b for a, b in zip(self._objects, self._look_up())) and self._values == self._read()
