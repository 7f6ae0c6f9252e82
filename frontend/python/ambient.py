"""State that a program can change through native calls that the profile hook does not see or judge."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import torch_internals as internals


class AmbientState(NamedTuple):
    """How to read some state as a value that compares, and how to put it back as it was."""

    name: str
    read: Callable[[], object]
    before: object
    restore: Callable[[], object]


def _switch(name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> AmbientState:
    before = read()
    return AmbientState(name, read, before, lambda: write(before))


def process_state() -> list[AmbientState]:
    """The global generators other than torch's, and torch's switches."""
    kept = [_switch("Python's random module", random.getstate, random.setstate)]
    kept.append(_switch("torch's default dtype", torch.get_default_dtype, torch.set_default_dtype))
    kept.append(_switch("torch's grad mode", torch.is_grad_enabled, torch.set_grad_enabled))
    kept += [_switch(f"torch's {name} switch", *access) for name, access in internals.SWITCHES.items()]
    if numpy := sys.modules.get("numpy"):

        def read() -> tuple[Any, ...]:
            kind, keys, *rest = numpy.random.get_state()
            return kind, keys.tolist(), *rest

        kept.append(_switch("numpy.random", read, numpy.random.set_state))
    return kept


def contents(array: Any) -> tuple[object, ...]:
    """All that a numpy array, an `array.array` or a `bytearray` holds."""
    if type(array).__name__ == "ndarray":
        return array.shape, array.dtype, array.tobytes()
    return getattr(array, "typecode", None), bytes(array)


def array_state(name: str, array: Any) -> AmbientState:
    whole = ... if type(array).__name__ == "ndarray" else slice(None)
    copy = array.copy() if whole is ... else array[:]
    return AmbientState(
        name, lambda: contents(array), contents(array), lambda: array.__setitem__(whole, copy)
    )


class GeneratorState(torch.Tensor):
    """What `torch.get_rng_state` gives a traced program. It is only good for putting back."""

    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_torch_function():
            for state in internals.leaves_of((args, kwargs)):
                if isinstance(state, GeneratorState):
                    state.on_use()
            return func(*args, **(kwargs or {}))
