"""Python's indexing of tensors under tracing, where torch's own would fix a value or ask for a count."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ..trace import Traced, aten
from ..tracer import Tracer
from . import branches
from .masks import is_mask


def _is_integer(value: object) -> bool:
    return (
        type(value) is internals.FakeTensor and not value.dim() and value.dtype in (torch.int64, torch.int32)
    )


def _with_symbolic_bounds(index: Any) -> Any:
    """The index with each tensor that bounds a slice as its number, which may then be a symbol."""
    if type(index) is tuple:
        return tuple([_with_symbolic_bounds(item) if type(item) is slice else item for item in index])
    if type(index) is not slice or internals.FakeTensor not in (type(index.start), type(index.stop)):
        return index
    start, stop = (end.item() if _is_integer(end) else end for end in (index.start, index.stop))
    return slice(start, stop, index.step)


def read_item(x: Tensor, index: Any) -> Tensor:
    """`x[index]`."""
    if _is_integer(index) and x.dim():
        return x.select(0, index.item())
    return Tensor.__getitem__(x, _with_symbolic_bounds(index))


def _lone_mask(x: Tensor, index: Any) -> tuple[Tensor, int] | None:
    """The mask and its first dimension in `x`, for an index that is one mask among whole slices."""
    items = index if type(index) is tuple else (index,)
    places = [i for i, item in enumerate(items) if item is not ... and not _is_whole_slice(item)]
    if len(places) != 1 or not is_mask(mask := items[places[0]]) or mask.dtype != torch.bool:
        return None
    ellipses = [i for i, item in enumerate(items) if item is ...]
    spare = x.dim() - mask.dim() - (len(items) - 1 - len(ellipses))
    first = places[0] + (spare - 1 if ellipses and ellipses[0] < places[0] else 0)
    fits = spare >= 0 and len(ellipses) < 2 and mask.device == x.device
    return (mask, first) if fits and mask.shape == x.shape[first : first + mask.dim()] else None


def _is_whole_slice(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _write_item(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`. Where a mask's rows all get the same, that is a `where`, also in backward."""
    is_alike = isinstance(value, internals.FakeTensor) and (value.dtype, value.device) == (x.dtype, x.device)
    is_number = type(value) in (bool, int, float, torch.SymInt, torch.SymFloat)
    if (found := _lone_mask(x, index) if is_alike or is_number else None) is None:
        return internals.write_item(x, _with_symbolic_bounds(index), value)
    mask, first = found
    row_rank = x.dim() - first - mask.dim()
    spread = mask[(..., *[None] * row_rank)]
    if is_number:
        x.masked_fill_(spread, value)
    elif _is_one_row(value, x.shape[x.dim() - row_rank :]):
        x.copy_(torch.where(spread, value.reshape(value.shape[max(0, value.dim() - row_rank) :]), x))
    elif value.dim() <= first + 1 + row_rank:
        # Torch's own way would ask whether the count is 1.
        aten.index_put_.default(x, [*[None] * first, mask], value)
    else:
        internals.write_item(x, index, value)
    return None


def _is_one_row(value: Tensor, row: torch.Size) -> bool:
    leading = value.shape[: max(0, value.dim() - len(row))]
    if not all(type(size) is int and size == 1 for size in leading):
        return False
    return all(size == full or size == 1 for size, full in zip(value.shape[::-1], row[::-1]))


class ItemWrites:
    """The special methods with which fakes write by a mask. `x[mask] += row` needs no count either."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # The last `+=` or its like: the tensor, what it held before, the operation and the other operand.
        self._update: tuple[Tensor, Traced, Callable[..., Any], Any] | None = None

        def write(x: Tensor, index: Any, value: Any) -> None:
            if not (branches.is_updating_item(sys._getframe(1)) and self._write_update(x, index, value)):
                _write_item(x, index, value)

        self.methods = {f"__i{name}__": self._noting(name) for name in ("add", "sub", "mul", "truediv")}
        self.methods["__setitem__"] = write

    def _noting(self, name: str) -> Callable[..., Any]:
        usual = getattr(Tensor, f"__i{name}__")

        def update(x: Tensor, other: Any) -> Any:
            if self._tracer.knows(x):
                self._update = x, self._tracer.alias(x).value, getattr(operator, name), other
            return usual(x, other)

        return update

    def _write_update(self, x: Tensor, index: Any, value: Any) -> bool:
        """Apply the last update to all of `x` and keep the masked part, if that gives the same gradients."""
        if self._update is None or self._update[0] is not value or (found := _lone_mask(x, index)) is None:
            return False
        (_, before, operation, other), (mask, first) = self._update, found
        if before.call is None or before.call.arguments[0] is not self._tracer.alias(x).value:
            return False
        row = x.shape[first + mask.dim() :]
        if type(other) is internals.FakeTensor:
            is_harmless = operation in (operator.add, operator.sub) and other.dim() <= len(row)
        else:
            is_harmless = type(other) in (int, float) and math.isfinite(other) and other != 0
        if is_harmless:
            x.copy_(torch.where(mask[(..., *[None] * len(row))], operation(x, other), x))
        return is_harmless
