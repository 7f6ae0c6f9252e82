"""Has the ranks that have joined repeat what the others write to parameters and gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ..comm.intents import Activity, Intent, Request, ranks_named, users_line
from ..comm.rendezvous import Rendezvous
from ..comm.sections import SECTIONS
from . import gathered
from .derivations import route_with_derivations
from .dispatch import mapped
from .dtensors import whole_of
from .forms import ShardForm, contents_of
from .routing import route_of
from .sources import Named, Source


def has_joined_ranks() -> bool:
    return not SECTIONS.depth and any(ranks.joined for ranks in Rendezvous.apart)


@dataclass(frozen=True)
class Repeat(Request):
    """That the ranks which have joined make a call. The item is a function of their `Rendezvous`."""

    urgency, is_for_joined = 3, True

    @classmethod
    def serve(cls, notes: Sequence[Any], rendezvous: Rendezvous, is_unanimous: bool) -> Any:
        return [note.item for note in notes]


def have_repeated(rendezvous: Rendezvous, task: Callable[..., None], details: object = None) -> None:
    """Make each joined rank call the first rank's `task`, with its rendezvous and all ranks' `details`."""
    intent = Intent(Activity("update the ranks that have joined"), Repeat(), item=(task, details))
    updater, rendezvous.updater = rendezvous.updater, None
    try:
        with SECTIONS:
            rendezvous.meet(intent, updater.peers)
    finally:
        rendezvous.updater = updater


@contextmanager
def with_all_ranks(rendezvous: Rendezvous) -> Iterator[None]:
    """A context for a call that the joined ranks make too."""
    joined = rendezvous.joined
    rendezvous.set_joined(frozenset())
    try:
        yield
    finally:
        rendezvous.set_joined(joined)


def cannot_repeat(rendezvous: Rendezvous, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{ranks_named(sorted(rendezvous.joined))} joined, and cannot repeat {what}.\n  At {users_line()}\n"
        "  Inside sw.join, change parameters and gradients with an optimizer's step, or elementwise in place."
    )


@dataclass(frozen=True)
class _Sent:
    """A tensor that travels itself. If it stood for a whole one, `like` is a parameter of its model."""

    whole: Tensor
    is_on_host: bool
    like: Named | None

    def tensor(self, rendezvous: Rendezvous) -> Tensor:
        whole = self.whole.to("cpu" if self.is_on_host else rendezvous.updater.device)
        form = self.like and self.like.tensor(rendezvous).contents.home
        return form.unsplit(whole.shape).wrap(whole) if form else whole


def sent(tensor: Tensor, like: Named | None = None) -> Any:
    whole = whole_of(tensor)
    return _Sent(whole.to("cpu", copy=True), whole.device.type == "cpu", like)


def received(value: Any, rendezvous: Rendezvous) -> Any:
    return mapped(
        lambda source: source.tensor(rendezvous), value, lambda item: isinstance(item, Source | _Sent)
    )


def _write(op: str, operands: Any, rendezvous: Rendezvous, details: object) -> None:
    packet, overload = op.split(".")
    args, kwargs = received(operands, rendezvous)
    with torch.no_grad():
        getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs)


def _name_of(tensor: Tensor) -> Any:
    return contents.source() if (contents := contents_of(tensor)) and contents.root is contents else None


def route_apart(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op while ranks may be on different paths, or some have joined."""
    if not has_joined_ranks() or not internals.schema(func).is_mutable or internals.is_in_backward():
        return route_with_derivations(func, args, kwargs)
    roots = [c.root for c in map(contents_of, gathered.written_by(func, args, kwargs)) if c is not None]
    lasting = [
        root
        for root in roots
        if isinstance(root.source(), Named)
        or root.is_parameter
        or (root.home.rests_split and not root.derivation)
    ]
    rendezvous = lasting[0].home.rt.everyone if lasting else None
    if rendezvous is None or not rendezvous.joined:
        return route_of(func)(func, args, kwargs)
    like = lasting[0].source()
    targets = map(_name_of, filter(contents_of, gathered.written_by(func, args, kwargs)))
    if not all(isinstance(target, Named) for target in targets) or func.namespace != "aten":
        raise cannot_repeat(rendezvous, f"{func} on a view, or on a tensor that is no parameter or gradient")

    def operand(tensor: Tensor) -> Any:
        if (source := _name_of(tensor)) is not None:
            return source
        is_whole = isinstance(tensor, ShardForm.tensor_class) and tensor.contents.root.form is not None  # pyright: ignore
        return sent(tensor, like if is_whole else None)  # pyright: ignore[reportArgumentType]

    operands = mapped(operand, (args, kwargs))
    rendezvous.updater.before_meeting()
    have_repeated(rendezvous, partial(_write, func.__name__, operands))
    with with_all_ranks(rendezvous):
        return route_of(func)(func, args, kwargs)
