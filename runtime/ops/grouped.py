"""A product for each group of rows: by the vendor's kernel where it has one, and else by Triton's or in turn.

Torch's other forms copy the ends to the host, and so wait for the device.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...versions import triton_problem
from ..allocation import empty
from .cards import nvidia_capability

aten: Any = torch.ops.aten

_ALIGNMENT = 16
# The vendor's kernel takes no more groups.
_MOST_GROUPS = 1023


def _is_readable(x: Tensor) -> bool:
    """Whether its matrices lie by rows or by columns, each of which starts on an aligned address."""
    inner = -1 if x.stride(-1) == 1 else -2
    others = [stride for dim, stride in enumerate(x.stride(), -x.dim()) if dim != inner]
    is_aligned = not any(count * x.element_size() % _ALIGNMENT for count in (x.storage_offset(), *others))
    return is_aligned and x.stride(inner) == 1 and min(x.shape[-2:]) > 1 and min(others) >= x.shape[inner]


def _has_vendors_kernel(device: torch.device) -> bool:
    return nvidia_capability(device)[0] in (9, 10)


def _in_turn(left: Tensor, right: Tensor, ends: Tensor, result: Tensor) -> Tensor:
    counts = [end - start for start, end in pairwise([0, *ends.tolist(), left.shape[right.dim() == 2]])]
    if right.dim() == 2:
        triples = zip(left.split_with_sizes(counts, 1), right.split_with_sizes(counts), result.unbind())
    else:
        triples = zip(left.split_with_sizes(counts), right.unbind(), result.split_with_sizes(counts))
    for first, second, out in triples:
        torch.mm(first, second, out=out)
    return result


def grouped_matmul(
    left: Tensor, right: Tensor, ends: Tensor, scale: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    shape = (*(ends.shape if right.dim() == 2 else ()), len(left), right.shape[-1])
    if left.is_cuda and left.dtype == torch.bfloat16 and 0 < len(ends) <= _MOST_GROUPS:
        is_dense = not shape[-1] * left.element_size() % _ALIGNMENT
        if is_dense and _has_vendors_kernel(left.device) and _is_readable(left) and _is_readable(right):
            return aten._grouped_mm.default(left, right, ends.contiguous())
    if left.is_cuda and left.dtype != torch.float64 and triton_problem() is None:
        from ..kernels.grouped import multiply_groups

        return multiply_groups(left, right, ends, scale, left.new_empty(shape, dtype=dtype))
    if scale is None or dtype is None:
        return _in_turn(left, right, ends, empty(shape, left))
    # Products of float8 numbers are exact in f32.
    return _in_turn(left.float(), right.float(), ends, empty(shape, scale)).mul_(scale).to(dtype)
