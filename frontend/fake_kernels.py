"""Shape functions for the ops whose fake kernels disagree with eager."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """An empty result in any type, where torch's fake kernel takes only bf16.

    `offs` cuts an operand with two dimensions into groups.
    """
    groups = []
    if left.dim() == right.dim():
        groups.append(len(offs) if left.dim() == 2 else len(left))
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)


def _unique(*arguments: Any, **options: Any) -> Any:
    """Raise, as the shape depends on values. Before 2.13, torch's fake kernel finds one distinct value."""
    raise internals.SHAPE_DEPENDENT[0](internals.UNIQUE)


FAKE_KERNELS: dict[Any, Callable[..., Any]] = {internals.GROUPED_MM: _grouped_mm, internals.UNIQUE: _unique}
