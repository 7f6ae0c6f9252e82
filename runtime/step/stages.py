"""Runs a rank's part of a pipeline. Generated code knows this as `stages`."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import CommunicationError, RankError
from ..allocation import empty, large_mm
from ..comm.collectives import COMBINE, STAGES_TAG, Incoming
from ..comm.cuts import Cut, geometry
from ..comm.intents import Activity, EndOfScope, Intent
from .draining import drain, drain_unstarted, generated_frame
from .loading import source_of
from .profiling import with_ranges
from .stage_steps import KEEP, POST, RUN, SEND, MessageCode, RankStep, StepTable, TaskCode

__all__ = ["Assumed", "MessageCode", "StagedStep", "TaskCode", "add_product", "collect", "piece", "reduce"]

_FINISH = Activity("finish the pipeline's step")
# In fp16, the true gradient of the loss may be between these multiples of the assumed one.
_NEAR = 0.55, 1.9


def piece(whole: Tensor, cut: Cut, microbatch: int, count: int) -> Tensor:
    return geometry(cut, count).take(whole, microbatch)


def collect(whole: Tensor | None, part: Tensor, cut: Cut, microbatch: int, count: int) -> Tensor:
    shape = geometry(cut, count)
    whole = empty(shape.shape(part), part) if whole is None else whole
    shape.put(whole, microbatch, part)
    return whole


def reduce(total: Tensor | None, term: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    if total is None:
        return term.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return COMBINE[reduction](total, term, out=total)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return large_mm(left, right) if total is None else total.addmm_(left, right)


class Assumed(NamedTuple):
    """The `number` of the loss's assumed gradient, and the `axes` along which ranks judge it."""

    number: int
    may_be_near: bool
    axes: Sequence[str]


