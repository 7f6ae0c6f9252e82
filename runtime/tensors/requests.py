"""Gathers and averages of parameters that all ranks take part in, even those that have no use for them.

They go by names, so a rank can serve them wherever it is in its own code.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...sharding.tensor_type import TensorType
from ..comm.communicator import Communicator
from ..comm.intents import PARAMETER_USE, Activity, Details, Request
from ..comm.rendezvous import Rendezvous
from ..comm.sections import SECTIONS
from .dtensors import cut_of, local_shape
from .sources import Named, Source, model_named

_Key = TypeVar("_Key")

RETURNED = "autograd.grad and create_graph need a parameter's whole gradient before backward ends"


class _Step(NamedTuple):
    """One tensor's part in a collective."""

    rt: Communicator
    kind: str
    axis: str
    detail: Any


def _run(tensors: dict[_Key, Tensor], chains: Mapping[_Key, Sequence[_Step]]) -> dict[_Key, Tensor]:
    """Take each tensor through its chain of collectives. Those that are at the same one share it."""
    for position in range(max(map(len, chains.values()), default=0)):
        buckets: dict[tuple[Communicator, str, str], list[_Key]] = {}
        for key, chain in chains.items():
            if position < len(chain):
                buckets.setdefault(chain[position][:3], []).append(key)
        for (rt, kind, axis), keys in buckets.items():
            operands, details = [tensors[key] for key in keys], [chains[key][position].detail for key in keys]
            tensors.update(zip(keys, getattr(rt, kind)(axis, operands, details, 0).wait()))
    return tensors


class Wanted(NamedTuple):
    """A tensor to gather in `dtype`: whole, or along the data axes from the innermost to `last_axis`."""

    source: Source
    dtype: torch.dtype
    last_axis: str | None = None


@dataclass(frozen=True)
class Gather(Request):
    """The values of some sharded tensors."""

    is_servable = True
    items: tuple[Wanted, ...]

    @classmethod
    def serve(cls, notes: Sequence[Any], rendezvous: Rendezvous, is_unanimous: bool) -> dict[Wanted, Tensor]:
        shards, chains = {}, {}
        for item in dict.fromkeys(item for note in notes for item in note.request.items):
            contents = item.source.tensor(rendezvous).contents
            tensor, rt = contents.home.type, contents.home.rt
            shards[item], chains[item] = contents.local.to(rt.device, item.dtype), []
            for axis, placement in reversed(tensor.layout):
                if item.last_axis is not None and axis not in rt.local_axes:
                    continue
                tensor = tensor.without([axis])
                chains[item].append(_Step(rt, "all_gather", axis, cut_of(tensor, axis, placement, rt)))
                if axis == item.last_axis:
                    break
        return _run(shards, chains)


@dataclass(frozen=True)
class ShardReduction(Request):
    """To combine what each rank makes of its shard of a tensor. The result says whether all ranks ask it."""

    is_servable = True
    source: Source
    how: str


def _averaging(resting: TensorType, rt: Communicator) -> list[_Step]:
    tensor, chain = resting.without(rt.local_axes), []
    for axis, placement in resting.layout:
        if axis in rt.local_axes:
            chain.append(_Step(rt, "reduce_scatter", axis, ("avg", cut_of(tensor, axis, placement, rt))))
            tensor = tensor.placed(axis, placement)
    replicated = [axis for axis in rt.local_axes if not resting.placement(axis).is_split]
    return chain + [_Step(rt, "all_reduce", axis, "avg") for axis in replicated if rt.mesh.size(axis) > 1]


class OwnGradient(NamedTuple):
    """A rank's gradient, or None for zeros, as a parameter that rests as `resting` lies in use."""

    rt: Communicator
    resting: TensorType
    own: Tensor | None
    reduce_dtype: torch.dtype

    def to_send(self) -> Tensor:
        rt, resting, own, dtype = self
        if own is not None:
            return own.to(rt.device, dtype).contiguous()
        shape = local_shape(resting.without(rt.local_axes), rt.mesh, rt.coordinate)
        return torch.zeros(shape, dtype=dtype, device=rt.device)


