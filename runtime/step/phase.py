"""Runs a generated forward or backward, and deals with whatever goes wrong in it."""

import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import FrameType
from typing import Any

import torch.distributed as dist

from ... import torch_internals as internals
from ...errors import CommunicationError
from ..comm.communicator import Communicator, Handle
from .profiling import collective_at, named_frame, with_ranges

_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")


class _LabellingCommunicator:
    """Stands in for `rt`, and starts each collective under a stack frame that says which one it is.

    NCCL fails long after the call, on a thread of torch's, which prints the stack and ends the process.
    """

    def __init__(self, rt: Communicator, name_of: Callable[[int], str]) -> None:
        self._rt, self._frame_at = rt, cache(lambda line: named_frame(name_of(line)))
        vars(self).update({kind: partial(self._start, kind) for kind in _COLLECTIVES})

    def _start(self, kind: str, *arguments: Any, **options: Any) -> Handle:
        start = partial(getattr(self._rt, kind), *arguments, **options)
        return self._frame_at(sys._getframe(1).f_lineno)(start)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rt, name)


class Phase:
    """A generated forward or backward: `function`, which `source` defines.

    `await_agreement` is called once, before the first run. `salts` go into the tags of each axis's messages,
    so that ranks that run different programs never take each other's.
    """

    def __init__(
        self,
        source: str,
        function: Callable[..., Any],
        await_agreement: Callable[[], None],
        salts: Mapping[str, int],
    ) -> None:
        self._source, self._function, self._salts = source, function, salts
        self._await_agreement: Callable[[], None] | None = await_agreement
        self._profiled: Callable[..., Any] | None = None
        self._labelling: _LabellingCommunicator | None = None

    def prepare(self) -> None:
        if self._await_agreement is not None:
            self._await_agreement()
            self._await_agreement = None

    def __call__(self, rt: Communicator, *arguments: Any) -> Any:
        if self._await_agreement is not None:
            self.prepare()
        rt.salts, function = self._salts, self._function
        if internals.is_profiling():
            function = self._profiled = self._profiled or with_ranges(self._source, function)
        if self._labelling is None and rt.fails_late:
            self._labelling = _LabellingCommunicator(rt, self._name_of)
        try:
            return function(self._labelling or rt, *arguments)
        except (CommunicationError, dist.DistError) as error:
            what = self._name_of(self._position(error)[1])
            cause = error.__cause__ if isinstance(error, CommunicationError) else error
            raise CommunicationError.of(what, cause or error, rt.recent_failure()) from cause
        except BaseException as error:
            if rt.store is not None:
                rt.store.report_failure(
                    f"raised {type(error).__name__} in {function.__name__}: {error}"[:400]
                )
                self._finish_collectives(self._position(error)[0])
            raise

    def _name_of(self, line: int) -> str:
        phase = self._function.__name__
        return collective_at(self._source, line, phase) or f"a collective in {phase}"

    def _position(self, error: BaseException) -> tuple[FrameType | None, int]:
        name = self._function.__code__.co_filename
        frames = traceback.walk_tb(error.__traceback__)
        return next(((frame, line) for frame, line in frames if frame.f_code.co_filename == name), (None, 0))

    def _finish_collectives(self, frame: FrameType | None) -> None:
        """Wait for the collectives in flight in `frame`, or they would swallow the next step's messages."""
        for value in list(frame.f_locals.values()) if frame else ():
            if isinstance(value, Handle):
                try:
                    value.wait()
                except (CommunicationError, dist.DistError):
                    return
