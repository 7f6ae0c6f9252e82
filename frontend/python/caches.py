"""Calls a function under `functools.cache` for real, so that its cache never holds a fake tensor.

What it returns is then state like any other, and the guard finds it by calling the function again.
"""

from types import FrameType
from typing import Any

import torch

from ... import torch_internals as internals
from .effects import reachable
from .floats import VaryingFloat, fixed
from .numbers import SYMBOLIC, expects_unhashable, plain_number
from .places import Place
from .state import PythonState

_REMEDY = "Remove the cache, or keep the result in a buffer."


def _specialized(value: Any) -> Any:
    if type(value) in (tuple, torch.Size):
        return type(value)(map(_specialized, value))  # pyright: ignore[reportArgumentType]
    return plain_number(value) if type(value) in SYMBOLIC else fixed(value)


def _holds(value: object, kinds: tuple[type, ...], state: PythonState) -> bool:
    return any(type(part) in kinds for part in reachable(value, state.known))


def call_cached(
    state: PythonState, cached: Any, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What the program sees of `cached(*args, **kwargs)`."""
    name = getattr(cached, "__qualname__", "a function")
    with state.working():
        if _holds((args, kwargs), (internals.FakeTensor,), state):
            raise state.refusal(f"the cache of {name} is keyed by a tensor.", _REMEDY)
        if expects_unhashable(caller) and _holds((args, kwargs), SYMBOLIC, state):
            raise TypeError("unhashable type: a symbolic size")
        args, kwargs = _specialized(args), {key: _specialized(item) for key, item in kwargs.items()}
        key = id(cached), args, tuple(kwargs.items()), tuple(map(type, args))
        if key not in state.cached_results:
            result = _call_untraced(state, cached, name, args, kwargs)
            constant = state.guards.constant
            source = f"{constant(cached)}(*{constant(args)}{f', **{constant(kwargs)}' if kwargs else ''})"
            shown = ", ".join(repr(item) for item in args if type(item) in (int, tuple, torch.Size))
            path = f"{cached.__name__}({shown if '0x' not in shown else ''})"
            state.cached_results[key] = state.visit(result, Place(state.guards.variable(source), path))
        return state.cached_results[key]


def _call_untraced(
    state: PythonState, cached: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    with internals.real_tensors():
        misses, generator = cached.cache_info().misses, torch.get_rng_state()
        result = cached(*args, **kwargs)
        if cached.cache_info().misses == misses:
            return result
        has_drawn = not torch.equal(generator, torch.get_rng_state())
    if has_drawn or _holds(result, (internals.FakeTensor, VaryingFloat, *SYMBOLIC), state):
        cached.cache_clear()
        what = "random numbers" if has_drawn else "a value that is computed from the model's state"
        raise state.refusal(f"the cache of {name} would keep {what}.", _REMEDY)
    return result
