"""What stands in for a module's `forward`, or for a function: it finds or compiles the program for a call."""

import copy
import functools
import inspect
import logging
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ... import torch_internals as internals
from ...dialects.attributes import Origin
from ...errors import (
    CaptureError,
    CommunicationError,
    IRError,
    RankError,
    ShardingError,
    ShardwrightError,
    UnlikeCallsError,
)
from ...frontend.capture import Capture, CaptureTarget, capture
from ...frontend.errors import EagerError, UntraceableError
from ...frontend.estimate import GuessedCapture, estimate
from ...frontend.gpu_attention import GpuAttention
from ...frontend.origins import origin_of_error
from ...frontend.python.effects import SINGLE_NUMBERS
from ...frontend.python.guards import Match
from ...frontend.python.state import Transparent
from ...frontend.python.watch import is_capturing
from ...frontend.symbolic import History
from ...frontend.trace import CAPTURE_SEED, late_origin
from ...frontend.values.guard import SeenOutcomes, ValueGuard, repeating_draws, take_draws
from ...runtime.comm.random_state import share_random_state
from ...runtime.ops.checks import FailedCheck, failed_check
from ...runtime.tensors.dtensors import layout_of
from ...runtime.tensors.parameters import ParameterTracker
from ..ranks.facts import (
    Facts,
    argument_facts,
    first_difference,
    mode_facts,
)
from ..settings import Settings, split_inputs
from . import loss_terms
from .compilation import compiling
from .fallback import EagerRunner, Refusals, mode_refusal
from .first_call import comparing_ranks, require_same_call, require_same_modes
from .owner import Owner
from .program import Program

logger = logging.getLogger("shardwright")

MAX_PROGRAMS = 32

_OTHER_CHANGE = "an attribute, a hook, a global or something inside an argument has changed"
_OUTCOMES: weakref.WeakKeyDictionary[Owner, SeenOutcomes] = weakref.WeakKeyDictionary()


def original_forward(module: nn.Module) -> Callable[..., Any]:
    own = vars(module).get("forward")
    own = own.wrapped if isinstance(own, Compiled) else own
    return own or types.MethodType(type(module).forward, module)


@contextmanager
def uncompiled(root: nn.Module) -> Iterator[None]:
    """A context in which the module and its submodules run their own `forward`."""
    parts = {part: own for part in root.modules() if isinstance(own := vars(part).get("forward"), Compiled)}
    for part in parts:
        vars(part)["forward"] = original_forward(part)
    try:
        yield
    finally:
        for part, compiled in parts.items():
            vars(part)["forward"] = compiled


def target_of(subject: Callable[..., Any], settings: Settings, path: str = "") -> CaptureTarget:
    options = path, settings.outputs, layout_of, settings.fsdp_dtype("param_dtype")
    if isinstance(subject, nn.Module):
        return CaptureTarget(original_forward(subject), subject, *options)
    function = subject.wrapped if isinstance(subject, Compiled) and subject.module is None else subject
    return CaptureTarget(function, None, *options)


def example_capture(subject: Callable[..., Any], settings: Settings, example_inputs: Any) -> GuessedCapture:
    """A capture to plan from, when the module may not yet be on the GPU that its inputs are on."""
    args, kwargs = split_inputs(example_inputs)
    devices = [tensor.device for tensor in _tensors_in([args, kwargs])]
    device = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    target = replace(target_of(subject, settings), device=device)
    with example_draws(), GpuAttention() if any(x.type == "meta" for x in devices) else nullcontext():
        if settings.fullgraph:
            return GuessedCapture(capture(target, args, kwargs, History(), "none"), [], None)
        return estimate(target, args, kwargs)


