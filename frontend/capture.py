"""Runs a program once on fake tensors, and leaves it as it was."""

import contextlib
import contextvars
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from .. import torch_internals as internals
from ..dialects.attributes import Origin
from ..errors import ShardwrightError
from .errors import NeedsSymbols, UntraceableError, recording_refusals, refusal, value_dependence
from .origins import current_origin, is_library, origin_of_error
from .output_graph import OutputGraph, output_graph
from .python.effects import Effects, EffectWriter, LateValues, OutputSlot
from .python.guards import Guard
from .python.places import Place
from .python.snapshots import Entries
from .python.state import PythonState
from .python.watch import watching
from .reuse.layers import LayerReuse
from .reuse.template import is_layer_node
from .symbolic import History, Symbols
from .trace import CAPTURE_SEED, Trace, Traced
from .tracer import TracedMemory, Tracer
from .values.reads import ValueReader
from .values.sources import Known
from .values.special_methods import SpecialMethods

_Result = TypeVar("_Result")


class CapturedInput(NamedTuple):
    """A tensor that the program reads. A "constant" is held by the program itself."""

    name: str
    role: str
    example: torch.Tensor


class CapturedOutput(NamedTuple):
    """What becomes of one of the graph's outputs: see `OutputSlot`."""

    use: str
    input: int | None
    differentiable: bool


@dataclass
class Capture:
    """A traced call, with the guard under which it holds and the effects that it has on Python's state."""

    trace: Trace
    symbols: Symbols
    inputs: list[CapturedInput]
    outputs: list[CapturedOutput]
    guard: Guard
    effects: Effects
    backward_effects: Effects | None
    # Why outputs other than the scalar ones cannot be given gradients, if they cannot.
    backward_error: Exception | None
    output_graph: OutputGraph
    target: "CaptureTarget"


@dataclass(frozen=True)
class CaptureTarget:
    """What to capture: `function` is a plain one or `module`'s forward, and `path` names the module.

    `layout_of` says how a tensor is distributed, or gives None for a plain one. With a
    `compute_dtype`, the program sees floating-point parameters and arguments in that type. With a
    `device`, it sees the module's tensors there, as it will once they are filled or distributed.
    The check named `failing_check` is taken to fail, so that the program raises its own error.
    """

    function: Callable[..., Any]
    module: nn.Module | None
    path: str
    outputs: str
    layout_of: Callable[[torch.Tensor], Hashable]
    compute_dtype: torch.dtype | None = None
    device: torch.device | None = None
    failing_check: str = ""


