"""Embedding and cross-entropy on a slice of the vocabulary, which begins at entry `start`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import OutOfRangeError
from ..allocation import empty

aten: Any = torch.ops.aten

# On a CPU, rows of logits are worked on in blocks that stay in the cache from one op to the next.
_BLOCK_BYTES = 1 << 19


def _require_known(indices: Tensor, entries: int, what: str, ignore: int | None = None) -> None:
    """Refuse indices out of range, as eager does. In a split vocabulary no rank would notice them."""
    known = (indices >= 0) & (indices < entries)
    known = known if ignore is None else known | (indices == ignore)
    if not indices.is_cpu:
        aten._assert_async.msg(known.all(), f"{what} is out of range")
    elif not known.all():
        raise OutOfRangeError(f"{what} is {int(indices[~known][0])}, outside the range 0 to {entries - 1}.")


def _localized(indices: Tensor, start: int, count: int) -> tuple[Tensor, Tensor]:
    """Indices that are safe to use on this rank, and which of them really lie elsewhere."""
    local = indices - start
    safe = local.clamp(0, count - 1)
    return safe, safe != local


def embedding(table: Tensor, indices: Tensor, entries: int, start: int) -> Tensor:
    if len(table) == entries:
        return torch.embedding(table, indices)
    _require_known(indices, entries, "an embedding's index")
    if not len(table):
        return table.new_zeros((*indices.shape, table.shape[1]))
    safe, elsewhere = _localized(indices, start, len(table))
    return torch.embedding(table, safe).masked_fill_(elsewhere.unsqueeze(-1), 0)


def embedding_backward(
    grad: Tensor, indices: Tensor, count: int, entries: int, start: int, padding: int
) -> Tensor:
    if not count or not grad.numel():
        return grad.new_zeros((count, grad.shape[-1]))
    if count == entries and not grad.is_cpu:
        return aten.embedding_dense_backward.default(grad, indices, count, padding, False)
    safe, elsewhere = _localized(indices, start, count)
    # One row more takes all that does not belong here.
    safe.masked_fill_(elsewhere | (indices == padding), count)
    if not grad.is_cpu:
        return aten.embedding_dense_backward.default(grad, safe, count + 1, count, False)[:count]
    table = empty((count + 1, grad.shape[-1]), grad).zero_()
    return table.index_add_(0, safe.flatten(), grad.reshape(-1, grad.shape[-1]))[:count]


def check_labels(labels: Tensor, entries: int, ignore: int) -> None:
    _require_known(labels, entries, "a label", ignore)


def pick(logits: Tensor, labels: Tensor, entries: int, ignore: int, start: int) -> Tensor:
    check_labels(labels, entries, ignore)
    if not logits.shape[1]:
        return logits.new_zeros(labels.shape)
    safe, elsewhere = _localized(labels, start, logits.shape[1])
    return logits.gather(1, safe.unsqueeze(1)).squeeze(1).masked_fill_(elsewhere | (labels == ignore), 0)


def _row_blocks(logits: Tensor) -> Iterator[slice]:
    rows = max(
        1, _BLOCK_BYTES // max(1, logits.shape[1] * logits.element_size()) if logits.is_cpu else len(logits)
    )
    return (slice(first, first + rows) for first in range(0, len(logits), rows))


def sum_exp(logits: Tensor, shift: Tensor) -> Tensor:
    sums = logits.new_empty(shift.shape)
    for rows in _row_blocks(logits):
        torch.sum((logits[rows] - shift[rows]).exp_(), 1, keepdim=True, out=sums[rows])
    return sums


def cross_entropy_grad(
    logits: Tensor, shift: Tensor, sums: Tensor, labels: Tensor, scale: Tensor, start: int, overwrite: bool
) -> Tensor:
    grad = logits if overwrite else empty(logits.shape, logits)
    scale = scale.unsqueeze(1)
    weights = scale / sums
    for rows in _row_blocks(logits):
        torch.sub(logits[rows], shift[rows], out=grad[rows]).exp_().mul_(weights[rows])
    if not logits.shape[1]:
        return grad
    safe, elsewhere = _localized(labels.unsqueeze(1), start, logits.shape[1])
    return grad.scatter_add_(1, safe, scale.neg().masked_fill_(elsewhere, 0))
