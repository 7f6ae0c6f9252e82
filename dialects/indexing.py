"""Index arithmetic for fused kernels, in a canonical form so that equal accesses compare equal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ..sharding.sizes import Shape, Size, divide, product, total


class Digit(NamedTuple):
    """`base // step % extent`, where `base` is a loop variable's name or an index that did not simplify."""

    base: str | Index
    step: Size
    extent: Size


class Index(NamedTuple):
    """`offset`, plus each digit times its weight."""

    terms: tuple[tuple[Digit, Size], ...] = ()
    offset: Size = 0

    @property
    def variables(self) -> frozenset[str]:
        bases = [digit.base for digit, _ in self.terms]
        return frozenset(name for b in bases for name in ([b] if isinstance(b, str) else b.variables))

    @property
    def highest(self) -> Size:
        return self.offset + total(weight * (digit.extent - 1) for digit, weight in self.terms)

    def moved(self, offset: Size, scale: int = 1) -> Index:
        return _index([(digit, weight * scale) for digit, weight in self.terms], self.offset * scale + offset)


# One index for each dimension of a tensor.
Position: TypeAlias = tuple[Index, ...]
ZERO = Index()


class Bound(NamedTuple):
    """`index < limit`, or with `is_lower`, `index >= limit`."""

    index: Index
    limit: Size
    is_lower: bool


class Read(NamedTuple):
    """One read: of the operand at `port`, at `position`, wherever `bounds` hold."""

    port: int
    position: Position
    bounds: tuple[Bound, ...] = ()


def replaced(position: Position, dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])


def broadcast_from(position: Position, shape: Shape) -> Position:
    """The element of a tensor of this shape that broadcasting shows at `position`."""
    return tuple(ZERO if size == 1 else i for i, size in zip(position[len(position) - len(shape) :], shape))


def variable(name: str, extent: Size) -> Index:
    return _index([(Digit(name, 1, extent), 1)], 0)


def is_nonnegative(size: Size) -> bool:
    """Whether that is evident, whatever the symbols are."""
    return size >= 0 if isinstance(size, int) else all(weight >= 0 for weight in size.terms.values())


def _index(terms: Iterable[tuple[Digit, Size]], offset: Size) -> Index:
    weights: dict[Digit, Size] = {}
    for digit, weight in terms:
        if digit.extent != 1 and weight != 0:
            weights[digit] = weights.get(digit, 0) + weight
    while pair := _neighbours(weights):
        low, high = pair
        joined, weight = low._replace(extent=low.extent * high.extent), weights.pop(low)
        del weights[high]
        weights[joined] = weights.get(joined, 0) + weight
    return Index(tuple(sorted(weights.items(), key=repr, reverse=True)), offset)


def _neighbours(weights: dict[Digit, Size]) -> tuple[Digit, Digit] | None:
    """Two digits that together are one longer digit."""
    for low, weight in weights.items():
        for high in weights:
            follows = high is not low and high.base == low.base and high.step == low.step * low.extent
            if follows and weights[high] == weight * low.extent:
                return low, high
    return None


def weighted(position: Sequence[Index], strides: Sequence[Size]) -> Index:
    pairs = list(zip(position, strides))
    terms = [(digit, weight * stride) for index, stride in pairs for digit, weight in index.terms]
    return _index(terms, total(index.offset * stride for index, stride in pairs))


@lru_cache(maxsize=1 << 14)
def flatten(position: Position, shape: Shape) -> Index:
    """The element's number in row-major order."""
    return weighted(position, [product(shape[dim + 1 :]) for dim in range(len(shape))])


@lru_cache(maxsize=1 << 14)
def unflatten(index: Index, shape: Shape) -> Position:
    position = [ZERO] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for dim in reversed(dims[1:]):
        index, position[dim] = _divided(index, shape[dim], product(shape[:dim]))
    if dims:
        position[dims[0]] = index
    return tuple(position)


def reshaped(position: Position, shape: Shape, new_shape: Shape) -> Position:
    """The same element's position in `new_shape`.

    Runs of dimensions that hold the same elements are converted on their own, which divides less.
    """
    ends = {product(new_shape[:end]): end for end in range(1, len(new_shape))}
    for end in range(1, len(shape)):
        if (other := ends.get(product(shape[:end]))) and product(shape[end:]) == product(new_shape[other:]):
            head = unflatten(flatten(position[:end], shape[:end]), new_shape[:other])
            return head + reshaped(position[end:], shape[end:], new_shape[other:])
    return unflatten(flatten(position, shape), new_shape)


def _divided(index: Index, size: Size, quotients: Size) -> tuple[Index, Index]:
    """The quotient, which lies below `quotients`, and the remainder."""
    high: list[tuple[Digit, Size]] = []
    low: list[tuple[Digit, Size]] = []
    for digit, weight in index.terms:
        if (share := divide(weight, size)) is not None:
            high.append((digit, share))
        elif (fit := divide(size, weight)) is not None and (rest := divide(digit.extent, fit)) is not None:
            high.append((Digit(digit.base, digit.step * fit, rest), 1))
            low.append((digit._replace(extent=fit), weight))
        else:
            low.append((digit, weight))
    if isinstance(index.offset, int) and isinstance(size, int):
        carried = index.offset // size
    else:
        carried = divide(index.offset, size) or 0
    remainder = _index(low, index.offset - carried * size)
    if is_nonnegative(remainder.offset) and is_nonnegative(size - 1 - remainder.highest):
        return _index(high, carried), remainder
    return _index([(Digit(index, size, quotients), 1)], 0), _index([(Digit(index, 1, size), 1)], 0)