class Capturer:
    """Makes one `Capture`."""

    def __init__(self, target: CaptureTarget, symbols: Symbols) -> None:
        self.target, self.symbols = target, symbols
        self.state = PythonState(symbols, self._fake_of, self._locate)
        self.tracer = Tracer(self._locate, self._lift)
        self.tracer.on_aligned_sizes = symbols.assume_equal
        self.mode = internals.fake_mode(symbols.env)
        self.values = ValueReader(self.tracer, symbols, self, self._locate, target.failing_check)
        self.special_methods = SpecialMethods(self.values, self.tracer, symbols, self)
        self.reuse = LayerReuse(self.state, self.tracer, self._gate_custom_functions)
        self.inputs: list[CapturedInput] = []
        self._input_names: set[str] = set()
        self._leaves: list[torch.Tensor] = []
        self._slots: list[OutputSlot] = []
        self._wrote = False
        self._refusals: list[UntraceableError] = []
        self._frame: FrameType | None = None
        code = getattr(target.function, "__code__", None)
        self._entry = Origin(code.co_filename, code.co_firstlineno, target.path) if code else Origin()
        self._caller = current_origin({})

    def _locate(self) -> Origin:
        origin = current_origin(self.state.module_paths, self._frame)
        origin = origin if origin.file else self._caller._replace(module=origin.module)
        return origin if origin.module else origin._replace(module=self.target.path)

    def _fake_of(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        layout = self.target.layout_of(tensor)
        self._require_supported(tensor, place.path, layout)
        is_parameter = isinstance(tensor, nn.Parameter)
        geometry = list(tensor.shape), list(tensor.stride())
        if not is_parameter:
            geometry = self.symbols.geometry(
                tensor, place.path, place.source, place.is_argument, place.is_held
            )
        guards = self.state.guards
        if is_parameter and layout is not None:
            guards.require_distributed_parameter(place.source, tensor)
        else:
            guards.require_tensor(place.source, tensor, geometry, self.symbols)
        if layout is not None and not is_parameter:
            guards.require(
                f"{guards.constant(self.target.layout_of)}({place.source}) == {guards.constant(layout)}"
            )
        role = "param" if is_parameter else "input" if place.is_argument else "buffer"
        is_cast = tensor.is_floating_point() and role != "buffer" and not place.is_held
        dtype = self.target.compute_dtype if is_cast else None
        return self._add_input(CapturedInput(place.path, role, tensor), place.source, *geometry, dtype)

    def _require_supported(self, tensor: torch.Tensor, path: str, layout: object) -> None:
        if nn.parameter.is_lazy(tensor):
            raise refusal(
                f"{path!r} has no shape yet.", self._entry, "Call the module once before compiling it."
            )
        has_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # pyright: ignore
        handler = getattr(type(tensor).__torch_function__, "__module__", "torch")
        has_dispatch |= not is_library(handler)
        if layout is None and (has_dispatch or tensor.layout != torch.strided or tensor.is_nested):
            kind = f"{type(tensor).__name__} with layout {tensor.layout}"
            cause = f"{path!r} is a {kind}, which cannot be compiled."
            raise refusal(cause, self._entry, "Pass a dense torch.Tensor or a DTensor.")

    def _add_input(
        self,
        item: CapturedInput,
        source: str,
        shape: list[Any],
        strides: list[Any],
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        real, dtype = item.example, dtype or item.example.dtype
        # On the meta device, attention would be traced as a full softmax and caches would fail.
        device = torch.device("cpu") if real.is_meta else real.device
        if real.is_meta or item.role in ("param", "buffer"):
            device = self.target.device or device
        leaf = fake = internals.new_fake(self.mode, shape, strides, 0, dtype, device, None)
        leaf.requires_grad_(real.requires_grad)
        if not real.is_leaf and 0 not in real.stride():
            with self.tracer.paused(), internals.real_tensors(), self.mode, torch.enable_grad():
                fake = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(leaf)
        elif item.role == "param":
            internals.mark_parameter(fake)
        name = item.name
        while name in self._input_names:
            name += "'"
        self._input_names.add(name)
        self.inputs.append(item._replace(name=name))
        self.state.guards.tensors.append(source)
        self.tracer.add_input(fake)
        self._leaves.append(leaf)
        return fake

    def input_of(self, value: Traced) -> tuple[int, torch.Tensor]:
        index = self.tracer.trace.inputs.index(value)
        return index, self.inputs[index].example

    def known_of_input(self, value: Traced) -> Known:
        """A parameter may be split, so what depends on one cannot be computed before the collectives."""
        if value not in self.tracer.trace.inputs:
            return Known.AT_RUN_TIME
        index, example = self.input_of(value)
        if self.inputs[index].role == "param" or self.target.layout_of(example) is not None:
            return Known.AT_RUN_TIME
        if self.inputs[index].name.startswith("<gradient"):
            return Known.AT_RUN_TIME
        return Known.BY_GUESS if example.is_meta else Known.FROM_INPUTS

    def add_precomputed(self, value: Traced, example: torch.Tensor, name: str) -> int:
        item = CapturedInput(name, "input", example)
        self._add_input(item, "None", list(value.shape), list(value.strides))
        self.tracer.trace.inputs[-1] = self.tracer.input_memories[-1].value = value
        return len(self.inputs) - 1

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """The fake for a real tensor that reached an op by a way that no guard follows."""
        for item, memory in zip(self.inputs, self.tracer.input_memories):
            if item.example is tensor and not tensor.requires_grad:
                return memory.root
        if tensor.requires_grad or self.target.layout_of(tensor) is not None:
            raise refusal(
                "the program uses a trainable or distributed tensor that it did not get from its arguments, "
                "its modules, a global or a closure.",
                self._locate(),
                "Register it as a parameter, or pass it as an argument.",
            )
        self._require_supported(tensor, "a constant", None)
        item = CapturedInput(
            f"constant{sum(item.role == 'constant' for item in self.inputs)}", "constant", tensor
        )
        return self._add_input(item, self.state.guards.constant(tensor), [*tensor.shape], [*tensor.stride()])

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # The caller's own dispatch modes, such as a FLOP counter, should see only the real ops.
            stack.enter_context(internals.real_tensors())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(CAPTURE_SEED)
            stack.callback(self.state.restore)
            # Autocast's cache would keep fake casts of the weights, and hand them to eager code.
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            is_grad_enabled = torch.is_grad_enabled()
            # This resets all of autograd's switches, so the others come after it.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
            # A GPU's backward would run on a thread of its own, which nothing watches.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(internals.replaying_views())
            # The caller's hooks and anomaly checks are for the real step.
            stack.enter_context(internals.without_saved_tensor_hooks())
            stack.callback(
                torch.set_anomaly_enabled, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            )
            torch.set_anomaly_enabled(False)
            if "torch._dynamo" in sys.modules:
                # Parts that were given to `torch.compile` are traced like the rest.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.symbols.env:
                stack.enter_context(internals.enable_python_dispatcher())
            yield

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with (
                self.mode,
                self.tracer,
                watching(self.state),
                self.special_methods.watching(),
                self.reuse.watching(),
            ):
                yield
        except ShardwrightError:
            raise
        except Exception as error:
            if not self.values.has_failed and any(
                text in str(error)
                for text in ("for tensor subclasses", "data pointer", "data is not allocated", "FakeTensor")
            ):
                raise value_dependence(
                    origin_of_error(error, self.state.module_paths, self.target.path)
                ) from error
            raise
        finally:
            # Torch 2.11's `checkpoint` leaves its hooks in force until the frame that an error left is freed.
            for left in (sys.exception(), *self._refusals) if internals.has_saved_tensor_hooks() else ():
                while left is not None:
                    traceback.clear_frames(left.__traceback__)
                    left = left.__context__

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
        """The capture, or the first refusal, whatever the program made of that."""
        self._frame = self.values.frame = sys._getframe()
        with recording_refusals() as self._refusals:
            try:
                # In a copy of the context, so that context variables are left as they were.
                captured = contextvars.copy_context().run(self._run, args, kwargs)
                self._raise_first_refusal()
            except Exception:
                self._raise_first_refusal()
                raise
        return captured

    def _restart_if_needed(self) -> None:
        for error in self._refusals:
            if isinstance(error, NeedsSymbols):
                raise error

    def _raise_first_refusal(self) -> None:
        self._restart_if_needed()
        for error in self._refusals[:1]:
            error.applies = self.state.guards.finish_loosely()
            raise error from error.__cause__

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
        state, target, trace = self.state, self.target, self.tracer.trace
        state.guards.require_modes()
        grad_enabled = torch.is_grad_enabled()
        with self._tracing():
            for hooks in internals.global_module_hooks():
                state.visit(hooks, Place(state.guards.constant(hooks), "global_hooks"))
            if target.module is not None:
                state.visit(target.module, Place(state.guards.constant(target.module), target.path))
                state.read_attribute(target.module, "forward")
            else:
                state.visit(target.function, Place(state.guards.constant(target.function), ""))
            args = state.visit(args, Place("args", "args", is_argument=True))
            kwargs = dict(kwargs)
            state.visit(kwargs, Place("kwargs", "kwargs", is_argument=True))
            effects = self._forward(args, kwargs)
            trace.forward_outputs = len(self._slots)
            differentiable = [grad_enabled and self._is_differentiable(slot) for slot in self._slots]
            graph = output_graph({i: slot.tensor for i, slot in enumerate(self._slots) if differentiable[i]})
            with contextlib.ExitStack() as hooks:
                for slot in graph.feeding:
                    hooks.enter_context(
                        self._slots[slot].tensor.register_hook(partial(self._note_total, slot))
                    )
                error, backward_effects = (
                    self._trace_backward(differentiable) if any(differentiable) else (None, None)
                )
            self._guard_addresses()
        flags = differentiable + [False] * (len(self._slots) - len(differentiable))
        outputs = [CapturedOutput(slot.use, slot.input, flag) for slot, flag in zip(self._slots, flags)]
        guard = self.values.finish(state.guards.finish(self.symbols), state.guards)
        return Capture(
            trace, self.symbols, self.inputs, outputs, guard, effects, backward_effects, error, graph, target
        )

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effects:
        with self._running():
            result = self.target.function(*args, **kwargs)
        if self.values.has_failed and not self.target.failing_check:
            refusal("forward goes on after a check on a tensor's value has failed.", self._entry, "")
        self._raise_first_refusal()
        self._require_replayable()
        return self._effects({}, result)

    def _note_total(self, slot: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.tracer.trace.totals[slot] = self.tracer.read(gradient)

    def _effect_writer(self) -> EffectWriter:
        def fake_of(value: Traced) -> torch.Tensor:
            with self.mode:
                return self.tracer.fake_of(value)

        numbers = LateValues(self.values.late.tensor_of, self.special_methods.texts, fake_of)
        return EffectWriter(self.state, self.tracer, self._slots, self.target.outputs, self._entry, numbers)

    def _only_returning(self, result: object) -> Effects:
        """Effects that return `result` and replay nothing, in place of any so far."""
        self._slots.clear()
        writer = self._effect_writer()
        effects = writer.finish(writer.expression(result, "returned"), lambda index: False)
        self.tracer.trace.outputs[:] = [self.tracer.read(slot.tensor) for slot in self._slots]
        return effects

    def _is_differentiable(self, slot: OutputSlot) -> bool:
        return slot.tensor.requires_grad and not (slot.use == "written" and slot.tensor.is_leaf)

    def _require_replayable(self) -> None:
        for name in self.state.hidden_changes():
            cause = f"forward changes the state of {name}, and that cannot be replayed."
            raise refusal(
                cause, self._entry, "Do that outside the module, and pass the value in as an argument."
            )
        for item, leaf, memory in zip(self.inputs, self._leaves, self.tracer.input_memories):
            self.tracer.alias(memory.root)
            if leaf.grad is not None:
                cause = f"forward runs a backward pass into {item.name!r}."
                raise refusal(cause, self._entry, "Return the loss, and call backward() on it outside.")

    def _effects(self, writes_before: dict[Any, int], result: object) -> Effects:
        first = len(self._slots)
        writer = self._effect_writer()
        writer.replay_writes(writes_before)
        writer.replay_calls()
        writer.replay_freezing()
        if torch.initial_seed() != CAPTURE_SEED and not writes_before:
            writer.replay_seeding()
        text = writer.expression(result, "returned")
        effects = writer.finish(text, lambda index: self.target.layout_of(self.inputs[index].example) is None)
        self.tracer.trace.outputs += [self.tracer.read(slot.tensor) for slot in self._slots[first:]]
        for slot in self._slots[first:]:
            if slot.tensor.retains_grad:
                cause = "an activation that outlives forward keeps its gradient, through retain_grad()."
                origin = call.origin if (call := self.tracer.read(slot.tensor).call) else self._entry
                raise refusal(cause, origin._replace(module=self.target.path), "Use register_hook instead.")
        self._wrote = bool(writer.lines) or len(self._slots) > first
        return effects

    def _trace_backward(self, differentiable: list[bool]) -> tuple[Exception | None, Effects | None]:
        tracer = self.tracer
        tracer.calls = tracer.trace.backward
        writes = {memory: memory.writes for memory in tracer.input_memories}
        slots = [index for index, flag in enumerate(differentiable) if flag]
        scalars = [index for index in slots if self._slots[index].tensor.dim() == 0]
        self._gate_custom_functions([self._slots[index].tensor for index in slots])
        failure = None
        try:
            self._run_backward(slots, keep_graph=0 < len(scalars) < len(slots))
        except Exception as error:
            # In eager it would not matter unless backward reached that far.
            failure = error
            self._restart_if_needed()
            if self.reuse.is_used:
                self.reuse.give_up()
            self._refusals.clear()
            tracer.trace.backward.clear()
            tracer.trace.incoming.clear()
            tracer.trace.totals.clear()
            try:
                self._run_backward(scalars if len(scalars) < len(slots) else [], keep_graph=False)
            except Exception:
                self._refusals.clear()
        self._require_no_running_state(writes)
        effects = self._effects(writes, None)
        return failure, effects if self._wrote else None

    def _require_no_running_state(self, writes_before: dict[TracedMemory, int]) -> None:
        """Refuse a backward that updates what it reads. It would read that as it was during forward."""
        tracer = self.tracer
        names = [
            (item.name, tracer.write_origins[memory])
            for item, memory in zip(self.inputs, tracer.input_memories)
            if memory.writes > writes_before.get(memory, 0)
            and memory.input in tracer.trace.inputs_behind([memory.value])
        ]
        names += [
            (entries.paths[key], self._entry)
            for entries in self.state.snapshots.values()
            if isinstance(entries, Entries)
            for key, _ in entries.changes()
            if key in entries.paths and key in entries.original
        ]
        for name, origin in names:
            cause = f"backward updates {name!r}, which may have changed since forward."
            raise refusal(cause, origin._replace(module=self.target.path), "Append to a list instead.")

    def _run_backward(self, slots: list[int], keep_graph: bool) -> None:
        trace, outputs = self.tracer.trace, [self._slots[index].tensor for index in slots]
        with self.mode:
            incoming = [
                torch.empty(output.shape, dtype=output.dtype, device=output.device) for output in outputs
            ]
        values = [self.tracer.add_memory(gradient).value for gradient in incoming]
        for leaf in self._leaves:
            leaf.grad = None
        if outputs:
            with self._running(), internals.without_autocast():
                torch.autograd.backward(outputs, incoming, retain_graph=keep_graph)
        trace.incoming = dict(zip(slots, values))
        trace.gradients = {
            i: self.tracer.read(x.grad) for i, x in enumerate(self._leaves) if x.grad is not None
        }

    def _gate_custom_functions(self, outputs: list[torch.Tensor]) -> None:
        """Make each custom backward run only if a gradient comes, even if it ignores that gradient."""

        def gate(made: tuple[Any, ...], incoming: tuple[Any, ...]) -> tuple[Any, ...]:
            arrived = [gradient for gradient in incoming if gradient is not None]
            return tuple(
                None if gradient is None else self.tracer.after(gradient, arrived) for gradient in made
            )

        queue: list[Any] = [output.grad_fn for output in outputs]
        seen = set()
        while queue:
            if (node := queue.pop()) is not None and node not in seen:
                seen.add(node)
                queue += [following for following, _ in node.next_functions]
                if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_layer_node(node):
                    node.register_hook(gate)  # pyright: ignore[reportAttributeAccessIssue]

    def _guard_addresses(self) -> None:
        for index in sorted(self.tracer.addressed_inputs):
            if self.inputs[index].example.storage_offset():
                cause = (
                    f"as_strided addresses the memory around {self.inputs[index].name!r}, which is a view."
                )
                raise refusal(cause, self._entry, "Pass a clone of it.")
            self.state.guards.require(f"not {self.state.guards.tensors[index]}.storage_offset()")


def capture(
    target: CaptureTarget, args: tuple[Any, ...], kwargs: dict[str, Any], history: History, reach: str
) -> Capture:
    """Trace one call of `target`. `reach` says which sizes are symbols: see `Symbols`."""
    return restarting(lambda: Capturer(target, Symbols(history, reach)).run(args, kwargs))


def restarting(trace: Callable[[], _Result]) -> _Result:
    """Trace until nothing is found lacking. What symbols need slows tracing, so it waits for a use."""
    while True:
        with contextlib.suppress(NeedsSymbols):
            return trace()
