"""Ops that rearrange elements. Values have no strides: generated code views where it can."""

from collections.abc import Sequence
from dataclasses import replace

from ...sharding.rules import FactorRule, PiecesRule, ReshapeRule, Rule, aligned
from ...sharding.sizes import Shape, Size, product, total
from ...sharding.tensor_type import TensorType
from ..indexing import ZERO, Bound, Position, Read, is_nonnegative, replaced, reshaped
from ..primitive import Piece, Primitive, Types, primitive, require, require_dim, resized, shapes
from ..traits import Extents, row_major_strides
from .factories import Declaring

_LINEAR = ((0,),)


def _is_negative(size: Size) -> bool:
    return isinstance(size, int) and size < 0


def _rule_but_for(dim: int, operands: Types, results: Types) -> Rule:
    labels = aligned(shapes([*operands, *results]), [dim])
    return FactorRule(shapes(operands), shapes(results), labels, linear=_LINEAR)


@primitive
class Reshape(Primitive):
    """The same elements in row-major order, in another shape."""

    names = ("reshape",)
    is_view = is_fusible = keeps_elements = True
    shape: Shape

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        before, after = tensor.numel, product(self.shape)
        # Symbolic counts may be equal and spelled differently. The verifier compares those.
        decidable = isinstance(before, int) and isinstance(after, int)
        require(before == after or not decidable, f"{tensor} does not have {after} elements")
        require(not any(map(_is_negative, self.shape)), "a size is negative")
        return [TensorType(tensor.dtype, self.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        return ReshapeRule(shapes(operands), shapes(results), linear=_LINEAR)

    def localized(self, piece: Piece) -> Primitive:
        return Reshape(piece.results[0].shape)

    def equal_sizes(self, operands: Types) -> Sequence[tuple[Size, Size]]:
        return [(operands[0].numel, product(self.shape))]

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return (Read(0, reshaped(at, self.shape, shapes[0])),)

    def view_strides(self, shape: Extents, strides: Extents, new_shape: Extents) -> Extents | None:
        """The strides, if each run of dimensions that is dense becomes a run of the new shape."""
        if 0 in shape:
            return row_major_strides(new_shape)
        runs: list[tuple[int, int]] = []
        for size, stride in zip(shape[::-1], strides[::-1]):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            elif size != 1:
                runs.append((size, stride))
        found, left, stride = [], 1, 1
        for size in new_shape[::-1]:
            if left == 1 and runs:
                left, stride = runs.pop(0)
            if not size or left % size:
                return None
            found.append(stride)
            left, stride = left // size, stride * size
        return tuple(found[::-1])


@primitive
class Transpose(Primitive):
    """Permutes dimensions: number `i` of the result is number `order[i]` of the operand."""

    names = ("transpose",)
    is_view = is_fusible = keeps_elements = True
    order: tuple[int, ...]

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        require(sorted(self.order) == list(range(tensor.rank)), f"its order must permute those of {tensor}")
        return [TensorType(tensor.dtype, tuple(tensor.shape[dim] for dim in self.order))]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = [range(len(self.order)), self.order]
        return FactorRule(shapes(operands), shapes(results), labels, linear=_LINEAR)

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
        return [operands[0] and operands[0].permuted(self.order)]

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return (Read(0, tuple(at[self.order.index(dim)] for dim in range(len(self.order)))),)

    def view_strides(self, shape: Extents, strides: Extents, new_shape: Extents) -> Extents:
        return tuple(strides[dim] for dim in self.order)


@primitive
class Broadcast(Declaring):
    """Repeats along dimensions of size 1 and along new leading ones, which may take any layout."""

    names = ("broadcast",)
    is_view = is_fusible = True

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        fits = all(size in (1, new) for size, new in zip(tensor.shape[::-1], self.type.shape[::-1]))
        require(fits and tensor.rank <= self.type.rank, f"{tensor} does not broadcast to {self.type}")
        return [TensorType(tensor.dtype, self.type.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = aligned(shapes([*operands, *results]))
        return FactorRule(shapes(operands), shapes(results), labels, linear=_LINEAR)

    def view_strides(self, shape: Extents, strides: Extents, new_shape: Extents) -> Extents:
        kept = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides))
        return (0,) * (len(new_shape) - len(kept)) + kept


@primitive
class Slice(Primitive):
    """`length` items along `dim`, from `start` in steps of `step`."""

    names = ("slice",)
    is_view = is_fusible = selects = keeps_order = True
    dim: int
    start: Size
    length: Size
    step: int = 1

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        require_dim(tensor, self.dim)
        spare = tensor.shape[self.dim] - 1 - self.start - (self.length - 1) * self.step
        outside = any(map(_is_negative, (self.start, self.length, spare if self.length != 0 else 0)))
        require(self.step > 0 and not outside, f"the slice does not lie within {tensor}")
        return [TensorType(tensor.dtype, resized(tensor.shape, self.dim, self.length))]

    def rule(self, operands: Types, results: Types) -> Rule:
        return _rule_but_for(self.dim, operands, results)

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return (Read(0, replaced(at, self.dim, at[self.dim].moved(self.start, self.step))),)


@primitive
class Pad(Primitive):
    """Adds zeros before and after, along `dim`."""

    names = ("pad",)
    dim: int
    before: Size
    after: Size

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        require_dim(tensor, self.dim)
        require(not _is_negative(self.before) and not _is_negative(self.after), "its padding is negative")
        size = self.before + tensor.shape[self.dim] + self.after
        return [TensorType(tensor.dtype, resized(tensor.shape, self.dim, size))]

    def rule(self, operands: Types, results: Types) -> Rule:
        return _rule_but_for(self.dim, operands, results)


@primitive
class Split(Primitive):
    """Cuts `dim` into consecutive pieces. If each piece is split on its own, nothing moves."""

    names = ("split",)
    is_view = is_fusible = selects = keeps_order = True
    dim: int
    sizes: Shape

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        require_dim(tensor, self.dim)
        fits = self.sizes and total(self.sizes) == tensor.shape[self.dim]
        require(fits and not any(map(_is_negative, self.sizes)), f"its sizes do not add up to {tensor}'s")
        return [TensorType(tensor.dtype, resized(tensor.shape, self.dim, size)) for size in self.sizes]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = aligned(shapes([*operands, *results]))
        return PiecesRule(shapes(operands), shapes(results), labels, dim=self.dim, linear=_LINEAR)

    def localized(self, piece: Piece) -> Primitive:
        return replace(self, sizes=tuple(tensor.shape[self.dim] for tensor in piece.results))

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        return (Read(0, replaced(at, self.dim, at[self.dim].moved(total(self.sizes[:result])))),)


@primitive
class Concat(Primitive):
    """Joins its operands along `dim`."""

    names = ("concat",)
    arity = (1, None)
    is_fusible = has_branches = keeps_order = True
    dim: int

    def signature(self, operands: Types) -> Types:
        for tensor in operands:
            require_dim(tensor, self.dim)
        others = {(tensor.dtype, resized(tensor.shape, self.dim, 0)) for tensor in operands}
        require(len(others) == 1, f"its operands may differ only in dimension {self.dim}")
        size = total(tensor.shape[self.dim] for tensor in operands)
        return [TensorType(operands[0].dtype, resized(operands[0].shape, self.dim, size))]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels, count = aligned(shapes([*operands, *results])), len(operands)
        linear = [tuple(range(count))]
        return PiecesRule(
            shapes(operands), shapes(results), labels, dim=self.dim, joined=count, linear=linear
        )

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        index, sizes, found = at[self.dim], [shape[self.dim] for shape in shapes], []
        for port, size in enumerate(sizes):
            start, bounds = total(sizes[:port]), []
            if port > 0 and not is_nonnegative(index.offset - start):
                bounds.append(Bound(index, start, True))
            if port < len(sizes) - 1 and not is_nonnegative(start + size - 1 - index.highest):
                bounds.append(Bound(index, start + size, False))
            position = replaced(at, self.dim, ZERO if size == 1 else index.moved(-start))
            found.append(Read(port, position, tuple(bounds)))
        return tuple(found)
