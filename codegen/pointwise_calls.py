"""The Python expression for a pointwise op through ATen, in place where an operand is spent."""

from typing import TYPE_CHECKING

from ..dialects.ops import Op, primitive_of, type_of
from ..dialects.primitives import Constant, Pointwise
from .spelling import literal

if TYPE_CHECKING:
    from .host import HostWriter

_UNARY = "neg abs relu exp expm1 log log1p floor ceil sqrt rsqrt reciprocal sin cos tanh erf sigmoid"
# {0}, {1}... are the operands. The second form, if any, overwrites the first operand.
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
    "gelu_tanh_backward": ("aten.gelu_backward.default({0}, {1}, approximate='tanh')",),
    "relu_backward": ("aten.threshold_backward.default({0}, {1}, 0)",),
    "tanh_backward": ("aten.tanh_backward.default({0}, {1})",),
    "sigmoid_backward": ("aten.sigmoid_backward.default({0}, {1})",),
    **{name: (f"{{0}}.{name}({{1}})",) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: (f"{{0}}.{name}()", f"{{0}}.{name}_()") for name in _UNARY.split()},
}
_TAKE_A_NUMBER = {"add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge"}
_COMMUTE = {"add", "mul"}


def inlined_port(op: Op) -> int | None:
    """The operand that is written as a Python number, and so is never made as a tensor."""
    primitive = op.primitive
    if not isinstance(primitive, Pointwise) or primitive.kind not in _TAKE_A_NUMBER:
        return None
    ports = (1, 0) if primitive.kind in (*_COMMUTE, "sub") else (1,)
    constants = [p for p in ports if isinstance(primitive_of(op.operands[p]), Constant)]
    return next((port for port in constants if not type_of(op.operands[port]).rank), None)


def pointwise_call(w: "HostWriter", op: Op, p: Pointwise) -> str:
    operands, inlined = list(op.operands), inlined_port(op)
    constant = None if inlined is None else primitive_of(operands[inlined])
    texts = [
        literal(w, constant.value) if port == inlined and isinstance(constant, Constant) else w.name(value)
        for port, value in enumerate(operands)
    ]
    forms, result = list(_POINTWISE[p.kind]), type_of(op.results[0])
    for port in ((0, 1) if p.kind in _COMMUTE else (0,)) if len(forms) > 1 else ():
        if port != inlined and type_of(operands[port]).whole == result.whole and w.take(operands[port], op):
            return forms[-1].format(*(texts[::-1] if port else texts))
    return forms[0].format(*texts)