@contextmanager
def example_draws() -> Iterator[None]:
    """A context in which the host's random numbers are the same on all ranks, and in each run."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(CAPTURE_SEED + 1)
        yield


def _tensors_in(value: object) -> list[torch.Tensor]:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [value] if isinstance(value, torch.Tensor) else [x for item in items for x in _tensors_in(item)]


class Compiled(Transparent):
    """A compiled `forward` or function. `wrapped` is that function, or the module's own `forward`."""

    def __init__(
        self,
        owner: Owner,
        module: nn.Module | None,
        wrapped: Any,
        path: str,
        fallback: EagerRunner | None = None,
    ) -> None:
        self.owner, self.module, self.wrapped, self.path = owner, module, wrapped, path
        self._fallback = fallback or EagerRunner(owner)
        self._refusals: Refusals | None = None
        # What the call under way raised when it was traced. Eager shows whether tracing was the cause.
        self._suspect: Exception | None = None
        # Whether eager code of the model calls it, and so needs all of its outputs.
        self._has_eager_caller = False
        self.compiles = 0
        self._programs: list[Program] = []
        self._history = History()
        self._last_gradient_slots: dict[object, tuple[int, ...]] = {}
        self._last_compiled_for: Facts = {}
        # Whether the next call begins with the ranks comparing theirs.
        self._compares = owner is not None and owner.device_mesh is not None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the programs, which are tied to the objects that they were captured from."""
        return (
            Compiled,
            (None, None, None, self.path),
            {k: vars(self)[k] for k in ("owner", "module", "wrapped", "_compares", "_fallback")},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fallback=state.get("_fallback") or EagerRunner(state["owner"]))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.wrapped or types.MethodType(type(self.module).forward, self.module)  # pyright: ignore

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """Show code that inspects `forward` what it would find on the original."""
        if name not in (*functools.WRAPPER_ASSIGNMENTS, "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # An outer `torch.compile` must not trace the compiler.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if is_capturing() or self.owner.is_replaced:
            return self.__wrapped__(*args, **kwargs)
        if self.owner.notes_terms and (terms := loss_terms.current()) and not terms.is_paused:
            with loss_terms.paused():
                return self(*args, **kwargs)
        if self.owner.device_mesh is not None and not self._fallback.is_running:
            self.owner.model.note_call(self.path, self.module is None or self.module.training)
        found = self._find_together(args, kwargs) if self._compares else self._find(args, kwargs)
        if found is None:
            return self._run_eagerly(args, kwargs)
        program, match = found
        if self._history.draws:
            take_draws(program.guard, match[0])
        try:
            result = program(match, args, kwargs)
            return loss_terms.WithTerms.unpack(result) if self.owner.notes_terms else result
        except UnlikeCallsError:
            # The ranks have seen different sizes, and would go on to choose different programs.
            self._programs.clear()
            self._history = History(draws=self._history.draws)
            raise
        except Exception as error:
            if (failure := failed_check(error)) is None:
                raise
        return self._after_failed_check(failure, program, match, args, kwargs)

    def _after_failed_check(
        self, failure: FailedCheck, program: Program, match: Match, args: Any, kwargs: Any
    ) -> Any:
        """Raise the program's own error, by tracing the branch that raises. The call has had no effect."""
        target = replace(program.capture.target, failing_check=failure.label)
        history = History(has_late_symbols=True, conversions=self._history.conversions)
        try:
            with repeating_draws(program.guard, match[0]):
                capture(target, args, kwargs, history, "none")
        except UntraceableError:
            raise failure from None
        except EagerError as error:
            # A fake kernel may ask for more than the real one: equal sizes, where one of 1 would broadcast.
            if self.owner.device_mesh is not None or not self._fallback.is_allowed:
                raise
            self._suspect = error
            return self._run_eagerly(args, kwargs)
        # Something has caught the error, so this was no mere check.
        if self.owner.device_mesh is not None or not self._fallback.is_allowed:
            raise failure
        cause = f"the program goes on after the check at {failure.place} has failed."
        self._fall_back(UntraceableError(cause, Origin(module=self.path), ""))
        return self._run_eagerly(args, kwargs)

    def _share_draws(self) -> None:
        """Give the ranks that share a batch one stream, so that its draws take them along one path."""
        if self.owner.device_mesh is not None and not self._may_run_alone():
            rt = self.owner.communicator()
            share_random_state(rt, [axis for axis in rt.mesh.axes if axis not in rt.local_axes])

    @property
    def _outcomes(self) -> SeenOutcomes:
        return _OUTCOMES.setdefault(self.owner, SeenOutcomes())

    @property
    def _name(self) -> str:
        return self.path or type(self.module if self.module is not None else self.wrapped).__name__

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (suspect := self._suspect) is not None:
            self._suspect = None
            self._give_children_eager_caller()
        with loss_terms.resumed():
            if self._may_run_alone() and not self._fallback.is_running:
                result = self._fallback.run_alone(self.__wrapped__, args, kwargs)
            else:
                result = self._fallback.run(self.__wrapped__, self.module, self.path, args, kwargs)
        if suspect is not None:
            cause = f"compiling it raises {type(suspect).__name__}, and eager does not: {suspect}"
            self._fall_back(UntraceableError(cause, origin_of_error(suspect, {}, self.path), ""))
        return result

    def _fall_back(self, error: UntraceableError) -> None:
        """Run calls like the refused one eagerly from now on, or raise `error` if that is not allowed."""
        self._fallback.accept(error, self._name, once_per=(error.origin.file, error.origin.line, error.cause))
        self._refusals = self._refusals or Refusals()
        self._refusals.add(error)
        self._outcomes.give_up(error.origin)
        self._give_children_eager_caller()

    def _give_children_eager_caller(self) -> None:
        """Make submodules return all their outputs. That lasts, as `checkpoint` calls them in backward."""
        if self.owner.root is None or self.owner.settings.outputs == "whole":
            return
        for part in self.owner.root.modules():
            compiled = vars(part).get("forward")
            if isinstance(compiled, Compiled) and compiled.path and not compiled._has_eager_caller:
                compiled._has_eager_caller = True
                compiled._programs.clear()

    @property
    def _outputs(self) -> str:
        """What the call under way returns."""
        if self.owner.reads_only_loss and not self.path:
            return SINGLE_NUMBERS
        return "whole" if self._has_eager_caller else self.owner.settings.outputs

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Match] | None:
        """The program for a call, or None if it runs eagerly."""
        if error := mode_refusal(self.path, self.owner.settings.fullgraph):
            return self._fallback.accept(error, self._name, once_per=error.cause)
        if self._refusals is not None and self._refusals.foretell(args, kwargs):
            return None
        programs = self._programs
        if self._history.draws:
            self._share_draws()
        if len(programs) > 1 and internals.has_saved_tensor_hooks():
            # When `checkpoint` repeats a call it must find the same program, whatever has compiled since.
            programs.sort(key=lambda program: program.number)
        outputs = self._outputs
        for program in programs:
            if (
                program.capture.target.outputs == outputs
                and (match := program.guard(args, kwargs)) is not None
            ):
                if program.changes_seen != ParameterTracker.version and not program.still_fits_parameters():
                    programs.remove(program)
                    break
                if program is not programs[0]:
                    programs.remove(program)
                    programs.insert(0, program)
                return program, match
        try:
            return self._add_program(args, kwargs)
        except UntraceableError as error:
            self._fall_back(error)
        except Exception as error:
            if isinstance(error, ShardwrightError) or not self._fallback.is_allowed:
                raise
            self._suspect = error
        return None

    def _may_run_alone(self) -> bool:
        """Whether this is a submodule that sends nothing, so that one rank alone may call it."""
        info = self.owner.settings.info
        is_replicated = set(info.mesh.axes) == set(info.local_axes) - {*info.resting_axes, *info.layout_axes}
        if self.module is None or self.module is self.owner.root:
            return False
        return is_replicated or not self._has_parameters()

    def _has_parameters(self) -> bool:
        return self.module is not None and next(self.module.parameters(), None) is not None

    def _find_together(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Match] | None:
        """Find a first call's program, or with `debug` any call's. None runs unless all ranks agree."""
        if self._may_run_alone():
            self._compares = False
            return self._find(args, kwargs)
        group = comparing_ranks(self.owner, self.path, not self._fallback.is_running)
        about = f"{self.path} in {self.owner.name}" if self.path else self.owner.name
        before = copy.deepcopy(self._history), list(self._programs), copy.deepcopy(self._refusals)
        try:
            with group.sharing_errors(f"compile {self.path or 'the module'}"):
                require_same_modes(group, about, self.module, self.path)
                found = self._find(args, kwargs)
                peers = group._replace(rendezvous=group.peers)
                if not all(peers.gather(found is None, "compare their calls")) and self._suspect:
                    raise self._suspect
                require_same_call(self.owner, group, about, found, args, kwargs)
        except Exception:
            # Otherwise a rank that saw another shape would go on to compile another program.
            self._history, self._programs[:], self._refusals = before
            self._suspect = None
            raise
        self._compares = self.owner.settings.debug
        return found

    def _add_program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Match]:
        self.owner.adopt_new_parameters()
        with compiling():
            program = self._compile(args, kwargs)
        facts = mode_facts(self.module, self.path) | argument_facts(args, kwargs)
        if self._last_compiled_for:
            difference = first_difference(facts, self._last_compiled_for)
            program.change = "{} is {}, and was {}".format(*difference) if difference else _OTHER_CHANGE
        self.compiles, self._last_compiled_for = self.compiles + 1, facts
        program.number = self.compiles
        logger.info("compiled %s (%d so far): %s", self._name, self.compiles, program.change)
        if self.compiles == MAX_PROGRAMS:
            logger.warning(
                "%s has compiled %d times, the last because %s. Pass values that change as tensors.",
                self._name,
                MAX_PROGRAMS,
                program.change,
            )
        if (match := program.guard(args, kwargs)) is None:
            cause = "the state that forward reads changed while it was compiled."
            raise UntraceableError(cause, Origin(module=self.path), "Call it from one thread.")
        if isinstance(program.guard, ValueGuard):
            self._outcomes.add(program.guard)
        self._programs[:] = [program, *self._programs[: MAX_PROGRAMS - 1]]
        return program, match

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """A new program. Sizes become symbols once any has changed. Where that fails, fewer do."""
        target = target_of(
            self.module if self.module is not None else self.wrapped, self.owner.settings, self.path
        )
        target = replace(target, outputs=self._outputs)
        if self.owner.notes_terms:
            target = replace(target, function=loss_terms.WithTerms(target.function, _tensors_in))

        def attempt(reach: str) -> Capture:
            drew = self._history.draws
            try:
                captured = capture(target, args, kwargs, self._history, reach)
            finally:
                if is_first_draw := self._history.draws and not drew:
                    self._share_draws()
            return attempt(reach) if is_first_draw and self.owner.device_mesh is not None else captured

        if (dynamic := self.owner.settings.dynamic) is False:
            return self._program(attempt("none"))
        self._history.is_dynamic = bool(dynamic)
        static = None if self._history.note_arguments(args, kwargs) else attempt("none")
        for reach in ("all", "changed") if static is None or static.symbols.wanted else ():
            try:
                captured = attempt(reach)
                if captured.guard(args, kwargs) is not None:
                    return self._program(captured)
            except (RankError, CommunicationError):
                raise
            except Exception as error:  # Whatever is wrong with the program itself shows again below.
                logger.debug("cannot compile for all sizes (%s): %s", reach, error, exc_info=True)
        return self._program(static or attempt("none"))

    def _program(self, captured: Capture) -> Program:
        for item in captured.inputs:
            if item.example.is_meta:
                raise ShardingError(
                    f"{item.name!r} is on the meta device and has no values to compute with.\n"
                    "  Fill the module first, or look at it with sw.explain."
                )
        failure = captured.backward_error
        if failure is not None and not captured.trace.incoming and self._fallback.is_allowed:
            if not isinstance(failure, UntraceableError):
                origin = origin_of_error(failure, {}, self.path)
                failure = UntraceableError(f"backward cannot be traced: {failure}", origin, "")
            raise failure
        if isinstance(captured.guard, ValueGuard) and self._fallback.is_allowed:
            self._outcomes.require_few(captured.guard)
        try:
            with torch.no_grad():
                return Program(captured, self.owner, self._last_gradient_slots)
        except (IRError, CaptureError) as error:
            if not captured.symbols.late or isinstance(error, UntraceableError):
                raise
            cause = (
                f"a size that depends on a tensor's values is used in a way that a graph cannot hold: {error}"
            )
            raise UntraceableError(
                cause, late_origin(captured.trace), "Keep the shape fixed, with a mask."
            ) from error
