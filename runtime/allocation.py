"""Memory for large CPU tensors, where touching fresh pages costs more than filling them."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from ..sharding.costs import LARGE_BYTES

_HUGE_PAGE = 2 << 20

_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(shape: Sequence[int] | int, like: Tensor) -> Tensor:
    """An uninitialized tensor. If it is large, Linux is asked for huge pages: one fault in place of 512."""
    tensor = like.new_empty((shape,) if isinstance(shape, int) else shape)
    if tensor.nbytes >= LARGE_BYTES and _madvise and tensor.is_cpu:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def large_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=empty((len(left), right.shape[1]), left))
