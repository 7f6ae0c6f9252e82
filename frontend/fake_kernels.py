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


def _ctc_loss(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, *options: Any) -> Any:
    """The losses, and for backward a table with a column for each state of the longest target."""
    if isinstance(lengths, Tensor):
        raise internals.SHAPE_DEPENDENT[0](internals.CTC_LOSS.Tensor)
    return _ctc_results(log_probs, 2 * max(lengths, default=0) + 1)


def _ctc_loss_with_new_size(log_probs: Any, *arguments: Any) -> Any:
    states = (environment := log_probs.fake_mode.shape_env).create_unbacked_symint()
    internals.assume(environment, internals.expression_of(states) >= 1)
    return _ctc_results(log_probs, states)


def _ctc_results(log_probs: Tensor, states: Any) -> tuple[Tensor, Tensor]:
    frames, batch, _ = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(batch, frames, states)


def _ctc_loss_backward(grad: Tensor, log_probs: Tensor, *arguments: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape)


FAKE_KERNELS: dict[Any, Callable[..., Any]] = {
    internals.GROUPED_MM: _grouped_mm,
    internals.UNIQUE: _unique,
    **dict.fromkeys((internals.CTC_LOSS.default, internals.CTC_LOSS.Tensor), _ctc_loss),
    **dict.fromkeys(
        (internals.CTC_LOSS_BACKWARD.default, internals.CTC_LOSS_BACKWARD.Tensor), _ctc_loss_backward
    ),
}
# For the ops whose shapes depend on values, once they may have new symbols.
KERNELS_WITH_NEW_SIZES: dict[Any, Callable[..., Any]] = {
    internals.CTC_LOSS.Tensor: _ctc_loss_with_new_size,
    internals.UNIQUE: lambda *args, **kwargs: internals.UNIQUE_WITH_COUNTS(*args, **kwargs)[:2],
}
