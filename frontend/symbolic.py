"""Which sizes are symbols in a capture, and what tracing assumed about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from .. import torch_internals as internals
from ..errors import CaptureError
from ..sharding import sizes
from ..sharding.sizes import Size

# An integer that the program only reads is usually a setting, so it must change this often first.
_CHANGES_BEFORE_SYMBOL = 2


@dataclass
class History:
    """The shapes and integers that earlier captures saw, by their path."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    changed_dims: set[tuple[str, int]] = field(default_factory=set)
    integers: dict[str, set[int]] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)

    def note_shape(self, path: str, shape: Sequence[int]) -> None:
        first = self.shapes.setdefault(path, tuple(shape))
        if len(first) == len(shape):
            self.changed_dims.update((path, dim) for dim, size in enumerate(shape) if size != first[dim])

    @property
    def has_changes(self) -> bool:
        return bool(self.changed_dims)

    def note_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Note the shapes of the tensors that are passed directly, and say whether any size has changed."""
        named = {f"args[{i}]": x for i, x in enumerate(args)} | {
            f"kwargs[{k!r}]": x for k, x in kwargs.items()
        }
        for path, value in named.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.note_shape(path, value.shape)
        return self.has_changes

    def note_integer(self, path: str, value: int) -> bool:
        """Note an integer, and say whether it has changed enough to be worth a symbol."""
        seen = self.integers.setdefault(path, set())
        if len(seen) <= _CHANGES_BEFORE_SYMBOL:
            seen.add(value)
        return len(seen) > (1 if path in self.counters else _CHANGES_BEFORE_SYMBOL)


class Symbols:
    """The symbolic sizes of one capture.

    `reach` says which sizes become symbols: "all" of a call's, those that "changed", or "none".
    """

    def __init__(self, history: History, reach: str) -> None:
        self.history, self.reach = history, reach
        self.env: Any = None
        if reach != "none":
            self.env = internals.shape_environment()
        # Set when a capture without symbols meets something that should have had one.
        self.wanted = False
        self.sources: dict[Any, str] = {}
        self.hints: dict[Any, int] = {}
        self._held: dict[tuple[int, int], Any] = {}
        self._at_least_two: list[Any] = []
        self._converted: dict[Any, Size] = {}

    def _new(self, value: int, source: str, is_size: bool) -> Any:
        symbol = internals.new_symbol(self.env, value, f"size{len(self.sources)}", is_size)
        self.sources[symbol], self.hints[symbol] = source, value
        if is_size:
            self._at_least_two.append(symbol)
        return self.env.create_symintnode(symbol, hint=value)

    def _size(self, size: int, dim: int, source: str, is_held: bool) -> Any:
        """A symbol for one size. A cache's tensors share theirs, so its keys are as long as its values."""
        known = self._held if is_held else {}
        if (dim, size) not in known:
            known[dim, size] = self._new(size, f"{source}.size({dim})", True)
        return known[dim, size]

    def integer(self, value: int, path: str, source: str) -> Any:
        varies = self.history.note_integer(path, value)
        self.wanted |= varies
        return self._new(value, source, is_size=False) if varies and self.env else value

    def geometry(
        self, tensor: torch.Tensor, path: str, source: str, is_argument: bool, is_held: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """The sizes and strides for a fake of `tensor`. Sizes of 0 and 1 never become symbols."""
        self.history.note_shape(path, tensor.shape)
        changed = [(path, dim) in self.history.changed_dims for dim in range(tensor.dim())]
        self.wanted |= any(changed)
        everything = self.reach == "all" and is_argument and bool(self.history.changed_dims)
        shape = [
            self._size(size, dim, source, is_held)
            if self.env and size > 1 and (varies or everything)
            else size
            for dim, (size, varies) in enumerate(zip(tensor.shape, changed))
        ]
        if all(type(size) is int for size in shape):
            return shape, list(tensor.stride())
        strides: list[Any] = list(tensor.stride())
        dense: tuple[int, Any] = (1, 1)
        for dim in sorted(range(tensor.dim()), key=lambda dim: (strides[dim], tensor.size(dim) > 1, -dim)):
            real = tensor.stride(dim)
            if real == dense[0]:
                strides[dim] = dense[1]
            elif real > 1:
                strides[dim] = self._new(real, f"{source}.stride({dim})", True)
            if real and tensor.size(dim) > 1:
                dense = (real * tensor.size(dim), strides[dim] * shape[dim])
        return shape, strides

    def name(self, symbol: Any) -> str:
        return f"s{list(self.sources).index(symbol)}"

    def python(self, expression: Any) -> str:
        """A guard's text, in the names that `name` gives."""
        if isinstance(expression, int):
            return str(expression)
        import sympy

        expression = (
            internals.expression_of(expression) if isinstance(expression, torch.SymInt) else expression
        )
        renamed = {s: sympy.Symbol(self.name(s), **s.assumptions0) for s in expression.free_symbols}
        return internals.python_text(expression.xreplace(renamed))

    def assumptions(self) -> list[str]:
        if self.env is None:
            return []
        asserts = [item.expr for items in self.env.deferred_runtime_asserts.values() for item in items]
        conditions = [f"{self.name(symbol)} >= 2" for symbol in self._at_least_two]
        conditions += [
            f"{self.python(s)} == {self.python(value)}" for s, value in self.env.replacements.items()
        ]
        conditions += map(self.python, [*(guard.expr for guard in self.env.guards), *asserts])
        return list(dict.fromkeys(conditions))

    def size(self, value: Any) -> Size:
        """An int or SymInt as the IR spells it, with all that tracing learned applied."""
        if not isinstance(value, torch.SymInt):
            return value
        expression = value.node.expr
        if expression not in self._converted:
            self._converted[expression] = self._convert(self.env.simplify(expression))
        return self._converted[expression]

    def _convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return sizes.symbol(self.name(expression))
        kind, parts = type(expression).__name__, [self._convert(part) for part in expression.args]
        if kind in ("Add", "Mul", "Identity"):
            return sizes.total(parts) if kind == "Add" else sizes.product(parts)
        if kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] >= 0:
            return sizes.product([parts[0]] * parts[1])
        if kind in _FUNCTIONS:
            return reduce(lambda a, b: sizes.call(_FUNCTIONS[kind], a, b), parts)
        raise CaptureError(f"the size {expression} is not an integer expression that the IR can hold.")


_FUNCTIONS = {
    "FloorDiv": "div",
    "CleanDiv": "div",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
}
