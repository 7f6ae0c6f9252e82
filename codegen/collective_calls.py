"""The Python for collectives: each call states how its tensors are cut, in local sizes."""

import zlib

from ..dialects.ops import Op
from ..dialects.primitives import Collective, Shard, TokenCollective
from ..sharding.mesh import MICROBATCH
from ..sharding.placement import VARYING
from ..sharding.tensor_type import TensorType
from .spelling import torch_dtype
from .writer import LineWriter


def cut_text(w: LineWriter, tensor: TensorType, axis: str) -> str:
    """How `axis` cuts what the other axes leave on a rank, as `(dim, outer, count, inner, ...)`."""
    placement = tensor.placement(axis)
    size = tensor.without([axis]).local(w.mesh).shape[placement.dim]
    return w.shape((placement.dim, *(factor for part in placement.parts_of(size) for factor in part)))


def _details(w: LineWriter, p: Collective, source: TensorType, target: TensorType) -> str:
    axis = p.axes[0]
    match p.kind:
        case "all_gather":
            return cut_text(w, source, axis)
        case "reduce_scatter":
            return f"({source.placement(axis).kind!r}, {cut_text(w, target, axis)})"
        case "all_reduce":
            return repr(source.placement(axis).kind)
        case "all_to_all":
            return f"({cut_text(w, source, axis)}, {cut_text(w, target, axis)})"
    return w.shape(target.local(w.mesh).shape)


def microbatch_text(w: LineWriter) -> str:
    """The present micro-batch, and how many there are."""
    return f"{w.size(w.mesh.rank_symbol(MICROBATCH))}, {w.mesh.size(MICROBATCH)}"


def shard_call(w: LineWriter, op: Op, p: Shard) -> str:
    def one(name: str, target: TensorType) -> str:
        placement = target.placement(p.axes[0])
        if p.axes[0] == MICROBATCH:
            return f"stages.piece({name}, {cut_text(w, target, MICROBATCH)}, {microbatch_text(w)})"
        if placement.is_split:
            return f"rt.shard({p.axes[0]!r}, {name}, {cut_text(w, target, p.axes[0])})"
        return name if placement == VARYING else f"rt.first_only({p.axes[0]!r}, {name})"

    return ", ".join(map(one, map(w.name, op.operands), p.to))


def _token_call(w: LineWriter, op: Op, p: TokenCollective) -> str:
    if p.kind == "count_tokens":
        return f"rt.{p.kind}({p.axes[0]!r}, [{w.names(op.operands)}], {p.experts}, {p.to_all})"
    forms = ", ".join(f"({w.shape(tensor.shape[1:])}, {torch_dtype(tensor.dtype)})" for tensor in p.to)
    tensors, route = w.names(op.operands[:-1]), w.name(op.operands[-1])
    return f"rt.{p.kind}({p.axes[0]!r}, [{tensors}], [{forms}], {route}, {p.to_all})"


def sent_types(p: Collective) -> str:
    """What ranks must agree on of its tensors. That is not how many tokens they have."""
    if not isinstance(p, TokenCollective):
        return " ".join(map(str, (*p.source, *p.to)))
    return repr(([(tensor.dtype, tensor.shape[1:]) for tensor in p.source], p.experts, p.to_all, p.work))


def start_call(w: LineWriter, op: Op, p: Collective) -> str:
    """An expression for the collective's handle."""
    if isinstance(p, TokenCollective):
        return _token_call(w, op, p)
    details = ", ".join(_details(w, p, source, target) for source, target in zip(p.source, p.to))
    axes = repr(p.axes) if p.kind == "permute" else repr(p.axes[0])
    # Ranks whose programs disagree about the parameters never mistake each other's messages.
    tag = zlib.crc32(repr((p.kind, list(p.of))).encode()) & 0x7FFF
    arguments = [axes, f"[{w.names(op.operands)}]", f"[{details}]", str(tag)]
    if spent := w.reduced_in_place(op):
        arguments.append(f"spent={spent}")
    return f"rt.{p.kind}({', '.join(arguments)})"
