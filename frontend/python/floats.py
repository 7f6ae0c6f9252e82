"""Keeps a Python float that changes between calls out of the program's constants.

The program gets a stand-in. Arithmetic on it is written into the guard, which repeats it on each call's own
floats, so the results are Python's to the last bit. Where it meets a tensor it is an input of the graph. A
comparison is guarded by its outcome, and any other use fixes the value.
"""

import math
import operator
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_internals as internals
from ...dialects.attributes import Origin
from ..errors import refusal
from ..origins import acts_for_program, is_library
from ..symbolic import Symbols
from .guards import GuardWriter, same_value
from .places import Place
from .scalar_operands import call_with_tensors, takes_tensors_for

# A float whose value the program needs is refused after this many values in a row that each lasted fewer
# calls than are worth a compile.
_MAX_BRIEF_VALUES, _WORTHWHILE_CALLS = 8, 16
_LONGEST_LABEL = 80


@dataclass
class FloatHistory:
    """What the captures so far have made of one float."""

    last: float
    varies: bool = False
    # Where the last capture needed the value itself, if it did.
    fixed_at: Origin | None = None
    calls: int = 0
    brief_values: int = 0

    def note(self, value: float) -> None:
        if not same_value(value, self.last):
            is_brief = self.fixed_at is not None and self.calls < _WORTHWHILE_CALLS
            self.brief_values = self.brief_values + 1 if is_brief else 0
            self.last, self.varies, self.calls = value, True, 0

    def count_call(self) -> bool:
        self.calls += 1
        return True


def may_vary(value: object) -> bool:
    """Whether it is Python's float or NumPy's."""
    return issubclass(type(value), float) and is_library(type(value).__module__)


