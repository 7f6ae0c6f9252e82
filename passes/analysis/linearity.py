"""Which values of backward are multiples of an incoming gradient."""

from collections.abc import Collection, Iterable

from ...dialects.literals import Scalar
from ...dialects.ops import Op, Value, primitive_of, type_of, types_of
from ...dialects.primitives import Constant, CrossEntropyGrad, GroupedMatmul, Opaque, SumRows, TakeRows
from ...dialects.primitives.opaque import leaves
from ...sharding.dtypes import DTYPES, is_float

# ATen's ops that only move and add the elements of their floats, unless they are given a number to fill in.
_MOVES = (
    "as_strided_scatter cumsum diagonal diagonal_scatter flip gather index index_add index_copy index_put"
)
_MOVES += (
    " _index_put_impl _unsafe_index_put index_select masked_scatter masked_select repeat roll scatter_add"
)
_MOVES += " select_scatter slice_scatter tril triu col2im im2col pixel_shuffle pixel_unshuffle"
_MOVING = {f"aten.{name}" for name in _MOVES.split()}


def _is_zero(value: Value) -> bool:
    constant = primitive_of(value)
    return isinstance(constant, Constant) and constant.magnitudes.most == 0


def _opaque_groups(op: Op, opaque: Opaque) -> list[tuple[int, ...]]:
    name = opaque.target.rpartition(".")[0]
    numbers = (leaf.value for leaf in leaves((opaque.arguments, opaque.keywords)) if isinstance(leaf, Scalar))
    if name in _MOVING or opaque.target == "aten.scatter.src":
        floats = tuple(port for port, value in enumerate(op.operands) if is_float(type_of(value).dtype))
        return [floats] if all(isinstance(number, bool) for number in numbers) else []
    # The first operand of a derivative is the gradient that it multiplies.
    return [(0,)] if name.startswith("aten.") and name.endswith("_backward") else []


def is_linear(op: Op, ports: Collection[int]) -> bool:
    """Whether scaling these operands by one factor scales the results by it."""
    primitive = op.primitive
    if primitive.is_cast:
        # Integers and 8-bit floats round differently at each scale.
        dtypes = (DTYPES[tensor.dtype] for tensor in types_of((*op.operands, *op.results)))
        return all(dtype.kind in ("float", "complex") and dtype.bytes > 1 for dtype in dtypes)
    if primitive.relays or (primitive.is_view and len(op.operands) == 1):
        return True
    groups = [*primitive.rule(types_of(op.operands), types_of(op.results)).linear]
    if isinstance(primitive, CrossEntropyGrad):
        groups.append((4,))
    elif isinstance(primitive, Opaque):
        groups += _opaque_groups(op, primitive)
    elif isinstance(primitive, GroupedMatmul):
        groups += [(0,), (1,)]
    elif primitive.name.endswith("_backward") or isinstance(primitive, SumRows | TakeRows):
        groups.append((0,))
    zeros = {port for port, value in enumerate(op.operands) if _is_zero(value)}
    return any(set(ports) <= set(group) <= {*ports, *zeros} for group in groups)


def multiples_of(gradient: Value, ops: Iterable[Op]) -> set[Value] | None:
    """The values that `ops` make of `gradient`, if all are multiples of it."""
    scaled = {gradient}
    for op in ops:
        if op.results and (ports := [port for port, value in enumerate(op.operands) if value in scaled]):
            if not is_linear(op, ports):
                return None
            scaled.update(op.results)
    return scaled
