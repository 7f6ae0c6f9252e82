"""Where ranks say what they are about to do, before anything that communicates.

Those that share a batch meet first, and must be alike. Then all do, in `Rounds`.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, ClassVar

import torch.distributed as dist

from ... import patches
from ... import torch_internals as internals
from ...errors import CommunicationError, RankError, ShardwrightError
from .intents import (
    Activity,
    Alike,
    Details,
    EndOfScope,
    Intent,
    short_digest,
)
from .rounds import Rounds, WithdrawnError
from .sections import SECTIONS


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


class Rendezvous(Rounds):
    """The meetings of `ranks`. The `peers` of a meeting are those among them that share this rank's batch."""

    # Those whose ranks may be on different paths now, since a scope is open or a rank has joined.
    apart: ClassVar[set["Rendezvous"]] = set()

    def __init__(self, ranks: tuple[int, ...], timeout: Callable[[], timedelta]) -> None:
        super().__init__(ranks, timeout)
        self.models: MutableMapping[str, Any] = weakref.WeakValueDictionary()
        self.compiled_models = 0
        # Those of the model that was compiled last, for meetings that belong to no model.
        self.usual_peers: Rendezvous | None = None
        # What keeps the ranks that have joined up to date, inside `sw.join`.
        self.updater: Any = None
        # The tensors that go with this rank's request, and stay here.
        self.offered: Mapping[Any, Any] = {}
        # What ranks on different paths have left for the end of the scope, by the function that delivers it.
        self.deferred: dict[Callable[[Any], None], Any] = {}
        self._scope: Scope | None = None
        patches.handle_interrupts(SECTIONS.on_interrupt)

    @classmethod
    def are_any_apart(cls) -> bool:
        return any(ranks.scope or ranks.joined for ranks in [*cls.apart])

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

    def _details(self, intent: Intent) -> Details:
        scope, details = self._scope, intent.details()
        return details._replace(frozen=scope.frozen()) if scope is not None and scope.frozen else details

    def _report(self, failure: str) -> None:
        for others in _known(dist.group.WORLD, os.getpid()).values():
            others.store.report_failure(failure)

    def _abandon(self) -> None:
        super()._abandon()
        self.deferred.clear()
        for model in self.models.values():
            model.answer_calls()

    def _require_alike(self, intent: Intent, everyone: "Rendezvous | None", goes_on: bool) -> None:
        """Raise unless these ranks, which share a batch, have one intent. `everyone` may await them."""
        alike = Alike(short_digest((intent.request, intent.shared, goes_on)))
        concerns_all = goes_on or intent.concerns_all
        try:
            self._served(intent._replace(request=alike, item=None, concerns_all=concerns_all))
        except RankError as error:
            if self._concerned_all and everyone is not None and everyone is not self:
                with suppress(RankError):
                    everyone.meet(intent._replace(failure=intent.failure or str(error)), None)
                everyone._note_known(error)
            raise

    def agree(self, intent: Intent, everyone: "Rendezvous | None") -> None:
        """Meet, in a section, for something that concerns only these ranks, which share a batch."""
        while True:
            with suppress(WithdrawnError):
                return self._require_alike(intent, everyone, False)

    def meet(self, intent: Intent, peers: "Rendezvous | None") -> Any:
        """Serve the others, in a section, until this rank's request has been served. Return its result."""
        if self.joined and self.updater is not None and intent.failure is None:
            self.updater.before_meeting()
        while True:
            with suppress(WithdrawnError):
                if peers is not None:
                    peers._require_alike(intent, self, peers is not self)
                return self._served(intent)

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
            self.meet(Intent(activity, EndOfScope(), failure=failure), peers)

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
        super().set_joined(ranks)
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
                    Intent(scope.activity, EndOfScope(), calls=scope.calls, details=_at_the_end), scope.peers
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


@lru_cache(1)
def _known(world: object, process: int) -> dict[tuple[int, ...], Rendezvous]:
    return {}


def _at_the_end() -> Details:
    return Details("its end")
