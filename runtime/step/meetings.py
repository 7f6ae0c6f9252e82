"""The meeting before a generated forward or backward, and its run when ranks take different paths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import torch
from torch import Tensor

from ..comm.communicator import Handle
from ..comm.intents import Details, Intent, Request
from ..comm.rendezvous import Scope
from ..tensors.dtensors import local_shape
from ..tensors.requests import RETURNED, Wanted, request_average, request_gather
from ..tensors.sources import Named, ShardedModel, named

# It says what becomes of each argument's gradient: it is "accumulated", "returned" or "dropped".
Fates: TypeAlias = Callable[[], Mapping[str, str]]


@dataclass(frozen=True)
class RunPhase(Request):
    """To run collectives along the data axes with this signature. The result says whether all ranks do.

    It `is_all` of a scope if nothing follows it, as a whole compiled forward is.
    """

    is_servable = True
    signature: str
    is_all: bool
    held_back: tuple[str, ...] | None


class RanksApart(Exception):
    """Not all ranks are to run a phase that sends tokens, and nothing of it has run."""


class Traffic(NamedTuple):
    """What a phase sends.

    `fetches` has, for each collective along a data axis, the parameters that it gathers.
    `dtypes` has the type in which each parameter's gradient is first sent.
    `signature` is that of those collectives, and `graph` that of all that ranks with one batch must share.
    `obstacle` says why the phase cannot run unless all ranks run it.
    Nor can it if it `moves_tokens`, but then another can take its place.
    """

    signature: str
    graph: str
    fetches: Sequence[tuple[str, ...]]
    dtypes: Mapping[str, torch.dtype]
    obstacle: str
    meets_everyone: bool
    meets_peers: bool
    is_backward: bool
    moves_tokens: bool


class Timekeeper(Protocol):
    """Runs the phases of one program while ranks are in step, and learns from their times."""

    def run(self, phase: Callable[[Any], Any], rt: Any, is_backward: bool) -> Any: ...

    def on_backward_of_all(self) -> None:
        """All ranks have met for the same backward, and all make this call."""


class PhaseMeeting:
    """Starts a phase of the module at `path`. `parameters` are the step's, by their names in its program."""

    def __init__(
        self,
        model: ShardedModel,
        path: str,
        traffic: Traffic,
        parameters: Mapping[str, Tensor | None],
        change: Callable[[], str],
        timekeeper: Timekeeper,
    ) -> None:
        self.model, self.traffic, self._path = model, traffic, path
        self._parameters, self._change, self._timekeeper = parameters, change, timekeeper
        self._has_run = False

    def source(self, name: str) -> Named | None:
        parameter = self._parameters.get(name)
        return named(getattr(parameter, "contents", None), self.model.rt.everyone)

    def zero_gradient(self, name: str, expert_axis: str | None = None) -> Tensor:
        """Zeros in place of this rank's own gradient of a parameter, or of its experts along an axis."""
        rt, parameter = self.model.rt, cast(Any, self._parameters[name])
        tensor = parameter.contents.home.type.without(set(rt.local_axes) - {expert_axis})
        dtype = self.traffic.dtypes.get(name, parameter.dtype)
        return torch.zeros(local_shape(tensor, rt.mesh, rt.coordinate), dtype=dtype, device=rt.device)

    def _obstacle(self, fates: Fates | None) -> str:
        if self.traffic.obstacle or self.traffic.moves_tokens:
            return self.traffic.obstacle
        known = {name: fate for name, fate in (fates() if fates else {}).items() if name in self._parameters}
        for name in [*(name for names in self.traffic.fetches for name in names), *known]:
            if known.get(name) == "returned":
                return RETURNED
            if self.source(name) is None:
                return (
                    f"{name!r} is no parameter of a compiled module, so other ranks cannot tell which it is"
                )
        return ""

    def run(
        self,
        run: Callable[[Any], Any],
        rt: Any,
        sizes: tuple[int, ...],
        describe: Callable[[], tuple[str, str]],
        fates: Fates | None,
    ) -> Any:
        """Meet, and then call `run` with `rt` or a stand-in for it. Call it in a section.

        `describe` gives the phase and its first collective in words.
        """
        model, traffic, everyone, peers = self.model, self.traffic, rt.everyone, rt.peers

        def details() -> Details:
            change = "" if self._has_run else self._change()
            return Details(describe()[0], change, self._obstacle(fates))

        usual = model.forward_of(self._path)
        held_back = None if rt.syncing or not traffic.is_backward else tuple(sorted(rt.direct))
        more: dict[str, Any] = {"details": details, "what": lambda: describe()[1]}
        sends_nothing = held_back == () and not any(traffic.fetches) and not traffic.moves_tokens
        if not traffic.meets_everyone or sends_nothing:
            if traffic.is_backward:
                model.answer_calls()
            if traffic.meets_peers:
                activity = model.backward() if traffic.is_backward else usual
                request = RunPhase(traffic.signature, True, held_back)
                more["concerns_all"] = model.awaits_backward and not traffic.is_backward
                peers.agree(Intent(activity, request, (traffic.graph, sizes), **more), everyone)
                if traffic.is_backward and peers is everyone:
                    self._timekeeper.on_backward_of_all()
            self._has_run = True
            return self._timekeeper.run(run, rt, traffic.is_backward)
        model.enter_backward()
        is_all = everyone.scope is None
        request = RunPhase(traffic.signature, is_all, held_back)
        is_unanimous = everyone.meet(everyone.intent(usual, request, (traffic.graph, sizes), **more), peers)
        self._has_run = True
        if is_unanimous:
            # Whether gradients travel is in the signature, so the ranks agree on it.
            if traffic.dtypes:
                self._timekeeper.on_backward_of_all()
            return self._timekeeper.run(run, rt, traffic.is_backward)
        if traffic.moves_tokens:
            raise RanksApart
        with everyone.together(Scope(usual, peers)):
            return run(_StepwiseCommunicator(self, rt, fates() if fates else {}))