class VaryingFloat:
    """Stands for the float that the guard finds at `_source`. `_roots` are those that it is computed from."""

    __slots__ = ("_floats", "_label", "_roots", "_source", "_value")
    # NumPy's numbers then leave their arithmetic with it to its own methods.
    __array_priority__ = 1000

    def __init__(
        self, floats: "Floats", value: float, source: str, label: str, roots: list[FloatHistory]
    ) -> None:
        self._floats, self._value, self._source, self._label, self._roots = (
            floats,
            value,
            source,
            label,
            roots,
        )

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The number's class, which `isinstance` and `match` ask for, unless the compiler asks."""
        frame = sys._getframe(1)
        is_torch = frame.f_globals.get("__name__", "").startswith("torch.")
        return type(self._value) if is_torch or acts_for_program(frame) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        return getattr(fixed(self), name)

    def __copy__(self) -> "VaryingFloat":
        return self

    def __deepcopy__(self, memo: object) -> "VaryingFloat":
        return self

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return sys.modules["numpy"].array(fixed(self), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        varying = [leaf for leaf in _leaves((args, kwargs)) if is_varying(leaf)]
        if not varying:
            return NotImplemented
        if all(leaf._floats.is_open for leaf in varying) and takes_tensors_for(
            function, args, kwargs, is_varying
        ):
            return call_with_tensors(function, args, kwargs, is_varying, varying[0]._floats.as_tensor)
        args, kwargs = _all_fixed((args, kwargs))
        return function(*args, **kwargs)


def is_varying(value: object) -> bool:
    return issubclass(type(value), VaryingFloat)


def fixed(value: Any) -> Any:
    """A stand-in's value in this call, for which alone the program then holds. Other objects pass."""
    return value._floats.fix(value) if is_varying(value) else value


def _leaves(value: Any) -> list[Any]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
    return [value] if items is None else [leaf for item in items for leaf in _leaves(item)]


def _all_fixed(value: Any) -> Any:
    if type(value) is dict:
        return {key: _all_fixed(item) for key, item in value.items()}
    return type(value)(map(_all_fixed, value)) if type(value) in (list, tuple) else fixed(value)


def _computed(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: VaryingFloat, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        return self._floats.apply(function, *((*others, self) if is_reflected else (self, *others)))

    return method


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(fixed(self), *others)


def _add_operations() -> None:
    methods = {}
    for name in "add sub mul truediv floordiv mod pow".split():
        methods[name] = _computed(getattr(operator, name))
        methods[f"r{name}"] = _computed(getattr(operator, name), is_reflected=True)
    methods |= {name: _computed(getattr(operator, name)) for name in "neg pos abs eq ne lt le gt ge".split()}
    methods |= {
        f.__name__: _computed(f) for f in (bool, int, round, divmod, math.floor, math.ceil, math.trunc)
    }
    methods["rdivmod"] = _computed(divmod, is_reflected=True)
    methods |= {f.__name__: _on_value(f) for f in (float, complex, str, repr, format, hash)}
    methods["reduce_ex"] = _on_value(lambda value, protocol: (type(value), (float(value),)))
    for name, method in methods.items():
        setattr(VaryingFloat, f"__{name}__", method)


_add_operations()


class Floats:
    """The floats of one capture. `known` is where effects look up how to find an object again."""

    def __init__(
        self,
        guards: GuardWriter,
        symbols: Symbols,
        known: dict[int, tuple[object, str]],
        input_for: Callable[[torch.Tensor, Place], torch.Tensor],
        locate: Callable[[], Origin],
    ) -> None:
        self._guards, self._symbols, self._known = guards, symbols, known
        self._input_for, self._locate = input_for, locate
        self._histories: dict[object, FloatHistory] = vars(symbols.history).setdefault("floats", {})
        self._visits: Counter[str] = Counter()
        self._results: dict[str, Any] = {}
        self._inputs: dict[tuple[str, torch.device], torch.Tensor] = {}
        # By id, the histories of the stand-ins whose value has not been needed.
        self._unfixed: dict[int, FloatHistory] = {}
        self.is_open = True

    @property
    def are_expected(self) -> bool:
        """Whether the program is known to read a float that varies, or an integer from which to make one."""
        has_floats = any(history.varies for history in self._histories.values())
        has_integers = any(len(seen) > 1 for seen in self._symbols.history.integers.values())
        return self._symbols.reach != "none" and (has_floats or has_integers)

    def is_counter(self, value: object) -> bool:
        """Whether it is a symbolic integer that the guard can compute, from more than tensors' sizes."""
        return any(not re.search(r"\.(size|stride)\(\d+\)$", x) for x in self._sources_in(value).values())

    def _sources_in(self, value: object) -> dict[str, str]:
        """By name, where the guard finds an integer's symbols, unless one comes from a tensor's values."""
        if type(value) is not torch.SymInt:
            return {}
        used = internals.expression_of(value).free_symbols
        found = {self._symbols.name(s): source for s, source in self._symbols.sources.items() if s in used}
        return found if len(found) == len(used) and not any(map(str.isdigit, found.values())) else {}

    def finish(self) -> None:
        """End the capture. A stand-in that something has kept is a plain number from now on."""
        self.is_open = False
        if sys.exception() is None:
            for history in self._unfixed.values():
                history.fixed_at = None

    def visit(self, value: float, place: Place) -> Any:
        """Guard a float of the program's state, and return what the program sees in its place."""
        # Different objects may have one path.
        self._visits[place.path] += 1
        history = self._histories.setdefault((place.path, self._visits[place.path]), FloatHistory(value))
        history.note(value)
        if history.varies:
            if history.brief_values >= _MAX_BRIEF_VALUES:
                raise refusal(
                    f"{place.path!r} keeps changing, and forward needs its value, so each would compile.",
                    history.fixed_at or self._locate(),
                    "Pass it as a tensor, or use it only in arithmetic.",
                )
            history.fixed_at = history.fixed_at or self._locate()
            self._guards.require_last(f"{self._guards.constant(history)}.count_call()")
        if not history.varies or not self._symbols.wants_symbol():
            self._guards.require_value(place.source, value)
            return value
        self._unfixed[id(history)] = history
        return self._stand_in(value, self._guards.variable(place.source), place.path, [history])

    def _stand_in(self, value: float, source: str, label: str, roots: list[FloatHistory]) -> VaryingFloat:
        self._guards.require_identity(f"type({source})", type(value))
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL // 2]}...{zlib.crc32(label.encode()):08x}"
        stand_in = VaryingFloat(self, value, source, label, roots)
        self._known[id(stand_in)] = stand_in, source
        return stand_in

    def _note_fixed(self, roots: list[FloatHistory]) -> None:
        for history in roots:
            if self._unfixed.pop(id(history), None):
                history.fixed_at = self._locate()

    def fix(self, number: VaryingFloat) -> float:
        if self.is_open:
            self._guards.require_value(number._source, number._value)
            self._note_fixed(number._roots)
        return number._value

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)`, which the guard repeats if they are all numbers."""
        described = [self._described(operand) for operand in operands] if self.is_open else [None]
        if None in described:
            return function(*map(fixed, operands))
        values, sources, labels = zip(*filter(None, described))
        call = f"{self._guards.constant(function)}({', '.join(sources)})"
        if call not in self._results:
            roots = [*{id(root): root for x in operands if is_varying(x) for root in x._roots}.values()]
            try:
                result = function(*values)
            except (ArithmeticError, ValueError):
                # The program may catch it, and must then hold only for these values.
                return function(*(int(x) if type(x) is torch.SymInt else fixed(x) for x in operands))
            source = self._guards.variable(call)
            if may_vary(result):
                result = self._stand_in(result, source, f"{function.__name__}({', '.join(labels)})", roots)
            else:
                self._guards.require_value(source, result)
                if type(result).__name__ not in ("bool", "bool_"):
                    self._note_fixed(roots)
            self._results[call] = result
        return self._results[call]

    def _described(self, operand: Any) -> tuple[Any, str, str] | None:
        """A number's value, its source in the guard and its name, or None for another object."""
        if is_varying(operand):
            return (operand._value, operand._source, operand._label) if operand._floats is self else None
        if sources := self._sources_in(operand):
            text, given = self._symbols.python(operand), ", ".join(map("=".join, sources.items()))
            return operand.node.hint, f"(lambda {given}: {text})()", text
        if type(operand) in (torch.SymInt, torch.SymFloat) and not self._symbols.is_late_number(operand):
            operand = int(operand) if type(operand) is torch.SymInt else float(operand)
        if type(operand) in (int, bool) or may_vary(operand):
            return operand, _literal(operand) or self._guards.constant(operand), repr(operand)
        return None

    def as_tensor(self, number: VaryingFloat, device: torch.device) -> torch.Tensor:
        """The input of the graph that holds `number` in double precision."""
        if (key := (number._source, device)) not in self._inputs:
            with internals.real_tensors():
                example = _scalar(number._value, device)
            constant = self._guards.constant
            source = self._guards.variable(f"{constant(_scalar)}({number._source}, {constant(device)})")
            # As an argument it may differ between ranks with their own batches. What is held keeps its type.
            self._inputs[key] = self._input_for(example, Place(source, number._label, True, is_held=True))
        return self._inputs[key]


def _literal(number: object) -> str:
    """The text of a number that has one, so that equal constants make equal calls."""
    return repr(number) if type(number) is float and math.isfinite(number) else ""


def _scalar(value: float, device: torch.device) -> torch.Tensor:
    # A fill does not wait for a GPU, as a copy from the host would.
    return torch.full((), value, dtype=torch.float64, device=device)
