"""One layer's calls, forward and backward, and how they are recorded again for a layer that equals it."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch

from ... import patches
from ... import torch_internals as internals
from ...dialects.attributes import Origin
from .. import schemas
from ..origins import is_library_frame
from ..output_graph import edges_behind
from ..python.state import PythonState
from ..trace import AtenCall, Traced
from ..tracer import Tracer, draw_stream
from .observation import Observation
from .situation import Call, Indescribable, Situation


class _Entry(torch.autograd.Function):
    """Gives a tensor a place in autograd's graph that nothing else leads to."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]


class _LayerNode(torch.autograd.Function):
    """Stands for all of a layer in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, instance: "Instance", held: list[torch.Tensor], *inputs: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.instance = instance
        return held[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, *ctx.instance.backward(*gradients)


def is_layer_node(node: object) -> bool:
    return type(getattr(node, "instance", None)) is Instance


def map_passed(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """An argument or a result, with each tensor that only tuples hold changed."""
    if type(value) is tuple:
        return tuple([map_passed(change, item) for item in value])
    return change(value) if type(value) is internals.FakeTensor else value


def fake_like(tracer: Tracer, model: Any, value: Traced) -> torch.Tensor:
    """A new tensor outside autograd's graph that holds `value`, and is laid out as `model`."""
    geometry = model.shape, model.stride(), 0
    fake = internals.new_fake(model.fake_mode, *geometry, value.dtype, value.device, None)
    tracer.add_memory(fake, value)
    return fake


def with_own_graph(tracer: Tracer, call: Call) -> tuple[Call, dict[int, torch.Tensor]]:
    """The call on tensors from which no gradient goes further, and those by the ids of the given ones."""
    entries: dict[int, torch.Tensor] = {}

    def entry(tensor: Any) -> Any:
        if tensor.requires_grad and id(tensor) not in entries:
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            fake = internals.new_fake(tensor.fake_mode, *geometry, tensor.dtype, tensor.device, tensor)
            tracer.add_memory(fake, tracer.read(tensor))
            with torch.enable_grad():
                anchor = internals.new_fake(tensor.fake_mode, (), (), 0, torch.float32, tensor.device, None)
                entries[id(tensor)] = _Entry.apply(anchor.requires_grad_(), [fake])  # pyright: ignore
        return entries.get(id(tensor), tensor)

    kwargs = {name: map_passed(entry, value) for name, value in call.kwargs.items()}
    return Call(call.module, map_passed(entry, call.args), kwargs), entries