class _PhaseRun:
    """One rank's way through a phase. After a failure it sends zeros, so that all others get to the end."""

    def __init__(self, step: "StagedStep", rt: Any, sizes: tuple[int, ...], values: dict[int, Any]) -> None:
        self._step, self._rt, self._sizes, self._values = step, rt, sizes, values
        self._along, self._messages = rt.collectives[step.axis], step.table.messages
        # The transfers that have started, oldest first, each with its channel, micro-batch and peer.
        self._started: deque[tuple[int, int, int, Callable[[], Any]]] = deque()
        self._arrived: dict[tuple[int, int], list[Tensor]] = {}
        self._lost: set[int] = set()
        self._failure: Exception | None = None

    def run(self, steps: Sequence[RankStep]) -> None:
        values = self._values
        # NCCL needs all ranks in a group's first call.
        self._along.exchange({}, {}, STAGES_TAG)()
        for kind, number, microbatch, reads, writes, frees in steps:
            given = [*map(values.get, reads)]
            for key in frees:
                values.pop(key, None)
            try:
                if kind == RUN:
                    results = self._run_task(number, microbatch, given)
                elif kind in (SEND, POST):
                    results = self._start(number, microbatch, given, kind == SEND)
                else:
                    results = self._own(number, given) if kind == KEEP else self._wait(number, microbatch)
            except Exception as error:
                self._fail(error)
                continue
            values.update(zip(writes, results))
            for key in frees if writes else ():
                values.pop(key, None)
            del given, results
        while self._started:
            self._finish_oldest()
        self._meet()

    def _fail(self, error: Exception) -> None:
        if self._rt.peers is None:
            raise error
        self._failure = self._failure or error

    def _run_task(self, number: int, microbatch: int, given: list[Any]) -> list[Any]:
        task, rt = self._step.table.tasks[number], self._rt
        axes = set(task.axes).intersection(rt.local_axes) if self._failure else ()
        if self._failure is not None:
            if axes and not self._lost:
                arguments = rt, self._sizes, microbatch, given
                drain_unstarted(task.function, arguments, axes, self._step.zero_gradient)
            return []
        function = self._step.profiled(number) if internals.is_profiling() else task.function
        try:
            return function(rt, self._sizes, microbatch, given)
        except Exception as error:
            frame, line = generated_frame(error, function)
            if frame is not None and rt.peers is not None and not isinstance(error, CommunicationError):
                with suppress(Exception):
                    drain(frame, line, rt.local_axes, self._step.zero_gradient)
            raise

    def _start(self, number: int, microbatch: int, given: list[Any], is_send: bool) -> list[Any]:
        message, along, device = self._messages[number], self._along, self._rt.device
        tensors = given[len(message.reads) :]
        if not is_send or any(tensor is None for tensor in tensors):
            forms = message.function(self._rt, self._sizes, microbatch, given[: len(message.reads)])
            shapes = [shape if is_send else 0 for shape, _ in forms]
            tensors = [torch.zeros(shape, dtype=form[1], device=device) for shape, form in zip(shapes, forms)]
            expected = [Incoming(shape, like) for (shape, _), like in zip(forms, tensors)]
        else:
            tensors, expected = [tensor.contiguous() for tensor in tensors], []
        for peer in message.ranks if is_send else [message.source]:
            if peer != along.index and peer not in self._lost:
                try:
                    sides = ({peer: tensors}, {}) if is_send else ({}, {peer: expected})
                    self._started.append((number, microbatch, peer, along.exchange(*sides, STAGES_TAG)))
                except CommunicationError as error:
                    self._lose(peer, error)
        return []

    def _lose(self, peer: int, error: CommunicationError) -> None:
        self._lost.add(peer)
        what = (
            f"a message between the pipeline's ranks {self._along.index} and {peer} along {self._step.axis!r}"
        )
        failure = CommunicationError.of(what, error.__cause__ or error, self._rt.recent_failure())
        failure.__cause__ = error.__cause__
        self._fail(failure)

    def _finish_oldest(self) -> None:
        number, microbatch, peer, finish = self._started.popleft()
        try:
            if peer not in self._lost and (arrived := finish()):
                self._arrived[number, microbatch] = arrived[peer]
        except CommunicationError as error:
            self._lose(peer, error)

    def _wait(self, number: int, microbatch: int) -> list[Tensor]:
        while self._started and (number, microbatch) not in self._arrived:
            self._finish_oldest()
        return self._arrived.pop((number, microbatch))

    def _own(self, number: int, tensors: list[Any]) -> list[Tensor]:
        """What the sender of a message to all ranks gets itself."""
        if self._messages[number].is_spare:
            return [tensor.contiguous() for tensor in tensors]
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    def _meet(self) -> None:
        """Raise on all ranks of the pipeline if any has failed, or is gone."""
        peers, failure = self._rt.peers, self._failure
        if peers is None:
            return
        text = failure and f"a stage of the pipeline raised {type(failure).__name__}: {failure}"
        try:
            peers.agree(Intent(_FINISH, EndOfScope(), failure=text), None)
        except (RankError, CommunicationError) as error:
            if failure is None or all(isinstance(x, CommunicationError) for x in (error, failure)):
                raise
        if failure is not None:
            self._failure = None
            raise failure


class _RankSteps(NamedTuple):
    """A rank's steps in each phase, and the keys that the call saves for backward."""

    forward: list[RankStep]
    backward: list[RankStep]
    saved: list[int]


