"""Routes the ops on `WholeDTensor`s where ranks may be on different paths, as wherever autograd runs.

Each rank then computes on its own shards what the others may not. So the result remembers how it was made,
and when it is gathered, every rank makes its shard in that way.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ... import torch_internals as internals
from ..comm.rendezvous import Rendezvous
from ..comm.sections import SECTIONS
from . import gathered
from .dispatch import mapped, tensors_in
from .elementwise import on_shards, one_by_one
from .forms import Contents, Derivation, contents_of
from .reductions import REDUCTIONS
from .requests import all_ranks_reduce
from .routing import is_elementwise, route_of
from .sources import Derived

# A value that a loop keeps adding to must not hold its whole history.
_MOST_OPS = 64


def is_differentiating() -> bool:
    return torch.is_grad_enabled() or internals.is_in_backward()


@cache
def _reads_shards(func: Any) -> bool:
    """Whether its usual route computes a result from shards, without gathering them."""
    is_foreach = func.__name__.startswith("_foreach_")
    return not internals.schema(func).is_mutable and (
        is_foreach or is_elementwise(func) or func in REDUCTIONS
    )


def _starts_backward(func: Any, args: Sequence[Any]) -> bool:
    is_loss = (
        func is torch.ops.aten.ones_like.default and args[0].grad_fn is not None and args[0].numel() == 1
    )
    return is_loss and args[0].contents.home.rt.has_other_batches


def _reduced(func: Any, args: Sequence[Any], kwargs: dict[str, Any], source: Any) -> Any:
    """Reduce shard by shard if all ranks do so now, and otherwise gather."""
    with SECTIONS:
        if all_ranks_reduce(args[0].contents.home.rt, source, f"{func}{args[1:]}{kwargs}"):
            return route_of(func)(func, args, kwargs)
    return gathered.reading(func, args, kwargs)


def route_with_derivations(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _starts_backward(func, args):
        # Ranks may have other losses. A plain gradient is each rank's own, and so is averaged.
        return func(args[0].contents.whole(), **kwargs)
    if not _reads_shards(func) or not (is_differentiating() or Rendezvous.are_any_apart()):
        return route_of(func)(func, args, kwargs)
    tensors = tensors_in((args, kwargs))
    split = [contents for contents in map(contents_of, tensors) if contents and contents.home.rests_split]
    sources: dict[Contents, Any] = {contents: contents.source() for contents in split}
    if not split or None in sources.values():
        return route_of(func)(func, args, kwargs)
    if func.__name__.startswith("_foreach_"):
        return one_by_one(func, args, kwargs, gathered.reading)
    if func in REDUCTIONS and func is not torch.ops.aten.stack.default:
        return _reduced(func, args, kwargs, sources[split[0]])
    derived = [item.derivation for item in split if item.derivation and type(sources[item]) is Derived]
    ops = 1 + sum(derivation.ops for derivation in derived)
    is_alike = (
        ops <= _MOST_OPS
        and len(split) == len(tensors)
        and all(contents.form is split[0].form for contents in split)
    )
    if not is_elementwise(func) or not is_alike or kwargs.get("device") not in (None, tensors[0].device):
        return gathered.reading(func, args, kwargs)
    result = on_shards(func, args, kwargs, writes=False)
    # Each rank has a device of its own.
    options = {name: value for name, value in kwargs.items() if name != "device"}
    operands = mapped(lambda tensor: sources[tensor.contents], (args, options))
    named = [item for item in split if type(sources[item]) is not Derived]
    leaves = tuple(dict.fromkeys([*named, *(leaf for item in derived for leaf in item.operands)]))
    source = Derived(sources[split[0]].model, func.__name__, *operands)
    result.contents.derivation = Derivation(
        source, leaves, Derivation.versions_of((*leaves, result.contents)), ops
    )
    return result
