"""The ops through which the host acts on a tensor's value. Their operand is whole, so all ranks act alike."""

from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require


@primitive
class BindSize(Primitive):
    """Gives `symbol` the value of an i64 scalar, for the rest of forward and for backward."""

    names = ("bind_size",)
    has_effect = True
    symbol: str

    @property
    def bound_symbols(self) -> tuple[str, ...]:
        return (self.symbol,)

    def signature(self, operands: Types) -> Types:
        require(operands[0] == TensorType("i64", ()), "it takes an i64 scalar")
        return []


@primitive
class Check(Primitive):
    """Raises unless a bool scalar is true, once the phase's collectives have finished.

    The driver knows the program's own error by the `label`.
    """

    names = ("check",)
    has_effect = True
    label: str = ""

    def signature(self, operands: Types) -> Types:
        require(operands[0] == TensorType("bool", ()), "it takes a bool scalar")
        return []
