"""Finds the ops that work on logits which nothing but a loss reads, in a partitioned function."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, global_type_of, type_of
from ...dialects.primitives import (
    Backward,
    Matmul,
    Opaque,
    Reduce,
    Softmax,
    SumExp,
)
from ...sharding.sizes import divide
from ...sharding.tensor_type import TensorType
from .linearity import multiples_of
from .rows import RowDims, RowForm, row_form

LEAST_ENTRIES = 4096


class NotRowwise(Exception):
    """Something needs all rows of the logits at once."""


def is_wide(logits: TensorType, inputs: TensorType) -> bool:
    """Whether a product of `inputs` that has this global type may be an output layer's."""
    entries, width = logits.shape[-1], inputs.shape[-1]
    return isinstance(entries, int) and isinstance(width, int) and entries >= max(LEAST_ENTRIES, 2 * width)


def output_layers(func: FuncOp) -> Iterator[Op]:
    for op in func.forward_ops():
        if isinstance(op.primitive, Matmul) and type_of(result := op.results[0]).rank == 2:
            is_plain = type_of(result).shape[0] != 1
            if is_plain and is_wide(global_type_of(result) or type_of(result), type_of(op.operands[0])):
                yield op


def output_layers_to_rewrite(func: FuncOp) -> Iterator[Op]:
    """The output layers, last first, so that a rewrite leaves the places of the earlier ones as they are."""
    layers, block = [*output_layers(func)], func.block
    for index in reversed(range(len(layers))):
        if func.block is not block:
            layers, block = [*output_layers(func)], func.block
        yield layers[index]


def _users(value: Value) -> Iterator[tuple[Op, int]]:
    return ((use.operation, use.index) for use in value.uses if isinstance(use.operation, Op))


def _normalizes(op: Op) -> bool:
    primitive = op.primitive
    is_maximum = isinstance(primitive, Reduce) and primitive.kind == "max"
    is_named = isinstance(primitive, Opaque) and "logsumexp" in primitive.target
    return is_maximum or is_named or isinstance(primitive, SumExp | Softmax)


def is_large(value: Value, layer: Op) -> bool:
    """Whether it is as large as the layer's result, or has most of its whole vocabulary for each row."""
    logits, count = layer.results[0], type_of(value).numel
    entries = (global_type_of(logits) or type_of(logits)).shape[1]
    width = divide(count, type_of(logits).shape[0])
    has_most = isinstance(width, int) and isinstance(entries, int) and 2 * width > entries
    return has_most or count == type_of(logits).numel


def ops_on_logits(layer: Op) -> dict[Op, RowForm]:
    """The ops that make or read a tensor as large as the layer's result, each with its rows."""
    forms: dict[Op, RowForm] = {}
    queue: list[tuple[Op, int, RowDims]] = [(layer, 2, (0,))]
    while queue:
        op, port, dims = queue.pop()
        if (form := forms.get(op) or row_form(op, port, dims)) is None or form.ports[port] != dims:
            raise NotRowwise
        if op not in forms:
            forms[op] = form
            for value, rows in zip((*op.operands, *op.results), form.ports):
                if rows and is_large(value, layer) and isinstance(maker := value.owner, Op):
                    queue.append((maker, len(maker.operands) + maker.results.index(value), rows))
                    queue += [(user, index, rows) for user, index in _users(value)]
    if not any(map(_normalizes, forms)):
        raise NotRowwise
    return forms


def _ancestors(ops: Iterable[Op], after: Collection[Op]) -> set[Op]:
    """The ops among `after` that these depend on. Incoming gradients depend on none."""
    found, queue = set[Op](), list(ops)
    while queue:
        for maker in (value.owner for value in queue.pop().operands):
            if isinstance(maker, Op) and maker in after and maker not in found:
                found.add(maker)
                queue += [] if isinstance(maker.primitive, Backward) else [maker]
    return found


class Region(NamedTuple):
    """Ops that run chunk by chunk, in order, and the `early` ones that must then run before them."""

    forms: dict[Op, RowForm]
    early: list[Op]


def region_of(large: Mapping[Op, RowForm], ops: list[Op]) -> Region:
    """The region of the `large` ops and all between them, at the first one's place among `ops`."""
    ops = ops[next(index for index, op in enumerate(ops) if op in large) :]
    needed, region = _ancestors(large, set(ops)), Region({}, [])
    rows: dict[Value, RowDims] = {}
    for op in (op for op in ops if op in large or op in needed):
        inner = [(port, rows[value]) for port, value in enumerate(op.operands) if value in rows]
        if isinstance(op.primitive, Backward):
            continue
        if op not in large and not inner:
            if op.primitive.has_effect or op.primitive.bound_symbols:
                raise NotRowwise
            region.early.append(op)
            continue
        form = all(dims for _, dims in inner) and (large.get(op) or row_form(op, *inner[0]))
        if not form or any(form.ports[port] != dims for port, dims in inner):
            raise NotRowwise
        region.forms[op] = form
        rows.update(zip(op.results, form.ports[len(op.operands) :]))
    return region


def scaled_values(region: Region, marker: Op) -> tuple[Value, set[Value]] | None:
    """The one incoming gradient that a region reads, if it is a scalar, with its multiples."""
    ops = (*region.early, *region.forms)
    incoming = {value for op in ops for value in op.operands if value.owner is marker}
    if len(incoming) != 1 or type_of(gradient := incoming.pop()).numel != 1:
        return None
    scaled = multiples_of(gradient, ops)
    return None if scaled is None else (gradient, scaled)
