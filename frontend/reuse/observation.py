"""Watches a stretch of tracing, to tell whether its ATen calls are all that it does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ... import torch_internals as internals
from ..errors import refusal_count
from ..python.state import PythonState
from ..trace import AtenCall
from ..tracer import Tracer, draw_stream


def _are_same(left: Sequence[object], right: Sequence[object]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right))


class Observation:
    """What happens from its making until `finish`: `reads` has the attributes read, by each module's id.

    Of the modules, only `modules` are searched for attributes that were set or deleted unobserved.
    """

    def __init__(self, state: PythonState, tracer: Tracer, modules: Sequence[nn.Module] = ()) -> None:
        self._state, self._tracer, self._modules = state, tracer, modules
        self.reads: dict[int, dict[str, None]] = {}
        self.calls: list[AtenCall] = []
        self._start, self._counts, self._changes = len(tracer.calls), self._counted(), self._contents()
        self._settings = state.settings()
        with internals.real_tensors():
            self._generator = torch.get_rng_state()

    def _contents(self) -> list[object]:
        changes = [(target, *change) for target, change in self._state.shared_changes()]
        attributes = [item for module in self._modules for item in vars(module).items()]
        return [part for parts in (*changes, *attributes) for part in parts]

    def _counted(self) -> tuple[int, ...]:
        state, tracer = self._state, self._tracer
        writes = sum(memory.writes for memory in tracer.input_memories)
        return writes, tracer.irregularities, state.irregularities, len(state.deferred_calls), refusal_count()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._state.reads = self.reads
        try:
            yield
        finally:
            self._state.reads = None

    def finish(self, repeated_streams: Any = ()) -> bool:
        """Whether only `calls` happened, with the generator's next streams or `repeated_streams`."""
        self.calls = self._tracer.calls[self._start :]
        with internals.real_tensors():
            generator = torch.Generator().set_state(self._generator)
            streams = [call.stream for call in self.calls if call.stream not in (None, *repeated_streams)]
            is_drawn = streams == [draw_stream(generator) for _ in streams]
            if not is_drawn or not torch.equal(generator.get_state(), torch.get_rng_state()):
                return False
        is_unchanged = _are_same(self._changes, self._contents()) and self._settings.still_hold()
        return is_unchanged and self._counts == self._counted()
