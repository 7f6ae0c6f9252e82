"""Short cuts for the calls that most steps end with: gradient clipping and Adam.

Each of their foreach ops is right on `WholeDTensor`s, but pays for every tensor. These unwrap once.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ... import torch_internals as internals
from .elementwise import count_writes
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


def scale(usual: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function with which `clip_grad_norm_` scales the gradients."""
    if type(parameters) is not list or len(args) < 2:
        return usual(parameters, *args, **kwargs)
    limit, norm, options = args[0], contents_of(args[1]), args[2:]
    if norm is None or norm.form is None:
        return usual(parameters, *args, **kwargs)
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    try:
        shards = [item.local for gradient in gradients if (item := gradient.contents).form is not None]
    except AttributeError:
        shards = []
    if len(shards) != len(gradients) or not shards or not internals.have_one_device_and_dtype(shards):
        return usual(parameters, *args, **kwargs)
    # What torch makes of a gradient of one is the factor.
    factor = torch.ones_like(norm.local, device=shards[0].device)
    usual([SimpleNamespace(grad=factor)], limit, norm.local, *options, **kwargs)
    increment_version(gradients)
    with torch.no_grad():
        internals.foreach_mul_(shards, factor)
    return None


def adam(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function with which Adam and AdamW update a group of parameters."""
    lists: Any = args[:_ADAM_LISTS]
    is_ours = len(lists) == _ADAM_LISTS and lists[0] and type(lists[0][0]) is ShardForm.tensor_class
    has_odd_options = any(type(x) is not Tensor for x in kwargs.values() if isinstance(x, Tensor))
    if not is_ours or has_odd_options or kwargs.get("differentiable"):
        return usual(*args, **kwargs)
    try:
        forms = [tensor.contents.form for tensor in lists[0]]
        shards = [
            [item.local for tensor, form in zip(tensors, forms) if (item := tensor.contents).form is form]
            for tensors in lists
        ]
    except AttributeError:
        return usual(*args, **kwargs)
    if not all(forms) or [*map(len, shards)] != [*map(len, lists)]:
        return usual(*args, **kwargs)
    count_writes(lists[0])
    return usual(*shards, *args[_ADAM_LISTS:], **kwargs)
