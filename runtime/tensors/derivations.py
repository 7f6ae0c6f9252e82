"""Routes the ops on `WholeDTensor`s while ranks may be on different paths.

Each rank then computes on its own shards what the others may not. So the result remembers how it was made,
and when it is gathered, every rank makes its shard in that way.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ... import torch_internals as internals
from ..comm.rendezvous import Rendezvous
from . import gathered
from .dispatch import mapped, tensors_in
from .elementwise import on_shards, one_by_one
from .forms import Contents, Derivation, contents_of
from .reductions import REDUCTIONS
from .routing import is_elementwise, route_of
from .sources import Derived


@cache
def _reads_shards(func: Any) -> bool:
    """Whether its usual route computes a result from shards, without gathering them."""
    is_foreach = func.__name__.startswith("_foreach_")
    return not internals.schema(func).is_mutable and (
        is_foreach or is_elementwise(func) or func in REDUCTIONS
    )


def route_with_derivations(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not _reads_shards(func) or not Rendezvous.are_any_apart():
        return route_of(func)(func, args, kwargs)
    tensors = tensors_in((args, kwargs))
    split = [contents for contents in map(contents_of, tensors) if contents and contents.home.rests_split]
    sources: dict[Contents, Any] = {contents: contents.source() for contents in split}
    if not split or None in sources.values():
        return route_of(func)(func, args, kwargs)
    if func.__name__.startswith("_foreach_"):
        return one_by_one(func, args, kwargs, gathered.reading)
    is_alike = len(split) == len(tensors) and all(contents.form is split[0].form for contents in split)
    if not is_elementwise(func) or not is_alike or kwargs.get("device") not in (None, tensors[0].device):
        return gathered.reading(func, args, kwargs)
    result = on_shards(func, args, kwargs, writes=False)
    # Each rank has a device of its own.
    options = {name: value for name, value in kwargs.items() if name != "device"}
    operands = mapped(lambda tensor: sources[tensor.contents], (args, options))
    leaves = tuple(
        {leaf: None for item in split for leaf in (item.derivation.operands if item.derivation else [item])}
    )
    source = Derived(sources[split[0]].model, func.__name__, *operands)
    result.contents.derivation = Derivation(
        source, leaves, Derivation.versions_of((*leaves, result.contents))
    )
    return result
