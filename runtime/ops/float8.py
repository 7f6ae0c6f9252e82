"""`sw.scaled_matmul`: the hardware's float8 matmul where there is one, and elsewhere the same arithmetic."""

import torch
from torch import Tensor

from ... import torch_internals as internals
from .cards import nvidia_capability

_TILE = 16


def has_float8_matmul(device: torch.device) -> bool:
    return nvidia_capability(device) >= (8, 9)


def _in_tiles(matrix: Tensor, rows: int) -> Tensor:
    """`matrix` in row-major order, padded with zeros to whole tiles of columns and a multiple of `rows`."""
    spare = [0, -matrix.shape[1] % _TILE, 0, -matrix.shape[0] % rows]
    if any(spare):
        return torch.constant_pad_nd(matrix.view(torch.uint8), spare).contiguous().view(matrix.dtype)
    is_ready = matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % _TILE == 0
    return matrix if is_ready else matrix.clone(memory_format=torch.contiguous_format)


def native(left: Tensor, right: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = _in_tiles(left.flatten(0, -2), 1), _in_tiles(right.t(), _TILE).t()
    product = internals.scaled_mm(rows, columns, first, second, out_dtype=dtype)
    return product[:, : right.shape[1]].contiguous().view(*left.shape[:-1], right.shape[1])


def emulated(left: Tensor, right: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """The matmul in f32. Products of float8 numbers are exact there, so only the sum's order differs."""
    return torch.matmul(left.float(), right.float()).mul_(first * second).to(dtype)


def scaled_matmul(left: Tensor, right: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    is_native = left.numel() and right.numel() and has_float8_matmul(left.device)
    return (native if is_native else emulated)(left, right, first, second, dtype)
