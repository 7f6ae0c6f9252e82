"""Views, copies and their backward forms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...dialects.ops import Value, type_of
from ...dialects.primitive import resized
from ...dialects.primitives import Concat, Pad, Slice, Split
from ...sharding.sizes import Size, call
from ..errors import refusal
from ..trace import WRITE_VIEW, AtenCall, Traced, aten
from .context import Context, dense_order, imports, wrapped

_RESHAPES = (aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
_RESHAPES += (aten.view_copy.default, aten.squeeze_copy, aten.unsqueeze_copy)
_TRANSPOSES = (aten.permute, aten.transpose, aten.t, aten.permute_copy, aten.transpose_copy, aten.t_copy)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)


@imports(aten.clone, aten.alias, aten.alias_copy, aten.detach_copy)
def _same(b: Context, x: Value, *options: object) -> Value:
    return x


@imports(aten._to_copy)
def _to_copy(b: Context, x: Value, *options: object) -> Value:
    return b.cast(x, b.result.dtype)


@imports(aten.copy.default)
def _copy(b: Context, target: object, source: Value, non_blocking: bool) -> Value:
    kept = type_of(source).shape[max(0, type_of(source).rank - b.result.rank) :]
    # Sizes that only a guard shows to be equal are spelled as the target's.
    kept = [1 if size == 1 else wanted for size, wanted in zip(kept[::-1], b.result.shape[::-1])][::-1]
    return b.broadcast(b.cast(b.reshape(source, kept), b.result.dtype), b.result.shape)


@imports(*_RESHAPES)
def _reshape(b: Context, x: Value, *options: object) -> Value:
    return b.reshape(x, b.result.shape)


def _order(x: Value, arguments: Sequence[Any]) -> list[int]:
    if len(arguments) == 1:
        return [wrapped(dim, x) for dim in arguments[0]]
    order = list(range(type_of(x).rank))
    if order:
        first, second = arguments or (0, -1)
        order[first], order[second] = order[second], order[first]
    return order


@imports(*_TRANSPOSES)
def _transpose(b: Context, x: Value, *arguments: Any) -> Value:
    return b.transpose(x, _order(x, arguments))


@imports(aten.expand, aten.expand_copy)
def _expand(b: Context, x: Value, *options: object) -> Value:
    return b.broadcast(x, b.result.shape)


@imports(aten.repeat)
def _repeat(b: Context, x: Value, repeats: list[Size]) -> Value:
    sizes = [1] * (len(repeats) - type_of(x).rank) + list(type_of(x).shape)
    spaced = b.reshape(x, [part for size in sizes for part in (1, size)])
    return b.reshape(
        b.broadcast(spaced, [part for pair in zip(repeats, sizes) for part in pair]), b.result.shape
    )


def _start(b: Context, start: Size | None, size: Size, length: Size) -> Size:
    """Where Python's slicing starts, for all sizes that the guards admit."""
    if start is None or start == 0 or length == 0:
        return 0
    b.require_guarded(start, size)
    if b.hint(start) >= 0:
        return start if b.hint(start) < b.hint(size) else call("min", start, size)
    return size + start if length + start == 0 or length == 1 == -start else call("max", size + start, 0)


