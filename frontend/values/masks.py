"""Ops that select by a mask, as ops whose shapes follow from one count, or need none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import hb_internals
from ..trace import aten
from ..tracer import Tracer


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
            aten.repeat_interleave.Tensor: self._repeat_interleave,
            **dict.fromkeys(hb_internals.MASKED_WRITES, self._index_put),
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

    def _repeat_interleave(self, op: Any, repeats: Tensor, output_size: Any = None) -> Any:
        if output_size is not None:
            return NotImplemented
        return self._call(op, repeats, output_size=self._total(repeats))
