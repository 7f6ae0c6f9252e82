"""Compares sums and products of sizes that are each at least 2.

Each size is written as 2 plus a number that is not negative. A polynomial in those whose coefficients all
have one sign has that sign itself.
"""

from collections import Counter
from collections.abc import Container
from functools import reduce
from itertools import product
from typing import Any, TypeAlias

# By the sorted names of a term's factors, its coefficient.
Polynomial: TypeAlias = dict[tuple[str, ...], int]

# A product of more sizes has too many terms to be worth it.
_MAX_TERMS = 64


def _sum(left: Polynomial, right: Polynomial) -> Polynomial:
    return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Counter[tuple[str, ...]] = Counter()
    for (first, a), (second, b) in product(left.items(), right.items()):
        result[tuple(sorted(first + second))] += a * b
    return dict(result)


def polynomial_of(expression: Any, sizes: Container[Any]) -> Polynomial | None:
    """A sympy expression as a polynomial, unless it has other functions, or symbols that are no `sizes`."""
    if expression.is_Integer:
        return {(): int(expression)}
    if expression in sizes:
        return {(): 2, (expression.name,): 1}
    if expression.is_Pow and expression.exp in (2, 3):
        factors = [expression.base] * int(expression.exp)
    elif expression.is_Add or expression.is_Mul:
        factors = expression.args
    else:
        return None
    parts = [part for factor in factors if (part := polynomial_of(factor, sizes)) is not None]
    if len(parts) < len(factors) or 2 ** len(parts) > _MAX_TERMS:
        return None
    return reduce(_sum if expression.is_Add else _product, parts)


def signs_of_difference(left: Polynomial, right: Polynomial) -> set[int]:
    """Which of -1, 0 and 1 the sign of `left - right` may be."""
    difference = {term: left.get(term, 0) - right.get(term, 0) for term in left | right}
    constant = difference.pop((), 0)
    least = -1 if any(factor < 0 for factor in difference.values()) else (constant > 0) - (constant < 0)
    most = 1 if any(factor > 0 for factor in difference.values()) else (constant > 0) - (constant < 0)
    return set(range(least, most + 1))