class Template:
    """A call that has been traced on `tensors`, which stand for those of its `situation`.

    `give_up` starts the capture again without reuse, and `gate` prepares a graph for backward.
    """

    def __init__(
        self,
        state: PythonState,
        tracer: Tracer,
        call: Call,
        situation: Situation,
        tensors: list[torch.Tensor],
        calls: list[AtenCall],
        result: Any,
        give_up: Callable[[], NoReturn],
        gate: Callable[[list[torch.Tensor]], None],
    ) -> None:
        self.state, self.tracer, self.give_up, self._gate = state, tracer, give_up, gate
        self.call, self.situation, self.tensors, self.forward = call, situation, tensors, calls
        self.caller = state.locate()
        self.result = result
        made = [x for x in schemas.flattened(result) if isinstance(x, torch.Tensor)]
        self.made = {id(x): (x, tracer.read(x)) for x in made if not any(x is given for given in tensors)}
        self.output = next((x for x, _ in self.made.values() if x.requires_grad), None)
        # Which of `tensors` the output's gradient can reach.
        self.sources = [] if self.output is None else reached(self.output, tensors)
        self.backward: list[AtenCall] | None = None
        self.incoming: Traced | None = None
        self.gradients: list[tuple[torch.Tensor, Traced] | None] = []
        # If Python runs in backward, what it depends on.
        self.backward_facts: list[object] | None = None
        self._writes = writes_to(tracer, situation.tensors)
        self.shared = shared_memories(tracer, calls, situation.values)

    def described(self, call: Call) -> Situation:
        try:
            return Situation.given(self.state, self.tracer, call, self.situation.reads)
        except Indescribable:
            self.give_up()

    def is_as_in(self, before: Situation) -> bool:
        """Whether its own call has left all that it can reach as it was."""
        now = self.described(self.call)
        return now.facts == before.facts and now.has_objects_of(before)

    def trace_backward(self, like: torch.Tensor) -> None:
        """Trace backward apart from the capture's own, for a gradient that is laid out as `like`."""
        tracer, state, output = self.tracer, self.state, self.output
        assert output is not None
        sources, calls = [self.tensors[index] for index in self.sources], tracer.calls
        with state.working():
            if self._writes != writes_to(tracer, self.situation.tensors) or any(map(is_hooked, sources)):
                self.give_up()
            self._gate([output])
            self.incoming = tracer.read(like).again()
            incoming, before = fake_like(tracer, like, self.incoming), self.described(self.call)
            tracer.calls = []
            observation = Observation(state, tracer, self.situation.modules)
        watch, frames = sys.getprofile(), set()

        def note_program(frame: FrameType, event: Any, argument: Any) -> None:
            if event == "call" and not is_library_frame(frame):
                frames.add(frame.f_code)
            watch(frame, event, argument)  # pyright: ignore[reportOptionalCall]

        try:
            with observation.running(), patches.profile_hook(note_program):
                found = torch.autograd.grad(output, sources, incoming, allow_unused=True)
            with state.working():
                self.gradients = [None if x is None else (x, tracer.read(x)) for x in found]
                self._accept_backward(observation, before, bool(frames or observation.reads))
        finally:
            tracer.calls = calls

    def _accept_backward(self, observation: Observation, before: Situation, runs_python: bool) -> None:
        streams = {call.stream for call in self.forward}
        is_plain = observation.finish(streams) and all(
            call.stream in streams | {None} for call in observation.calls
        )
        if not is_plain or not has_read(self.situation, observation) or not self.is_as_in(before):
            self.give_up()
        given = [*self.situation.values, self.incoming, *(x for call in self.forward for x in call.results)]
        gradients = [gradient[1] for gradient in self.gradients if gradient]
        shared = shared_memories(self.tracer, observation.calls, given, gradients)
        if shared is None or self.shared is None:
            self.give_up()
        self.shared += shared
        self.backward, self.backward_facts = observation.calls, before.facts if runs_python else None

    @property
    def is_current(self) -> bool:
        """Whether the tensors that all its instances share still hold what its calls read."""
        return self.shared is not None and not any(memory.writes for memory in self.shared)


