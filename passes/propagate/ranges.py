"""Whether an op may work on each rank's part of a sum without overflowing where the whole sum would not.

Parts can be far larger than their sum, so they may pass only through ops that cannot enlarge them.
"""

from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.traits import Magnitudes
from ...sharding.dtypes import is_float


def _maker(value: Value) -> Value:
    """The value before any view, cast or reshard."""
    while (primitive := primitive_of(value)) is not None and (primitive.relays or primitive.is_view):
        value = producer(value).operands[0]
    return value


def _magnitudes(value: Value) -> Magnitudes:
    if type_of(value := _maker(value)).dtype == "bool":
        return Magnitudes(0.0, 1.0)
    return Magnitudes() if (primitive := primitive_of(value)) is None else primitive.magnitudes


def _comes_from_experts(value: Value) -> bool:
    return (primitive := primitive_of(_maker(value))) is not None and primitive.is_routed


def keeps_range(op: Op, partial_ports: tuple[int, ...]) -> bool:
    """Whether `op`, which is linear in these operands, is safe to run while they are partial."""
    # Integers wrap around, and their sum comes out the same.
    is_exact = not is_float(type_of(op.results[0]).dtype)
    # A router's weights are about 1 at most. Reducing before them would send a token once for each slot.
    is_mixed = op.primitive.is_elementwise and _comes_from_experts(op.operands[partial_ports[0]])
    if is_exact or (is_mixed and type_of(op.results[0]).dtype != "f16"):
        return True
    return op.primitive.gain(partial_ports, [*map(_magnitudes, op.operands)]) <= 1
