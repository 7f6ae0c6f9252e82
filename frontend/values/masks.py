"""Ops that select by a mask, as ops whose shapes follow from one count, or need none."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ..trace import aten
from ..tracer import Tracer

# Rows before the source's, for the places that get none. With two, torch never asks if a size is 1.
_SPARE_ROWS = 2


def _is_surely(condition: Any) -> bool:
    """Whether it holds for all values of the symbols, which takes no guard."""
    return condition if type(condition) is bool else internals.is_statically_true(condition)


def is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0


class MaskedOps:
    """The tracer's handlers. `count` gives how many of a mask's elements are set, and `total` a sum."""

    def __init__(
        self, tracer: Tracer, count: Callable[[Tensor], Any], total: Callable[[Tensor], Any]
    ) -> None:
        self._call, self._count, self._total = tracer.call, count, total
        self.handlers: dict[Any, Callable[..., Any]] = {
            aten.nonzero.default: self._nonzero,
            aten.index.Tensor: self._index,
            aten.masked_select.default: self._masked_select,
            aten.masked_scatter.default: self._masked_scatter,
            aten.masked_scatter_backward.default: self._masked_scatter_backward,
            aten.repeat_interleave.Tensor: self._repeat_interleave,
            **dict.fromkeys(internals.MASKED_WRITES, self._index_put),
        }

    def _nonzero(self, op: Any, mask: Tensor) -> Tensor:
        return self._call(aten.nonzero_static.default, mask, size=self._count(mask))

    def _positions(self, x: Tensor, indices: list[Any]) -> list[Any]:
        """The indices with each mask as the positions of its set elements."""
        positions: list[Any] = []
        for index in indices:
            if not is_mask(index):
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
            self._call(op, x, self._positions(x, indices)) if any(map(is_mask, indices)) else NotImplemented
        )

    def _index_put(self, op: Any, x: Tensor, indices: list[Any], values: Tensor, *options: Any) -> Any:
        """With positions, a GPU need not tell the host their count again. One value for all needs neither."""
        if not any(map(is_mask, indices)) or not values.dim():
            return NotImplemented
        return self._call(op, x, self._positions(x, indices), values, *options)

    def _masked_select(self, op: Any, x: Tensor, mask: Tensor) -> Tensor:
        if mask.dtype != torch.bool:
            raise RuntimeError("masked_select: expected BoolTensor for mask")
        shape = list(torch.broadcast_shapes(x.shape, mask.shape)) or [1]
        x, mask = (self._call(aten.expand.default, tensor, shape) for tensor in (x, mask))
        return self._call(aten.index.Tensor, x, [mask])

    def _turns(self, x: Tensor, mask: Tensor, source_shape: Sequence[Any]) -> Tensor | None:
        """For each row of `x`, which row of the source it gets, counting the spare ones, or 0 for none.

        It is None unless the mask takes whole rows and the source is made of such.
        """
        if mask.dtype != torch.bool or not 0 < mask.dim() <= x.dim() or min(x.dim(), len(source_shape)) < 2:
            return None
        takes_rows = _is_surely(mask.size(-1) == 1) or _is_surely(mask.stride(-1) == 0)
        if not takes_rows or not _is_surely(source_shape[-1] == x.size(-1)):
            return None
        if torch.broadcast_shapes(x.shape, mask.shape) != x.shape:
            return None
        rows = self._call(aten.expand.default, self._call(aten.select.int, mask, -1, 0), list(x.shape[:-1]))
        rows = self._viewed(rows, [rows.numel()])
        turns = self._call(aten.add.Tensor, self._call(aten.cumsum.default, rows, 0), _SPARE_ROWS - 1)
        return self._call(aten.mul.Tensor, turns, rows)

    def _viewed(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        dense = self._call(aten.clone.default, x, memory_format=torch.contiguous_format)
        # A view would ask whether a count is zero.
        is_same = x.dim() == len(shape) and all(_is_surely(a == b) for a, b in zip(x.shape, shape))
        return dense if is_same else self._call(aten.view.default, dense, list(shape))

    def _masked_scatter(self, op: Any, x: Tensor, mask: Tensor, source: Tensor) -> Any:
        """As a lookup of rows, which can be split by columns and is far quicker than one of elements."""
        if source.dtype != x.dtype or (turns := self._turns(x, mask, source.shape)) is None:
            return NotImplemented
        rows = self._viewed(source, [math.prod(source.shape[:-1]), x.size(-1)])
        spare = self._call(aten.new_zeros.default, rows, [_SPARE_ROWS, x.size(-1)])
        rows = self._call(aten.cat.default, [spare, rows])
        found = self._viewed(self._call(aten.index_select.default, rows, 0, turns), x.shape)
        return self._viewed(self._call(aten.where.self, mask, found, x), x.shape)

    def _masked_scatter_backward(self, op: Any, grad: Tensor, mask: Tensor, shape: Sequence[Any]) -> Any:
        if (turns := self._turns(grad, mask, shape)) is None:
            return NotImplemented
        count, width = math.prod(shape[:-1]), grad.size(-1)
        zeros = self._call(aten.new_zeros.default, grad, [count + _SPARE_ROWS, width])
        rows = self._call(aten.index_put.default, zeros, [turns], self._viewed(grad, [turns.size(0), width]))
        return self._viewed(self._call(aten.split_with_sizes.default, rows, [_SPARE_ROWS, count])[1], shape)

    def _repeat_interleave(self, op: Any, repeats: Tensor, output_size: Any = None) -> Any:
        if output_size is not None:
            return NotImplemented
        return self._call(op, repeats, output_size=self._total(repeats))