class Instance:
    """A call that does what its `template` did."""

    def __init__(self, template: Template, call: Call, situation: Situation) -> None:
        self._template, self._call, self._tensors = template, call, situation.tensors
        self._writes = writes_to(template.tracer, situation.tensors)
        # What stands here for each of the template's values, calls, random streams and origins.
        self._own: dict[Any, Any] = dict(zip(template.situation.values, situation.values))
        self._streams: dict[int | None, int | None] = {None: None}
        self._origins: dict[Origin, Origin] = {}
        paths = template.state.module_paths
        self._paths = {
            paths[id(a)]: paths[id(b)] for a, b in zip(template.situation.modules, situation.modules)
        }
        self._caller = template.state.locate()
        self._is_template = situation is template.situation

    def forward(self) -> Any:
        """Record the calls, unless they are the template's own, and give the result."""
        template, tracer = self._template, self._template.tracer
        streams = [call.stream for call in template.forward if call.stream is not None]
        if self._is_template:
            self._streams.update(zip(streams, streams))
        else:
            with internals.real_tensors():
                self._streams.update({stream: draw_stream() for stream in streams})
            self._record(template.forward)
        results = dict(zip(map(id, template.tensors), self._tensors))
        for key, (tensor, value) in template.made.items():
            results[key] = fake_like(tracer, tensor, self._own.get(value, value))
            if tensor is template.output:
                inputs = [self._tensors[index] for index in template.sources]
                results[key] = _LayerNode.apply(self, [results[key]], *inputs)  # pyright: ignore
                tracer.note_node_origin(self._origin(template.forward[0].origin))
        return map_passed(lambda tensor: results[id(tensor)], template.result)

    def backward(self, gradient: torch.Tensor | None) -> list[torch.Tensor | None]:
        template, tracer = self._template, self._template.tracer
        if gradient is None:
            return [None] * len(template.sources)
        # A backward inside forward may be differentiated in turn.
        if tracer.calls is not tracer.trace.backward or torch.is_grad_enabled():
            template.give_up()
        if template.backward is None:
            template.trace_backward(gradient)
        with template.state.working():
            if self._writes != writes_to(tracer, self._tensors) or not template.is_current:
                template.give_up()
            if (
                template.backward_facts is not None
                and template.described(self._call).facts != template.backward_facts
            ):
                template.give_up()
            self._own[template.incoming] = tracer.read(gradient)
            self._record(template.backward or [])
            own = self._own
            return [x and fake_like(tracer, x[0], own.get(x[1], x[1])) for x in template.gradients]

    def _origin(self, origin: Origin) -> Origin:
        if origin not in self._origins:
            # An op in a library's module is at the line that called the layer.
            line = self._caller if origin[:2] == self._template.caller[:2] else origin
            self._origins[origin] = Origin(
                line.file, line.line, self._paths.get(origin.module, origin.module)
            )
        return self._origins[origin]

    def _argument(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is Traced or kind is AtenCall:
            return self._own.get(argument, argument)
        return [*map(self._argument, argument)] if kind is list else argument

    def _record(self, calls: Sequence[AtenCall]) -> None:
        own, recorded = self._own, self._template.tracer.calls
        for call in calls:
            arguments = [*map(self._argument, call.arguments)]
            results = [x and Traced(x.shape, x.strides, x.dtype, x.device) for x in call.results]
            mutates = [*map(self._argument, call.mutates)]
            origin, stream = self._origin(call.origin), self._streams[call.stream]
            own[call] = copy = AtenCall(call.op, arguments, results, origin, mutates, stream)
            own.update(zip(call.results, results))
            recorded.append(copy)


def writes_to(tracer: Tracer, tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tracer.alias(tensor).memory.writes for tensor in tensors]


def is_hooked(tensor: torch.Tensor) -> bool:
    return tensor.retains_grad or bool(internals.tensor_hooks(tensor))


def has_read(situation: Situation, observation: Observation) -> bool:
    """Whether the situation covers every attribute that was read."""
    names = dict(zip(map(id, situation.modules), situation.names))
    return all(read.keys() <= set(names.get(key, ())) for key, read in observation.reads.items())


def shared_memories(
    tracer: Tracer, calls: Sequence[AtenCall], given: Sequence[Any], results: Sequence[Traced] = ()
) -> list[Any] | None:
    """The inputs that the calls read besides `given`, or None if they read what may need a gradient."""
    known = {*given, *(result for call in calls for result in call.results)}
    others = {x for call in calls for x in call.operands() if x not in known} | (set(results) - known)
    memories = [m for value, m in zip(tracer.trace.inputs, tracer.input_memories) if value in others]
    is_plain = len(memories) == len(others) and not any(m.root.requires_grad or m.writes for m in memories)
    return memories if is_plain else None


def reached(output: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[int]:
    """The indices of the tensors to which backward goes from `output`."""
    nodes = {node for node, _ in edges_behind([output])}
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [
        i for i, x in enumerate(tensors) if (x.requires_grad and (x.grad_fn or 0) in nodes) or id(x) in leaves
    ]
