"""A product of 16-bit matrices that is summed into f32. On NVIDIA cards that is one call of the vendor's."""

import torch
from torch import Tensor

from ... import torch_internals as internals
from .cards import nvidia_capability


def _has_vendors_call(device: torch.device) -> bool:
    return nvidia_capability(device) >= (8, 0)


def widened_product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """The product in f32. If there is a `total`, it is added into that."""
    # Torch refuses the call while it may sum in f16, and its flop counter fails on it before 2.14.
    sums_in_f16 = left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    is_empty = not (left.numel() and right.numel())
    if sums_in_f16 or is_empty or internals.has_dispatch_mode() or not _has_vendors_call(left.device):
        product = torch.mm(left, right)
        return product.float() if total is None else total.add_(product)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
