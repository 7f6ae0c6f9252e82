"""Numbers that exist only while the graph runs. Python gets a symbol, and the graph does its arithmetic."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from ... import torch_internals as internals
from ...dialects.attributes import Origin
from .. import schemas
from ..errors import value_dependence
from ..symbolic import Symbols
from ..trace import BIND_SIZE, AtenCall, Traced, aten
from ..tracer import Tracer

# By the name of sympy's class, the op that computes it.
_COMPARISONS = {
    "Equality": aten.eq.Tensor,
    "Unequality": aten.ne.Tensor,
    "StrictLessThan": aten.lt.Tensor,
    "LessThan": aten.le.Tensor,
    "StrictGreaterThan": aten.gt.Tensor,
    "GreaterThan": aten.ge.Tensor,
    "And": aten.logical_and.default,
    "Or": aten.logical_or.default,
}
_ARITHMETIC = {
    "Add": aten.add.Tensor,
    "Mul": aten.mul.Tensor,
    "Max": aten.maximum.default,
    "Min": aten.minimum.default,
    "FloorDiv": aten.floor_divide.default,
    "CleanDiv": aten.floor_divide.default,
    "Mod": aten.remainder.Tensor,
    "PythonMod": aten.remainder.Tensor,
    "Pow": aten.pow.Tensor_Tensor,
    "PowByNatural": aten.pow.Tensor_Tensor,
    "FloatPow": aten.pow.Tensor_Tensor,
    "FloatTrueDiv": aten.div.Tensor,
    "IntTrueDiv": aten.div.Tensor,
}
_UNARY = {
    "Abs": aten.abs.default,
    "OpaqueUnaryFn_sqrt": aten.sqrt.default,
    "FloorToInt": aten.floor.default,
    "CeilToInt": aten.ceil.default,
    "RoundToInt": aten.round.default,
    "TruncToInt": aten.trunc.default,
}


def number_type(dtype: torch.dtype) -> torch.dtype:
    """The element type that holds what `item` gives."""
    return torch.float64 if dtype.is_floating_point else torch.int64


class LateNumbers:
    """The run-time symbols of one capture."""

    def __init__(self, tracer: Tracer, symbols: Symbols, locate: Callable[[], Origin]) -> None:
        self._tracer, self._symbols, self._locate = tracer, symbols, locate
        # The tensor that each symbol was read from. The others are sizes of an op's results.
        self._scalars: dict[Any, Traced] = {}
        self._device = torch.device("cpu")

    def apply(self, op: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Traced:
        """Record an op whose result has no dimensions."""
        device = next((x.device for x in args if isinstance(x, Traced)), self._device)
        result = Traced((), (), dtype, device)
        self._tracer.calls.append(AtenCall(op, schemas.in_order(op, args, kwargs), [result], self._locate()))
        return result

    def _cast(self, value: Traced, dtype: torch.dtype) -> Traced:
        value = self.apply(aten.view.default, value.dtype, value, []) if value.shape else value
        return value if value.dtype == dtype else self.apply(internals.CAST, dtype, value, dtype=dtype)

    def symbol_for(self, value: Traced, typical: int = 1) -> Any:
        """A SymBool, SymInt or SymFloat for a tensor's one element."""
        env, self._device = self._symbols.env, value.device
        with self._tracer.paused():
            if value.dtype == torch.bool:
                number = env.create_unbacked_symbool()
            else:
                is_float = value.dtype.is_floating_point
                number = env.create_unbacked_symfloat() if is_float else env.create_unbacked_symint()
        (symbol,) = internals.expression_of(number).free_symbols
        self._scalars[symbol] = self._cast(value, number_type(value.dtype))
        if not value.dtype.is_floating_point and self._tracer.calls is self._tracer.trace.forward:
            name = self._symbols.add_late(symbol, typical)
            self._tracer.calls.append(AtenCall(BIND_SIZE, [self._scalars[symbol], name], [], self._locate()))
        else:
            self._symbols.add_late(symbol, None)
        return number

    def is_from_scalars(self, expression: Any) -> bool:
        return not self._scalars.keys().isdisjoint(expression.free_symbols)

    def traced(self, expression: Any) -> Traced:
        """A tensor that holds the value of a sympy expression."""
        kind = type(expression).__name__
        if expression in self._scalars:
            return self._scalars[expression]
        if kind in ("BooleanTrue", "BooleanFalse"):
            return self.literal(bool(expression))
        if kind == "Not":
            return self.apply(aten.logical_not.default, torch.bool, self.traced(expression.args[0]))
        if kind in _COMPARISONS:
            parts = map(self.traced, expression.args)
            return reduce(lambda a, b: self.apply(_COMPARISONS[kind], torch.bool, a, b), parts)
        if expression.is_Number:
            return self.literal(int(expression) if expression.is_Integer else float(expression))
        if expression.is_integer and not self.is_from_scalars(expression):
            return self.literal(self._symbols.env.create_symintnode(expression, hint=None))
        if kind == "RoundDecimal" and expression.args[1].is_Integer:
            number, digits = self.traced(expression.args[0]), int(expression.args[1])
            return self.apply(aten.round.decimals, number.dtype, number, decimals=digits)
        parts = [self.traced(part) for part in expression.args]
        dtype = torch.int64 if expression.is_integer else torch.float64
        if kind in _ARITHMETIC:
            parts = [self._cast(part, dtype) for part in parts]
            return reduce(lambda a, b: self.apply(_ARITHMETIC[kind], dtype, a, b), parts)
        if kind in _UNARY:
            return self._cast(self.apply(_UNARY[kind], parts[0].dtype, parts[0]), dtype)
        if kind in ("ToFloat", "Identity"):
            return self._cast(parts[0], dtype)
        raise value_dependence(self._locate())

    def literal(self, number: Any) -> Traced:
        dtype = {bool: torch.bool, float: torch.float64}.get(type(number), torch.int64)
        return self.apply(aten.scalar_tensor.default, dtype, number, dtype=dtype, device=self._device)

    def tensor_of(self, number: Any) -> Traced:
        """A tensor that holds a number, symbolic or not."""
        if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self.traced(internals.expression_of(number))
        return self.literal(number)
