"""`sw-widen-sums`: a sum that eager keeps in f32 stays in f32 until all ranks' parts of it are added."""

from dataclasses import dataclass, replace

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitive import Primitive
from ...dialects.primitives import Reshard
from ...dialects.primitives.boundary import Boundary
from ...sharding.dtypes import HALVES
from ...sharding.placement import SUM
from ..func_pass import FuncPass
from ..propagate.relayout import is_plannable


def _is_partial(value: Value) -> bool:
    return any(placement == SUM for _, placement in type_of(value).layout)


def _wide_form(op: Op) -> Primitive | None:
    """The op for f32 operands, if it would round a rank's part of a sum where eager does not."""
    is_rounded = any(type_of(value).dtype in HALVES and _is_partial(value) for value in op.results)
    return op.primitive.summing_in_f32() if is_rounded else None


def has_narrow_sums(func: FuncOp) -> bool:
    if not is_plannable(func) or not any(map(_wide_form, func.ops())):
        return False
    # A partial sum that leaves the function has to keep its type.
    return not any(
        isinstance(op.primitive, Boundary) and any(map(_is_partial, op.operands)) for op in func.ops()
    )


def _carrying_f32(primitive: Primitive) -> Primitive:
    if isinstance(primitive, Reshard):
        return replace(primitive, to=primitive.to.widened)
    return primitive if primitive.declared is None else primitive.declaring(primitive.declared.widened)


@dataclass(frozen=True)
class WidenSumsPass(FuncPass):
    """Computes each rank's part of a 16-bit sum in f32, and rounds after the ranks have added them.

    Matrix products are left as they are.
    """

    name = "sw-widen-sums"

    def run(self, func: FuncOp) -> None:
        if not has_narrow_sums(func):
            return
        rewriter = Rewriter(func)
        for op in self.unfused_ops(func):
            operands, primitive = rewriter.operands(op), _wide_form(op)
            if primitive is None and any(type_of(a) != type_of(b) for a, b in zip(operands, op.operands)):
                primitive = _carrying_f32(op.primitive)
            if primitive is None:
                rewriter.copy(op)
            elif primitive.is_cast:
                rewriter.bind(op, [rewriter.cast(operands[0], type_of(op.results[0]).dtype)])
            else:
                wide = [rewriter.cast(value, type_of(value).widened.dtype) for value in operands]
                pairs = zip(rewriter.emit(primitive, *wide), op.results)
                rewriter.bind(
                    op,
                    [
                        new if _is_partial(new) else rewriter.cast(new, type_of(old).dtype)
                        for new, old in pairs
                    ],
                )
        rewriter.finish()
