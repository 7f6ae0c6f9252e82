"""Decides for each call of a module whether to trace it, or to record an equal one's calls again.

The first of a kind is traced as ever, and shows what such a call reads. If it did nothing but compute, the
next one in an equal situation is traced as a template, and later ones run no Python. A template is checked
as strictly again. If that fails, or backward does more than compute, the capture starts again without reuse.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from ... import patches
from ... import torch_internals as internals
from ..errors import NeedsSymbols, refusal
from ..origins import is_library
from ..output_graph import saves_tensors
from ..python.settings import AmbientSettings
from ..python.state import PythonState
from ..trace import CAPTURE_SEED, AtenCall, aten
from ..tracer import Tracer
from .observation import Observation
from .situation import Call, Indescribable, Reads, Situation
from .template import (
    Instance,
    Template,
    has_read,
    is_hooked,
    shared_memories,
    with_own_graph,
    writes_to,
)

# Describing a call costs as much as tracing a few ops.
_MIN_CALLS = 12
# How many of a class's calls are watched in vain before the rest are just traced.
_MAX_TRIES = 4
_NO_READS = Reads((), ())
_RESULTS = (internals.FakeTensor, type(None), bool, int, float, torch.SymInt)


@dataclass
class _LayerKind:
    """What a call has read and found, and once there is one, the template for calls that find the same."""

    first: Call
    reads: Reads
    facts: list[object]
    settings: AmbientSettings
    template: Template | None = None


class LayerReuse:
    """The kinds of layers that one capture has met. `gate` prepares a graph for backward."""

    def __init__(
        self, state: PythonState, tracer: Tracer, gate: Callable[[list[torch.Tensor]], None]
    ) -> None:
        self._state, self._tracer, self._gate = state, tracer, gate
        history = state.symbols.history
        self.is_allowed = history.reuses_layers and not history.has_late_symbols
        self.is_used = False
        # By class, how many of its modules are still to be called, and how many calls were watched in vain.
        self._left: Counter[type] = Counter()
        self._tries: Counter[type] = Counter()
        self._kinds: dict[type, list[_LayerKind]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self.is_allowed or self._tracer.calls is not self._tracer.trace.forward:
            yield
            return
        self._left = Counter(type(self._state.known[key][0]) for key in self._state.modules)
        with patches.intercepted_calls(self._on_call):
            yield

    def give_up(self) -> NoReturn:
        self._state.symbols.history.reuses_layers = False
        raise refusal("a layer cannot stand for another.", self._state.locate(), "", NeedsSymbols)

    def _on_call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        cls, state = type(module), self._state
        if not state.is_watching or state.reads is not None:
            return run(module, *args, **kwargs)
        self._left[cls] -= 1
        # It takes one call to learn from, one for the template, and one to gain anything.
        may_learn = self._left[cls] >= 2 and self._tries[cls] < _MAX_TRIES
        if not may_learn and not self._kinds[cls]:
            return run(module, *args, **kwargs)
        call = Call(module, args, kwargs)
        with self._working():
            is_ordinary = id(module) in state.modules and self._is_ordinary()
            kind, situation = self._match(call) if is_ordinary else (None, None)
            if kind and situation and kind.template:
                return Instance(kind.template, call, situation).forward()
        if kind and situation and self._left[cls] > 0:
            return self._make_template(run, call, kind, situation)
        if is_ordinary and may_learn and not kind:
            return self._learn(run, call)
        return run(module, *args, **kwargs)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._state.working(), internals.without_function_modes():
            yield

    def _is_ordinary(self) -> bool:
        """Whether nothing but the tracer sees the ops, and only the description's contents can steer them."""
        if internals.has_saved_tensor_hooks() or internals.is_transformed() or internals.is_in_backward():
            return False
        modes = internals.function_modes()
        if not all(is_library(cls.__module__) for cls, _ in modes) or any(internals.global_module_hooks()):
            return False
        is_seeded = torch.initial_seed() != CAPTURE_SEED
        return not is_seeded and not self._state.looks_behind and internals.is_only_mode(self._tracer)

    def _match(self, call: Call) -> tuple[_LayerKind | None, Situation | None]:
        situation, cls = None, type(call.module)
        for kind in self._kinds[cls]:
            if not kind.settings.still_hold() or (kind.template and not kind.template.is_current):
                continue
            if situation is None or not _are_same(situation.reads, kind.reads):
                situation = self._situation(call, kind.reads)
            if situation is None:
                continue
            if kind.template is None and situation.facts != kind.facts:
                # What the two share shows only now, so the first's description may be out of date.
                kind.facts = first.facts if (first := self._situation(kind.first, kind.reads)) else kind.facts
            if situation.facts == kind.facts:
                return kind, situation
        if self._tries[cls] >= _MAX_TRIES:
            self._kinds[cls] = [kind for kind in self._kinds[cls] if kind.template]
        return None, None

    def _learn(self, run: Callable[..., Any], call: Call) -> Any:
        """Trace a call as ever, and note what it reads if it only computes."""
        state, tracer, cls = self._state, self._tracer, type(call.module)
        self._tries[cls] += 1
        with self._working():
            before = self._situation(call)
            observation = before and Observation(state, tracer)
            marks = before and self._marks(before.tensors)
        if not before or not observation:
            return run(call.module, *call.args, **call.kwargs)
        with observation.running():
            result = run(call.module, *call.args, **call.kwargs)
        with self._working():
            is_plain = observation.finish() and marks == self._marks(before.tensors)
            if len(observation.calls) < _MIN_CALLS:
                self._tries[cls] += _MAX_TRIES // 2
            elif is_plain and (after := self._situation(call)) and after.facts == before.facts:
                self._note_kind(call, observation, result)
        return result

    def _situation(self, call: Call, reads: Reads = _NO_READS) -> Situation | None:
        try:
            return Situation.given(self._state, self._tracer, call, reads)
        except Indescribable:
            return None

    def _marks(self, tensors: list[torch.Tensor]) -> object:
        """What shows that a call has written to tensors, or hooked them."""
        hooks = [(x.retains_grad, len(internals.tensor_hooks(x))) for x in tensors]
        return writes_to(self._tracer, tensors), hooks

    def _note_kind(self, call: Call, observation: Observation, result: Any) -> None:
        state, reads = self._state, observation.reads
        others: list[Any] = [state.known[key][0] for key in reads]
        try:
            situation = Situation(state, self._tracer, call, lambda _, x: reads.get(id(x), ()), others)
        except Indescribable:
            return
        if self._can_repeat(situation, situation.tensors, observation.calls, result):
            self._kinds[type(call.module)].append(
                _LayerKind(call, situation.reads, situation.facts, state.settings())
            )

    def _make_template(
        self, run: Callable[..., Any], call: Call, kind: _LayerKind, situation: Situation
    ) -> Any:
        state, tracer = self._state, self._tracer
        self.is_used = True
        with self._working():
            own, entries = with_own_graph(tracer, call)
            tensors = [entries.get(id(tensor), tensor) for tensor in situation.tensors]
            observation, marks = Observation(state, tracer, situation.modules), self._marks(tensors)
        with observation.running():
            result = run(own.module, *own.args, **own.kwargs)
        with self._working():
            is_plain = (
                observation.finish() and marks == self._marks(tensors) and has_read(situation, observation)
            )
            if not is_plain or not self._can_repeat(situation, tensors, observation.calls, result):
                self.give_up()
            template = Template(
                state, tracer, call, situation, tensors, observation.calls, result, self.give_up, self._gate
            )
            if not template.is_as_in(situation) or state.looks_behind:
                self.give_up()
            kind.template, kind.settings = template, state.settings()
            self._tries[type(call.module)] -= 1
            return Instance(template, call, situation).forward()

    def _can_repeat(
        self, situation: Situation, tensors: list[torch.Tensor], calls: list[AtenCall], result: Any
    ) -> bool:
        """Whether new tensors behind one autograd node can stand for what the call has returned."""
        tracer, leaves = self._tracer, _leaves(result)
        if any(type(leaf) not in _RESULTS for leaf in leaves) or any(map(_is_bound_to_place, calls)):
            return False
        found = {id(x): x for x in leaves if type(x) is internals.FakeTensor}
        made = [x for key, x in found.items() if key not in map(id, tensors)]
        if not all(map(tracer.knows, made)) or sum(x.requires_grad for x in made) > 1:
            return False
        # The gradient of an output that feeds another would have two parts, of which a hook sees one.
        memories = [tracer.alias(x).memory for x in (*made, *tensors)]
        values, computed = [*map(tracer.read, made)], {x for call in calls for x in call.results}
        if any(memories.count(memory) > 1 or memory.input is not None for memory in memories[: len(made)]):
            return False
        if not computed.issuperset(values) or not all(map(self._is_new_memory, made)):
            return False
        if internals.function_modes() and _has_scalars(calls, situation):
            return False
        return shared_memories(tracer, calls, situation.values) is not None

    def _is_new_memory(self, tensor: torch.Tensor) -> bool:
        """Whether a result is all of its memory, and carries nothing that a new tensor would lack."""
        root, hint = self._tracer.alias(tensor).memory.root, self._state.symbols.hint
        counts = [math.prod(map(hint, x.shape)) for x in (tensor, root)]
        is_whole = counts[0] == counts[1] and hint(tensor.storage_offset()) == 0
        is_bare = internals.is_plain_fake(tensor) and id(tensor) not in self._state.tensor_attributes
        if tensor.requires_grad and (is_hooked(tensor) or tensor.is_leaf or not saves_tensors(tensor)):
            return False
        return is_whole and is_bare


def _are_same(left: Reads, right: Reads) -> bool:
    return left.names == right.names and [*map(id, left.others)] == [*map(id, right.others)]


def _leaves(result: Any) -> list[Any]:
    return [leaf for item in result for leaf in _leaves(item)] if type(result) is tuple else [result]


def _is_bound_to_place(call: AtenCall) -> bool:
    """Whether it depends on the memory around its operand, or is no ATen call that could be made again."""
    return call.op is aten.as_strided.default or call.is_seeded or bool(call.binds) or not call.results


def _has_scalars(calls: list[AtenCall], situation: Situation) -> bool:
    """Whether there are scalars that a function mode may be following, as the terms of a loss."""
    values = [*situation.values, *(x for call in calls if call.operands() for x in call.results if x)]
    return any(not value.shape and value.dtype.is_floating_point for value in values)
