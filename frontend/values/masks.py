"""Ops that select by a mask, as ops whose shapes follow from one count, or need none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import hb_internals
from ... import torch_internals as internals
from ..trace import aten
from ..tracer import Tracer


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0


class MaskedOps:
    """Handlers for the tracer. `count` gives how many elements of a mask are set, and `total` a vector's sum."""

    def __init__(
        self, tracer: Tracer, count: Callable[[Tensor], Any], total: Callable[[Tensor], Any]
    ) -> None:
        self._call, self._count, self._total = tracer.call, count, total
        self.handlers: dict[Any, Callable[..., Any]] = {
            aten.nonzero.default: self._nonzero,
            aten.index.Tensor: self._index,
            aten.masked_select.default: self._masked_select,
            aten.repeat_interleave.Tensor: self._repeat_interleave,
            **dict.fromkeys(hb_internals.MASKED_WRITES, self._index_put),
        }

    def _nonzero(self, op: Any, mask: Tensor) -> Tensor:
        return self._call(aten.nonzero_static.default, mask, size=self._count(mask))

    def _positions(self, x: Tensor, indices: list[Any]) -> list[Any]:
        """The indices with each mask as the positions of its set elements."""
        positions: list[Any] = []
        for index in indices:
            if not _is_mask(index):
                positions.append(index)
            elif index.shape != x.shape[len(positions) : len(positions) + index.dim()]:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} does not match the shape of the indexed "
                    f"tensor {list(x.shape)} at index {len(positions)}"
                )
            else:
                found = self._nonzero(None, index)
                positions += [self._call(aten.select.int, found, 1, dim) for dim in range(index.dim())]
        return positions

    def _index(self, op: Any, x: Tensor, indices: list[Any]) -> Any:
        return (
            self._call(op, x, self._positions(x, indices)) if any(map(_is_mask, indices)) else NotImplemented
        )

    def _index_put(self, op: Any, x: Tensor, indices: list[Any], values: Tensor, *options: Any) -> Any:
        """With positions, a GPU need not tell the host their count again. One value for all needs neither."""
        if not any(map(_is_mask, indices)) or not values.dim():
            return NotImplemented
        return self._call(op, x, self._positions(x, indices), values, *options)

    def _masked_select(self, op: Any, x: Tensor, mask: Tensor) -> Tensor:
        if mask.dtype != torch.bool:
            raise RuntimeError("masked_select: expected BoolTensor for mask")
        shape = list(torch.broadcast_shapes(x.shape, mask.shape)) or [1]
        x, mask = (self._call(aten.expand.default, tensor, shape) for tensor in (x, mask))
        return self._call(aten.index.Tensor, x, [mask])

    def _repeat_interleave(self, op: Any, repeats: Tensor, output_size: Any = None) -> Any:
        if output_size is not None:
            return NotImplemented
        return self._call(op, repeats, output_size=self._total(repeats))


def _lone_mask(x: Tensor, index: Any) -> tuple[Tensor, int] | None:
    """The mask and its first dimension in `x`, for an index that is one mask among whole slices."""
    items = index if type(index) is tuple else (index,)
    places = [i for i, item in enumerate(items) if item is not ... and not _is_whole_slice(item)]
    if len(places) != 1 or not _is_mask(mask := items[places[0]]) or mask.dtype != torch.bool:
        return None
    ellipses = [i for i, item in enumerate(items) if item is ...]
    spare = x.dim() - mask.dim() - (len(items) - 1 - len(ellipses))
    first = places[0] + (spare - 1 if ellipses and ellipses[0] < places[0] else 0)
    fits = spare >= 0 and len(ellipses) < 2 and mask.device == x.device
    return (mask, first) if fits and mask.shape == x.shape[first : first + mask.dim()] else None


def _is_whole_slice(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def write_item(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`. Where a mask's rows all get the same, that is a `where`, also in backward."""
    is_alike = isinstance(value, internals.FakeTensor) and (value.dtype, value.device) == (x.dtype, x.device)
    is_number = type(value) in (bool, int, float, torch.SymInt, torch.SymFloat)
    if (found := _lone_mask(x, index) if is_alike or is_number else None) is None:
        return Tensor.__setitem__(x, index, value)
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
        Tensor.__setitem__(x, index, value)
    return None


def _is_one_row(value: Tensor, row: torch.Size) -> bool:
    leading = value.shape[: max(0, value.dim() - len(row))]
    if not all(type(size) is int and size == 1 for size in leading):
        return False
    return all(size == full or size == 1 for size, full in zip(value.shape[::-1], row[::-1]))