class StagedStep:
    """A generated pipeline. The numbers are those that `codegen/tasks.py` gives.

    For each phase, `elsewhere` makes the empty tensors that stand for other ranks' results.
    """

    def __init__(
        self,
        axis: str,
        microbatches: int,
        tasks: Sequence[TaskCode],
        messages: Mapping[int, MessageCode],
        elsewhere: Sequence[TaskCode],
        orders: Sequence[Sequence[str]],
        incoming: Sequence[int],
        outputs: Sequence[Sequence[int]],
        gradients: Sequence[int],
        assumed: Assumed | None,
        repeated: Sequence[int],
    ) -> None:
        self.axis, self.table = axis, StepTable(tasks, messages, set(repeated), microbatches)
        self._elsewhere, self._orders, self._assumed = elsewhere, orders, assumed
        self._incoming, self._gradients = self.table.keys(incoming), self.table.keys(gradients)
        self._outputs = [*map(self.table.keys, outputs)]
        self._steps: dict[int, _RankSteps] = {}
        self._profiled: dict[int, Callable[..., Any]] = {}
        # By coordinate, since the ranks may be threads.
        self._last_gradient: dict[tuple[int, ...], Tensor] = {}
        # For a failed rank, it stands in for the gradient of a parameter.
        self.zero_gradient: Callable[..., Tensor] = lambda *names: torch.zeros(())

    def profiled(self, number: int) -> Callable[..., Any]:
        if number not in self._profiled:
            function = self.table.tasks[number].function
            self._profiled[number] = with_ranges(source_of(function), function)
        return self._profiled[number]

    def _steps_of(self, rt: Any) -> _RankSteps:
        rank: int = rt.collectives[self.axis].index
        if rank not in self._steps:
            table, (first, second) = self.table, self._orders[rank]
            sizes = [table.keys(code.reads) for code in self._elsewhere]
            backward, saved = table.phase(second, rank, [*self._outputs[1], *self._gradients, *sizes[1]])
            saved = sorted(set(saved).difference(self._incoming, self._outputs[1], self._gradients))
            forward, _ = table.phase(first, rank, [*self._outputs[0], *saved, *sizes[0]])
            self._steps[rank] = _RankSteps(forward, backward, saved)
        return self._steps[rank]

    def _results(self, phase: int, rt: Any, sizes: tuple[int, ...], values: dict[int, Any]) -> None:
        code = self._elsewhere[phase]
        made = code.function(rt, sizes, 0, [values[key] for key in self.table.keys(code.reads)])
        values.update({key: x for key, x in zip(self.table.keys(code.writes), made) if x is not ...})

    def _call(
        self, rt: Any, sizes: tuple[int, ...], args: Sequence[Tensor], assumed: Tensor | None
    ) -> dict[int, Any]:
        values: dict[int, Any] = dict(zip(self.table.keys(range(len(args))), args))
        if self._assumed is not None:
            values[self.table.keys([self._assumed.number])[0]] = assumed
        _PhaseRun(self, rt, sizes, values).run(self._steps_of(rt).forward)
        return values

    def forward(
        self, rt: Any, sizes: tuple[int, ...], args: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        assumed = self._assumed and self._last_gradient.get(rt.coordinate, torch.ones((), device=rt.device))
        values = self._call(rt, sizes, args, assumed)
        self._results(0, rt, sizes, values)
        saved = [values[key] for key in self._steps_of(rt).saved]
        # Only tensors can be saved, so the first has the sizes among them.
        numbers = torch.tensor(
            [-1 if isinstance(x, Tensor) else x for x in saved], dtype=torch.int64, device="cpu"
        )
        for_again = [] if assumed is None else [assumed, *args]
        return [values[key] for key in self._outputs[0]], [
            numbers,
            *(x for x in saved if isinstance(x, Tensor)),
            *for_again,
        ]

    def _was_wrong(
        self, rt: Any, assumed: Tensor, gradient: Tensor, rule: Assumed, computed: Iterable[Any]
    ) -> bool:
        is_right, ratio = gradient == assumed, gradient / assumed
        if rule.may_be_near and not is_right and _NEAR[0] < ratio < _NEAR[1]:
            # What has overflowed may not with a smaller gradient.
            suspects = [x for x in computed if isinstance(x, Tensor)] if ratio < 1 else []
            is_right = torch.stack([ratio > 0, *(x.isfinite().all() for x in suspects)]).all()
        is_wrong = is_right.logical_not().int()
        for axis in rule.axes:
            (is_wrong,) = rt.all_reduce(axis, [is_wrong], ["max"], 0).wait()
        return bool(is_wrong)

    def backward(
        self, rt: Any, sizes: tuple[int, ...], saved: list[Tensor], grads: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        steps, tensors = self._steps_of(rt), iter(saved[1:])
        values: dict[int, Any] = {
            key: next(tensors) if n < 0 else n for key, n in zip(steps.saved, saved[0].tolist())
        }
        for_again = [*tensors]
        saved.clear()
        if self._assumed is not None:
            (assumed, *args), gradient = for_again, grads[0].detach().reshape(()).to(torch.float64, copy=True)
            if self._was_wrong(rt, assumed, gradient, self._assumed, values.values()):
                values.clear()
                self._last_gradient[rt.coordinate] = gradient
                values = self._call(rt, sizes, args, gradient)
                values = {key: values[key] for key in steps.saved}
        values.update(zip(self._incoming, grads))
        _PhaseRun(self, rt, sizes, values).run(steps.backward)
        self._results(1, rt, sizes, values)
        return [values[key] for key in self._outputs[1]], [values[key] for key in self._gradients]
