"""Elementwise ops on `WholeDTensor`s, which go straight to the shards. This is the optimizers' path.

Each function gives NotImplemented for a call that needs more than the shards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .forms import ShardForm, contents_of, origin_of

_COPY = torch.ops.aten.copy_.default


def on_shards(func: Any, args: Sequence[Any], kwargs: dict[str, Any], writes: bool) -> Any:
    """Run an op whose tensors all hold values that the ranks agree on."""
    cls = ShardForm.tensor_class
    tensors: list[Any] = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    target: Any = kwargs.get("out", args[0]) if writes else max(tensors, key=_weight)
    if not isinstance(target, cls) or (form := target.contents.form) is None:
        return NotImplemented
    for tensor in tensors:
        if not isinstance(tensor, cls):
            # A number, such as a learning rate, that is written into a parameter.
            if type(tensor) is not Tensor or tensor.dim() or not (writes and target.contents.is_parameter):
                return NotImplemented
        elif tensor.contents.form is not form and not _spreads_to(tensor, form):
            return NotImplemented

    def shard(value: Any) -> Any:
        if not isinstance(value, cls):
            return value
        if value.contents.form is form or _lies_alike(value.contents.form, form):
            return value.contents.local
        whole = value.contents.whole()
        return form.take(whole.expand(form.shape)) if whole.dim() and form.split_axes else whole

    result = func(*map(shard, args), **{name: shard(value) for name, value in kwargs.items()})
    if not writes:
        return form.wrap(result, origin_of(x.contents for x in tensors) if form.split_axes else "")
    if not target.contents.origin and form.split_axes:
        target.contents.origin = origin_of(filter(None, map(contents_of, tensors)))
    if func is not _COPY or contents_of(args[1]) is not target.contents:
        target.contents.writes += 1
    return target


def _weight(tensor: Any) -> tuple[int, int]:
    """Orders operands so that the result is laid out like the largest, and split if that can be."""
    form = tensor.contents.form if isinstance(tensor, ShardForm.tensor_class) else None
    return tensor.numel(), len(form.split_axes) if form else -1


def _lies_alike(form: ShardForm | None, other: ShardForm) -> bool:
    return form is not None and form.type == other.type and form.device_mesh == other.device_mesh


def _spreads_to(tensor: Any, form: ShardForm) -> bool:
    """Whether the ranks agree on `tensor`, and it broadcasts to the shape of `form`."""
    fits = all(size in (1, full) for size, full in zip(reversed(tensor.shape), reversed(form.shape)))
    return fits and tensor.dim() <= len(form.shape) and tensor.contents.root.form is not None


def on_lists_of_shards(func: Any, args: Sequence[Any], kwargs: dict[str, Any], writes: bool) -> Any:
    """Run a foreach or fused op whose lists are laid out alike."""
    cls, forms = ShardForm.tensor_class, None

    def shards(value: Any) -> Any:
        nonlocal forms
        if isinstance(value, cls):
            if not writes and value.contents.root.form is None:
                # A number that each rank has its own of.
                raise _UnlikeError
            return value.contents.whole()
        if not isinstance(value, list) or not value or not isinstance(value[0], Tensor):
            return value
        may_be_counts = writes and forms is not None and type(value[0]) is Tensor
        if may_be_counts and set(map(type, value)) == {Tensor} and not any(map(Tensor.dim, value)):
            # An optimizer's step counts.
            return value
        contents = [tensor.contents for tensor in value]
        own = [item.form for item in contents]
        if forms is None and None not in own:
            forms = own
        elif own != forms and not (forms and all(map(_combines, own, forms))):
            raise _UnlikeError
        return [item.local for item in contents]

    if not isinstance(args[0], list) or (not writes and any(type(x) is Tensor for x in args)):
        return NotImplemented
    try:
        locals_, options = [*map(shards, args)], {name: shards(value) for name, value in kwargs.items()}
    except (AttributeError, _UnlikeError):
        return NotImplemented
    results = func(*locals_, **options)
    if writes:
        count_writes(args[0])
        return results
    return [*map(ShardForm.wrap, forms or (), results, [tensor.contents.origin for tensor in args[0]])]


def count_writes(tensors: list[Any]) -> None:
    """Tell autograd and aliases of a write. Torch leaves that to the kernel, which saw only the shards."""
    increment_version(tensors)
    for tensor in tensors:
        tensor.contents.writes += 1


def _combines(form: ShardForm | None, target: ShardForm) -> bool:
    return form is not None and (not form.shape or _lies_alike(form, target))


class _UnlikeError(Exception):
    """The lists of a foreach op are not laid out alike."""


def one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
    """Run a foreach or fused op as one call of `run` for each place in its lists."""
    count = len(next(value for value in args if isinstance(value, list)))
    # A tensor in place of a list of numbers.
    args = [x.tolist() if isinstance(x, torch.Tensor) and x.dim() == 1 else x for x in args]
    if func.__name__.endswith(".Tensor") and isinstance(args[-1], list):
        func = func.overloadpacket.ScalarList
    results = []
    for index in range(count):
        chosen = [[value[index]] if isinstance(value, list) and value else value for value in args]
        results += run(func, chosen, kwargs) or ()
    return results or None
