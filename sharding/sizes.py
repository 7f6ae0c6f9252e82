"""Sizes: integers, or canonical polynomials over symbols and a few integer functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import NamedTuple, TypeAlias

from ..errors import IRError
from .limits import MAX_TERMS

# Two that most divisors divide, and then small ones.
_TRIED_SIZES = (720720 << 16, 720720 << 17, *range(1, 257))


class Atom(NamedTuple):
    """A symbol, or a function applied to sizes. Atoms sort by their text."""

    text: str
    function: str = ""
    arguments: Shape = ()


_Terms: TypeAlias = dict[tuple[Atom, ...], int]


class Expr:
    """A polynomial that is not a constant. Two are equal when their texts are."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=_term_order))
        self.text = self.format(lambda atom: atom.text)

    def format(self, spell: Callable[[Atom], str]) -> str:
        text = ""
        for atoms, weight in self.terms.items():
            factors = [str(abs(weight))] if abs(weight) != 1 or not atoms else []
            sign = ("-" if weight < 0 else "") if not text else (" - " if weight < 0 else " + ")
            text += sign + "*".join(factors + [spell(atom) for atom in atoms])
        return text

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for atoms, weight in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + weight
        return _size(terms)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        if len(self.terms) * len(_terms(other)) > MAX_TERMS:
            raise IRError(f"a product of sizes has more than {MAX_TERMS} terms")
        terms: _Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return _size(terms)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def _term_order(term: tuple[tuple[Atom, ...], int]) -> tuple[int, tuple[Atom, ...]]:
    return -len(term[0]), term[0]


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def _size(terms: _Terms) -> Size:
    terms = {atoms: weight for atoms, weight in terms.items() if weight}
    return Expr(terms) if any(terms) else terms.get((), 0)


def symbol(name: str) -> Expr:
    return Expr({(Atom(name),): 1})


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return result


def divide(size: Size, by: Size) -> Size | None:
    """The quotient, if `by` divides `size` whatever the symbols are."""
    if isinstance(size, int) and isinstance(by, int):
        return size // by if by and size % by == 0 else None
    if by == 0:
        return None
    lead, lead_weight = next(iter(_terms(by).items()))
    quotient: Size = 0
    while size != 0:
        atoms, weight = next(iter(_terms(size).items()))
        rest = list(atoms)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if weight % lead_weight:
            return None
        step = _size({tuple(rest): weight // lead_weight})
        quotient, size = quotient + step, size - step * by
    return quotient


def chunk_start(size: int, ways: int, index: int) -> int:
    """Where piece `index` starts when `torch.chunk` cuts `size` items into `ways` pieces."""
    return min(size, -(-size // ways) * index)


def chunk(size: int, ways: int, index: int) -> int:
    """The length of that piece, which may be zero."""
    return chunk_start(size, ways, index + 1) - chunk_start(size, ways, index)


FUNCTIONS: dict[str, tuple[int, Callable[..., int]]] = {
    "div": (2, lambda a, b: a // b),
    "mod": (2, lambda a, b: a % b),
    "min": (2, min),
    "max": (2, max),
    "chunk": (3, chunk),
    "chunk_start": (3, chunk_start),
}


def call(function: str, *arguments: Size) -> Size:
    """Apply one of `FUNCTIONS`, simplifying where the result is evident."""
    if all(isinstance(argument, int) for argument in arguments):
        return FUNCTIONS[function][1](*arguments)
    if function in ("min", "max"):
        gap = arguments[0] - arguments[1]
        if isinstance(gap, int):
            return arguments[(gap > 0) == (function == "min")]
        arguments = tuple(sorted(arguments, key=str))
    elif (even := divide(arguments[0], arguments[1])) is not None:
        return 0 if function == "mod" else even * arguments[2] if function == "chunk_start" else even
    text = f"{function}({', '.join(map(str, arguments))})"
    return Expr({(Atom(text, function, arguments),): 1})


def evaluate(size: Size, value_of: Callable[[str], int]) -> int:
    if isinstance(size, int):
        return size
    result = 0
    for atoms, weight in size.terms.items():
        for atom in atoms:
            if atom.function:
                weight *= FUNCTIONS[atom.function][1](*(evaluate(a, value_of) for a in atom.arguments))
            else:
                weight *= value_of(atom.text)
        result += weight
    return result


def symbols_of(size: Size) -> list[str]:
    if isinstance(size, int):
        return []
    atoms = [atom for term in size.terms for atom in term]
    nested = [name for atom in atoms for argument in atom.arguments for name in symbols_of(argument)]
    return [atom.text for atom in atoms if not atom.function] + nested


def may_be_equal(left: Size, right: Size, known: Mapping[str, int]) -> bool:
    """Whether two sizes can be the same for reasons that their text does not show, such as a guard.

    They must be for the `known` values of symbols. They must also be for more than one value of any
    other symbol, which would otherwise be a constant.
    """
    gap = left - right
    free = set(symbols_of(gap)).difference(known)
    if isinstance(gap, Expr) and len(free) > 1:
        is_polynomial = not any(atom.function for atoms in gap.terms for atom in atoms)
        return not is_polynomial or len({weight > 0 for weight in gap.terms.values()}) > 1

    def is_closed_at(value: int) -> bool:
        try:
            return evaluate(gap, lambda name: known.get(name, value)) == 0
        except ZeroDivisionError:
            return False

    return len(list(islice(filter(is_closed_at, _TRIED_SIZES), 2))) == 2


def to_python(size: Size, names: Mapping[str, str]) -> str:
    """A Python expression, in which `chunk` and `chunk_start` are this module's."""

    def spell(atom: Atom) -> str:
        if not atom.function:
            return names[atom.text]
        arguments = [to_python(argument, names) for argument in atom.arguments]
        if operator := {"div": "//", "mod": "%"}.get(atom.function):
            return f"(({arguments[0]}) {operator} ({arguments[1]}))"
        return f"{atom.function}({', '.join(arguments)})"

    return str(size) if isinstance(size, int) else size.format(spell)
