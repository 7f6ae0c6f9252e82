"""Shape functions for the ops whose fake kernels disagree with eager."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The fake kernel takes only bf16. `offs` cuts an operand with two dimensions into groups."""
    groups = [len(offs)] if left.dim() == right.dim() == 2 else [len(left)] * (left.dim() == right.dim())
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)


def _unique(*arguments: Any, **options: Any) -> Any:
    """Before torch 2.13, the fake kernel says that there is one distinct value."""
    raise internals.SHAPE_DEPENDENT[0](internals.UNIQUE)


STAND_INS: dict[Any, Callable[..., Any]] = {internals.GROUPED_MM: _grouped_mm, internals.UNIQUE: _unique}
