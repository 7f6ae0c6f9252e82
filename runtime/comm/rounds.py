"""The rounds of a meeting.

The ranks compare a digest on the host. If it is equal, as in a steady step, they go on. Otherwise they trade
notes, from which each rank comes to the same conclusion: serve what the others ask for, or raise.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ... import torch_internals as internals
from ...errors import CommunicationError, RankError, UnlikeCallsError
from .host_channel import AbsenceError, HostChannel
from .intents import (
    Alike,
    Details,
    EndOfScope,
    Exchange,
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
_GRACE_SECONDS = 0.1
_SAME_BATCH = (
    'These ranks must run the same code on the same batch. Only along a data axis with batch="local" may '
    "they differ."
)
# In place of a result: the rank must make its request again.
_AGAIN = object()


class WithdrawnError(Exception):
    """Some ranks have given up their step for Ctrl-C, and the others start the meeting anew."""


class Rounds:
    """One rank's part in the meetings of `ranks`."""

    def __init__(self, ranks: tuple[int, ...], timeout: Callable[[], timedelta]) -> None:
        self.ranks, self.rank, self.timeout = ranks, dist.get_rank(), timeout
        self.store = RankStore(ranks, lambda: self.timeout())
        # Since the last meeting, and as of it.
        self.optimizer_steps = 0
        self.joined: frozenset[int] = frozenset()
        self._channel: HostChannel | None = None
        self._interrupts_told, self._concerned_all = SECTIONS.interrupts, False

    def set_joined(self, ranks: frozenset[int]) -> None:
        self.joined = ranks

    def _details(self, intent: Intent) -> Details:
        return intent.details()

    def _report(self, failure: str) -> None:
        self.store.report_failure(failure)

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
        self._concerned_all = any(note.concerns_all for note in notes)
        return notes

    def _note(self, intent: Intent) -> Note:
        return Note(
            self.rank,
            intent.activity,
            intent.request,
            intent.item,
            intent.calls,
            self.optimizer_steps,
            self._details(intent),
            users_line(),
            intent.failure,
            intent.concerns_all,
            was_interrupted=self._has_news(),
            # Inside a phase it stays pending, since collectives may be in flight.
            is_interrupt_pending=SECTIONS.is_interrupt_pending and SECTIONS.depth == 1,
        )

    def _absence(self, intent: Intent, error: AbsenceError) -> CommunicationError:
        what = intent.what() if intent.what else f"the all_gather in which the ranks {intent.activity}"
        absent = f"{ranks_named(error.ranks)} did not come to {intent.activity}"
        # A rank that did not come may have waited for another.
        if not (news := self.store.recent_failure()):
            # The fewer ranks meet, the likelier it is that they know the cause, so they speak first.
            time.sleep(_GRACE_SECONDS * len(self.ranks).bit_length())
            if not (news := self.store.recent_failure()):
                self._report(f"says that {absent}.")
        return CommunicationError.of(what, error, f"\n  {absent[0].upper()}{absent[1:]}.{news}")

    def _withdraw_if_interrupted(self, notes: list[Note]) -> None:
        """After Ctrl-C, let the ranks that are still in the old step leave it. The others wait for them."""
        own, told = notes[self.ranks.index(self.rank)], [note for note in notes if note.was_interrupted]
        if any(note.is_interrupt_pending for note in notes):
            if own.is_interrupt_pending:
                SECTIONS.interrupt()
            raise WithdrawnError
        current = {note.activity[:2] for note in told}
        if told and any(n.activity[:2] not in current and type(n.request) is not Joined for n in notes):
            if own.was_interrupted or own.activity[:2] in current:
                raise WithdrawnError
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
        except WithdrawnError:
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

    def _abandon(self) -> None:
        self._conclude()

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
            len(active) == len(notes) or type(active[0].request) is EndOfScope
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
            raise out_of_step(active, with_step, _SAME_BATCH, UnlikeCallsError)
        if obstacle or not by_kind:
            joined = f"{ranks_named(sorted(self.joined))} joined, and " if self.joined else ""
            cause = joined + (obstacle or "all ranks must take part in that")
            raise out_of_step(active, with_step, f"But {cause}. Take one path there, on all ranks.")
        results = {kind: kind.serve(notes, self, False) for kind, notes in by_kind.items()}
        return results.get(own, _AGAIN)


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
