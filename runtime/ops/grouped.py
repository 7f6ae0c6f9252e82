"""A product for each group of rows: by the vendor's kernel, or one by one for shards that it cannot read."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten

_ALIGNMENT = 16


def _is_readable(x: Tensor) -> bool:
    """Whether its matrices lie by rows or by columns, each of which starts on an aligned address."""
    inner = -1 if x.stride(-1) == 1 else -2
    others = [stride for dim, stride in enumerate(x.stride(), -x.dim()) if dim != inner]
    is_aligned = not any(count * x.element_size() % _ALIGNMENT for count in (x.storage_offset(), *others))
    return is_aligned and x.stride(inner) == 1 and min(x.shape[-2:]) > 1 and min(others) >= x.shape[inner]


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if _is_readable(left) and _is_readable(right):
        return aten._grouped_mm.default(left, right, ends.contiguous())
    groups = [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
    if right.dim() == 2:
        return torch.stack([left[:, rows] @ right[rows] for rows in groups])
    result = left.new_zeros((len(left), right.shape[2]))
    for rows, matrix in zip(groups, right):
        torch.mm(left[rows], matrix, out=result[rows])
    return result
