"""Embeddings and losses."""

from typing import Any, NamedTuple

from ... import torch_internals as internals
from ...dialects.ops import Value, type_of
from ...dialects.primitives import CrossEntropyGrad, Embedding, EmbeddingBackward, Pick, SumExp
from ...sharding.dtypes import accumulator
from ...sharding.sizes import Size, product
from ..kernel_results import sizes_key
from ..trace import AtenCall, Traced, aten
from .context import Context, imports
from .norms import as_in_eager, softmax_backward

_NONE, _MEAN = 0, 1
_NLL_BACKWARDS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.clone.default)


@imports(aten.embedding)
def _embedding(b: Context, table: Value, indices: Value, *options: object) -> Value:
    return b.one(Embedding(type_of(table).shape[0]), table, b.cast(indices, "i64"))


@imports(aten.embedding_dense_backward)
def _embedding_backward(
    b: Context, grad: Value, indices: Value, entries: Size, padding: Size, by_count: bool
) -> Any:
    if by_count or not isinstance(padding, int):
        return None
    return b.one(EmbeddingBackward(b.result, entries, padding), grad, b.cast(indices, "i64"))


class _Normalizer(NamedTuple):
    """A log-softmax that was never made: it is `logits - shift - log(sums)`."""

    logits: Value
    shift: Value
    sums: Value


def _unviewed(tensor: Traced) -> AtenCall | None:
    """The call behind the copies and views that torch's loss makes of `[batch, classes, ...]`."""
    while (call := tensor.call) and call.op in _VIEWS and len(tensor.shape) > 2:
        if sizes_key(call.arguments[0].shape[:2]) != sizes_key(tensor.shape[:2]):
            break
        tensor = call.arguments[0]
    return call


def _log_softmax_call(tensor: Traced) -> AtenCall | None:
    """The log-softmax over dimension 1 that made it, if each row's classes lie together in memory."""
    if (call := _unviewed(tensor)) is None or call.op is not aten._log_softmax.default:
        return None
    logits, dim = call.arguments[:2]
    rank = len(logits.shape)
    is_rows = rank == len(tensor.shape) == 2 or (rank > 2 and sizes_key(logits.strides[1:2]) == (1,))
    return call if is_rows and dim % rank == 1 else None


def _classes_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _as_rows(b: Context, logits: Value) -> Value:
    batch, classes, *rest = type_of(logits).shape
    return b.reshape(b.transpose(logits, _classes_last(2 + len(rest))), (batch * product(rest), classes))


def _normalizer(b: Context, call: AtenCall) -> _Normalizer:
    if call not in b.notes:
        logits = _as_rows(b, b.value(call.arguments[0]))
        logits = b.cast(logits, accumulator(type_of(logits).dtype))
        shift = b.reduce("max", logits, [1])
        b.notes[call] = _Normalizer(logits, shift, b.one(SumExp(), logits, shift))
    return b.notes[call]


def _row_weights(b: Context, labels: Value, weight: Value | None, ignore: int, dtype: str) -> Value:
    kept = b.apply("ne", labels, ignore)
    if weight is None:
        return b.cast(kept, dtype)
    table = b.reshape(b.cast(weight, dtype), (type_of(weight).numel, 1))
    found = b.one(Embedding(type_of(table).shape[0]), table, b.apply("where", kept, labels, 0))
    return b.apply("where", kept, b.reshape(found, type_of(labels).shape), 0)


def _labels_for(b: Context, labels: Value, logits: Value) -> Value:
    """The labels with the logits' number of rows, which symbols may spell otherwise."""
    return b.reshape(b.cast(labels, "i64"), type_of(logits).shape[:1])


def _row_scales(
    b: Context, grad: Value, labels: Value, weight: Any, reduction: int, ignore: int, count: Value
) -> Value:
    """The gradient of each row's loss."""
    dtype = type_of(grad).dtype
    scale = b.reshape(grad, type_of(labels).shape) if reduction == _NONE else grad
    scale = b.apply("div", scale, b.cast(count, dtype)) if reduction == _MEAN else scale
    scale = scale if weight is None else b.apply("mul", scale, _row_weights(b, labels, weight, ignore, dtype))
    return b.apply("where", b.apply("ne", labels, ignore), scale, 0)


@imports(aten.nll_loss_backward.default)
def _nll_loss_backward(b: Context, grad: Value, x: Value, labels: Value, *options: Any) -> Value | None:
    if type_of(x).rank != 2 or not isinstance(options[2], int):
        return None
    (rows, entries), labels = type_of(x).shape, _labels_for(b, labels, x)
    scale = b.reshape(b.apply("neg", _row_scales(b, grad, labels, *options)), (rows, 1))
    return b.apply("where", b.apply("eq", b.reshape(labels, (rows, 1)), b.iota(entries)), scale, 0)


