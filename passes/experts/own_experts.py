"""Takes the gather of experts, and the reduction of their gradients, out of a partitioned function.

Once tokens travel, a rank needs only its own experts, and has all of their gradients. What other axes do to
them on their way stays.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import cast

from ...dialects.attributes import piece_attr
from ...dialects.builder import Builder
from ...dialects.ops import Op, Value, collective_of, global_type_of, set_type, type_of
from ...dialects.primitives import (
    Average,
    Concat,
    ExpertsGradient,
    LayoutStep,
    Pad,
    Pointwise,
    Split,
    Transpose,
)
from ...sharding.placement import SUM, split
from ...sharding.tensor_type import TensorType

_ADD = Pointwise("add")


def _keeps_experts(op: Op, axis: str) -> bool:
    """Whether it does the same to each matrix of a stack."""
    primitive = op.primitive
    if isinstance(primitive, LayoutStep):
        is_cut = any(set(side.axes_of(0)) - {axis} for side in (*primitive.source, *primitive.to))
        return axis not in primitive.axes and not is_cut and len(op.operands) == 1
    if isinstance(primitive, Split | Concat):
        return primitive.dim != 0
    return primitive.is_cast or (isinstance(primitive, Transpose) and primitive.order[0] == 0)


def _cuts_experts(tensor: TensorType, axis: str) -> bool:
    return tensor.rank == 3 and tensor.placement(axis) == split(0) and tensor.axes_of(0) == (axis,)


def fetching_gather(stack: Value, axis: str) -> Op | None:
    """The gather along `axis` that brings the experts in `stack` together."""
    while isinstance(op := stack.owner, Op) and len(op.operands) == 1:
        if (step := collective_of(op)) and step.gathers_parameters and step.axes == (axis,):
            return op if _cuts_experts(step.source[0], axis) else None
        if not _keeps_experts(op, axis):
            return None
        stack = op.operands[0]
    return None


def is_summed_along(term: Value, axis: str) -> bool:
    """Whether only its sum over the ranks along `axis` counts, and not which rank has what."""
    if (whole := global_type_of(term)) is not None and whole.placement(axis) == SUM:
        return True

    def passes_on(op: Op) -> bool:
        primitive = op.primitive
        if isinstance(primitive, Average):
            return True
        is_linear = (
            primitive.is_view or primitive.relays or primitive == _ADD or isinstance(primitive, Pad | Concat)
        )
        return is_linear and all(is_summed_along(value, axis) for value in op.results)

    return all(passes_on(cast(Op, use.operation)) for use in term.uses)


def delivery_of(scatter: Op, axis: str, products: Container[Op]) -> list[Op] | None:
    """The ops from some of `products` to a reduce-scatter of their experts, if nothing else joins them."""
    step = collective_of(scatter)
    if (
        not step
        or (step.kind, step.axes) != ("reduce_scatter", (axis,))
        or not _cuts_experts(step.to[0], axis)
    ):
        return None
    found, queue = [], [*scatter.operands]
    while queue:
        if not (value := queue.pop()).has_one_use() or not isinstance(op := value.owner, Op):
            return None
        found.append(op)
        if op not in products:
            if not (_keeps_experts(op, axis) or isinstance(op.primitive, Average) or op.primitive == _ADD):
                return None
            queue += op.operands
    return found


def _own(tensor: TensorType, axis: str) -> TensorType:
    return tensor.placed(axis, split(0))


def as_own(value: Value, old: Value, axis: str) -> Value:
    """Record that `value` is this rank's experts of `old`."""
    whole = global_type_of(old)
    set_type(value, piece_attr(type_of(value), whole and _own(whole, axis)))
    return value


def on_own_experts(b: Builder, op: Op, operands: Sequence[Value], axis: str) -> list[Value]:
    """The results of an op on a stack's way, for this rank's experts."""
    primitive = op.primitive
    if isinstance(primitive, LayoutStep):
        source, to = (
            tuple(_own(tensor, axis) for tensor in side) for side in (primitive.source, primitive.to)
        )
        primitive = replace(primitive, source=source, to=to)
    elif isinstance(primitive, Average):
        primitive = ExpertsGradient(axis, primitive.of, type_of(op.results[0]).shape[0])
    return [as_own(new, old, axis) for new, old in zip(b.emit(primitive, *operands), op.results)]
