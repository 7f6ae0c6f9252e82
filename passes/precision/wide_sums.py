"""`sw-widen-sums`: a sum that eager keeps in f32 stays in f32 until all ranks' parts of it are added."""

from dataclasses import dataclass, replace

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of, types_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import Average, Grad, Reshard
from ...dialects.primitives.boundary import Boundary
from ...sharding.dtypes import HALVES
from ..func_pass import FuncPass
from ..propagate.relayout import is_plannable


def _is_partial(value: Value) -> bool:
    return any(placement.kind in ("sum", "avg") for _, placement in type_of(value).layout)


def _only_carries_parts(op: Op) -> bool:
    """Whether its result is partial along no other axis than its operands are."""
    before, after = (
        {axis for x in side for axis, placement in type_of(x).layout if placement.is_partial}
        for side in (op.operands, op.results)
    )
    return after <= before


def _vector_averages(func: FuncOp) -> set[Op]:
    """The averages of the gradients of biases and scales, which no matmul makes.

    Only a parameter's shape may decide this: ranks with their own batches have graphs of their own,
    and must send the same types. `sw-master-weights` decides for a parameter that rests in another type.
    """
    vectors = {
        argument.name
        for value, argument in func.arguments
        if not argument.rests_in and sum(size != 1 for size in type_of(value).shape) <= 1
    }
    sinks = [op for op in func.ops() if isinstance(op.primitive, Grad) and op.primitive.of in vectors]
    found = set()
    for value in (sink.operands[0] for sink in sinks):
        while isinstance(primitive_of(value), Reshard):
            value = producer(value).operands[0]
        if isinstance(primitive_of(value), Average):
            found.add(producer(value))
    return found


def narrow_sums(func: FuncOp) -> dict[Op, Primitive]:
    """The ops that leave ranks with 16-bit parts of a sum that eager keeps in f32, each in its f32 form."""
    halves = [
        op for op in func.ops() if any(type_of(x).dtype in HALVES and _is_partial(x) for x in op.results)
    ]
    boundaries = (op for op in func.ops() if isinstance(op.primitive, Boundary))
    # A partial sum that leaves the function has to keep its type.
    if not halves or not is_plannable(func) or any(_is_partial(x) for op in boundaries for x in op.operands):
        return {}
    averages = _vector_averages(func)
    # Parts that a matmul has rounded gain nothing from it but range, which only f16 lacks.
    is_f16 = {op: type_of(op.results[0]).dtype == "f16" for op in halves}
    halves = [op for op in halves if op in averages or is_f16[op] or not _only_carries_parts(op)]
    forms = {op: op.primitive if op in averages else op.primitive.summing_in_f32() for op in halves}
    return {op: form for op, form in forms.items() if form is not None}


def _carrying_f32(primitive: Primitive) -> Primitive:
    if isinstance(primitive, Reshard):
        return replace(primitive, to=primitive.to.widened)
    return primitive if primitive.declared is None else primitive.declaring(primitive.declared.widened)


def _run_wide(rewriter: Rewriter, op: Op, primitive: Primitive) -> list[Value]:
    """The results of `op`. Those that are still partial stay in f32."""
    operands = [rewriter.cast(value, type_of(value).widened.dtype) for value in rewriter.operands(op)]
    if isinstance(primitive, Reshard) and not _is_partial(op.results[0]):
        to = primitive.to
        # No op computes on a split dimension of size 1, so that split comes after the rounding.
        if axes := [axis for dim, size in enumerate(to.shape) if size == 1 for axis in to.axes_of(dim)]:
            total = rewriter.one(Reshard(to.without(axes)), *operands)
            return [rewriter.one(op.primitive, rewriter.cast(total, type_of(op.results[0]).dtype))]
    results = operands if primitive.is_cast else rewriter.emit(primitive, *operands)
    return [
        new if _is_partial(new) and not primitive.is_cast else rewriter.cast(new, type_of(old).dtype)
        for new, old in zip(results, op.results)
    ]


@dataclass(frozen=True)
class WidenSumsPass(FuncPass):
    """Sends each rank's part of a 16-bit sum in f32, and rounds after the ranks have added them.

    Matrix products are left as they are.
    """

    name = "sw-widen-sums"

    def run(self, func: FuncOp) -> None:
        if not (forms := narrow_sums(func)):
            return
        rewriter = Rewriter(func)
        for op in self.unfused_ops(func):
            if op in forms:
                rewriter.bind(op, _run_wide(rewriter, op, forms[op]))
            elif types_of(rewriter.operands(op)) != types_of(op.operands):
                rewriter.bind(op, _run_wide(rewriter, op, _carrying_f32(op.primitive)))
            else:
                rewriter.copy(op)
        rewriter.finish()