def averaged(terms: Mapping[_Key, OwnGradient]) -> dict[_Key, Tensor]:
    """The shards of the means over the data axes."""
    tensors = {key: term.to_send() for key, term in terms.items()}
    chains = {key: _averaging(term.resting, term.rt) for key, term in terms.items()}
    return {key: mean.contiguous() for key, mean in _run(tensors, chains).items()}


@dataclass(frozen=True)
class AverageGradients(Request):
    """The means of some parameters' gradients, with zeros from the ranks that have none now.

    They reach the parameters when backward ends, unless all ranks ask alike and it `is_awaited`.
    """

    is_servable = True
    items: tuple[Named, ...]
    is_awaited: bool

    @classmethod
    def serve(cls, notes: Sequence[Any], rendezvous: Rendezvous, is_unanimous: bool) -> Any:
        is_own = any(note.rank == rendezvous.rank for note in notes)
        parameters = {item: item.tensor(rendezvous) for note in notes for item in note.request.items}
        own = rendezvous.offered if is_own else {}
        if rendezvous.rank in rendezvous.joined:
            own = rendezvous.updater.take_held(parameters)
        means = averaged(
            {item: p.contents.home.term(own.get(item), p.dtype) for item, p in parameters.items()}
        )
        if is_unanimous and notes[0].request.is_awaited:
            return means
        totals = rendezvous.deferred.setdefault(_deliver, {})
        for item, mean in means.items():
            totals[item] = (parameters[item], totals[item][1] + mean if item in totals else mean)
        return None


def _deliver(totals: Mapping[Named, tuple[Any, Tensor]]) -> None:
    """Hand the gradients to autograd, which runs their hooks and adds them to `.grad`.

    The sums are taken in one order on all ranks, so that replicas stay equal bit for bit.
    """
    parameters = [parameter for parameter, _ in totals.values()]
    gradients = [p.contents.home.wrap(total.to(p.contents.local)) for p, total in totals.values()]
    torch.autograd.backward(parameters, gradients)


def fate_at(node: Any) -> str:
    """What the running backward does with a gradient that comes to a parameter's node."""
    if internals.will_accumulate(node) and not torch.is_grad_enabled():
        return "accumulated"
    return "returned" if internals.is_gradient_wanted(node) else "dropped"


def _listed(sources: Iterable[Source]) -> str:
    first, *others = map(str, sources)
    return f"{first} and {len(others)} more" if others else first


def _ask(rt: Communicator, model: str, request: Request, step: Any, obstacle: Any = str) -> Any:
    assert rt.everyone is not None
    model_named(model, rt.everyone).enter_backward()
    usual = Activity("use a parameter of", model, PARAMETER_USE)
    intent = rt.everyone.intent(usual, request, details=lambda: Details(step(), obstacle=obstacle()))
    with SECTIONS:
        return rt.everyone.meet(intent, rt.peers)


def request_gather(rt: Communicator, items: Sequence[Wanted]) -> list[Tensor]:
    wholes = _ask(
        rt,
        items[0].source.model,
        Gather(tuple(items)),
        lambda: f"the gather of {_listed(x.source for x in items)}",
    )
    return [wholes[item] for item in items]


def all_ranks_reduce(rt: Communicator, source: Source, how: str) -> bool:
    return _ask(rt, source.model, ShardReduction(source, how), lambda: f"a reduction of {source}")


def request_average(
    rt: Communicator, gradients: dict[Named, Tensor], is_awaited: bool, obstacle: Any = str
) -> dict[Named, Tensor] | None:
    """The means' shards, or None if they are put off until backward ends."""
    assert rt.everyone is not None
    request, rt.everyone.offered = AverageGradients(tuple(gradients), is_awaited), gradients
    try:
        step = f"the average of the gradient of {_listed(gradients)}"
        return _ask(rt, request.items[0].model, request, lambda: step, obstacle)
    finally:
        rt.everyone.offered = {}
