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


class Scratch:
    """Buffers that messages arrive in, kept from one collective to the next."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    @property
    def kept_bytes(self) -> int:
        return sum(map(len, self._free))

    def take(self, count: int, like: Tensor) -> Tensor:
        """A buffer of at least `count` bytes. One too small is replaced, so their number stays flat."""
        fitting = [index for index, buffer in enumerate(self._free) if len(buffer) >= count]
        if fitting:
            return self._free.pop(min(fitting, key=lambda index: len(self._free[index])))
        del self._free[-1:]
        with torch.inference_mode(False):
            return empty(count, like.new_empty(0, dtype=torch.uint8))

    def give_back(self, buffer: Tensor) -> None:
        self._free.append(buffer)
