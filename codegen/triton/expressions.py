"""Triton's spelling of each pointwise op. Floats narrower than f32 are held as f32, rounded to their type."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...sharding.dtypes import DTYPES, accumulator, is_float

TYPES = {
    "f64": "tl.float64",
    "f32": "tl.float32",
    "f16": "tl.float16",
    "bf16": "tl.bfloat16",
    "i64": "tl.int64",
    "i32": "tl.int32",
    "i16": "tl.int16",
    "i8": "tl.int8",
    "u8": "tl.uint8",
    "bool": "tl.int1",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BUILT_IN = frozenset("abs exp log sin cos erf floor ceil".split())
# Their results are values of the operands' type already.
_EXACT = frozenset("neg abs relu maximum minimum where relu_backward floor ceil".split())
# Eager does not round a Python number that it does arithmetic with.
_TAKE_WIDE_NUMBERS = frozenset("add sub mul div pow".split())
_POWERS = {
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "fn.sqrt({0})",
    -0.5: "fn.rsqrt({0})",
    -1: "fn.reciprocal({0})",
    -2: "fn.reciprocal({0} * {0})",
}


class Term(NamedTuple):
    """A name in the kernel, or a number. `variables` are the loop variables that it depends on."""

    text: str
    variables: frozenset[str] = frozenset()
    number: bool | int | float | None = None


def held_as(dtype: str) -> str:
    return accumulator(dtype) if is_float(dtype) else dtype


def _is_float8(dtype: str) -> bool:
    return is_float(dtype) and DTYPES[dtype].bytes == 1


def rounded(text: str, dtype: str) -> str:
    return text if held_as(dtype) == dtype else f"fn.{dtype}({text})"


def loaded(load: str, dtype: str) -> str:
    """The loaded value as it is held. Float8 is read as bytes, since not every GPU has it."""
    if _is_float8(dtype):
        return f"fn.decode_{dtype}({load})"
    return load if held_as(dtype) == dtype else f"{load}.to(tl.float32)"


def stored(text: str, dtype: str) -> str:
    return f"fn.encode_{dtype}({text})" if _is_float8(dtype) else text


def limits(dtype: str) -> tuple[float, float]:
    if is_float(dtype):
        return -math.inf, math.inf
    count = 1 << 8 * DTYPES[dtype].bytes
    return (0, count - 1) if dtype == "u8" else (-count // 2, count // 2 - 1)


def number(value: float, dtype: str) -> Term:
    if dtype == "bool":
        return Term(repr(bool(value)), number=bool(value))
    if not is_float(dtype):
        low, high = map(int, limits(dtype))
        value = (int(value) - low) % (high - low + 1) + low
        return Term(repr(value), number=value)
    value = float(value)
    return Term(repr(value) if math.isfinite(value) else f'float("{value}")', number=value)


def _is_negative_zero(term: Term) -> bool:
    return term.text == "-0.0"


def typed(term: Term, dtype: str, rounds: bool = True) -> str:
    """A number as a value of `dtype`, where Triton would choose a type from the number alone."""
    if term.number is None:
        return term.text
    text = f"tl.full((), {term.text}, {TYPES[held_as(dtype)]})"
    if _is_negative_zero(term):
        return f"(tl.full((), 0.0, {TYPES[held_as(dtype)]}) * -1.0)"
    return rounded(text, dtype) if rounds and not _is_short(term) else text


def _is_short(term: Term) -> bool:
    """Whether every floating-point type holds this number exactly."""
    return term.number in (0, 1, -1, 2, -2, 0.5) and not _is_negative_zero(term)


def _operand(kind: str, term: Term, dtype: str, beside_tensor: bool) -> str:
    rounds = kind not in _TAKE_WIDE_NUMBERS
    is_exact = not rounds or held_as(dtype) == dtype or _is_short(term)
    is_weak = kind in _INFIX or kind in _COMPARISONS or (kind == "where" and _is_short(term))
    if is_weak and is_exact and beside_tensor and dtype != "bool" and not _is_negative_zero(term):
        return term.text
    return typed(term, dtype, rounds)


def _function(kind: str, operands: Sequence[Term], dtype: str) -> str:
    values = operands[kind == "where" :]
    beside_tensor = any(term.number is None for term in values)
    texts = [_operand(kind, term, dtype, beside_tensor) for term in values]
    if operator := _INFIX.get(kind) or _COMPARISONS.get(kind):
        return f"{texts[0]} {operator} {texts[1]}"
    match kind, operands[-1].number:
        case "where", _:
            return f"tl.where({typed(operands[0], 'bool')}, {', '.join(texts)})"
        case "not", _:
            return f"{texts[0]} == 0" if dtype == "bool" else f"~{texts[0]}"
        case "neg", _:
            # Triton subtracts from zero, which loses the sign of a zero.
            return f"{texts[0]} * -1.0" if is_float(dtype) else f"-{texts[0]}"
        case "pow", float(exponent) if exponent in _POWERS:
            return _POWERS[exponent].format(texts[0])
        case "div", float(divisor) if 2.0**-64 < abs(divisor) < 2.0**64 and operands[0].number is None:
            # As on CUDA in eager, where a quotient by a number is a product too.
            if abs(math.frexp(divisor)[0]) == 0.5 or held_as(dtype) != dtype:
                return f"{texts[0]} * {1 / divisor!r}"
    return f"{'tl' if kind in _BUILT_IN else 'fn'}.{kind}({', '.join(texts)})"


def pointwise(kind: str, operands: Sequence[Term], dtype: str) -> str:
    """The expression for a pointwise function of operands of type `dtype`."""
    text = _function(kind, operands, dtype)
    return text if kind in _EXACT or kind in _COMPARISONS else rounded(text, dtype)


def cast(term: Term, source: str, dtype: str) -> str:
    text = typed(term, source)
    if dtype == "bool":
        return f"{text} != 0"
    if is_float(source) and not is_float(dtype) and DTYPES[dtype].bytes < 4:
        text = f"{text}.to(tl.int32)"
    text = text if held_as(source) == held_as(dtype) else f"{text}.to({TYPES[held_as(dtype)]})"
    return text if source in (dtype, "bool") else rounded(text, dtype)
