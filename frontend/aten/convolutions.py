"""Convolutions. The bias is taken out, so that it counts once when input channels are split."""

from typing import Any

from ...dialects.ops import Value, type_of
from ..trace import AtenCall, aten
from .context import Context, imports
from .opaque import import_opaque


@imports(aten.convolution.default)
def _convolution(b: Context, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value | None:
    if bias is None or b.result.dtype not in ("f32", "f64"):
        return None
    call = b.call
    plain = AtenCall(
        call.op, call.arguments[:2], [result and result.again() for result in call.results], call.origin
    )
    (y,) = import_opaque(b, plain, [x, weight, None, *options])
    return b.apply("add", y, b.along(bias, 1, type_of(y).rank))


@imports(aten.convolution_backward.default)
def _convolution_backward(b: Context, grad: Value, *arguments: Any) -> list[Value]:
    """Import one op for each gradient, so that each can be split, delayed or dropped on its own."""
    call, gradients = b.call, []
    for index, result in enumerate(call.results):
        if result and (not arguments[-1][index] or b.type_of(result).numel == 0):
            gradients.append(b.constant(0, b.type_of(result).dtype, b.type_of(result).shape))
        elif result and index == 2:
            dims = [dim for dim in range(type_of(grad).rank) if dim != 1]
            gradients.append(b.reshape(b.reduce("sum", grad, dims), b.type_of(result).shape))
        elif result:
            mask = [position == index for position in range(3)]
            alone = AtenCall(
                call.op, call.arguments, [result.again() if flag else None for flag in mask], call.origin
            )
            gradients += import_opaque(b, alone, [grad, *arguments[:-1], mask])
    return gradients
