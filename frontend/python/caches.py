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
        parts = reachable((args, kwargs), state.known)
        tensors = [part for part in parts if type(part) is internals.FakeTensor]
    if any(id(tensor) not in state.known for tensor in tensors):
        return _call_with_new_tensor(state, cached, args, kwargs)
    with state.working():
        if not all(_is_buffer(state, x) and any(x is item for item in args) for x in tensors):
            raise state.refusal(f"the cache of {name} is keyed by a tensor.", _REMEDY)
        if expects_unhashable(caller) and _holds((args, kwargs), SYMBOLIC, state):
            raise TypeError("unhashable type: a symbolic size")
        args, kwargs = _specialized(args), {key: _specialized(item) for key, item in kwargs.items()}
        key = id(cached), _identities(args), tuple(kwargs.items()), tuple(map(type, args))
        if key not in state.cached_results:
            constant, buffers = state.guards.constant, state.real_tensors
            real = tuple(buffers[id(x)][0] if id(x) in buffers else x for x in args)
            result = _call_untraced(state, cached, name, real, kwargs)
            given = [buffers[id(x)][1].source if id(x) in buffers else constant(x) for x in args]
            given += [f"**{constant(kwargs)}"] if kwargs else []
            shown = ", ".join(repr(item) for item in args if type(item) in (int, tuple, torch.Size))
            path = f"{cached.__name__}({shown if '0x' not in shown else ''})"
            source = state.guards.variable(f"{constant(cached)}({', '.join(given)})")
            state.cached_results[key] = state.visit(result, Place(source, path))
        return state.cached_results[key]


def _is_buffer(state: PythonState, fake: torch.Tensor) -> bool:
    """Whether it is a plain tensor of the model's state that forward has left as it was."""
    real, place = state.real_tensors.get(id(fake), (None, None))
    if type(real) is not torch.Tensor or place is None or place.is_argument or real.requires_grad:
        return False
    return internals.version_of(fake) == 0


def _call_with_new_tensor(
    state: PythonState, cached: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Trace the function itself. Tensors are keys by identity, so one that forward made is in no cache."""
    with state.working():
        function = state.visit(
            cached.__wrapped__, Place(state.guards.constant(cached.__wrapped__), cached.__name__)
        )
        key = id(cached), _identities(args), tuple(kwargs), _identities(tuple(kwargs.values()))
    if key not in state.cached_results:
        state.cached_results[key] = function(*args, **kwargs)
    return state.cached_results[key]


def _identities(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_identities, value))
    return (id(value),) if type(value) is internals.FakeTensor else _specialized(value)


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
