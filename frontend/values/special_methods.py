"""What Python does with fake tensors and symbols that no op shows: text, comparisons and its own errors."""

import contextlib
import math
import operator
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ... import patches
from ... import torch_internals as internals
from ..origins import acts_for_program
from ..python.numbers import call_as_number
from ..symbolic import Symbols
from ..trace import Traced, aten
from ..tracer import Tracer
from . import branches, conversions
from .indexing import ItemWrites
from .reads import Inputs, ValueReader
from .replay import Replay
from .sources import Known, Sources
from .texts import Field, Texts, shown

_COMPARISONS = {f"__{name}__": getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_AS_TEXT = ("__format__", "__str__", "__repr__")
# By method, which of its operands is the divisor.
_DIVISIONS = {
    f"__{prefix}{name}__": index
    for name in ("truediv", "floordiv", "mod")
    for index, prefix in enumerate(("r", ""))
}
_ROUNDINGS = ("__trunc__", "__floor__", "__ceil__", "__round__")
# These loop over chunks of rows to bound eager's temporaries. A graph would grow with the batch.
_CHUNKING = {("transformers.integrations.moe", "_weighted_sum")}


def _split(tensor: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    frame = sys._getframe(1)
    is_chunking = (frame.f_globals.get("__name__"), frame.f_code.co_name) in _CHUNKING
    return (tensor,) if is_chunking else Tensor.split(tensor, *args, **kwargs)


class SpecialMethods:
    """The special methods of one capture's fake tensors and symbols."""

    def __init__(self, reader: ValueReader, tracer: Tracer, symbols: Symbols, inputs: Inputs) -> None:
        self._reader, self._tracer, self._symbols, self._inputs = reader, tracer, symbols, inputs
        self._late, self.texts = reader.late, Texts()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        history, plain_repr = self._symbols.history, internals.FakeTensor.__repr__

        def is_shown(frame: FrameType) -> bool:
            return self._reader.has_failed or (acts_for_program(frame) and branches.is_only_shown(frame))

        def format_as_repr(tensor: Any) -> str:
            is_marked = is_shown(sys._getframe(1)) and self._tracer.knows(tensor)
            return self.texts.marker(self._tracer.read(tensor), None) if is_marked else plain_repr(tensor)

        def format_tensor(tensor: Tensor, spec: str) -> str:
            if is_shown(frame := sys._getframe(1)) and self._tracer.knows(tensor):
                return self.texts.marker(self._tracer.read(tensor), spec)
            if tensor.dim() or not acts_for_program(frame):
                return object.__format__(tensor, spec)
            return format(_plain(tensor.item()), spec)

        methods = {
            "__repr__": format_as_repr,
            "__format__": format_tensor,
            "split": _split,
            **ItemWrites(self._tracer).methods,
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.replaced_fake_methods(**methods))
            stack.enter_context(conversions.keeping_symbols(history.conversions))
            if self._symbols.env:
                names = (*_COMPARISONS, *_AS_TEXT) if history.has_late_symbols else _AS_TEXT
                stack.enter_context(patches.redirected_symbols(names, self._on_method))
                names = (*_DIVISIONS, "__pow__", *_ROUNDINGS)
                stack.enter_context(patches.redirected_symbols(names, self._on_arithmetic, True, _ROUNDINGS))
            try:
                yield
            except Exception as error:
                if internals.is_read_by_literal(error):
                    self._reader.restart_with([conversions.BY_TORCH])
                if all(type(text) is str for text in error.args):
                    error.args = tuple(self.texts.filled(text, self._shown) for text in error.args)
                raise

    def _on_method(self, frame: FrameType, name: str, method: Any, symbol: Any, *args: Any) -> Any:
        if acts_for_program(frame):
            with patches.profile_hook(None):
                late = [x for x in (symbol, *args) if self._symbols.is_late_number(x)]
                if name in _AS_TEXT and self._is_marked(symbol, frame):
                    return self.texts.marker(self._late.tensor_of(symbol), *args or [""])
                if name in _COMPARISONS and torch.SymFloat in map(type, late) and _is_number(args[0]):
                    # Sympy would take it to be finite, and equal to itself.
                    operands = map(self._late.tensor_of, (symbol, *args))
                    flag = self._late.apply(_COMPARISONS[name], torch.bool, *operands)
                    is_checked = branches.is_passed_to_check(frame)
                    return self._late.symbol_for(flag) if is_checked else self._reader.resolve(flag)
                if late and name in _COMPARISONS and branches.is_passed_to_check(frame):
                    return method(symbol, *args)
        return call_as_number(frame, name, method, symbol, *args)

    def _on_arithmetic(self, frame: FrameType, name: str, method: Any, symbol: Any, *args: Any) -> Any:
        """Raise where Python would. The graph's own arithmetic gives an infinity, or any integer."""
        if name in _ROUNDINGS:
            if not args and type(symbol) is torch.SymFloat and self._symbols.is_late_number(symbol):
                with patches.profile_hook(None):
                    self._require_finite(symbol)
        elif _is_number(args[0]) and acts_for_program(frame):
            if name in _DIVISIONS:
                divisor = (symbol, *args)[_DIVISIONS[name]]
            else:
                divisor = symbol if type(args[0]) in (int, float) and args[0] < 0 else 1
            with patches.profile_hook(None):
                if not self._is_nonzero(divisor):
                    raise ZeroDivisionError("division by zero")
        return method(symbol, *args)

    def _expect(self, op: Any, *operands: Any) -> bool:
        return self._reader.expect(self._late.apply(op, torch.bool, *map(self._late.tensor_of, operands)))

    def _is_nonzero(self, number: Any) -> bool:
        if type(number) is torch.SymFloat and self._symbols.is_late_number(number):
            return self._expect(aten.ne.Tensor, number, 0.0)
        return internals.expect_true(number != 0)

    def _require_finite(self, number: Any) -> None:
        if not self._expect(aten.eq.Tensor, number, number):
            raise ValueError("cannot convert float NaN to integer")
        if not self._expect(aten.ne.Tensor, abs(number), math.inf):
            raise OverflowError("cannot convert float infinity to integer")

    def _is_marked(self, number: Any, frame: FrameType) -> bool:
        """Whether a number's text can wait. A check's message must not cost a program for each size."""
        expression = internals.expression_of(number)
        if self._symbols.is_late(expression) or self._reader.has_read_symbols(expression):
            return self._reader.has_failed or branches.is_only_shown(frame)
        return type(number) is torch.SymInt and branches.is_passed_to_check(frame)

    def _shown(self, field: Field) -> str:
        """A value in the message of an error, if one rank can compute it."""

        def known_of_input(value: Traced) -> Known:
            is_plain = not internals.is_dtensor(tensor := self._inputs.input_of(value)[1])
            return Known.FROM_INPUTS if is_plain and not tensor.is_meta else Known.AT_RUN_TIME

        with contextlib.suppress(Exception):
            if (sources := Sources(self._symbols, known_of_input)).known(field.value) <= Known.FROM_INPUTS:
                replay = Replay(self._symbols, sources, self._inputs.input_of)
                return replay.value(f"{replay.constant(shown)}({replay.name(field.value)}, {field.spec!r})")
        return shown(None, None)


def _is_number(value: object) -> bool:
    return type(value) in (bool, int, float, torch.SymInt, torch.SymFloat)


def _plain(number: Any) -> Any:
    convert = {torch.SymInt: operator.index, torch.SymFloat: float, torch.SymBool: bool}.get(type(number))
    return convert(number) if convert else number
