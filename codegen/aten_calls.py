"""The Python expression for each primitive, on local tensors and through ATen."""

import keyword
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..dialects.literals import PortRef, Scalar, TorchName
from ..dialects.ops import Op, primitive_of, type_of, types_of
from ..dialects.primitives import (
    Attention,
    AttentionBackward,
    Broadcast,
    Cast,
    CheckLabels,
    Concat,
    Constant,
    CrossEntropyGrad,
    Embedding,
    EmbeddingBackward,
    Iota,
    LayerNorm,
    LayerNormBackward,
    Matmul,
    Opaque,
    Pad,
    Pick,
    Pointwise,
    Random,
    Reduce,
    Reshape,
    ScaledMatmul,
    Slice,
    Softmax,
    SoftmaxBackward,
    Split,
    SumExp,
    Transpose,
)
from ..sharding.dtypes import DTYPES
from ..sharding.sizes import Expr

if TYPE_CHECKING:
    from .host import HostWriter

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
    **{
        name: (f"{{0}}.{name}()", f"{{0}}.{name}_()")
        for name in [
            "neg",
            "abs",
            "relu",
            "exp",
            "expm1",
            "log",
            "log1p",
            "floor",
            "ceil",
            "sqrt",
            "rsqrt",
            "reciprocal",
            "sin",
            "cos",
            "tanh",
            "erf",
            "sigmoid",
        ]
    },
}
_TAKE_A_NUMBER = {"add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge"}
_COMMUTE = {"add", "mul"}


def torch_dtype(dtype: str) -> str:
    return f"torch.{DTYPES[dtype].torch_name}"


def inlined_port(op: Op) -> int | None:
    """The operand that is written as a Python number, and so is never made as a tensor."""
    primitive = op.primitive
    if not isinstance(primitive, Pointwise) or primitive.kind not in _TAKE_A_NUMBER:
        return None
    ports = (1, 0) if primitive.kind in (*_COMMUTE, "sub") else (1,)
    constants = [p for p in ports if isinstance(primitive_of(op.operands[p]), Constant)]
    return next((port for port in constants if not type_of(op.operands[port]).rank), None)


def literal(w: "HostWriter", value: object, op: Op | None = None) -> str:
    match value:
        case Scalar():
            number = value.value
            is_finite = not isinstance(number, complex) and math.isfinite(number)
            return repr(number) if is_finite else f"{type(number).__name__}({str(number)!r})"
        case Expr():
            return f"({w.size(value)})"
        case tuple():
            return f"[{', '.join(literal(w, item, op) for item in value)}]"
        case TorchName(name):
            return (
                "device"
                if name == "device"
                else f"getattr(torch, {name!r})"
                if keyword.iskeyword(name)
                else f"torch.{name}"
            )
        case PortRef(port, None) if op is not None:
            return _opaque_operand(w, op, port)
        case PortRef(port, int(dim)) if op is not None:
            return w.size(types_of([*op.operands, *op.results])[port].shape[dim])
    return repr(value)


def _pointwise(w: "HostWriter", op: Op, p: Pointwise) -> str:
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


def _matmul(w: "HostWriter", op: Op, p: Matmul) -> str:
    is_batched = type_of(op.operands[0]).rank == type_of(op.operands[1]).rank == 3
    return f"torch.{'bmm' if is_batched else 'matmul'}({w.names(op.operands)})"


def _reduce(w: "HostWriter", op: Op, p: Reduce) -> str:
    x, tensor = w.name(op.operands[0]), type_of(op.operands[0])
    if p.kind == "sum":
        dtype = f", dtype={torch_dtype(tensor.dtype)}" if DTYPES[tensor.dtype].kind == "int" else ""
        return f"{x}.sum({p.dims}, keepdim=True{dtype})"
    if any(_may_be_zero(tensor.shape[dim]) for dim in p.dims):
        return f"ops.extreme({p.kind!r}, {x}, {p.dims})"
    return f"{x}.a{p.kind}({p.dims}, keepdim=True)"


def _may_be_zero(size: object) -> bool:
    return size == 0 or isinstance(size, Expr)


def _slice(w: "HostWriter", op: Op, p: Slice) -> str:
    x = w.name(op.operands[0])
    if p.step == 1:
        return f"{x}.narrow({p.dim}, {w.size(p.start)}, {w.size(p.length)})"
    return f"{x}[{':, ' * p.dim}{w.size(p.start)}:{w.size(p.start + p.length * p.step)}:{p.step}]"


def _transpose(w: "HostWriter", op: Op, p: Transpose) -> str:
    x, moved = w.name(op.operands[0]), [dim for dim, source in enumerate(p.order) if dim != source]
    return (
        f"{x}.t()"
        if p.order == (1, 0)
        else f"{x}.transpose{tuple(moved)}"
        if len(moved) == 2
        else f"{x}.permute({p.order})"
    )


def _opaque_operand(w: "HostWriter", op: Op, port: int) -> str:
    p, name = op.primitive, w.name(op.operands[port])
    assert isinstance(p, Opaque)
    order = p.orders[port] if port < len(p.orders) else None
    if order is not None and len(order):
        name = f"{name}.contiguous()" if list(order) == sorted(order) else f"ops.dense({name}, {order})"
    return f"ops.Written({name})" if port in p.mutates else name