@imports(aten.slice.Tensor, aten.slice_copy.Tensor)
def _slice(b: Context, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value | None:
    dim = wrapped(dim, x)
    length = b.result.shape[dim]
    first = _start(b, start, type_of(x).shape[dim], length)
    return b.one(Slice(dim, first, length, step), x) if isinstance(step, int) else None


def _index(b: Context, index: Size, size: Size) -> Size:
    b.require_guarded(index, size)
    return index + size if b.hint(index) < 0 else index


@imports(aten.select.int, aten.select_copy.int)
def _select(b: Context, x: Value, dim: int, index: Size) -> Value:
    dim = wrapped(dim, x)
    return b.reshape(b.one(Slice(dim, _index(b, index, type_of(x).shape[dim]), 1), x), b.result.shape)


@imports(*_SPLITS)
def _split(b: Context, x: Value, sizes: object, dim: int) -> Sequence[Value]:
    dim = wrapped(dim, x)
    return b.emit(Split(dim, tuple(b.type_of(piece).shape[dim] for piece in b.call.results if piece)), x)


@imports(aten.unbind.int)
def _unbind(b: Context, x: Value, dim: int) -> Sequence[Value]:
    pieces = b.emit(Split(wrapped(dim, x), (1,) * len(b.call.results)), x)
    return [b.reshape(piece, b.result.shape) for piece in pieces]


@imports(aten.cat.default)
def _cat(b: Context, pieces: list[Value], dim: int) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    kept = [piece for piece in pieces if type_of(piece).rank == b.result.rank]
    return b.one(Concat(dim % b.result.rank), *(b.cast(piece, b.result.dtype) for piece in kept))


@imports(aten.stack.default)
def _stack(b: Context, pieces: list[Value], dim: int) -> Value:
    shape = resized(b.result.shape, dim % b.result.rank, 1)
    return _cat(b, [b.reshape(piece, shape) for piece in pieces], dim)


def _padded(b: Context, x: Value, dim: int, start: Size) -> Value:
    return b.one(Pad(dim, start, b.result.shape[dim] - start - type_of(x).shape[dim]), x)


@imports(aten.slice_backward.default)
def _slice_backward(
    b: Context, grad: Value, sizes: object, dim: int, start: Size, end: Size, step: Size
) -> Value | None:
    dim = wrapped(dim, grad)
    first = _start(b, start, b.result.shape[dim], type_of(grad).shape[dim])
    return _padded(b, grad, dim, first) if step == 1 else None


@imports(aten.select_backward.default)
def _select_backward(b: Context, grad: Value, sizes: object, dim: int, index: Size) -> Value:
    shape, dim = b.result.shape, dim % b.result.rank
    return _padded(b, b.reshape(grad, resized(shape, dim, 1)), dim, _index(b, index, shape[dim]))


@imports(aten.constant_pad_nd.default)
def _constant_pad(b: Context, x: Value, pads: list[Size], value: Any) -> Value | None:
    if not all(isinstance(pad, int) for pad in pads) or isinstance(value, complex):
        return None
    for dim, before, after in zip(reversed(range(type_of(x).rank)), pads[::2], pads[1::2]):
        cuts = [max(0, -b.hint(pad)) for pad in (before, after)]
        x = b.one(Slice(dim, cuts[0], type_of(x).shape[dim] - sum(cuts)), x)
        dtype, shape = type_of(x).dtype, type_of(x).shape
        first, last = (
            b.constant(value, dtype, resized(shape, dim, pad + cut))
            for pad, cut in zip((before, after), cuts)
        )
        x = b.one(Concat(dim), first, x, last)
    return x


def _overwritten(b: Context, base: Value, piece: Value, dim: int, start: Size) -> Value:
    end = start + type_of(piece).shape[dim]
    before = b.one(Slice(dim, 0, start), base)
    after = b.one(Slice(dim, end, type_of(base).shape[dim] - end), base)
    return b.one(Concat(dim), before, b.cast(piece, type_of(base).dtype), after)


@imports(aten.slice_scatter.default)
def _slice_scatter(
    b: Context, base: Value, piece: Value, dim: int, start: Size | None, end: object, step: Size
) -> Value | None:
    dim = wrapped(dim, base)
    first = _start(b, start, type_of(base).shape[dim], type_of(piece).shape[dim])
    return _overwritten(b, base, piece, dim, first) if step == 1 else None


@imports(aten.select_scatter.default)
def _select_scatter(b: Context, base: Value, piece: Value, dim: int, index: Size) -> Value:
    shape, dim = type_of(base).shape, wrapped(dim, base)
    return _overwritten(b, base, b.reshape(piece, resized(shape, dim, 1)), dim, _index(b, index, shape[dim]))


def _traced_like(b: Context, value: Value, dtype: torch.dtype) -> Traced:
    """Metadata for a value that eager never had, so that it can be an opaque op's port."""
    shape = type_of(value).shape
    return Traced(shape, (0,) * len(shape), dtype, torch.device("cpu"))


def _call(b: Context, op: Any, arguments: list[Any], result: Traced) -> Value:
    call = b.call
    (value,) = b.convert(AtenCall(op, [], [result], call.origin), arguments)
    b.call = call
    return value


@imports(aten.as_strided.default)
def _as_strided(b: Context, x: Value, sizes: list[Size], strides: list[Size], offset: Size | None) -> Value:
    """Import `as_strided` as a lookup by address, since values have no memory to stride through."""
    memory: Traced = b.call.arguments[0]
    steps = [b.symbols.size(stride) for stride in memory.strides]
    same_walk = all(size == 1 or old == new for size, old, new in zip(sizes, steps, strides))
    if tuple(sizes) == type_of(x).shape and same_walk and not offset:
        return x
    order = dense_order(memory)
    if order is None:
        cause = "as_strided addresses the memory of a tensor that has gaps or overlaps."
        raise refusal(cause, b.call.origin, "Make that tensor contiguous first.")
    flat = b.reshape(b.transpose(x, order), [type_of(x).numel])
    addresses = b.positions(tuple(sizes), strides, offset or 0)
    return _call(b, aten.index.Tensor, [flat, [addresses]], next(filter(None, b.call.results)).again())


_INVERSES = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    aten._conj.default: aten._conj.default,
    aten._neg_view.default: aten._neg_view.default,
}


@imports(WRITE_VIEW)
def _write_view(b: Context, base: Value, new: Value, view: AtenCall, index: int) -> Value:
    """`base`, with `new` where `view` shows it."""
    op, packet, arguments = view.op, view.op.overloadpacket, b.lifted(view.arguments[1:])
    traced: Traced = b.call.arguments[0]
    if op is aten.view.dtype or op in _INVERSES:
        return _call(b, _INVERSES.get(op, op), [new, traced.dtype][: 1 + len(arguments)], traced.again())
    if op in _RESHAPES or packet in _RESHAPES:
        return b.reshape(new, b.result.shape)
    if packet in _TRANSPOSES:
        order = _order(base, arguments)
        return b.transpose(new, sorted(range(len(order)), key=order.__getitem__))
    if op is aten.select.int:
        return _call(b, aten.select_scatter.default, [base, new, *arguments], traced.again())
    if op is aten.slice.Tensor:
        return _call(b, aten.slice_scatter.default, [base, new, *arguments], traced.again())
    # Any other view: take it of the elements' positions, and put the new values there.
    write, flat = b.call, b.reshape(base, [type_of(base).numel])
    results = [result and replace(result, dtype=torch.int64, call=None) for result in view.results]
    numbered = AtenCall(op, [replace(traced, dtype=torch.int64), *view.arguments[1:]], results, write.origin)
    where = b.convert(numbered, [b.positions(type_of(base).shape), *arguments])[index]
    b.call = write
    updated = _call(
        b, aten.index_put.default, [flat, [where], new, False], _traced_like(b, flat, traced.dtype)
    )
    return b.reshape(updated, b.result.shape)
