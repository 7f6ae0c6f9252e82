"""The Python expression for each primitive, on local tensors and through ATen."""

from collections.abc import Callable
from typing import Any

from ..dialects.ops import Op, type_of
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
    ExpertMatmul,
    ExpertMatmulGrad,
    GroupedMatmul,
    Iota,
    LayerNorm,
    LayerNormBackward,
    Matmul,
    Opaque,
    PackTokens,
    Pad,
    Pick,
    Pointwise,
    Random,
    Reduce,
    Reshape,
    ScaledMatmul,
    Shard,
    Slice,
    Softmax,
    SoftmaxBackward,
    SortPairs,
    Split,
    SumExp,
    SumRows,
    TakeRows,
    Transpose,
    Wait,
)
from ..errors import IRError
from ..sharding.dtypes import DTYPES
from .collective_calls import shard_call
from .opaque_calls import opaque_call
from .pointwise_calls import pointwise_call
from .spelling import may_be_zero, torch_dtype
from .writer import LineWriter


def _matmul(w: LineWriter, op: Op, p: Matmul) -> str:
    is_batched = type_of(op.operands[0]).rank == type_of(op.operands[1]).rank == 3
    return f"torch.{'bmm' if is_batched else 'matmul'}({w.names(op.operands)})"


def _reduce(w: LineWriter, op: Op, p: Reduce) -> str:
    x, tensor = w.name(op.operands[0]), type_of(op.operands[0])
    if p.kind == "sum":
        dtype = f", dtype={torch_dtype(tensor.dtype)}" if DTYPES[tensor.dtype].kind == "int" else ""
        return f"{x}.sum({p.dims}, keepdim=True{dtype})"
    if any(may_be_zero(tensor.shape[dim]) for dim in p.dims):
        return f"ops.extreme({p.kind!r}, {x}, {p.dims})"
    return f"{x}.a{p.kind}({p.dims}, keepdim=True)"


def _slice(w: LineWriter, op: Op, p: Slice) -> str:
    x = w.name(op.operands[0])
    if p.step == 1:
        return f"{x}.narrow({p.dim}, {w.size(p.start)}, {w.size(p.length)})"
    return f"{x}[{':, ' * p.dim}{w.size(p.start)}:{w.size(p.start + p.length * p.step)}:{p.step}]"


def _transpose(w: LineWriter, op: Op, p: Transpose) -> str:
    x, moved = w.name(op.operands[0]), [dim for dim, source in enumerate(p.order) if dim != source]
    return (
        f"{x}.t()"
        if p.order == (1, 0)
        else f"{x}.transpose{tuple(moved)}"
        if len(moved) == 2
        else f"{x}.permute({p.order})"
    )


def returns_list(op: Op) -> bool:
    """Whether the expression gives a sequence even if there is one result."""
    primitive = op.primitive
    return isinstance(primitive, Split | Wait) or (
        isinstance(primitive, Opaque) and primitive.picks is not None
    )


def _helper(name: str, *parameters: str) -> Callable[[LineWriter, Op, Any], str]:
    """A call of a function in the runtime, on the operands and then on some of the op's parameters."""

    def write(w: LineWriter, op: Op, p: Any) -> str:
        keywords = [f"{key}={w.literal(getattr(p, key))}" for key in parameters]
        return f"ops.{name}({', '.join([w.names(op.operands), *keywords])})"

    return write


def _attention(w: LineWriter, op: Op, p: Attention | AttentionBackward) -> str:
    dropping = ["dropout", "stream", "start"] if p.dropout else []
    scores = ["of_scores"] if p.of_scores else []
    if not p.formula:
        return _helper(p.name, "scale", "causal", *dropping, *scores)(w, op, p)
    mask = w.shared("mask", f"ops.Mask({w.literal(p.formula)}, [{w.names(op.operands[p.mask_port :])}])")
    keywords = "".join(f", {key}={w.literal(getattr(p, key))}" for key in ("scale", *dropping))
    return f"ops.tiled_{p.name}({w.names(op.operands[: p.mask_port])}, mask={mask}{keywords})"


def _softmax_backward(w: LineWriter, op: Op, p: SoftmaxBackward) -> str:
    dtype = torch_dtype(type_of(op.results[0]).dtype)
    return f"aten._{p.kind}_data.default({w.names(op.operands)}, {p.dim}, {dtype})"


def _layer_norm_backward(w: LineWriter, op: Op, p: LayerNormBackward) -> str:
    return f"ops.layer_norm_backward({w.names(op.operands)}, {[r.first_use is not None for r in op.results]})"


def _cross_entropy_grad(w: LineWriter, op: Op, p: CrossEntropyGrad) -> str:
    spent = w.destination(op) is not None
    return f"ops.cross_entropy_grad({w.names(op.operands)}, start={w.size(p.start)}, overwrite={spent})"


def _embedding_backward(w: LineWriter, op: Op, p: EmbeddingBackward) -> str:
    sizes = ", ".join(map(w.size, (p.type.shape[0], p.entries, p.start)))
    return f"ops.embedding_backward({w.names(op.operands)}, {sizes}, {p.padding})"


def _grouped_matmul(w: LineWriter, op: Op, p: GroupedMatmul) -> str:
    dtype = f", {torch_dtype(p.dtype)}" if p.dtype else ""
    return f"ops.grouped_matmul({w.names(op.operands)}{dtype})"


def _unrouted(w: LineWriter, op: Op, p: object) -> str:
    raise IRError(
        f"cannot generate code for {op.name}, whose pairs are not sorted.\n  Add -p sw-route-tokens."
    )


def _first(w: LineWriter, op: Op) -> str:
    return w.name(op.operands[0])


CALLS: dict[type, Callable[[LineWriter, Op, Any], str]] = {
    Pointwise: pointwise_call,
    Cast: lambda w, op, p: (
        f"{_first(w, op)}.to({torch_dtype(p.dtype)}"
        f"{', copy=True' if type_of(op.operands[0]).dtype == p.dtype else ''})"
    ),
    Random: _helper("uniform", "stream"),
    Constant: lambda w, op, p: w.filled(p.type.shape, p.type.dtype, w.literal(p.value)),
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
    GroupedMatmul: _grouped_matmul,
    ExpertMatmul: _unrouted,
    ExpertMatmulGrad: _unrouted,
    SortPairs: _helper("sort_pairs", "experts", "first", "count", "rows"),
    PackTokens: _helper("pack_tokens", "experts", "ranks", "rows"),
    TakeRows: lambda w, op, p: f"{_first(w, op)}.index_select(0, {w.name(op.operands[1])})",
    SumRows: _helper("sum_rows"),
    ScaledMatmul: lambda w, op, p: f"ops.scaled_matmul({w.names(op.operands)}, {torch_dtype(p.dtype)})",
    Reduce: _reduce,
    Softmax: lambda w, op, p: (
        f"{'aten._safe_softmax.default' if p.kind == 'safe_softmax' else 'torch.' + p.kind}"
        f"({_first(w, op)}, {p.dim})"
    ),
    SoftmaxBackward: _softmax_backward,
    LayerNorm: lambda w, op, p: (
        f"ops.layer_norm({w.names(op.operands)}, {w.literal(p.eps)}, {torch_dtype(p.stats)})"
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
    Opaque: opaque_call,
    Shard: shard_call,
    Wait: lambda w, op, p: f"{_first(w, op)}.wait()",
}
