"""Runs any op on the whole values of its `WholeDTensor`s, and lays what it wrote out again.

This happens below autograd, which therefore saves the sharded operands and never the gathered ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from .dispatch import mapped, tensors_in
from .dtensors import layout_of, whole_of
from .forms import Contents, ShardForm, contents_of, form_of

aten: Any = torch.ops.aten

_LOOKUPS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only}
_OVERWRITES = {aten.copy_, aten.normal_, aten.uniform_, aten.bernoulli_, aten.random_, aten.exponential_}
_FACTORIES = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
_CHECKSUM_BYTES = 1 << 20


def _is_shared(tensor: Tensor) -> bool:
    """Whether all ranks are known to agree on its value."""
    return (contents := contents_of(tensor)) is not None and contents.root.form is not None


def _whole(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if (contents := contents_of(tensor)) is not None:
        return contents.whole(dtype)
    return whole_of(tensor) if isinstance(tensor, DTensor) else tensor


def _compute_dtype(func: Any, tensor: Tensor, others: Sequence[Tensor]) -> torch.dtype | None:
    """The plan's `param_dtype`, if `tensor` meets activations in it. Updates see the master weight."""
    rule = contents.home.rule if (contents := contents_of(tensor)) else None
    if rule is None or rule.param_dtype is None or not tensor.is_floating_point():
        return None
    is_used = func.overloadpacket in _LOOKUPS or any(x.dtype == rule.param_dtype and x.dim() for x in others)
    return rule.param_dtype if is_used else None


def reading(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op that writes to no `WholeDTensor`. Beside a plain tensor, its results are plain."""
    tensors = tensors_in((args, kwargs))
    first: Any = next(filter(None, map(contents_of, tensors)))
    if func.overloadpacket in _FACTORIES:
        # Autograd makes a parameter's `.grad` in this way.
        if func is aten.new_empty_strided.default and first.form and tuple(args[1]) == first.form.shape:
            return first.form.wrap(first.local.new_empty(first.local.shape, **kwargs))
        return func(first.root.local.new_empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
    others = [tensor for tensor in tensors if not _is_shared(tensor)]
    distinct = {id(tensor): tensor for tensor in tensors}
    wholes = {key: _whole(x, _compute_dtype(func, x, others)) for key, x in distinct.items()}
    whole_args, whole_kwargs = mapped(lambda tensor: wholes[id(tensor)], (args, kwargs))
    result = func(*whole_args, **whole_kwargs)
    if others:
        return result

    def shared(whole: Tensor) -> Tensor:
        if whole.layout != torch.strided or whole.is_quantized:
            return whole
        whole, form = whole.contiguous(), first.home
        if torch.Tag.nondeterministic_seeded in func.tags:
            whole = from_first_rank(whole, form)
            if whole.shape == form.shape:
                return form.wrap(form.take(whole))
        return form.unsplit(whole.shape).wrap(whole)

    return mapped(shared, result)


def from_first_rank(whole: Tensor, form: ShardForm) -> Tensor:
    """Overwrite a dense tensor with the first rank's, so that ranks with different seeds keep one model."""
    if whole.is_meta:
        return whole
    rt = form.rt
    return whole.copy_(rt.from_first(whole.to(rt.device), rt.mesh.axes, "a value for a sharded tensor"))


def _differs_by_rank(whole: Tensor, form: ShardForm) -> bool:
    if not form.local_axes or whole.is_meta:
        return False
    if not whole.dim():
        # One rank alone may be adding up numbers to print.
        return True
    checksum = torch.zeros(1, dtype=torch.int64, device=whole.device)
    for part in whole.reshape(-1).view(torch.uint8).split(_CHECKSUM_BYTES):
        weights = torch.arange(1, len(part) + 1, device=whole.device) * 0x2545F4914F6CDD1D
        checksum = checksum * 31 + ((weights ^ weights >> 29) * part).sum()
    both = torch.cat([checksum, ~checksum]).to(form.rt.device)
    for axis in form.local_axes:
        (both,) = form.rt.all_reduce(axis, [both], ["max"], 0).wait()
    return bool(both[0] != ~both[1])


def _store(root: Contents, whole: Tensor, is_random: bool, may_differ: bool) -> None:
    """Make `whole` the value of `root`."""
    root.writes += 1
    if root.form is None:
        root.local = whole
    elif may_differ and not root.is_parameter and _differs_by_rank(whole, root.form):
        # Such as the gradient that a custom backward adds up in `zeros_like(weight)`.
        root.make_own(whole)
    else:
        if is_random or (may_differ and root.is_parameter):
            from_first_rank(whole, root.form)
        if whole is not root.local:
            root.form.put(whole, root.local)


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = internals.schema(func).arguments
    named = dict(zip((argument.name for argument in schema), args)) | kwargs
    return tensors_in([named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


def writing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op that writes to some of its operands."""
    tensors, is_collective = tensors_in((args, kwargs)), func.namespace == "c10d"
    # The schemas of torch's collectives do not say what they write.
    targets = tensors if is_collective else written_by(func, args, kwargs)
    roots: dict[Contents, Tensor] = {}
    for target in targets:
        if (contents := contents_of(target)) is not None and (root := contents.root) not in roots:
            is_replaced = func.overloadpacket in _OVERWRITES and root is contents and root.home.split_axes
            is_unread = is_replaced and sum(x.root is root for x in map(contents_of, tensors) if x) == 1
            roots[root] = root.local.new_empty(root.home.shape) if is_unread else root.whole().contiguous()
    others = [tensor for tensor in tensors if not _is_shared(tensor)]

    def whole(tensor: Tensor) -> Tensor:
        if (contents := contents_of(tensor)) is not None and contents.root in roots:
            return contents.seen_in(roots[contents.root])
        is_activation = not roots and func.overloadpacket is not aten.copy_
        return _whole(tensor, _compute_dtype(func, tensor, others) if is_activation else None)

    wholes = {key: whole(tensor) for key, tensor in {id(x): x for x in tensors}.items()}
    whole_args, whole_kwargs = mapped(lambda tensor: wholes[id(tensor)], (args, kwargs))
    result = func(*whole_args, **whole_kwargs)
    if is_collective and (work := result[-1] if isinstance(result, tuple) else result) is not None:
        work.wait()
    for target in targets:
        if isinstance(target, DTensor) and wholes[id(target)].shape != target.shape:
            raise UnsupportedError(
                f"{func} would resize a sharded tensor.\n  Assign the result to its .data instead."
            )
        if isinstance(target, DTensor) and contents_of(target) is None:
            internals.local_of(target).copy_(_shard_like(wholes[id(target)], target))
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    for root, value in roots.items():
        _store(root, value, is_random, bool(others) or (is_collective and not root.is_parameter))
    if result is None:
        increment_version(targets)
    originals = {id(wholes[id(target)]): target for target in targets}
    return mapped(lambda tensor: originals.get(id(tensor), tensor), result)


def _shard_like(whole: Tensor, model: DTensor) -> Tensor:
    return form_of(tuple(model.shape), layout_of(model) or (), model.device_mesh, None).take(whole)
