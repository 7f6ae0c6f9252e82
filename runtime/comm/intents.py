"""What a rank tells the others before it communicates, and the errors for ranks that do not fit together."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ...errors import RankError

_LIBRARIES = sys.stdlib_module_names | {"torch", __name__.partition(".")[0]}
_MOST_GROUPS_NAMED = 4
_MOST_RANKS_NAMED = 8


class Activity(NamedTuple):
    """What all ranks must be doing at one time, such as "run the forward of" some model.

    Some are parts of a forward that ranks may leave out, such as a call of one submodule from outside. Ranks
    that are at a later `part` of the same model's step serve those at an earlier one.
    """

    action: str
    model: str = ""
    part: int | None = None

    def __str__(self) -> str:
        return f"{self.action} {self.model}".strip()


PARAMETER_USE, SUBMODULE_CALL, BACKWARD = range(3)


@dataclass(frozen=True)
class Request:
    """What a rank needs next. Its `repr` tells it from every other request.

    All ranks serve the most urgent requests first, whatever they are doing, and then make their own again.
    """

    urgency: ClassVar[int] = 0
    # Whether ranks that do not make it can take part, as they can in a gather of named parameters.
    is_servable: ClassVar[bool] = False
    # Whether its result goes to the ranks that have joined too.
    is_for_joined: ClassVar[bool] = False

    @classmethod
    def serve(cls, notes: Sequence["Note"], rendezvous: Any, is_unanimous: bool) -> Any:
        """Do what these notes ask for, on every rank. The result goes to those who asked."""
        return is_unanimous


@dataclass(frozen=True)
class Exact(Request):
    """Something that all ranks must ask for alike. `key` says what."""

    key: object = None


@dataclass(frozen=True)
class Alike(Request):
    """That ranks which share a batch have one intent, whose digest this is."""

    digest: bytes


@dataclass(frozen=True)
class Exchange(Request):
    """Every rank's item."""

    @classmethod
    def serve(cls, notes: Sequence["Note"], rendezvous: Any, is_unanimous: bool) -> Any:
        return [note.item for note in notes]


@dataclass(frozen=True)
class Comparison(Request):
    """The items of the ranks that make the same comparison now. The others need not."""

    urgency = 1
    about: str

    @classmethod
    def serve(cls, notes: Sequence["Note"], rendezvous: Any, is_unanimous: bool) -> Any:
        own = [note.request for note in notes if note.rank == rendezvous.rank]
        return [note.item for note in notes if note.request in own]


@dataclass(frozen=True)
class EndOfScope(Request):
    """The end of a scope. A rank that has come to it serves the others until they have too."""

    @classmethod
    def serve(cls, notes: Sequence["Note"], rendezvous: Any, is_unanimous: bool) -> Any:
        rendezvous.finish()
        return is_unanimous


@dataclass(frozen=True)
class Joined(Request):
    """That the rank has run out of batches, and serves the others whatever they do."""


class Details(NamedTuple):
    """What a rank adds once the ranks turn out to differ.

    `step` describes what it is about to do, and `change` why it last compiled. `obstacle` says why that
    cannot go on while other ranks take another path. `frozen` has the parameters that are not trained.
    """

    step: str = ""
    change: str = ""
    obstacle: str = ""
    frozen: tuple[str, ...] | None = None


class Intent(NamedTuple):
    """What a rank is about to do. Ranks that share a batch must have the same `shared` too.

    `calls` counts the calls of each module that a backward follows. `what` names the step in errors.
    It `concerns_all` if the other ranks will wait for those that share this one's batch.
    """

    activity: Activity
    request: Request
    shared: object = None
    item: Any = None
    calls: tuple[tuple[str, int], ...] = ()
    details: Callable[[], Details] = Details
    what: Callable[[], str] | None = None
    failure: str | None = None
    concerns_all: bool = False


class Note(NamedTuple):
    """An intent as it travels."""

    rank: int
    activity: Activity
    request: Request
    item: Any = None
    calls: tuple[tuple[str, int], ...] = ()
    optimizer_steps: int = 0
    details: Details = Details()
    line: str = ""
    failure: str | None = None
    concerns_all: bool = False
    was_interrupted: bool = False
    is_interrupt_pending: bool = False


def short_digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=12).digest()


def users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def ranks_named(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_RANKS_NAMED} more" if len(ranks) > _MOST_RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_RANKS_NAMED]))}{more}"


def out_of_step(
    notes: Sequence[Note], describe: Callable[[Note], str], remedy: str, kind: type[RankError] = RankError
) -> RankError:
    """The error that says what each rank was doing, and where."""
    groups: dict[str, list[Note]] = {}
    for note in notes:
        groups.setdefault(describe(note), []).append(note)
    named = [*groups.items()][:_MOST_GROUPS_NAMED]
    doings = [
        f"{ranks_named([note.rank for note in group])} {'are' if group[1:] else 'is'} to {text}"
        for text, group in named
    ]
    lines = [f"the ranks are out of step: {', and '.join(doings)}."]
    for index, (_, (note, *_)) in enumerate(named):
        if note.line:
            lines.append(f"Rank {note.rank} is at {note.line}")
        if note.details.change and len(named) > 1:
            other = named[index - 1][1][0].rank
            lines.append(
                f"Rank {note.rank} compiled a program that rank {other} has not: {note.details.change}."
            )
    return kind("\n  ".join([*lines, remedy]))


def with_step(note: Note) -> str:
    return f"{note.activity} ({note.details.step})" if note.details.step else str(note.activity)


def _with_calls(note: Note) -> str:
    counts = [f"{count} call{'s' * (count > 1)} of {path or 'it'}" for path, count in note.calls]
    return f"{note.activity} after {' and '.join(counts) or 'no call of it'}"


def _with_steps(note: Note) -> str:
    count = note.optimizer_steps
    return f"{note.activity} after {count} more optimizer step{'s' * (count != 1)}"


def require_same_activity(notes: Sequence[Note]) -> None:
    if len({note.activity[:2] for note in notes}) > 1:
        remedy = "Make the same calls on all ranks. If some have fewer batches, use sw.join."
        raise out_of_step(notes, lambda note: str(note.activity), remedy)


def require_same_counts(notes: Sequence[Note], everyone: Sequence[Note]) -> None:
    """Raise unless these ranks are in the same step and train the same parameters, whatever their paths."""
    counts = {call for note in notes for call in note.calls}
    if len(counts) > len(dict(counts)):
        raise out_of_step(notes, _with_calls, "Call backward on all ranks or on none.")
    if len({note.optimizer_steps for note in everyone}) > 1:
        raise out_of_step(everyone, _with_steps, "Step the optimizer on all ranks or on none.")
    frozen = {note.rank: set(note.details.frozen) for note in notes if note.details.frozen is not None}
    if frozen and (odd := set.union(*frozen.values()) - set.intersection(*frozen.values())):
        name = min(odd)
        raise out_of_step(
            [note for note in notes if note.rank in frozen],
            lambda note: (
                f"{note.activity} with {name!r} {'frozen' if name in frozen[note.rank] else 'trained'}"
            ),
            "Call requires_grad_ alike on all ranks.",
        )
