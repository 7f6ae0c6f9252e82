"""The Python expression for a pointwise op through ATen, in place where an operand is spent."""

from ..dialects.analysis.merges import number_port
from ..dialects.ops import Op, primitive_of
from ..dialects.primitives import Constant, Pointwise
from .writer import LineWriter

_UNARY = "neg abs relu exp expm1 log log1p floor ceil sqrt rsqrt reciprocal sin cos tanh erf sigmoid"
# {0}, {1}... are the operands. A function that has `overwritable_ports` has a second form, which
# overwrites the first.
_POINTWISE: dict[str, tuple[str, ...]] = {
    "add": ("{0} + {1}", "{0}.add_({1})"),
    "sub": ("{0} - {1}", "{0}.sub_({1})"),
    "mul": ("{0} * {1}", "{0}.mul_({1})"),
    "div": ("{0} / {1}", "{0}.div_({1})"),
    "pow": ("{0}.pow({1})", "{0}.pow_({1})"),
    "and": ("{0} & {1}",),
    "or": ("{0} | {1}",),
    "xor": ("{0} ^ {1}",),
    "not": ("~{0}",),
    "where": ("torch.where({0}, {1}, {2})",),
    "maximum": ("torch.maximum({0}, {1})",),
    "minimum": ("torch.minimum({0}, {1})",),
    "silu": ("ops.silu({0})", "ops.silu_({0})"),
    "gelu": ("ops.gelu({0})",),
    "gelu_tanh": ("ops.gelu({0}, approximate='tanh')",),
    "silu_backward": (
        "aten.silu_backward.default({0}, {1})",
        "aten.silu_backward.grad_input({0}, {1}, grad_input={0})",
    ),
    "gelu_backward": (
        "aten.gelu_backward.default({0}, {1})",
        "aten.gelu_backward.grad_input({0}, {1}, grad_input={0})",
    ),
    "gelu_tanh_backward": (
        "aten.gelu_backward.default({0}, {1}, approximate='tanh')",
        "aten.gelu_backward.grad_input({0}, {1}, approximate='tanh', grad_input={0})",
    ),
    "relu_backward": (
        "aten.threshold_backward.default({0}, {1}, 0)",
        "aten.threshold_backward.grad_input({0}, {1}, 0, grad_input={0})",
    ),
    "tanh_backward": (
        "aten.tanh_backward.default({0}, {1})",
        "aten.tanh_backward.grad_input({0}, {1}, grad_input={0})",
    ),
    "sigmoid_backward": (
        "aten.sigmoid_backward.default({0}, {1})",
        "aten.sigmoid_backward.grad_input({0}, {1}, grad_input={0})",
    ),
    **{name: (f"{{0}}.{name}({{1}})",) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: (f"{{0}}.{name}()", f"{{0}}.{name}_()") for name in _UNARY.split()},
}


def pointwise_call(w: LineWriter, op: Op, p: Pointwise) -> str:
    operands, inlined = list(op.operands), number_port(op)
    constant = None if inlined is None else primitive_of(operands[inlined])
    texts = [
        w.literal(constant.value) if port == inlined and isinstance(constant, Constant) else w.name(value)
        for port, value in enumerate(operands)
    ]
    if (destination := w.destination(op)) is None:
        return _POINTWISE[p.kind][0].format(*texts)
    return _POINTWISE[p.kind][1].format(*(texts if destination is operands[0] else texts[::-1]))
