"""Chooses, once for each op, how it runs on `WholeDTensor`s."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ... import torch_internals as internals
from . import gathered, views
from .dispatch import tensors_in
from .dtensors import whole_of
from .elementwise import on_lists_of_shards, on_shards, one_by_one
from .forms import contents_of, form_of
from .reductions import REDUCTIONS
from .scaler import UNSCALE, unscale

aten: Any = torch.ops.aten

Route = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_COPIES = (
    "clone _to_copy copy_ zero_ fill_ fill empty_like zeros_like ones_like full_like masked_fill_ _pin_memory"
)
_ELEMENTWISE = {getattr(aten, name) for name in _COPIES.split()}
_FUSED = ("_fused_adam", "_fused_sgd", "_fused_adagrad")
_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


def _either(first: Route, second: Route) -> Route:
    def route(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = first(func, args, kwargs)
        return second(func, args, kwargs) if result is NotImplemented else result

    return route


def _whole_copy(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op behind `full_tensor`. Autograd takes it for the identity."""
    contents = args[0].contents
    whole = contents.root.whole()
    return contents.seen_in(whole if contents.root.home.split_axes else whole.clone())


def _on_own_shard(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func(args[0].contents.root.local, *args[1:], **kwargs)


def _select_rows(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Beam search reorders a cache's rows with `index_select`, for which no rank needs another's heads."""
    form = contents.form if (contents := contents_of(args[0])) else None
    if contents is None or form is None or form.rule or not form.shape:
        return NotImplemented
    if form.type.axes_of(dim := args[1] % len(form.shape)):
        return NotImplemented
    local = func(contents.local, dim, whole_of(args[2]))
    shape = (*form.shape[:dim], local.shape[dim], *form.shape[dim + 1 :])
    return form_of(shape, form.layout, form.device_mesh, None).wrap(local)


_SPECIAL: dict[Any, Route] = {
    aten.detach.default: views.alias,
    aten.alias.default: views.alias,
    aten.alias_copy.default: _whole_copy,
    aten._unsafe_view.default: views.view,
    aten.is_pinned.default: _on_own_shard,
    aten.record_stream.default: _on_own_shard,
    aten.is_same_size.default: lambda func, args, kwargs: args[0].shape == args[1].shape,
    aten.index_select.default: _either(_select_rows, gathered.reading),
    UNSCALE: unscale,
}


@cache
def route_of(func: Any) -> Route:
    if func in _SPECIAL:
        return _SPECIAL[func]
    schema, name = internals.schema(func), func.overloadpacket.__name__
    if internals.is_composite(func):
        # Autograd takes these apart, but does not run in inference mode.
        return lambda func, args, kwargs: internals.decomposed(func, args, kwargs)
    if torch.Tag.inplace_view in func.tags:
        return views.view_in_place
    if func.is_view:
        return views.view
    writes = schema.is_mutable or func.namespace == "c10d"
    general = gathered.writing if writes else gathered.reading
    if name.startswith(("_foreach_", *_FUSED)):
        each = partial(one_by_one, run=_one_of_a_list if not name.startswith(_NOT_ELEMENTWISE) else _any_one)
        if name.startswith(_NOT_ELEMENTWISE):
            return _either(REDUCTIONS[func], each) if func in REDUCTIONS else each
        return _either(partial(on_lists_of_shards, writes=writes), each)
    if func in REDUCTIONS:
        return _either(REDUCTIONS[func], general)
    is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    if (is_pointwise or func.overloadpacket in _ELEMENTWISE) and [str(r.type) for r in schema.returns] == [
        "Tensor"
    ]:
        return _either(partial(on_shards, writes=writes), general)
    return general


def _any_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a foreach op on lists of one tensor, which need not be ours."""
    if not any(map(contents_of, tensors_in((args, kwargs)))):
        return func(*args, **kwargs)
    return (gathered.writing if internals.schema(func).is_mutable else gathered.reading)(func, args, kwargs)


def _one_of_a_list(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = on_lists_of_shards(func, args, kwargs, internals.schema(func).is_mutable)
    return _any_one(func, args, kwargs) if result is NotImplemented else result