def _opaque(w: "HostWriter", op: Op, p: Opaque) -> str:
    arguments = [literal(w, argument, op) for argument in p.arguments]
    for name, value in p.keywords:
        text = literal(w, value, op)
        arguments.append(f"**{{{name!r}: {text}}}" if keyword.iskeyword(name) else f"{name}={text}")
    target = w.operator(p.target)
    if p.stream is not None:
        target = f"ops.seeded({target}, {w.name(op.operands[-1])}, {p.stream})"
    call = f"{target}({', '.join(arguments)})"
    if p.picks is not None or len(op.results) > 1:
        call = f"ops.call({', '.join([target, str(p.picks), *arguments])})"
    elif op.results:
        call = f"ops.only({call})" if not p.target.startswith("aten.") or p.aliases or not p.factors else call
    # Many kernels refuse an empty shard, which has nothing to contribute anyway.
    is_split = p.factors and any(tensor.layout for tensor in types_of(op.operands))
    sizes = (
        dict.fromkeys(f"({w.size(size)})" for size in _split_sizes(p) if _may_be_zero(size))
        if is_split
        else {}
    )
    if not sizes or not op.results:
        return call
    zeros = [w.filled(tensor.shape, tensor.dtype, "0") for tensor in types_of(op.results)]
    empty = f"[{', '.join(zeros)}]" if p.picks is not None or len(zeros) > 1 else zeros[0]
    return f"{call} if {' and '.join(sizes)} else {empty}"


def _split_sizes(p: Opaque) -> list[Any]:
    rule: Any = p.rule(p.operands, p.results)
    return [
        size for labels, t in zip(rule.labels, p.operands) for label, size in zip(labels, t.shape) if label
    ]


def returns_list(op: Op) -> bool:
    """Whether the expression gives a sequence even if there is one result."""
    primitive = op.primitive
    return isinstance(primitive, Split) or (isinstance(primitive, Opaque) and primitive.picks is not None)


def _helper(name: str, *parameters: str) -> Callable[["HostWriter", Op, Any], str]:
    """A call of a function in the runtime, on the operands and then on some of the op's parameters."""

    def write(w: "HostWriter", op: Op, p: Any) -> str:
        keywords = [f"{key}={literal(w, getattr(p, key))}" for key in parameters]
        return f"ops.{name}({', '.join([w.names(op.operands), *keywords])})"

    return write


def _attention(w: "HostWriter", op: Op, p: Attention | AttentionBackward) -> str:
    dropping = ["dropout", "stream", "start"] if p.dropout else []
    return _helper(p.name, "scale", "causal", *dropping, *["of_scores"] * p.of_scores)(w, op, p)


def _softmax_backward(w: "HostWriter", op: Op, p: SoftmaxBackward) -> str:
    dtype = torch_dtype(type_of(op.results[0]).dtype)
    return f"aten._{p.kind}_data.default({w.names(op.operands)}, {p.dim}, {dtype})"


def _layer_norm_backward(w: "HostWriter", op: Op, p: LayerNormBackward) -> str:
    return f"ops.layer_norm_backward({w.names(op.operands)}, {[r.first_use is not None for r in op.results]})"


def _cross_entropy_grad(w: "HostWriter", op: Op, p: CrossEntropyGrad) -> str:
    spent = w.take(op.operands[0], op)
    return f"ops.cross_entropy_grad({w.names(op.operands)}, start={w.size(p.start)}, overwrite={spent})"


def _embedding_backward(w: "HostWriter", op: Op, p: EmbeddingBackward) -> str:
    sizes = ", ".join(map(w.size, (p.type.shape[0], p.entries, p.start)))
    return f"ops.embedding_backward({w.names(op.operands)}, {sizes}, {p.padding})"


def _first(w: "HostWriter", op: Op) -> str:
    return w.name(op.operands[0])


CALLS: dict[type, Callable[["HostWriter", Op, Any], str]] = {
    Pointwise: _pointwise,
    Cast: lambda w, op, p: (
        f"{_first(w, op)}.to({torch_dtype(p.dtype)}"
        f"{', copy=True' * (type_of(op.operands[0]).dtype == p.dtype)})"
    ),
    Random: _helper("uniform", "stream"),
    Constant: lambda w, op, p: w.filled(p.type.shape, p.type.dtype, literal(w, p.value)),
    Iota: lambda w, op, p: (
        f"torch.arange({w.size(p.start)}, {w.size(p.start + p.type.shape[0])}, device=device)"
    ),
    Reshape: lambda w, op, p: f"{_first(w, op)}.reshape({w.shape(p.shape)[1:-1].rstrip(',') or ()})",
    Transpose: _transpose,
    Broadcast: lambda w, op, p: f"{_first(w, op)}.expand({w.shape(p.type.shape)})",
    Slice: _slice,
    Pad: _helper("pad", "dim", "before", "after"),
    Split: lambda w, op, p: f"{_first(w, op)}.split_with_sizes({w.shape(p.sizes)}, {p.dim})",
    Concat: lambda w, op, p: f"torch.cat([{w.names(op.operands)}], {p.dim})",
    Matmul: _matmul,
    ScaledMatmul: lambda w, op, p: f"ops.scaled_matmul({w.names(op.operands)}, {torch_dtype(p.dtype)})",
    Reduce: _reduce,
    Softmax: lambda w, op, p: (
        f"{'aten._safe_softmax.default' if p.kind == 'safe_softmax' else 'torch.' + p.kind}"
        f"({_first(w, op)}, {p.dim})"
    ),
    SoftmaxBackward: _softmax_backward,
    LayerNorm: lambda w, op, p: (
        f"ops.layer_norm({w.names(op.operands)}, {literal(w, p.eps)}, {torch_dtype(p.stats)})"
    ),
    LayerNormBackward: _layer_norm_backward,
    Attention: _attention,
    AttentionBackward: _attention,
    Embedding: _helper("embedding", "entries", "start"),
    EmbeddingBackward: _embedding_backward,
    Pick: _helper("pick", "entries", "ignore", "start"),
    CheckLabels: _helper("check_labels", "entries", "ignore"),
    SumExp: _helper("sum_exp"),
    CrossEntropyGrad: _cross_entropy_grad,
    Opaque: _opaque,
}
