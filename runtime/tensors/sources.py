"""Names for models and their tensors that mean the same on every rank, so that one can ask for shards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from ... import torch_internals as internals
from ...errors import RankError
from ..comm.communicator import Communicator
from ..comm.intents import BACKWARD, SUBMODULE_CALL, Activity, Intent, Request
from ..comm.rendezvous import Rendezvous, Scope
from ..comm.sections import SECTIONS
from .dispatch import mapped


class Adopter(Protocol):
    def adopt(self, subject: str, offers: Sequence[Any]) -> None:
        """Take on what some ranks have settled while they compiled."""


class ShardedModel:
    """A compiled module or function as the other ranks know it, by its `name`."""

    def __init__(self, name: str, root: nn.Module | None, rt: Communicator, adopter: Adopter) -> None:
        self.name, self.root, self.rt, self.adopter = name, root, rt, adopter
        # By mode and path, the calls from outside since the last backward.
        self._calls: tuple[Counter[str], Counter[str]] = Counter(), Counter()
        self._has_gradients, self._interrupts = True, SECTIONS.interrupts
        # For parameters and for gradients, by the ids of their contents.
        self._names: list[dict[int, str]] = [{}, {}]
        if rt.everyone is not None:
            rt.everyone.models[name] = self

    def parameters(self) -> Iterator[tuple[str, Any]]:
        return self.root.named_parameters() if self.root is not None else iter(())

    def parameter(self, name: str) -> Any:
        """The parameter of that name, or None. Unlike `get_parameter`, it looks past properties."""
        module, (*path, last) = self.root, name.split(".")
        for step in path:
            module = None if module is None else internals.children_of(module).get(step)
        return None if module is None else internals.tensor_tables(module)[0].get(last)

    def name_of(self, contents: object, is_gradient: bool, looks_again: bool) -> str | None:
        def contents_in(parameter: Any) -> object:
            return getattr(
                parameter.grad if is_gradient and parameter is not None else parameter, "contents", None
            )

        if looks_again:
            self._names[is_gradient] = {id(contents_in(p)): name for name, p in self.parameters()}
        name = self._names[is_gradient].get(id(contents))
        return name if name and contents_in(self.parameter(name)) is contents else None

    def note_call(self, path: str, is_training: bool) -> None:
        """Note a call from outside. If a backward is to follow, the ranks notice when one skips that."""
        self._has_gradients = torch.is_grad_enabled()
        if self._interrupts != SECTIONS.interrupts:
            # Ctrl-C may have found the ranks on either side of a call.
            self._interrupts = SECTIONS.interrupts
            self.answer_calls()
        if self._has_gradients and not internals.is_in_backward():
            self._calls[is_training][path] += 1

    @property
    def awaits_backward(self) -> bool:
        return self._has_gradients and self.rt.syncing and bool(self._calls[True])

    def forward_of(self, path: str) -> Activity:
        action = "run the forward of" if self._has_gradients else "run, without gradients, the forward of"
        return Activity(action, self.name, SUBMODULE_CALL if path else None)

    def backward(self) -> Activity:
        action = "run the backward of" if self.rt.syncing else "run, under no_sync, the backward of"
        return Activity(action, self.name, BACKWARD)

    def answer_calls(self) -> tuple[tuple[str, int], ...]:
        """The calls that the running backward follows. Those in eval mode count if there are no others."""
        calls = tuple(sorted((self._calls[True] or self._calls[False]).items()))
        self._calls = Counter(), Counter()
        return calls

    def offer(self, subject: str, item: Any) -> Sequence[Any]:
        """Make all ranks adopt what some offer on this subject now, and return those items."""
        if self.rt.everyone is None:
            self.adopter.adopt(subject, [item])
            return [item]
        request = Offer(self.name, subject)
        with SECTIONS:
            intent = Intent(Activity("settle the plan of", self.name), request, item=item)
            return self.rt.everyone.meet(intent, self.rt.peers)[request]

    def _frozen(self) -> tuple[str, ...]:
        return tuple(name for name, parameter in self.parameters() if not parameter.requires_grad)

    def enter_backward(self) -> None:
        """Open the scope of the running backward, if there is one and no other scope is open."""
        everyone = self.rt.everyone
        if everyone is None or not internals.is_in_backward():
            return
        calls = self.answer_calls()
        if everyone.scope is None:
            everyone.open_backward(Scope(self.backward(), self.rt.peers, calls, self._frozen))


@dataclass(frozen=True)
class Offer(Request):
    """Something that a rank has settled while it compiled. All ranks adopt it, whatever they are doing."""

    urgency = 2
    model: str
    subject: str

    @classmethod
    def serve(cls, notes: Sequence[Any], rendezvous: Rendezvous, is_unanimous: bool) -> Any:
        offers: dict[Offer, list[Any]] = {}
        for note in notes:
            offers.setdefault(note.request, []).append(note.item)
        for offer, items in offers.items():
            model_named(offer.model, rendezvous).adopter.adopt(offer.subject, items)
        return offers


def model_named(name: str, rendezvous: Rendezvous) -> ShardedModel:
    if (model := rendezvous.models.get(name)) is None:
        raise RankError(f"another rank uses {name}, which this rank has freed.\n  Keep it on all ranks.")
    return model


@dataclass(frozen=True)
class Named:
    """A parameter, or its gradient."""

    model: str
    name: str
    is_gradient: bool = False

    def __str__(self) -> str:
        return f"{'the gradient of ' * self.is_gradient}{self.name!r}"

    def tensor(self, rendezvous: Rendezvous) -> Any:
        parameter = model_named(self.model, rendezvous).parameter(self.name)
        if (tensor := parameter.grad if self.is_gradient and parameter is not None else parameter) is None:
            raise RankError(f"another rank uses {self}, which this rank lacks.\n  Make it on all ranks.")
        return tensor


def named(contents: object, rendezvous: Rendezvous | None, is_gradient: bool = False) -> Named | None:
    """The parameter or gradient with these contents, in the last compiled model that has it."""
    models = [*rendezvous.models.values()][::-1] if rendezvous is not None and contents is not None else []
    for looks_again in (False, True):
        for model in models:
            if (name := model.name_of(contents, is_gradient, looks_again)) is not None:
                return Named(model.name, name, is_gradient)
    return None


@dataclass(frozen=True)
class Derived:
    """The result of an ATen op. A `Source` among the operands stands for its tensor."""

    model: str
    op: str
    args: Any
    kwargs: Any

    def __str__(self) -> str:
        return f"a result of {self.op}"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        # Python takes 1, 1.0 and True for equal, and ops do not.
        return repr(self) == repr(other)

    def tensor(self, rendezvous: Rendezvous) -> Any:
        packet, overload = self.op.split(".")
        args, kwargs = mapped(lambda x: x.tensor(rendezvous), (self.args, self.kwargs), is_source)
        with torch.no_grad(), internals.without_autocast():
            return getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs)


Source = Named | Derived


def is_source(value: object) -> bool:
    return isinstance(value, Source)
