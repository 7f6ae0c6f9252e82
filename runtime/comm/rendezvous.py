"""Where ranks say what they are about to do, before anything that communicates.

They compare a digest on the host. If it is equal, as in a steady step, they go on. Otherwise they trade
notes, from which each rank comes to the same conclusion: serve what the others ask for, or raise.
"""

import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar

import torch.distributed as dist

from ... import patches
from ... import torch_internals as internals
from ...errors import CommunicationError, RankError, ShardwrightError
from .host_channel import AbsenceError, HostChannel
from .intents import (
    Activity,
    Alike,
    Details,
    Exchange,
    Finish,
    Intent,
    Joined,
    Note,
    out_of_step,
    ranks_named,
    require_same_activity,
    require_same_counts,
    short_digest,
    users_line,
    with_step,
)
from .rank_store import RankStore
from .sections import SECTIONS

# For a rank that has waited in vain too, to say for whom.
_GRACE_SECONDS = 0.5
_SAME_BATCH = (
    'These ranks must run the same code on the same batch. Only along a data axis with batch="local" may '
    "they differ."
)
# In place of a result: the rank must make its request again.
_AGAIN = object()


class _WithdrawnError(Exception):
    """Some ranks have given up their step for Ctrl-C, and the others start the meeting anew."""


@dataclass
class Scope:
    """A stretch, such as one backward, that all ranks leave together, and in which their paths may differ.

    A backward's ends with its `keeper`, the callback that autograd drops if it fails.
    """

    activity: Activity
    peers: "Rendezvous | None"
    calls: tuple[tuple[str, int], ...] = ()
    frozen: Callable[[], tuple[str, ...]] | None = None
    keeper: Callable[[], object] | None = None


