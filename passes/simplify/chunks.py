"""Joins work that a program does on its tokens chunk by chunk, so that it can split and fuse as one."""

from collections.abc import Container
from typing import TypeAlias

from ...dialects.builder import Rewriter
from ...dialects.ops import Op, Value, primitive_of, producer, type_of, types_of
from ...dialects.primitive import Primitive, resized
from ...dialects.primitives import Broadcast, Concat, Reduce, Reshape, Split
from ...sharding.sizes import Size, total
from ..analysis.rows import on_chunk

Chunks: TypeAlias = tuple[Value, ...]


def _on_all_rows(op: Op, rows: Size) -> Primitive | None:
    """The op for this many rows, if it treats each on its own."""
    primitive = op.primitive
    is_rowwise = primitive.is_elementwise or isinstance(primitive, Reshape | Broadcast | Reduce)
    if not is_rowwise or len(op.results) != 1 or hasattr(primitive, "target"):
        return None
    (result,) = types_of(op.results)
    if not isinstance(primitive, Reshape) and any(
        x.rank not in (0, result.rank) for x in types_of(op.operands)
    ):
        return None
    return on_chunk(primitive, [], [result._replace(shape=resized(result.shape, 0, rows))])


def _whole(
    rewriter: Rewriter, chunks: Chunks, sizes: tuple[Size, ...], known: dict[Chunks, Value]
) -> Value | None:
    first = chunks[0]
    if not type_of(first).rank:
        return rewriter.values[first] if len(set(chunks)) == 1 else None
    if tuple(type_of(chunk).shape[:1] for chunk in chunks) != tuple((size,) for size in sizes):
        return None
    if chunks in known or not all(map(primitive_of, chunks)):
        return known.get(chunks)
    if primitive_of(first) == Split(0, sizes) and chunks == tuple(producer(first).results):
        return rewriter.values[producer(first).operands[0]]
    ops = [*map(producer, chunks)]
    primitive, *others = {_on_all_rows(op, total(sizes)) for op in ops}
    if primitive is None or others:
        return None
    operands = [_whole(rewriter, row, sizes, known) for row in zip(*(op.operands for op in ops))]
    if None in operands:
        return None
    known[chunks] = rewriter.one(primitive, *filter(None, operands))
    return known[chunks]


def joined(rewriter: Rewriter, op: Op, counts: Container[Size], known: dict[Chunks, Value]) -> Value | None:
    """What a concatenation of one of `counts` rows gives, if its chunks are the same work on a split's."""
    if op.primitive != Concat(0) or type_of(op.results[0]).shape[0] not in counts:
        return None
    return _whole(rewriter, tuple(op.operands), tuple(x.shape[0] for x in types_of(op.operands)), known)
