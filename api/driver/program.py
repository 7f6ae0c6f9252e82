"""A capture that can be called: it runs the generated code and replays the effects."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...codegen.program import HostProgram
from ...errors import BackwardError, UnsupportedError
from ...frontend.capture import Capture
from ...frontend.python.guards import Match
from ...runtime.step.autograd import Executable, Sizes, apply_step
from ...runtime.step.loading import load_source
from ...runtime.step.meetings import PhaseMeeting
from ...runtime.step.observers import Gradients, watch_gradient_requests
from ...runtime.step.phase import Phase
from ...runtime.tensors.aliases import ParameterAlias, refresh
from ...runtime.tensors.dtensors import address_span, layout_of, own_part
from ...runtime.tensors.forms import contents_of
from ...runtime.tensors.held import HeldDTensor
from ...runtime.tensors.parameters import ParameterTracker
from ...runtime.tensors.subclasses import in_layout, like, rule_of, wrapper
from ...runtime.tensors.whole import is_derived
from ...sharding.ownership import with_sizes
from ...sharding.sizes import Expr
from ...sharding.tensor_type import TensorType
from ..ranks.agreement import PHASES, traffic_of
from ..ranks.facts import Facts
from ..ranks.learning import ProgramTimer
from .cached_compilation import CachedCompilation
from .compilation import assumed_slots, compiling
from .derivatives import Derivatives, ProgramCall
from .kept_arguments import are_flat, kept
from .overwritten import Overwritten, argument_places
from .owner import Owner

logger = logging.getLogger("shardwright")

Convert = Callable[[Tensor, Sizes], Tensor]


class Program:
    """One compiled call. `last_gradient_slots` says which of some outputs got gradients last time."""

    def __init__(
        self, capture: Capture, owner: Owner, last_gradient_slots: dict[object, tuple[int, ...]]
    ) -> None:
        self.capture, self.owner, self.guard = capture, owner, capture.guard
        self._last_gradient_slots, self._outputs = last_gradient_slots, tuple(capture.outputs)
        # By the outputs that get gradients, and by whether experts are gathered.
        self._executables: dict[tuple[tuple[int, ...], bool], Executable] = {}
        self._learner = owner.learner
        self._schedule = owner.schedule
        self._wrappers: dict[object, Callable[[Sizes], Callable[[Tensor], Tensor]]] = {}
        self._assumed = assumed_slots(capture)
        self._inputs: list[int] = []
        self._derived: list[int] = []
        self._aliases: list[int] = []
        self._takes_seed = False
        self._local_axes = owner.settings.info.local_axes
        self._writes = [
            (slot, out.input) for slot, out in enumerate(capture.outputs) if out.input is not None
        ]
        self._is_differentiable = any(output.differentiable for output in capture.outputs)
        # Its place among the programs that its module has compiled.
        self.number = 0
        # For comparing with other ranks: how the call that compiled it differs from the one before,
        # and its ops with their origins.
        self.change = "it is the first"
        self.graph: Facts = {}
        self.origins: Facts = {}
        self._has_flat_arguments: bool | None = None
        self._argument_places: set[int] | None = None
        # The inputs that the step gets copies of, since backward must read them as they were.
        self._copied = {index for _, index in self._writes} if self._is_differentiable else set()
        if self._is_differentiable:
            watch_gradient_requests()
        self._current()
        self.derivatives = Derivatives(capture, owner, self._inputs, partial(Program, owner=owner))
        self._layouts = self._parameter_layouts()
        self.changes_seen = ParameterTracker.version

    def _parameter_layouts(self) -> list[object]:
        examples = (self.capture.inputs[index] for index in self._inputs)
        return [(layout_of(item.example), item.example.shape) for item in examples if item.role == "param"]

    def still_fits_parameters(self) -> bool:
        self.changes_seen = ParameterTracker.version
        return self._parameter_layouts() == self._layouts

    def _current(self) -> Executable:
        last, is_hooked = self._last_gradient_slots, internals.has_saved_tensor_hooks()
        # When `checkpoint` repeats a call it must save the same tensors, whatever has happened since.
        self._learner.must_stay |= is_hooked
        follows_last = last and not is_hooked
        return self.executable(last.get(self._outputs, self._assumed) if follows_last else self._assumed)

    def executable(self, slots: tuple[int, ...], is_apart: bool = False) -> Executable:
        if self._schedule is not self._learner.schedule:
            self._schedule, self._executables = self._learner.schedule, {}
        return self._executables.get((slots, is_apart)) or self._compile(slots, is_apart)

    def _variant(self, slots: tuple[int, ...]) -> Executable:
        step = self.executable(slots)
        self._last_gradient_slots[self._outputs] = slots
        return step

    def _compile(self, slots: tuple[int, ...], is_apart: bool) -> Executable:
        if not set(slots) <= self.capture.trace.incoming.keys():
            error = self.capture.backward_error
            raise BackwardError(f"backward could not be compiled: {error}") from error
        if is_apart:
            logger.warning(
                "The ranks are on different paths, so this step gathers the experts, as FSDP would."
            )
        with compiling():
            compilation = self.owner.plan(self.capture, slots, is_apart)
            host = compilation.lower()
        if not (is_apart or self._executables or self.capture.target.path):
            self.owner.warn_unless_tokens_travel(host)
        namespace, rt = load_source(host.source), self.owner.communicator(compilation.device)
        self._inputs = [index for index in compilation.inputs if index is not None]
        self._takes_seed = None in compilation.inputs
        trace, examples = self.capture.trace, compilation.examples
        self._derived = [index for index, example in enumerate(examples) if is_derived(example)]
        self._aliases = [
            index for index, example in enumerate(examples) if isinstance(example, ParameterAlias)
        ]
        examples = [x.new_empty(0) if x is not None and is_derived(x) else x for x in examples]
        wrap_output, unwrap_incoming, wrap_gradient = {}, {}, {}
        for slot in host.forward_slots:
            tensor = compilation.output_types[slot].without(self._local_axes)
            mesh = self.owner.output_mesh if slot in compilation.free else None
            if mesh is not None and (tensor.layout or self.capture.outputs[slot].use == "returned"):
                usual = HeldDTensor if self.capture.outputs[slot].use == "held" else DTensor
                wrap_output[slot] = self._wrapping(tensor, mesh, host.symbols, usual)
                unwrap_incoming[slot] = partial(self._unwrap, tensor, mesh, host.symbols)
            elif (device := trace.outputs[slot].device) != rt.device:
                wrap_output[slot], unwrap_incoming[slot] = _moving(device), _moving(rt.device)
        for index in host.gradients:
            if isinstance(example := examples[index], DTensor):
                tensor = compilation.argument_types[index].without(
                    set(self._local_axes) - set(dict(layout_of(example) or ()))
                )
                wrap = self._wrapping(tensor, example.device_mesh, host.symbols, rule_of(example))
                contents = contents_of(example) if rule_of(example) else None
                wrap_gradient[index] = partial(_with_origin, wrap, contents.origin) if contents else wrap
            elif example is not None and example.device != rt.device:
                wrap_gradient[index] = _moving(example.device)
        timer = ProgramTimer(self._learner, partial(self.owner.best_schedule, self.capture, slots))
        phases = {
            name: self._phase(compilation, host, namespace[name], timer)
            for name in PHASES
            if name in namespace
        }
        if not self._executables:
            self.graph, self.origins = compilation.graph, compilation.origins
        self._copied |= trace.cloned_inputs() & {compilation.inputs[index] for index in host.saved_arguments}
        behind = trace.inputs_behind([trace.outputs[slot] for slot in slots])
        needed = {i for i, index in enumerate(compilation.inputs) if index in behind} | {
            *host.saved_arguments
        }
        feeding, conflicts = self.capture.output_graph
        self._executables[slots, is_apart] = Executable(
            forward=phases["forward"],
            backward=phases.get("backward"),
            rt=rt,
            names=[argument.name for argument in compilation.func.info.arguments],
            slots=slots,
            variant=self._variant,
            apart=partial(self.executable, slots, True),
            distributed=[index for index, example in enumerate(examples) if isinstance(example, DTensor)],
            elsewhere=[
                i for i, example in enumerate(examples) if example is not None and example.device != rt.device
            ],
            wrap_output=wrap_output,
            unwrap_incoming=unwrap_incoming,
            wrap_gradient=wrap_gradient,
            constant_slots=[
                slot for slot in host.forward_slots if not self.capture.outputs[slot].differentiable
            ],
            backward_slots=host.backward_slots,
            gradients=host.gradients,
            overwritten=host.overwritten,
            saved_arguments=host.saved_arguments,
            saved_slots=host.saved_slots,
            needed_arguments=sorted(needed),
            feeding=feeding,
            conflicts=conflicts,
            is_last=conflicts.keys() <= set().union(*(conflicts[slot] for slot in slots)),
        )
        return self._executables[slots, is_apart]

    def _phase(
        self,
        compilation: CachedCompilation,
        host: HostProgram,
        function: Callable[..., Any],
        timer: ProgramTimer,
    ) -> Phase:
        owner, target, name = self.owner, self.capture.target, function.__name__
        if owner.device_mesh is None or owner.model.rt.everyone is None:
            return Phase(host.source, function)
        own = [*target.module.parameters()] if target.module is not None else []
        may_send = (
            any(p.requires_grad for p in own) if name == "backward" else bool(own) and owner.rests_split
        )
        traffic = traffic_of(host, name, owner.model.rt, compilation.graph, may_send)
        arguments, is_variant = compilation.func.info.arguments, bool(self._executables)
        parameters = {a.name: x for a, x in zip(arguments, compilation.examples) if a.role == "param"}

        def change() -> str:
            if is_variant:
                return "other outputs got gradients than before"
            return self.change if self.number > 1 else ""

        inputs = {
            index: a.name for index, a in enumerate(arguments) if a.role == "input" and name == "forward"
        }
        meeting = PhaseMeeting(owner.model, target.path, traffic, parameters, change, timer)
        if host.pipeline_axis is not None:
            function.__globals__["pipeline"].zero_gradient = meeting.zero_gradient
        return Phase(host.source, function, meeting, inputs)

    def _concrete(self, tensor: TensorType, symbols: tuple[str, ...], sizes: Sizes) -> TensorType:
        rt = self.owner.communicator()
        values = dict(zip(symbols, sizes)) | rt.mesh.rank_values(rt.coordinate)
        return with_sizes(tensor, values).canonical(rt.mesh)

    def _wrapping(
        self, tensor: TensorType, mesh: DeviceMesh, symbols: tuple[str, ...], usual: Any
    ) -> Convert:
        if not any(isinstance(size, Expr) for size in tensor.shape):
            wrap = wrapper(tensor, mesh, usual)
            return lambda local, sizes: wrap(local)
        # A cache's tensors have one type between them, and it has new sizes on every call.
        for_sizes = self._wrappers.setdefault(
            (tensor, mesh, symbols, usual),
            lru_cache(1)(lambda sizes: wrapper(self._concrete(tensor, symbols, sizes), mesh, usual)),
        )
        return lambda local, sizes: for_sizes(sizes)(local)

    def _unwrap(
        self, tensor: TensorType, mesh: DeviceMesh, symbols: tuple[str, ...], grad: Tensor, sizes: Sizes
    ) -> Tensor:
        return internals.local_of(in_layout(grad, self._concrete(tensor, symbols, sizes).layout, mesh))

    def __call__(
        self, match: Match, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: ProgramCall | None = None
    ) -> Any:
        """Run it. A derivative names the call that it has `repeated`."""
        tensors, sizes, objects = match
        seed, overwritten = (None, None) if repeated is None else (repeated.seed, repeated.overwritten)
        step, given = self._current(), tensors
        if self._writes:
            self._require_apart(tensors)
        if self._copied:
            given = [x.clone() if index in self._copied else x for index, x in enumerate(tensors)]
        arguments = self._arguments(given)
        if self._takes_seed:
            arguments.append(seed := step.rt.seed(self._local_axes) if seed is None else seed)
        if self._is_differentiable:
            if self._has_flat_arguments is None:
                self._has_flat_arguments = not self._writes and are_flat(args, kwargs)
            passed = args, kwargs
            if not self._has_flat_arguments:
                passed = kept(passed, {id(tensors[index]): given[index] for _, index in self._writes})
            after = partial(self._after_backward, match) if self.capture.backward_effects else None
            overwritten = Overwritten() if objects and repeated is None else overwritten
            call = ProgramCall(self.derivatives, given, sizes, seed, passed, overwritten, after)
            outputs = apply_step(step, sizes, call, *arguments)
        else:
            with torch.no_grad():
                outputs = step.run(arguments, sizes)[1]
        if self._writes:
            self._write_back(dict(enumerate(outputs)), tensors)
        if overwritten is None or repeated is not None:
            return self.capture.effects(outputs, sizes, objects)
        if self._argument_places is None:
            self._argument_places = argument_places(objects, (args, kwargs))
        with overwritten.recording(objects, self._argument_places, tensors):
            return self.capture.effects(outputs, sizes, objects)

    def _arguments(self, given: list[Tensor]) -> list[Tensor]:
        arguments = [*map(given.__getitem__, self._inputs)]
        for index in self._derived:
            arguments[index] = cast(DTensor, arguments[index]).full_tensor()
        for index in self._aliases:
            refresh(arguments[index])
        return arguments

    def backward_outputs(
        self,
        slots: tuple[int, ...],
        given: list[Tensor],
        sizes: Sizes,
        seed: Tensor | None,
        incoming: Gradients,
    ) -> dict[int, Tensor]:
        """The outputs that backward makes, from a run outside autograd and with no effects."""
        step = self.executable(slots)
        seeds = [seed] if self._takes_seed and seed is not None else []
        arguments = [*self._arguments(given), *seeds]
        step, _, saved = step.run(arguments, sizes)
        outputs, _ = step.run_backward(
            sizes, saved, step.unwrapped(slots, incoming, sizes), lambda: arguments, None
        )
        return dict(zip(step.backward_slots, outputs))

    def _after_backward(self, match: Match, outputs: dict[int, Tensor]) -> None:
        tensors, sizes, objects = match
        self._write_back(outputs, tensors)
        if self.capture.backward_effects is not None:
            self.capture.backward_effects(
                [*map(outputs.get, range(len(self.capture.outputs)))], sizes, objects
            )

    def _write_back(self, outputs: dict[int, Tensor], tensors: list[Tensor]) -> None:
        for slot, index in self._writes:
            if slot in outputs:
                target, value = tensors[index], outputs[slot]
                if isinstance(target, DTensor) and value.requires_grad:
                    name = self.capture.inputs[index].name
                    raise UnsupportedError(
                        f"forward writes to the DTensor {name!r} under autograd.\n  Write to a clone."
                    )
                with torch.set_grad_enabled(value.requires_grad):
                    target.copy_(like(value, target) if isinstance(target, DTensor) else value)

    def _require_apart(self, tensors: list[Tensor]) -> None:
        """Refuse inputs that share memory if one is written, since the graph takes them to be separate."""
        written = {index for _, index in self._writes}
        spans = sorted(
            (*address_span(own_part(tensors[index])), index) for index in {*self._inputs, *written}
        )
        reach: dict[bool, tuple[int, int]] = {True: (0, 0), False: (0, 0)}
        for start, stop, index in spans:
            for is_written, (end, other) in reach.items():
                if start < min(end, stop) and (is_written or index in written):
                    names = [self.capture.inputs[i].name for i in (other, index)]
                    raise UnsupportedError(
                        f"{names[0]!r} and {names[1]!r} share memory, and forward writes to one of them.\n"
                        "  Pass a clone of one, or pass one and take the view inside forward."
                    )
            reach[index in written] = max(reach[index in written], (stop, index))


def _with_origin(wrap: Convert, origin: str, local: Tensor, sizes: Sizes) -> Tensor:
    gradient: Any = wrap(local, sizes)
    gradient.contents.origin = origin
    return gradient


def _moving(device: torch.device) -> Convert:
    return lambda tensor, sizes: tensor.to(device)
