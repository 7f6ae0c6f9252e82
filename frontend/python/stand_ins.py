"""What the program finds, while it is traced, in place of objects whose state no guard can read."""

import operator
import sys
import types
from collections.abc import Callable
from typing import Any


class Tripwire:
    """Calls `on_use` before each use of the object that it stands for.

    So an object that is merely within reach costs nothing, and one that is used has not yet changed.
    """

    __slots__ = ("__weakref__", "_tripwire")

    def __init__(self, real: object, on_use: Callable[[], None]) -> None:
        object.__setattr__(self, "_tripwire", (real, on_use))


def behind(tripwire: Tripwire) -> Any:
    return object.__getattribute__(tripwire, "_tripwire")[0]


def _tripping(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tripwire, /, *args: Any, **kwargs: Any) -> Any:
        real, on_use = object.__getattribute__(self, "_tripwire")
        on_use()
        return operation(real, *args, **kwargs)

    return method


def _add_operations() -> None:
    plain = (getattr, setattr, delattr, iter, next, len, bool, int, float, str, repr, format, hash, reversed)
    operations: dict[str, Callable[..., Any]] = {function.__name__: function for function in plain}
    binary = "add sub mul truediv floordiv mod pow matmul and or xor".split()
    others = "call getitem setitem delitem contains index neg eq ne lt le gt ge".split()
    operations |= {name: getattr(operator, f"__{name}__") for name in (*binary, *others)}
    operations |= {f"r{name}": lambda a, b, name=name: operations[name](b, a) for name in binary}
    for name in ("enter", "exit", "reduce_ex"):
        operations[name] = lambda real, *args, name=name: getattr(real, f"__{name}__")(*args)
    for name, operation in operations.items():
        setattr(Tripwire, f"__{name}__", _tripping(operation))


_add_operations()


class CacheStandIn:
    """Stands for a function under `functools.cache`, and sends its calls to `on_call`."""

    def __init__(self, cached: Any, on_call: Callable[..., Any], on_inspection: Callable[[], None]) -> None:
        self._cached, self._on_call, self._on_inspection = cached, on_call, on_inspection

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_call(sys._getframe(1), args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name in ("cache_clear", "cache_info"):
            self._on_inspection()
        return getattr(self._cached, name)


class Shadow:
    """What hides a builtin in the program's globals, or the object whose methods do."""


def is_shadow(value: object) -> bool:
    return issubclass(type(value.__self__ if type(value) is types.MethodType else value), Shadow)
