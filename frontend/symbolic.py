"""Which sizes are symbols in a capture, and what tracing assumed about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from .. import torch_internals as internals
from ..dialects.attributes import Origin
from ..errors import CaptureError
from ..sharding import sizes
from ..sharding.sizes import Size
from .errors import NeedsSymbols, refusal
from .size_nodes import SizeNodes

# An integer that the program only reads is usually a setting, so it must change this often first.
_CHANGES_BEFORE_SYMBOL = 2


@dataclass
class History:
    """The shapes and integers that earlier captures saw, by their path, and the values that they read."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    changed_dims: set[tuple[str, int]] = field(default_factory=set)
    integers: dict[str, set[int]] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)
    # By line and by turn, the first value that was read, and those that have been another since.
    values: dict[tuple[Origin, object], str] = field(default_factory=dict)
    changed_values: set[tuple[Origin, object]] = field(default_factory=set)
    # Whether all sizes are taken to change, whether any value exists only at run time, and whether any
    # comes from the host's random numbers.
    is_dynamic: bool = False
    has_late_symbols: bool = False
    draws: bool = False
    # False once a layer that seemed to stand for others has turned out not to.
    reuses_layers: bool = True
    # The conversions of symbols that the program has been seen to make.
    conversions: set[tuple[str, str]] = field(default_factory=set)

    def note_shape(self, path: str, shape: Sequence[int]) -> None:
        first = self.shapes.setdefault(path, tuple(shape))
        if len(first) == len(shape):
            self.changed_dims.update((path, dim) for dim, size in enumerate(shape) if size != first[dim])

    @property
    def has_changes(self) -> bool:
        return self.is_dynamic or bool(self.changed_dims)

    def note_value(self, origin: Origin, turn: object, value: object) -> bool:
        """Note what a line has read in one of its turns, and say whether that has ever changed."""
        if self.values.setdefault((origin, turn), repr(value)) != repr(value):
            self.changed_values.add((origin, turn))
        return (origin, turn) in self.changed_values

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
    Whatever it says, a number that exists only while the graph runs is a *late* symbol.
    """

    def __init__(self, history: History, reach: str) -> None:
        self.history, self.reach = history, reach
        self.env: Any = None
        if reach != "none" or history.has_late_symbols:
            self.env = internals.shape_environment()
            self.env.hint_of = self.hint
        self._nodes = SizeNodes(self.env)
        self._takes_late_symbols = history.has_late_symbols
        # Set when a capture without symbols meets something that should have had one.
        self.wanted = False
        self.sources: dict[Any, str] = {}
        self.hints: dict[Any, int] = {}
        # The late symbols, each with a typical value if it may be a size, and those for the guard's values.
        self.late: dict[Any, int | None] = {}
        self._values: set[Any] = set()
        self._counts: set[Any] = set()
        self._held: dict[tuple[int, int], Any] = {}
        self._at_least_two: list[Any] = []
        self._converted: dict[Any, Size] = {}

    def _new(self, value: int, source: str, is_size: bool, is_read: bool = False) -> Any:
        symbol = internals.new_symbol(self.env, value, f"size{len(self.sources)}", is_size)
        self.sources[symbol], self.hints[symbol] = source, value
        if is_size:
            self._at_least_two.append(symbol)
        # What is asked about a value that was read from a tensor depends on the line that asks.
        return (
            self.env.create_symintnode(symbol, hint=value)
            if is_read
            else self._nodes.symbol(symbol, value, is_size)
        )

    def _size(self, size: int, dim: int, source: str, is_held: bool) -> Any:
        """A symbol for one size. A cache's tensors share theirs, so its keys are as long as its values."""
        known = self._held if is_held else {}
        if (dim, size) not in known:
            known[dim, size] = self._new(size, f"{source}.size({dim})", True)
        return known[dim, size]

    def integer(self, value: int, path: str, source: str) -> Any:
        varies = self.history.note_integer(path, value)
        self.wanted |= varies
        return self._new(value, source, is_size=False) if varies and self.reach != "none" else value

    def assume_equal(self, left: Any, right: Any) -> None:
        """Guard that two sizes are made of equal ones, if they are now. They are then spelled alike."""
        sides = [
            internals.expression_of(x).free_symbols if type(x) is torch.SymInt else set()
            for x in (left, right)
        ]
        order = {symbol: index for index, symbol in enumerate(self._at_least_two)}
        if not order.keys() >= sides[0] | sides[1]:
            return
        ours, theirs = (sorted(a - b, key=order.__getitem__) for a, b in (sides, sides[::-1]))
        if [*map(self.hints.get, ours)] == [*map(self.hints.get, theirs)]:
            for pair in zip(ours, theirs):
                first, second = (self._nodes.symbol(x, self.hints[x], True) for x in pair)
                bool(first == second)

    def wants_symbol(self) -> bool:
        """Note that a value should be a symbol, and say whether it can be."""
        self.wanted = True
        return self.reach != "none"

    def value(self, value: int, is_count: bool) -> Any:
        """A symbol for an integer that the guard computes from tensors, once all else holds.

        Torch reasons far quicker about a size, which is at least 2. Only a count is worth its 0 and 1.
        """
        number = self._new(value, "0", is_size=value >= 2 and not is_count, is_read=True)
        self._values.add(symbol := internals.expression_of(number))
        if is_count:
            self._counts.add(symbol)
            bool(number >= 0)
        return number

    def holds_for_large_counts(self, condition: Any, answer: bool) -> bool:
        """Whether a condition only asks if a size with a count in it is 0 or 1, and `answer` denies that."""
        if not condition.is_Relational or self._counts.isdisjoint(condition.free_symbols):
            return False
        denials = {("==", 0): False, ("==", 1): False, ("<", 2): False, ("!=", 0): True, ("!=", 1): True}
        factors = condition.lhs.args if condition.lhs.is_Mul else [condition.lhs]
        is_product = all(x in self._counts or (x.is_Atom and x.is_positive) for x in factors)
        return is_product and denials.get((condition.rel_op, condition.rhs)) is answer

    def require_late_symbols(self) -> None:
        if not self._takes_late_symbols:
            self.history.has_late_symbols = True
            raise refusal("a value is known only at run time.", Origin(), "", NeedsSymbols)

    def add_late(self, symbol: Any, typical: int | None) -> str:
        self.late[symbol] = typical
        return self.name(symbol)

    def is_new(self, expression: Any) -> bool:
        """Whether it is a symbol that torch has made on its own."""
        return expression.is_Symbol and expression not in self.sources and expression not in self.late

    def is_late(self, expression: Any) -> bool:
        return not expression.free_symbols <= self.sources.keys()

    def is_late_number(self, value: object) -> bool:
        is_symbolic = type(value) in (torch.SymInt, torch.SymFloat, torch.SymBool)
        return bool(self.late) and is_symbolic and self.is_late(internals.expression_of(value))

    def hint(self, size: Any) -> int:
        """A size's value in the traced call, or a typical one if it is late."""
        if not isinstance(size, torch.SymInt) or size.node.hint is not None:
            return size.node.hint if isinstance(size, torch.SymInt) else size
        expression = size.node.expr
        values = {s: self.hints.get(s, self.late.get(s) or 2) for s in expression.free_symbols}
        return int(expression.subs(values))

    @property
    def typical(self) -> dict[str, int]:
        """By name, the hints of the symbols that the guard gives, and then of those that the graph binds."""
        hints = self.hints | self.late
        return {self.name(symbol): value for symbol, value in hints.items() if value is not None}

    def geometry(
        self, tensor: torch.Tensor, path: str, source: str, is_argument: bool, is_held: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """The sizes and strides for a fake of `tensor`. Sizes of 0 and 1 never become symbols."""
        self.history.note_shape(path, tensor.shape)
        changed = [(path, dim) in self.history.changed_dims for dim in range(tensor.dim())]
        self.wanted |= any(changed)
        everything = self.reach == "all" and is_argument and self.history.has_changes
        shape = [
            self._size(size, dim, source, is_held)
            if self.reach != "none" and size > 1 and (varies or everything)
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
        if symbol in self.late:
            return f"u{list(self.late).index(symbol)}"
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

    def _conditions(self) -> dict[str, set[Any]]:
        """All that a guard must test, with the symbols in it. The graph checks the late ones."""
        if self.env is None:
            return {}
        asserts = [item.expr for items in self.env.deferred_runtime_asserts.values() for item in items]
        conditions = {f"{self.name(symbol)} >= 2": {symbol} for symbol in self._at_least_two}
        conditions |= {
            f"{self.python(s)} == {self.python(value)}": {s, *value.free_symbols}
            for s, value in self.env.replacements.items()
            if not self.is_late(s) and not self.is_late(value)
        }
        facts = [
            fact for fact in (*(guard.expr for guard in self.env.guards), *asserts) if not self.is_late(fact)
        ]
        return conditions | {self.python(fact): fact.free_symbols for fact in facts}

    def assumptions(self) -> list[str]:
        return [text for text, symbols in self._conditions().items() if self._values.isdisjoint(symbols)]

    def value_assumptions(self) -> list[tuple[str, set[Any]]]:
        """The conditions that can be tested only once values have been read, with their symbols."""
        return [item for item in self._conditions().items() if not self._values.isdisjoint(item[1])]

    def size(self, value: Any) -> Size:
        """An int or SymInt as the IR spells it, with all that tracing learned applied."""
        if not isinstance(value, torch.SymInt):
            return value
        expression = value.node.expr
        if (size := self._converted.get(expression)) is None:
            size = self._converted[expression] = self._convert(self.env.simplify(expression))
        return size

    def _convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and (expression in self.sources or self.late.get(expression) is not None):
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
