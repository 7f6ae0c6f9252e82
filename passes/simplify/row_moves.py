"""The many ATen spellings of taking whole rows from a tensor, and of putting or adding them into one."""

from typing import NamedTuple

from ...dialects.literals import PortRef, Scalar
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Broadcast, Embedding, Opaque, Reshape


class RowMove(NamedTuple):
    """`rows` are those of `base` at the vector `places`. When they are put there, it `adds` or replaces."""

    base: Value
    places: Value
    rows: Value
    adds: bool = False


def aten_call(op: Op, *targets: str) -> Opaque | None:
    primitive = op.primitive
    return primitive if isinstance(primitive, Opaque) and primitive.target in targets else None


def _vector_behind(places: Value) -> Value | None:
    """The vector that `places` repeats along all its other dimensions."""
    count = type_of(places).shape[:1]
    while type_of(places).rank > 1 and isinstance(primitive_of(places), Broadcast | Reshape):
        before = producer(places).operands[0]
        is_kept = type_of(before).rank == type_of(places).rank or isinstance(primitive_of(places), Reshape)
        if not is_kept or type_of(before).shape[:1] != count:
            return None
        places = before
    return places if type_of(places).rank == 1 else None


def _move(op: Op, call: Opaque, rows: Value, adds: bool) -> RowMove | None:
    base, where = op.operands[0], call.arguments[1]
    is_first_dim = where == (PortRef(1),) or where in (0, -type_of(base).rank)
    if not is_first_dim or not type_of(base).rank or type_of(op.operands[1]).dtype not in ("i64", "i32"):
        return None
    places: Value | None = op.operands[1]
    if "gather" in call.target or "scatter" in call.target:
        places = _vector_behind(places) if type_of(places).shape == type_of(rows).shape else None
    if places is None or type_of(rows).shape != (*type_of(places).shape, *type_of(base).shape[1:]):
        return None
    return RowMove(base, places, rows, adds) if type_of(places).rank == 1 else None


def gather_of(op: Op) -> RowMove | None:
    if isinstance(op.primitive, Embedding) and type_of(op.operands[1]).rank == 1:
        return RowMove(op.operands[0], op.operands[1], op.results[0])
    call = aten_call(op, "aten.index.Tensor", "aten.index_select.default", "aten.gather.default")
    return call and _move(op, call, op.results[0], False)


def scatter_of(op: Op) -> RowMove | None:
    if call := aten_call(op, "aten.index_put.default"):
        adds = call.arguments[3] == Scalar.of(True)
    elif call := aten_call(op, "aten.index_add.default", "aten.scatter_add.default"):
        adds = True
    else:
        call, adds = aten_call(op, "aten.index_copy.default", "aten.scatter.src"), False
    if call is None or dict(call.keywords).get("alpha", 1) != 1 or len(op.operands) != 3:
        return None
    return _move(op, call, op.operands[2], adds)
