"""Whether an op may work on each rank's part of a sum without overflowing where the whole sum would not.

Parts can be far larger than their sum, so they may pass only through ops that cannot enlarge them.
"""

from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.traits import Magnitudes
from ...sharding.dtypes import is_float


def _magnitudes(value: Value) -> Magnitudes:
    while (primitive := primitive_of(value)) is not None and (primitive.relays or primitive.is_view):
        value = producer(value).operands[0]
    if type_of(value).dtype == "bool":
        return Magnitudes(0.0, 1.0)
    return Magnitudes() if primitive is None else primitive.magnitudes


def keeps_range(op: Op, partial_ports: tuple[int, ...]) -> bool:
    """Whether `op`, which is linear in these operands, is safe to run while they are partial."""
    # Integers wrap around, and their sum comes out the same.
    is_exact = not is_float(type_of(op.results[0]).dtype)
    return is_exact or op.primitive.gain(partial_ports, [*map(_magnitudes, op.operands)]) <= 1
