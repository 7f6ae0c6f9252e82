"""Proves what a tensor holds when it is made from positions alone, as attention masks often are."""

from functools import cache
from typing import NamedTuple

from ...dialects.ops import Value, primitive_of, producer, type_of
from ...dialects.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Iota,
    Opaque,
    Pointwise,
    Reshape,
    Slice,
    Split,
    Transpose,
)
from ...sharding.sizes import Size, total
from .folds import number


class Affine(NamedTuple):
    """A tensor of `offset + sum(slopes[d] * index[d])`, with `d` counted from the right.

    With `is_test`, the element says whether that sum is at least zero.
    """

    offset: Size
    slopes: tuple[tuple[int, int], ...] = ()
    is_test: bool = False

    def slope(self, dim: int) -> int:
        return dict(self.slopes).get(dim, 0)

    def moved(self, dims: dict[int, int]) -> "Affine | None":
        if not all(dim in dims for dim, _ in self.slopes):
            return None
        return self._replace(slopes=tuple(sorted((dims[dim], slope) for dim, slope in self.slopes)))

    def plus(self, other: "Affine", sign: int) -> "Affine":
        dims = sorted({dim for dim, _ in self.slopes + other.slopes})
        slopes = [(dim, self.slope(dim) + sign * other.slope(dim)) for dim in dims]
        return Affine(self.offset + sign * other.offset, tuple(entry for entry in slopes if entry[1]))


_TRUE = Affine(1)


class AffineAnalysis:
    def __init__(self) -> None:
        self.of = cache(self._of)

    def _of(self, value: Value) -> Affine | None:
        tensor, primitive = type_of(value), primitive_of(value)
        if tensor.dtype not in ("i64", "bool") or primitive is None:
            return None
        if isinstance(primitive, Constant):
            filling = number(value)
            return Affine(int(filling)) if isinstance(filling, int) else None
        if isinstance(primitive, Iota):
            return Affine(primitive.start, ((-1, 1),) if tensor.shape != (1,) else ())
        operands = producer(value).operands
        if not operands or (first := self.of(operands[0])) is None:
            return None
        source = type_of(operands[0])
        match primitive:
            case Broadcast():
                return first
            case Cast("i64") if not first.is_test:
                return first
            case Transpose(order):
                return first.moved({old - len(order): new - len(order) for new, old in enumerate(order)})
            case Reshape():
                old, new = (
                    [(d - t.rank, s) for d, s in enumerate(t.shape) if s != 1] for t in (source, tensor)
                )
                same = [size for _, size in old] == [size for _, size in new]
                return first.moved({a: b for (a, _), (b, _) in zip(old, new)} if same else {})
            case Slice(dim, start, _, 1):
                return _shifted(first, dim - tensor.rank, start, tensor.shape[dim])
            case Split(dim, sizes):
                start = total(sizes[: producer(value).results.index(value)])
                return _shifted(first, dim - tensor.rank, start, tensor.shape[dim])
            case Concat(dim):
                return self._joined(list(operands), dim, dim - tensor.rank)
            case Pointwise(kind) if len(operands) == 2 and (second := self.of(operands[1])) is not None:
                return _combined(kind, first, second)
            case Opaque(target="aten.index.Tensor") if not first.slopes or len(operands) == 1 + source.rank:
                return self._indexed(first, list(operands[1:]))
            case Opaque(target="aten.cumsum.default") if first == Affine(0):
                return first
        return None

    def _indexed(self, table: Affine, indices: list[Value]) -> Affine | None:
        result = table._replace(slopes=())
        for dim, slope in table.slopes:
            index = self.of(indices[dim]) if type_of(indices[dim]).dtype == "i64" else None
            # A negative index would count from the end.
            terms = [index.offset, *dict(index.slopes).values()] if index else [-1]
            if index is None or not all(isinstance(term, int) and term >= 0 for term in terms):
                return None
            result = result.plus(index, slope)._replace(is_test=table.is_test)
        return result

    def _joined(self, pieces: list[Value], dim: int, from_right: int) -> Affine | None:
        """The line that the pieces continue, if there is one."""
        known = [found for piece in pieces if (found := self.of(piece)) and not found.is_test]
        if len(known) != len(pieces):
            return None
        slope = max((found.slope(from_right) for found in known), key=abs)
        line = known[0].plus(Affine(0, ((from_right, slope - known[0].slope(from_right)),)), 1)
        start: Size = 0
        for piece, found in zip(pieces, known):
            if found != _shifted(line, from_right, start, type_of(piece).shape[dim]):
                return None
            start = start + type_of(piece).shape[dim]
        return line


def _shifted(line: Affine, dim: int, start: Size, length: Size) -> Affine:
    slopes = tuple(entry for entry in line.slopes if entry[0] != dim or length != 1)
    return Affine(line.offset + line.slope(dim) * start, slopes, line.is_test)


def _combined(kind: str, left: Affine, right: Affine) -> Affine | None:
    if kind == "and" and _TRUE in (left, right) and (other := right if left == _TRUE else left):
        return other if other.is_test or other == _TRUE else None
    if left.is_test or right.is_test:
        return None
    if kind in ("add", "sub"):
        return left.plus(right, 1 if kind == "add" else -1)
    gap = right.plus(left, -1) if kind in ("le", "lt") else left.plus(right, -1)
    if kind in ("eq", "ne") and not gap.slopes and isinstance(gap.offset, int):
        return Affine(int((gap.offset == 0) == (kind == "eq")))
    if kind in ("le", "ge", "lt", "gt"):
        return Affine(gap.offset - (kind in ("lt", "gt")), gap.slopes, is_test=True)
    return None
