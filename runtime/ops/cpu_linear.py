"""A linear layer whose weight does not fit in a core's cache.

Torch gives fp32 products to MKL. On AMD's CPUs, oneDNN is about a fifth faster at this one form.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from ... import torch_internals as internals
from ..allocation import large_mm


@cache
def _is_amd() -> bool:
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text() and torch.backends.mkldnn.is_available()
    except OSError:
        return False


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.is_cpu:
        return linear(x, weight, bias)
    # A dispatch mode, such as a FLOP counter, would not know oneDNN's op.
    if _is_amd() and torch.backends.mkldnn.enabled and not internals.has_dispatch_mode():
        return internals.onednn_linear(
            x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
        )
    return large_mm(x, weight.t()) if bias is None else linear(x, weight, bias)
