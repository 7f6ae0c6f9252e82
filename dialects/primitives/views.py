"""Ops that rearrange elements. Values have no strides: generated code views where it can."""

from dataclasses import replace

from ...sharding.rules import FactorRule, PiecesRule, ReshapeRule, Rule, aligned
from ...sharding.sizes import Shape, Size, product, total
from ...sharding.tensor_type import TensorType
from ..primitive import Piece, Primitive, Types, primitive, require, require_dim, resized, shapes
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
    is_view = True
    shape: Shape

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        before, after = tensor.numel, product(self.shape)
        # Symbolic counts can be equal for reasons that only the program's guards know.
        decidable = isinstance(before, int) and isinstance(after, int)
        require(before == after or not decidable, f"{tensor} does not have {after} elements")
        require(not any(map(_is_negative, self.shape)), "a size is negative")
        return [TensorType(tensor.dtype, self.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        return ReshapeRule(shapes(operands), shapes(results), linear=_LINEAR)

    def localized(self, piece: Piece) -> Primitive:
        return Reshape(piece.results[0].shape)


@primitive
class Transpose(Primitive):
    """Dimension `i` of the result is dimension `order[i]` of the operand."""

    names = ("transpose",)
    is_view = True
    order: tuple[int, ...]

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        require(sorted(self.order) == list(range(tensor.rank)), f"its order must permute those of {tensor}")
        return [TensorType(tensor.dtype, tuple(tensor.shape[dim] for dim in self.order))]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = [range(len(self.order)), self.order]
        return FactorRule(shapes(operands), shapes(results), labels, linear=_LINEAR)


@primitive
class Broadcast(Declaring):
    """Repeats along dimensions of size 1 and along new leading ones, which may take any layout."""

    names = ("broadcast",)
    is_view = True

    def signature(self, operands: Types) -> Types:
        (tensor,) = operands
        fits = all(size in (1, new) for size, new in zip(tensor.shape[::-1], self.type.shape[::-1]))
        require(fits and tensor.rank <= self.type.rank, f"{tensor} does not broadcast to {self.type}")
        return [TensorType(tensor.dtype, self.type.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        labels = aligned(shapes([*operands, *results]))
        return FactorRule(shapes(operands), shapes(results), labels, linear=_LINEAR)


@primitive
class Slice(Primitive):
    """`length` items along `dim`, from `start` in steps of `step`."""

    names = ("slice",)
    is_view = True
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
    is_view = True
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


@primitive
class Concat(Primitive):
    """Joins its operands along `dim`."""

    names = ("concat",)
    arity = (1, None)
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
