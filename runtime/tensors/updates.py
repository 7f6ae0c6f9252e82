"""Short cuts for the calls that most steps end with: gradient clipping and Adam.

Each of their foreach ops is right on `WholeDTensor`s, but pays for every tensor. These unwrap once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .forms import ShardForm, contents_of
from .reductions import norms_of

_ADAM_LISTS = 5


def total_norm(usual: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function with which `clip_grad_norm_` measures the gradients."""
    if type(tensors) is not list or not tensors or type(tensors[0]) is not ShardForm.tensor_class or not args:
        return usual(tensors, *args, **kwargs)
    with torch.no_grad():
        if (norms := norms_of(tensors, float(args[0]))) is None:
            return usual(tensors, *args, **kwargs)
        return tensors[0].contents.form.scalar.wrap(usual([norms], *args, **kwargs))


class _GradientHolder:
    """What clipping reads of a parameter."""

    __slots__ = ("grad",)

    def __init__(self, grad: Tensor) -> None:
        self.grad = grad


def scale(usual: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function with which `clip_grad_norm_` scales the gradients."""
    norm = contents_of(args[1]) if type(parameters) is list and len(args) > 1 else None
    if norm is None or norm.form is None:
        return usual(parameters, *args, **kwargs)
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    try:
        shards = [item.local for gradient in gradients if (item := gradient.contents).form is not None]
    except AttributeError:
        shards = []
    if len(shards) != len(gradients):
        return usual(parameters, *args, **kwargs)
    increment_version(gradients)
    return usual([*map(_GradientHolder, shards)], args[0], norm.local, *args[2:], **kwargs)


def adam(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function with which Adam and AdamW update a group of parameters."""
    cls = ShardForm.tensor_class
    if len(args) <= _ADAM_LISTS or not args[0] or type(args[0][0]) is not cls or kwargs.get("differentiable"):
        return usual(*args, **kwargs)
    try:
        lists = [[tensor.contents for tensor in tensors] for tensors in args[:_ADAM_LISTS]]
    except AttributeError:
        return usual(*args, **kwargs)
    forms, *others = [[item.form for item in contents] for contents in lists if contents]
    has_tensor_options = any(type(x) is not Tensor for x in kwargs.values() if isinstance(x, Tensor))
    if None in forms or any(other != forms for other in others) or has_tensor_options:
        return usual(*args, **kwargs)
    increment_version(args[0])
    return usual(*([item.local for item in contents] for contents in lists), *args[_ADAM_LISTS:], **kwargs)