@imports(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(b: Context, x: Value, labels: Value, weight: Any, reduction: int, ignore: Size) -> Any:
    call = _log_softmax_call(b.call.arguments[0])
    if (type_of(x).rank != 2 and not call) or not isinstance(ignore, int):
        return None
    x = _normalizer(b, call).logits if call else x
    labels, pick = _labels_for(b, labels, x), Pick(type_of(x).shape[1], ignore)
    if call:
        logits, shift, sums = _normalizer(b, call)
        shift, sums = (b.reshape(column, type_of(labels).shape) for column in (shift, sums))
        losses = b.apply("sub", b.apply("log", sums), b.apply("sub", b.one(pick, logits, labels), shift))
    else:
        losses = b.apply("neg", b.cast(b.one(pick, x, labels), accumulator(type_of(x).dtype)))
    weights = _row_weights(b, labels, weight, ignore, type_of(losses).dtype)
    losses = losses if weight is None else b.apply("mul", losses, weights)
    losses = b.apply("where", b.apply("ne", labels, ignore), losses, 0)
    if reduction == _NONE:
        return as_in_eager(b, [losses, b.constant(0, b.result.dtype)])
    loss, count = (b.reduce("sum", value, [0]) for value in (losses, weights))
    return as_in_eager(b, [b.apply("div", loss, count) if reduction == _MEAN else loss, count])


@imports(aten._log_softmax_backward_data)
def _log_softmax_backward(b: Context, grad: Value, output: Value, dim: int, dtype: object) -> Value:
    """Log-softmax's backward. With a gradient straight from the loss, it is cross-entropy's one op."""
    loss, forward = _unviewed(b.call.arguments[0]), _log_softmax_call(b.call.arguments[1])
    if forward is None or loss is None or loss.op not in _NLL_BACKWARDS:
        return softmax_backward(b, grad, output, dim, dtype)
    incoming, _, labels, weight, reduction, ignore, count = b.lifted(loss.arguments)
    logits, shift, sums = _normalizer(b, forward)
    wide, labels = type_of(logits).dtype, _labels_for(b, labels, logits)
    scale = _row_scales(b, b.cast(incoming, wide), labels, weight, reduction, ignore, count)
    rows = b.cast(b.one(CrossEntropyGrad(), logits, shift, sums, labels, scale), b.result.dtype)
    order = _classes_last(b.result.rank)
    shaped = b.reshape(rows, [b.result.shape[dim] for dim in order])
    return b.transpose(shaped, [*map(order.index, range(len(order)))])


def _reduction_index(op: Any) -> int:
    return [argument.name for argument in internals.schema(op).arguments].index("reduction")


def _elementwise(b: Context, arguments: list[Any], like: Traced) -> Value:
    """The call's op with no reduction, which is pointwise."""
    call = b.call
    arguments[_reduction_index(call.op)] = _NONE
    result = like.again()
    result.dtype = next(filter(None, call.results)).dtype
    (value,) = b.convert(AtenCall(call.op, [], [result], call.origin), arguments)
    b.call = call
    return value


ELEMENTWISE_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


@imports(*(getattr(aten, name).default for name in (*ELEMENTWISE_LOSSES, "binary_cross_entropy_with_logits")))
def _elementwise_loss(b: Context, *arguments: Any) -> Value | None:
    reduction, shape = arguments[_reduction_index(b.call.op)], type_of(arguments[0]).shape
    if reduction == _NONE or shape != type_of(arguments[1]).shape:
        return None
    losses = b.cast(_elementwise(b, list(arguments), b.call.arguments[0]), accumulator(b.result.dtype))
    loss = b.reshape(b.reduce("sum", losses, range(len(shape))), ())
    return b.cast(b.apply("div", loss, type_of(losses).numel) if reduction == _MEAN else loss, b.result.dtype)


@imports(*(getattr(aten, f"{name}_backward").default for name in ELEMENTWISE_LOSSES))
def _elementwise_loss_backward(b: Context, grad: Value, *arguments: Any) -> Value | None:
    reduction, tensor = arguments[_reduction_index(b.call.op) - 1], type_of(arguments[0])
    if reduction == _NONE or tensor.shape != type_of(arguments[1]).shape:
        return None
    grad = b.apply("div", grad, tensor.numel) if reduction == _MEAN else grad
    return _elementwise(b, [b.broadcast(grad, tensor.shape), *arguments], b.call.arguments[1])