class _StepwiseCommunicator:
    """Stands in for `rt` while ranks take different paths: each collective along a data axis is a request.

    The program gets no gradients of parameters back, as under `no_sync`. They come when backward ends.
    """

    def __init__(self, meeting: PhaseMeeting, rt: Any, fates: Mapping[str, str]) -> None:
        self._meeting, self._rt, self._fates = meeting, rt, fates
        self._fetches = iter(meeting.traffic.fetches)
        self._gradients: dict[Any, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rt, name)

    def accumulated(self, parameter: str, gradient: Tensor) -> None:
        own = self._rt.accumulated(parameter, gradient)
        if own is not None and self._fates.get(parameter) == "accumulated":
            self._gradients[self._meeting.source(parameter)] = own

    def all_gather(self, axis: str, tensors: list[Tensor], cuts: list[Any], tag: int) -> Handle:
        if axis not in self._rt.local_axes:
            return self._rt.all_gather(axis, tensors, cuts, tag)
        sources: Any = map(self._meeting.source, next(self._fetches))
        items = [Wanted(source, tensor.dtype, axis) for source, tensor in zip(sources, tensors)]
        wholes = request_gather(self._meeting.model.rt, items)
        return Handle(lambda: wholes)

    def _reduce(self, kind: str, axis: str, tensors: list[Any], *details: Any, **options: Any) -> Handle:
        if axis not in self._rt.local_axes:
            return getattr(self._rt, kind)(axis, tensors, *details, **options)
        next(self._fetches)
        if gradients := self._gradients:
            self._gradients = {}
            request_average(self._meeting.model.rt, gradients, False)
        return Handle(lambda: tensors)

    def reduce_scatter(self, *arguments: Any) -> Handle:
        return self._reduce("reduce_scatter", *arguments)

    def all_reduce(self, *arguments: Any, **options: Any) -> Handle:
        return self._reduce("all_reduce", *arguments, **options)
