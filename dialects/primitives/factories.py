"""Ops without operands. They take any layout but a partial one, and make only their own shard."""

from dataclasses import replace

from ...sharding.rules import FactorRule, Rule
from ...sharding.sizes import Size
from ...sharding.tensor_type import TensorType
from ..literals import Scalar
from ..primitive import Piece, Primitive, Types, primitive, require, shapes
from ..traits import Magnitudes


@primitive
class Declaring(Primitive):
    """The base of the ops that state their result's type."""

    type: TensorType

    @property
    def declared(self) -> TensorType:
        return self.type

    def declaring(self, result: TensorType) -> Primitive:
        return replace(self, type=result)


@primitive
class Constant(Declaring):
    """A tensor filled with one value."""

    names = ("constant",)
    arity = (0, 0)
    is_factory = is_fusible = True
    value: Size | Scalar

    @property
    def magnitudes(self) -> Magnitudes:
        number = self.value.value if isinstance(self.value, Scalar) else self.value
        # A symbolic one is a count of elements, as a mean divides by.
        return Magnitudes(abs(number), abs(number)) if isinstance(number, int | float) else Magnitudes(1.0)

    def signature(self, operands: Types) -> Types:
        return [self.type.whole]

    def rule(self, operands: Types, results: Types) -> Rule:
        return FactorRule((), shapes(results), [range(self.type.rank)])


@primitive
class Iota(Declaring):
    """The i64 vector `start, start + 1, ...`: how a program knows global positions."""

    names = ("iota",)
    arity = (0, 0)
    is_factory = is_fusible = True
    start: Size = 0

    def signature(self, operands: Types) -> Types:
        require(self.type.rank == 1 and self.type.dtype == "i64", "it makes one dimension of i64")
        return [self.type.whole]

    def rule(self, operands: Types, results: Types) -> Rule:
        return FactorRule((), shapes(results), [[0]], contiguous=[0])

    def localized(self, piece: Piece) -> Primitive:
        return Iota(piece.results[0], self.start + piece.start(0, 0))
