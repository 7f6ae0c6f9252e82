"""Keeps the ranks that have run out of batches in step with the others.

Under FSDP they hold shards of the model, so they must clear gradients and step optimizers as the others do.
"""

import gc
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ..comm.communicator import Communicator
from ..comm.intents import Activity, Exchange, Intent, Joined
from ..comm.rendezvous import Rendezvous
from ..comm.sections import SECTIONS
from ..tensors.dispatch import mapped
from ..tensors.dtensors import own_part
from ..tensors.forms import contents_of
from ..tensors.repeats import cannot_repeat, have_repeated, received, sent, with_all_ranks
from ..tensors.sources import Named, named
from .accumulation import never_sent, take_held

# What `GradScaler` hands to a fused optimizer for one step.
_SCALING = ("grad_scale", "found_inf")
# So many of the optimizers that stepped last are kept. A loop may make a new one for each step.
_MOST_OPTIMIZERS = 16
# An optimizer's class, and the parameters of each of its groups.
_Key = tuple[str, tuple[tuple[Named | None, ...], ...]]


def _live(cls: type) -> list[Any]:
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]


def _key(optimizer: Optimizer, rendezvous: Rendezvous) -> _Key:
    groups = (group["params"] for group in optimizer.param_groups)
    return type(optimizer).__name__, tuple(
        tuple(named(contents_of(p), rendezvous) for p in ps) for ps in groups
    )


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return mapped(
        sent, [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    )


def _clear(
    sources: Sequence[Named], is_first: bool, rendezvous: Rendezvous, zeros: Sequence[dict[Named, int]]
) -> None:
    """Drop the gradients of `sources`, and zero those that all other ranks have zeroed since backward."""
    # At first the others cannot tell a gradient that they have dropped from one that they never had.
    if is_first and (held := rendezvous.updater.take_held({s: s.tensor(rendezvous) for s in sources})):
        raise never_sent(next(iter(held)).name)
    for source in sources:
        source.tensor(rendezvous).grad = None
    for source, version in zeros[0].items():
        gradient = source.tensor(rendezvous).grad
        is_zeroed = all(source in theirs for theirs in zeros)
        if is_zeroed and gradient is not None and internals.version_of(gradient) != version:
            gradient.zero_()


def _step(
    key: _Key, settings: Any, scaling: Any, is_new: bool, rendezvous: Rendezvous, details: object
) -> None:
    optimizer = rendezvous.updater.optimizer_for(key)
    for group, own in zip(optimizer.param_groups, received(settings, rendezvous)):
        group.update(own)
    if is_new:
        optimizer.state.clear()
    vars(optimizer).update(received(scaling, rendezvous))
    try:
        optimizer.step()
    finally:
        for name in scaling:
            delattr(optimizer, name)


class Updater:
    """One rank's part in a `sw.join` of the ranks that meet through `rt`."""

    def __init__(self, rt: Communicator, everyone: Rendezvous) -> None:
        self.peers, self.device, self._everyone = rt.peers, rt.device, everyone
        # The contents of each parameter and of its gradient, as the joined ranks have them.
        self._known: dict[Named, tuple[Any, Any]] | None = None
        self._optimizers: dict[_Key, Optimizer] = {}
        self._stepped: dict[int, Optimizer] = {}
        self._has_joined, self._repeated_steps = False, 0

    def _parameters(self) -> dict[Named, Any]:
        models = self._everyone.models.values()
        found = {named(contents_of(p), self._everyone): p for model in models for _, p in model.parameters()}
        return {source: parameter for source, parameter in found.items() if source is not None}

    def take_held(self, parameters: Mapping[Named, Any]) -> dict[Named, torch.Tensor]:
        """What this rank had accumulated for `parameters` under `no_sync` when its batches ran out."""
        sources = {parameter: source for source, parameter in parameters.items()}
        communicators = [model.rt for model in self._everyone.models.values()]
        return {sources[p]: own for rt in communicators for p, own in take_held(rt, sources.keys()).items()}

    def after_scope(self) -> None:
        if self._known is not None and not self._has_joined:
            self._known = {s: (p.contents, contents_of(p.grad)) for s, p in self._parameters().items()}

    def before_meeting(self) -> None:
        """Tell the joined ranks which gradients were cleared since they last heard."""
        if self._has_joined:
            return
        parameters, known = self._parameters(), self._known
        self._known = now = {s: (p.contents, contents_of(p.grad)) for s, p in parameters.items()}
        for source, (value, gradient) in now.items() if known is not None else ():
            before = known.get(source, (None, None))  # pyright: ignore[reportOptionalMemberAccess]
            is_assigned = (
                gradient is not None and gradient is not before[1] and not internals.is_in_backward()
            )
            if value is not before[0] or is_assigned:
                raise cannot_repeat(self._everyone, f"an assignment to {source} or to its gradient")
        cleared = [
            s for s, (_, gradient) in now.items() if gradient is None and (known is None or known[s][1])
        ]
        # What was written before this rank heard of the others' joining was not repeated.
        graded = {s: p.grad for s, p in parameters.items() if known is None and p.grad is not None}
        zeros = {
            s: internals.version_of(gradient)
            for s, gradient in graded.items()
            if not own_part(gradient).any()
        }
        if cleared or known is None:
            have_repeated(self._everyone, partial(_clear, cleared, known is None), zeros)

    def before_step(self, optimizer: Optimizer, arguments: Sequence[object]) -> None:
        self._stepped.pop(id(optimizer), None)
        self._stepped[id(optimizer)] = optimizer
        if len(self._stepped) > _MOST_OPTIMIZERS:
            del self._stepped[next(iter(self._stepped))]
        everyone = self._everyone
        if not everyone.joined or self._has_joined or SECTIONS.depth:
            return
        key = _key(optimizer, everyone)
        if any(argument is not None for argument in arguments) or any(None in group for group in key[1]):
            raise cannot_repeat(everyone, "a step with a closure, or on tensors of no compiled module")
        self.before_meeting()
        scaling = mapped(
            sent, {name: getattr(optimizer, name) for name in _SCALING if hasattr(optimizer, name)}
        )
        have_repeated(everyone, partial(_step, key, _settings(optimizer), scaling, not optimizer.state))
        self._optimizers[key], step = optimizer, ExitStack()
        step.enter_context(with_all_ranks(everyone))
        step.callback(optimizer.register_step_post_hook(lambda *_: step.close()).remove)

    def optimizer_for(self, key: _Key) -> Optimizer:
        """This rank's twin of another's optimizer: that which stepped last, or else the only one."""
        self._repeated_steps += 1
        if key not in self._optimizers:
            found = [x for x in self._stepped.values() if _key(x, self._everyone) == key][-1:]
            if not found:
                gc.collect()
                found = [x for x in _live(Optimizer) if _key(x, self._everyone) == key]
            if len(found) != 1:
                raise UnsupportedError(
                    f"another rank steps an optimizer ({key[0]}), of which this rank has {len(found)}.\n"
                    "  Make it once on every rank, before sw.join."
                )
            self._optimizers[key] = found[0]
        return self._optimizers[key]

    def serve_the_others(self) -> None:
        """Do what they ask until all have joined."""
        everyone = self._everyone
        if everyone.joined:
            self.before_meeting()
        self._has_joined = True
        while True:
            with SECTIONS:
                tasks = everyone.meet(Intent(Activity("wait at the end of sw.join"), Joined()), self.peers)
            if not isinstance(tasks, list):
                break
            with with_all_ranks(everyone):
                tasks[0][0](everyone, [details for _, details in tasks])
        self._catch_up()

    def _exchanged(self, item: object) -> list[Any]:
        with SECTIONS:
            return self._everyone.meet(Intent(Activity("end sw.join"), Exchange(), item=item), self.peers)

    def _companions(self) -> dict[object, Any]:
        """The schedulers of the optimizers that joined ranks have stepped, and the gradient scaler."""
        gc.collect()
        keys = {id(optimizer): key for key, optimizer in self._optimizers.items()}
        schedulers = [item for item in _live(LRScheduler) if id(getattr(item, "optimizer", None)) in keys]
        inner = {id(part) for item in schedulers for part in internals.inner_schedulers(item)}
        found = [((keys[id(x.optimizer)], type(x).__name__), x) for x in schedulers if id(x) not in inner]
        found += [("GradScaler", scaler) for scaler in _live(torch.GradScaler) if scaler.is_enabled()]
        if len(dict(found)) < len(found):
            raise UnsupportedError(
                "sw.join cannot tell two schedulers of one class, or two GradScalers, apart.\n"
                "  Chain the schedulers, and use one scaler."
            )
        return dict(found)

    def _catch_up(self) -> None:
        """Give all ranks the rates, schedules and scale of one that stayed to the end."""
        missed = self._exchanged(self._repeated_steps)
        if not any(missed):
            return
        source, companions = missed.index(min(missed)), self._companions()
        own = None
        if self._everyone.ranks[source] == self._everyone.rank:
            states = {key: item.state_dict() for key, item in companions.items()}
            own = {key: _settings(optimizer) for key, optimizer in self._optimizers.items()}, states
        settings, states = self._exchanged(own)[source]
        for key, optimizer in self._optimizers.items() if self._repeated_steps else ():
            for group, theirs in zip(optimizer.param_groups, received(settings.get(key, ()), self._everyone)):
                group.update(theirs)
        for key in states.keys() & companions.keys() if self._repeated_steps else ():
            companions[key].load_state_dict(states[key])
