"""Whether an op may work on each rank's part of a sum without overflowing where the whole sum would not.

Parts can be far larger than their sum, so they may pass only through factors that cannot enlarge them.
"""

from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Broadcast, Constant, Matmul, Pointwise, Reshape, Slice, Softmax, Transpose
from ...sharding.dtypes import DTYPES
from ...sharding.sizes import Expr
from ..simplify.folds import number, source


def _origin(value: Value) -> Value:
    """The value before it was cast, repeated or laid out."""
    while (primitive := primitive_of(value)) is not None and len(producer(value).operands) == 1:
        if not (primitive.relays or isinstance(primitive, Broadcast | Reshape | Slice | Transpose)):
            break
        value = source(value)
    return value


def _is_at_most_one(factor: Value) -> bool:
    factor = _origin(factor)
    match primitive_of(factor):
        case Pointwise(kind="sigmoid" | "tanh" | "sin" | "cos") | Softmax(kind="softmax" | "safe_softmax"):
            return True
    constant = number(factor)
    return type_of(factor).dtype == "bool" or (isinstance(constant, int | float) and abs(constant) <= 1)


def _is_at_least_one(divisor: Value) -> bool:
    primitive = primitive_of(divisor := _origin(divisor))
    if isinstance(primitive, Constant) and isinstance(primitive.value, Expr):
        return True
    return isinstance(constant := number(divisor), int | float) and abs(constant) >= 1


def keeps_range(op: Op, partial_ports: tuple[int, ...]) -> bool:
    """Whether `op`, which is linear in these operands, is safe to run while they are partial."""
    if DTYPES[type_of(op.results[0]).dtype].kind == "int":
        # Integers wrap around, and their sum comes out the same.
        return True
    match op.primitive:
        case Pointwise(kind="mul"):
            return _is_at_most_one(op.operands[1 - partial_ports[0]])
        case Pointwise(kind="div"):
            return _is_at_least_one(op.operands[1])
    return not isinstance(op.primitive, Matmul)
