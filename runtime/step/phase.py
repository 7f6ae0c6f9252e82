"""Runs a generated forward or backward, and deals with whatever goes wrong in it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch.distributed as dist

from ... import torch_internals as internals
from ...errors import CommunicationError
from ..comm.communicator import Communicator, Handle
from ..comm.host_channel import AbsenceError
from ..comm.sections import SECTIONS
from .draining import TOKEN_CALLS, drain, generated_frame
from .meetings import Fates, PhaseMeeting
from .profiling import collective_at, first_collective, named_frame, with_ranges

_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute", *TOKEN_CALLS)
_MOST_INPUTS_NAMED = 4


class _LabellingCommunicator:
    """Stands in for `rt`, and starts each collective under a stack frame that says which one it is.

    NCCL fails long after the call, on a thread of torch's, which prints the stack and ends the process.
    """

    def __init__(self, rt: Communicator, name_of: Callable[[int], str]) -> None:
        self._rt, self._frame_at = rt, cache(lambda line: named_frame(name_of(line)))
        vars(self).update({kind: partial(self._start, kind) for kind in _COLLECTIVES})

    def _start(self, kind: str, *arguments: Any, **options: Any) -> Handle:
        start, caller = partial(getattr(self._rt, kind), *arguments, **options), sys._getframe(1)
        # A pipeline's runtime starts some too, and has no line in the generated source.
        is_generated = caller.f_code.co_filename.startswith("<")
        return self._frame_at(caller.f_lineno)(start) if is_generated else start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rt, name)


class Phase:
    """A generated forward or backward: `function`, which `source` defines.

    If other ranks may take part, it begins with a `meeting`. `inputs` names those of its arguments.
    """

    def __init__(
        self,
        source: str,
        function: Callable[..., Any],
        meeting: PhaseMeeting | None = None,
        inputs: Mapping[int, str] | None = None,
    ) -> None:
        self._source, self._function, self._meeting, self._inputs = source, function, meeting, inputs or {}
        self._profiled: Callable[..., Any] | None = None
        self._labelling: _LabellingCommunicator | None = None

    def __call__(
        self, rt: Communicator, sizes: tuple[int, ...], *tensors: Any, fates: Fates | None = None
    ) -> Any:
        if self._meeting is None:
            return self._run(rt, sizes, tensors)
        with SECTIONS:
            describe = partial(self._describe, self._meeting.traffic.graph, sizes, tensors[0])
            return self._meeting.run(lambda rt: self._run(rt, sizes, tensors), rt, sizes, describe, fates)

    def _describe(self, graph: str, sizes: tuple[int, ...], arguments: Sequence[Any]) -> tuple[str, str]:
        """The program, and its first collective, in words."""
        shapes = [f"{name} {list(arguments[index].shape)}" for index, name in self._inputs.items()]
        given = ", ".join(shapes[:_MOST_INPUTS_NAMED]) or (sizes and f"the sizes {list(sizes)}")
        phase = self._function.__name__
        first = first_collective(self._source, phase) or f"the meeting before {phase}"
        return f"program {graph[:6]}{f' for {given}' if given else ''}", first

    def _run(self, rt: Any, sizes: tuple[int, ...], tensors: Sequence[Any]) -> Any:
        function = self._function
        if internals.is_profiling():
            function = self._profiled = self._profiled or with_ranges(self._source, function)
        labelling = None
        if type(rt) is Communicator and rt.fails_late:
            labelling = self._labelling = self._labelling or _LabellingCommunicator(rt, self._name_of)
        try:
            return function(labelling or rt, sizes, *tensors)
        except (CommunicationError, dist.DistError) as error:
            if isinstance(error.__cause__, AbsenceError):
                raise
            what = self._name_of(generated_frame(error, self._function)[1])
            cause = error.__cause__ if isinstance(error, CommunicationError) else error
            raise CommunicationError.of(what, cause or error, rt.recent_failure()) from cause
        except BaseException as error:
            if rt.everyone is not None:
                rt.everyone.store.report_failure(
                    f"raised {type(error).__name__} in {function.__name__}: {error}"[:400]
                )
                self._finish_collectives(rt, error)
            raise

    def _name_of(self, line: int) -> str:
        phase = self._function.__name__
        return collective_at(self._source, line, phase) or f"a collective in {phase}"

    def _finish_collectives(self, rt: Any, error: BaseException) -> None:
        """Leave no message in flight, which the next step's would be taken for, and no rank waiting."""
        (frame, line), meeting = generated_frame(error, self._function), self._meeting
        if frame is None or meeting is None or frame.f_code.co_name != self._function.__name__:
            return
        # On different paths each collective has a meeting, and a second Ctrl-C must not wait for more.
        goes_on = type(rt) is Communicator and isinstance(error, Exception)
        # Whatever fails now, `error` is the cause.
        with suppress(Exception):
            drain(frame, line, rt.local_axes if goes_on else (), meeting.zero_gradient)
