"""Captures a call that will run eagerly in part, for `explain` and for inferring layouts. It never runs.

Values that Python reads are guessed, so that tracing goes on through the children of an eager module.
"""

import contextlib
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from ..dialects.attributes import Origin
from . import schemas
from .capture import Capture, Capturer, CaptureTarget, restarting
from .errors import UntraceableError, value_dependence
from .origins import origin_of_error
from .python.effects import Effects
from .symbolic import History, Symbols

# A loop on a guessed condition may never end.
_MAX_GUESSES_AT_A_LINE = 100


class GuessedCapture(NamedTuple):
    """A capture, what in it runs eagerly, and the line at which tracing had to stop, if it had to."""

    capture: Capture
    refusals: list[UntraceableError]
    stop: Origin | None


class _Estimator(Capturer):
    def __init__(self, target: CaptureTarget, history: History, truth: bool) -> None:
        super().__init__(target, Symbols(history, "none"))
        self._truth, self.tracer.guess, self.values.guess = truth, self._guess, self._guess_condition
        self.conditions: Counter[Origin] = Counter()
        self.refusals: dict[tuple[Origin, str], UntraceableError] = {}
        self.stop: Origin | None = None

    def _guess_condition(self) -> bool:
        self.conditions[origin := self._locate()] += 1
        if self.conditions[origin] > _MAX_GUESSES_AT_A_LINE:
            raise value_dependence(origin)
        return self._truth

    def _guess(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What `func` gives for operands that are all ones."""
        with internals.real_tensors():
            ones = schemas.map_tensors(
                lambda x: torch.ones((), dtype=x.dtype).expand(x.shape), (args, kwargs)
            )
            result = func(*ones[0], **ones[1])
        return schemas.map_tensors(
            lambda x: torch.empty(x.shape, dtype=x.dtype, device=args[0].device), result
        )

    def _raise_first_refusal(self) -> None:
        self._restart_if_needed()
        self.refusals |= {(error.origin, error.cause): error for error in self._refusals}

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effects:
        try:
            with self._running():
                result = self.target.function(*args, **kwargs)
        except Exception as error:
            if not self._refusals:
                raise
            self.stop = origin_of_error(error, self.state.module_paths, self.target.path)
        else:
            with contextlib.suppress(UntraceableError):
                self._require_replayable()
            with contextlib.suppress(UntraceableError):
                return self._effects({}, result)
        finally:
            self._raise_first_refusal()
        made = [tensor for tensor in self.tracer.tensors() if not tensor.is_leaf] or self.tracer.tensors()
        for snapshot in self.state.snapshots.values():
            snapshot.settle()
        with self._running():
            last = [tensor.sum() for tensor in made[-1:]]
        return self._only_returning(last)

    def _require_no_running_state(self, writes_before: Any) -> None:
        with contextlib.suppress(UntraceableError):
            super()._require_no_running_state(writes_before)


def estimate(target: CaptureTarget, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GuessedCapture:
    """Trace a call as far as it goes. Conditions on values are all false or all true, whichever does more."""
    attempts, history = [], History()

    def attempt(truth: bool) -> tuple[_Estimator, Capture]:
        estimator = _Estimator(target, history, truth)
        return estimator, estimator.run(args, kwargs)

    for truth in (False, True):
        estimator, captured = restarting(partial(attempt, truth))
        attempts.append(GuessedCapture(captured, list(estimator.refusals.values()), estimator.stop))
        if not estimator.conditions:
            break
    return max(attempts, key=lambda attempt: (attempt.stop is None, len(attempt.capture.trace.forward)))