class Rendezvous:
    """The meetings of `ranks`. The `peers` of a meeting are those among them that share this rank's batch."""

    # Those whose ranks may be on different paths now, since a scope is open or a rank has joined.
    apart: ClassVar[set["Rendezvous"]] = set()

    def __init__(self, ranks: tuple[int, ...], timeout: Callable[[], timedelta]) -> None:
        self.ranks, self.rank, self.timeout = ranks, dist.get_rank(), timeout
        self.store = RankStore(ranks, lambda: self.timeout())
        self.models: MutableMapping[str, Any] = weakref.WeakValueDictionary()
        self.compiled_models = 0
        # Those of the model that was compiled last, for meetings that belong to no model.
        self.usual_peers: Rendezvous | None = None
        self.optimizer_steps = 0
        # The ranks that have joined, as of the last meeting, and what keeps them up to date.
        self.joined: frozenset[int] = frozenset()
        self.updater: Any = None
        # The tensors that go with this rank's request, and stay here.
        self.offered: Mapping[Any, Any] = {}
        # What ranks on different paths have left for the end of the scope, by the function that delivers it.
        self.deferred: dict[Callable[[Any], None], Any] = {}
        self._scope: Scope | None = None
        self._channel: HostChannel | None = None
        self._interrupts_told, self._must_tell_all = SECTIONS.interrupts, False
        patches.handle_interrupts(SECTIONS.on_interrupt)

    @staticmethod
    def of(ranks: Sequence[int], timeout: Callable[[], timedelta]) -> "Rendezvous | None":
        """That of these ranks, or None if there is no other process to meet."""
        if len(ranks) == 1 or "fake" in dist.get_backend():
            return None
        known, key = _known(dist.group.WORLD, os.getpid()), tuple(sorted(ranks))
        if key not in known:
            known[key] = Rendezvous(key, timeout)
        known[key].timeout = timeout
        return known[key]

    def _has_news(self) -> bool:
        return self._interrupts_told != SECTIONS.interrupts

    def _notes(self, intent: Intent) -> list[Note] | None:
        """All ranks' notes, or None if their intents are equal and no item travels."""
        key = intent.activity, intent.request, intent.calls, self.optimizer_steps
        has_items = intent.request.urgency or type(intent.request) is Exchange
        # No other rank's block is like one that holds this rank's number.
        mark = self.rank + 1 if has_items or intent.failure is not None or self._has_news() else 0
        timeout = self.timeout()
        try:
            self._channel = channel = self._channel or HostChannel(self.ranks, timeout)
            if channel.all_equal(short_digest(key) + mark.to_bytes(4), timeout):
                return None
            with internals.without_transforms():
                notes = [*map(pickle.loads, channel.all_gather(pickle.dumps(self._note(intent)), timeout))]
        except AbsenceError as error:
            raise self._absence(intent, error) from error
        self._withdraw_if_interrupted(notes)
        self._must_tell_all = any(note.is_for_more_ranks for note in notes)
        return notes

    def _note(self, intent: Intent) -> Note:
        scope, details = self._scope, intent.details()
        return Note(
            self.rank,
            intent.activity,
            intent.request,
            intent.item,
            intent.calls,
            self.optimizer_steps,
            details._replace(frozen=scope.frozen()) if scope is not None and scope.frozen else details,
            users_line(),
            intent.failure,
            intent.is_for_more_ranks,
            was_interrupted=self._has_news(),
            # Inside a phase it stays pending, since collectives may be in flight.
            is_interrupt_pending=SECTIONS.is_interrupt_pending and SECTIONS.depth == 1,
        )

    def _absence(self, intent: Intent, error: AbsenceError) -> CommunicationError:
        what = intent.what() if intent.what else f"the all_gather in which the ranks {intent.activity}"
        absent = f"{ranks_named(error.ranks)} did not come to {intent.activity}"
        # A rank that did not come may have waited for another.
        news = self.store.recent_failure()
        for ranks in _known(dist.group.WORLD, os.getpid()).values() if not news else ():
            if ranks is not self:
                ranks.store.report_failure(f"says that {absent}.")
        if not news:
            time.sleep(_GRACE_SECONDS)
            if not (news := self.store.recent_failure()):
                self.store.report_failure(f"says that {absent}.")
        return CommunicationError.of(what, error, f"\n  {absent[0].upper()}{absent[1:]}.{news}")

    def _withdraw_if_interrupted(self, notes: list[Note]) -> None:
        """After Ctrl-C, let the ranks that are still in the old step leave it. The others wait for them."""
        own, told = notes[self.ranks.index(self.rank)], [note for note in notes if note.was_interrupted]
        if any(note.is_interrupt_pending for note in notes):
            if own.is_interrupt_pending:
                SECTIONS.interrupt()
            raise _WithdrawnError
        current = {note.activity[:2] for note in told}
        if told and any(n.activity[:2] not in current and type(n.request) is not Joined for n in notes):
            if own.was_interrupted or own.activity[:2] in current:
                raise _WithdrawnError
            raise RankError(
                f"{ranks_named([note.rank for note in told])} gave up the step for Ctrl-C, while this rank "
                f"was to {own.activity}.\n  Start the step again."
            )

    def _conclude(self) -> None:
        """Forget what a meeting has compared."""
        self.optimizer_steps, self._interrupts_told = 0, SECTIONS.interrupts

    def _served(self, intent: Intent) -> Any:
        try:
            while (result := self._round(intent)) is _AGAIN:
                pass
        except _WithdrawnError:
            raise
        except Exception as error:
            self._abandon()
            self._note_known(error)
            raise
        return result

    def _note_known(self, error: BaseException) -> bool:
        """Note that all of these ranks know of `error`, and return whether that was noted before."""
        known = vars(error).setdefault("known_to", set())
        was_known = self.ranks in known
        known.add(self.ranks)
        return was_known

    def _require_alike(self, intent: Intent, everyone: "Rendezvous | None", is_for_more_ranks: bool) -> None:
        """Raise unless these ranks, which share a batch, have one intent. `everyone` may await them."""
        alike = Alike(short_digest((intent.request, intent.shared, is_for_more_ranks)))
        try:
            self._served(intent._replace(request=alike, item=None, is_for_more_ranks=is_for_more_ranks))
        except RankError as error:
            if self._must_tell_all and everyone is not None and everyone is not self:
                with suppress(RankError):
                    everyone.meet(intent._replace(failure=intent.failure or str(error)), None)
                everyone._note_known(error)
            raise

    def agree(self, intent: Intent, everyone: "Rendezvous | None") -> None:
        """Meet, in a section, for something that concerns only these ranks, which share a batch."""
        while True:
            with suppress(_WithdrawnError):
                return self._require_alike(intent, everyone, False)

    def meet(self, intent: Intent, peers: "Rendezvous | None") -> Any:
        """Serve the others, in a section, until this rank's request has been served. Return its result."""
        if self.joined and self.updater is not None and intent.failure is None:
            self.updater.before_meeting()
        while True:
            with suppress(_WithdrawnError):
                if peers is not None:
                    peers._require_alike(intent, self, peers is not self)
                return self._served(intent)

    def _abandon(self) -> None:
        self._conclude()
        self.deferred.clear()
        for model in self.models.values():
            model.answer_calls()

    def _round(self, intent: Intent) -> Any:
        own = type(intent.request)
        notes = self._notes(intent)
        if notes is None:
            self._conclude()
            self.set_joined(frozenset())
            return own.serve([Note(self.rank, intent.activity, intent.request)], self, True)
        _raise_failure(notes)
        self.set_joined(frozenset(note.rank for note in notes if type(note.request) is Joined))
        if urgent := [note for note in notes if note.request.urgency]:
            kind = max((type(note.request) for note in urgent), key=lambda kind: kind.urgency)
            result = kind.serve([note for note in urgent if type(note.request) is kind], self, False)
            return result if kind is own or (own is Joined and kind.is_for_joined) else _AGAIN
        require_same_activity(active := _active(notes))
        if not any(note.was_interrupted for note in notes):
            require_same_counts(active, notes)
        if not active:
            self._conclude()
            self.set_joined(frozenset())
            return None
        is_active = any(note.rank == self.rank for note in active)
        self._conclude()
        if len({note.request for note in active}) == 1 and (
            len(active) == len(notes) or type(active[0].request) is Finish
        ):
            result = type(active[0].request).serve(active, self, len(active) == len(notes))
            return result if is_active else _AGAIN
        return self._serve(active, own if is_active else None)

    def _serve(self, active: list[Note], own: type | None) -> Any:
        """Do all that ranks on different paths have asked for, one kind after another."""
        by_kind: dict[Any, list[Note]] = {}
        for note in active:
            if note.request.is_servable:
                by_kind.setdefault(type(note.request), []).append(note)
        obstacle = next((note.details.obstacle for note in active if note.details.obstacle), "")
        if any(type(note.request) is Alike for note in active):
            raise out_of_step(active, with_step, _SAME_BATCH)
        if obstacle or not by_kind:
            joined = f"{ranks_named(sorted(self.joined))} joined, and " if self.joined else ""
            cause = joined + (obstacle or "all ranks must take part in that")
            raise out_of_step(active, with_step, f"But {cause}. Take one path there, on all ranks.")
        results = {kind: kind.serve(notes, self, False) for kind, notes in by_kind.items()}
        return results.get(own, _AGAIN)

    def fail(self, activity: Activity, error: Exception, peers: "Rendezvous | None") -> None:
        """Make the others raise in their next meeting, unless they know of `error` already."""
        # In nested blocks, the others have left the outer one by the time that it sees the error.
        if self._note_known(error) or isinstance(error, CommunicationError):
            return
        if peers is not None and peers is not self and peers._note_known(error):
            peers = None
        is_ours = isinstance(error, ShardwrightError)
        failure = str(error) if is_ours else f"cannot {activity}: {type(error).__name__}: {error}"
        with SECTIONS, suppress(RankError):
            self.meet(Intent(activity, Finish(), failure=failure), peers)

    @property
    def scope(self) -> Scope | None:
        scope = self._scope
        if (
            scope is not None
            and scope.keeper is not None
            and (not internals.is_in_backward() or not scope.keeper())
        ):
            self._set_scope(None)
            self.deferred.clear()
            return None
        return scope

    def _set_scope(self, scope: Scope | None) -> None:
        self._scope = scope
        self.set_joined(self.joined)

    def set_joined(self, ranks: frozenset[int]) -> None:
        self.joined = ranks
        (self.apart.add if ranks or self._scope else self.apart.discard)(self)

    def intent(self, usual: Activity, *fields: Any, **more: Any) -> Intent:
        """An intent in the scope that is open, or else with the `usual` activity."""
        scope = self.scope
        return Intent(scope.activity if scope else usual, *fields, calls=scope.calls if scope else (), **more)

    def finish(self) -> None:
        deferred, self.deferred = self.deferred, {}
        for deliver, items in deferred.items():
            deliver(items)
        if self.joined and self.updater is not None:
            self.updater.after_scope()

    def _leave(self, scope: Scope) -> None:
        try:
            with SECTIONS:
                self.meet(
                    Intent(scope.activity, Finish(), calls=scope.calls, details=_at_the_end), scope.peers
                )
        finally:
            self._set_scope(None)

    @contextmanager
    def together(self, scope: Scope) -> Iterator[None]:
        """A context that all ranks leave together, or all with an error. In another one, it adds nothing."""
        if self.scope is not None:
            yield
            return
        self._set_scope(scope)
        try:
            yield
        except BaseException as error:
            self._set_scope(None)
            self.deferred.clear()
            if isinstance(error, Exception):
                self.fail(scope.activity, error, scope.peers)
            raise
        self._leave(scope)

    def open_backward(self, scope: Scope) -> None:
        """Make the running backward a scope, which ends after all of its other callbacks."""

        def leave() -> None:
            self._leave(scope)

        scope.keeper = weakref.ref(leave)
        self._set_scope(scope)
        internals.after_backward(lambda: internals.after_backward(leave))


@cache
def _known(world: object, process: int) -> dict[tuple[int, ...], Rendezvous]:
    return {}


def _at_the_end() -> Details:
    return Details("its end")


def _raise_failure(notes: Sequence[Note]) -> None:
    for note in notes:
        if note.failure is not None:
            raise RankError(f"{note.failure}\n  This happened on rank {note.rank}.")


def _active(notes: Sequence[Note]) -> list[Note]:
    """The notes of the ranks that have neither joined, nor left out a part of the step that others are at."""
    present = [note for note in notes if type(note.request) is not Joined]
    parts: set[Any] = {note.activity.part for note in present}
    if None in parts or len({note.activity.model for note in present}) != 1:
        return present
    return [note for note in present if note.activity.part == min(parts)]
