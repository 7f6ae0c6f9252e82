"""Norms, sums and extremes of whole tensors from their shards. Each rank has the result once it is computed.

Each function gives NotImplemented for a call that needs the whole tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from .forms import Contents, ShardForm

aten: Any = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16)
# How the ranks' results combine, along dimension 0.
_COMBINED: dict[Any, Callable[[Tensor], Tensor]] = {
    aten.sum.default: lambda parts: parts.sum(0),
    aten.mean.default: lambda parts: parts.sum(0),
    aten.max.default: lambda parts: parts.amax(0),
    aten.min.default: lambda parts: parts.amin(0),
    aten.any.default: lambda parts: parts.any(0),
    aten.all.default: lambda parts: parts.all(0),
}


@lru_cache(maxsize=256)
def _splits(forms: tuple[ShardForm, ...], device: torch.device) -> list[tuple[str, Tensor | None]]:
    """The axes that split any of these forms, each with a mask of which, unless it splits all."""
    found = []
    for axis in forms[0].rt.mesh.axes:
        if any(marks := [axis in form.split_axes for form in forms]):
            found.append((axis, None if all(marks) else torch.tensor(marks, device=device)))
    return found


def _over_ranks(own: Tensor, contents: Sequence[Contents], combine: Callable[[Tensor], Tensor]) -> Tensor:
    """Combine each item of `own` along the axes that split the tensor that it comes from."""
    rt, device, origins = contents[0].home.rt, own.device, [item.origin for item in contents]
    splits = _splits(tuple([item.home for item in contents]), device)
    first = next(filter(None, origins), "")
    what = f"a reduction of {len(contents)} sharded tensors{first and f', one of which goes with {first}'}"
    with rt.agreed([axis for axis, _ in splits], what, (own.dtype, "".join(origins))):
        for axis, is_split in splits:
            cut: Any = (0, 1, rt.mesh.size(axis), 1)
            (parts,) = rt.all_gather(axis, [own[None].to(rt.device)], [cut], 0).wait()
            combined = combine(parts).to(device)
            own = combined if is_split is None else torch.where(is_split, combined, own)
    return own


def norms_of(tensors: Sequence[Any], order: Any = 2, dtype: torch.dtype | None = None) -> Tensor | None:
    """The whole tensors' norms in one plain vector, if they follow from those of the shards."""
    try:
        contents = [tensor.contents for tensor in tensors]
    except AttributeError:
        return None
    forms, shards = [item.form for item in contents], [item.local for item in contents]
    if None in (kinds := set(forms)) or not order > 0 or len({form.rt for form in kinds}) > 1:
        return None
    kind, device = shards[0].dtype, shards[0].device
    if device.type == "meta" or not kind.is_floating_point:
        return None
    if not internals.have_one_device_and_dtype(shards):
        return None
    if order == math.inf:
        shards = [shard if shard.numel() else shard.new_zeros(1) for shard in shards]
    kind = dtype or kind
    own = internals.foreach_norm(shards, order, dtype=torch.float32 if kind in _NARROW else dtype)
    norms = _over_ranks(torch.stack(own), contents, lambda parts: torch.linalg.vector_norm(parts, order, 0))
    return norms.to(kind)


def _norms(tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if (norms := norms_of(tensors, *args, **kwargs)) is None:
        return NotImplemented
    return [tensor.contents.form.scalar.wrap(norm) for tensor, norm in zip(tensors, norms.unbind())]


def foreach_norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _norms(*args, **kwargs)


def vector_norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) > 2:
        return NotImplemented
    norms = _norms([args[0]], *args[1:], **kwargs)
    return norms if norms is NotImplemented else norms[0]


def over_all_elements(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    form, local = args[0].contents.form, args[0].contents.local
    is_extreme = func in (aten.max.default, aten.min.default)
    if form is None or not form.split_axes or local.is_meta or any(kwargs.values()) or 0 in form.shape:
        return NotImplemented
    if not local.is_floating_point() and (is_extreme or func is aten.mean.default):
        return NotImplemented
    if func in (aten.sum.default, aten.mean.default) and local.is_floating_point():
        own = local.sum(dtype=torch.promote_types(local.dtype, torch.float32))
        total = _over_ranks(own[None], [args[0].contents], _COMBINED[func])[0]
        total = total / math.prod(form.shape) if func is aten.mean.default else total
        return form.scalar.wrap(total.to(local.dtype))
    if is_extreme and not local.numel():
        local = local.new_full((1,), -math.inf if func is aten.max.default else math.inf)
    return form.scalar.wrap(_over_ranks(func(local)[None], [args[0].contents], _COMBINED[func])[0])


def stack(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A stack of numbers, as clipping makes of all norms."""
    try:
        contents = [tensor.contents for tensor in args[0]]
    except AttributeError:
        return NotImplemented
    form, *others = {item.form for item in contents}
    if others or form is None or form.shape:
        return NotImplemented
    return form.unsplit([len(contents)]).wrap(func([item.local for item in contents], *args[1:]))


REDUCTIONS = dict.fromkeys(_COMBINED, over_all_elements) | {
    aten._foreach_norm.Scalar: foreach_norm,
    aten.linalg_vector_norm.default: vector_norm,
    aten.stack.default: stack,
}
