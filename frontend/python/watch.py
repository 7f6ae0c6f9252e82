"""Sees what the user's code reads and calls while it is traced."""

import builtins
import contextlib
import functools
import importlib.util
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from ... import patches
from ... import torch_internals as internals
from ...dialects.attributes import Origin
from ..errors import refusal, value_dependence
from ..origins import acts_for_program, is_library, is_library_frame, is_own_frame
from .ambient import GeneratorState
from .bytecode import CodeInfo, code_info
from .caches import call_cached
from .called_builtins import CalledBuiltins, range_shadow
from .float_calls import float_shadow, redirecting_floats
from .higher_order import run_plainly, traced_plainly
from .numbers import NUMBER_METHODS, call_as_number
from .outside import OutsideCalls, is_trusted
from .reflection import Reflection, SysShadow
from .stand_ins import Tripwire, is_shadow
from .state import PythonState
from .tensor_state import TensorState

# Watching patches `nn.Module` for all threads, so only one may do it at a time.
_lock = threading.RLock()
_local = threading.local()
_MEMORY_READS = frozenset({"numpy", "tolist", "data_ptr"})
_INFERENCE_READS = frozenset({"is_inference_mode_enabled", "is_inference"})
_GENERATOR_READS = frozenset(id(module.get_rng_state.__code__) for module in (torch, torch.cuda))


def is_capturing() -> bool:
    return getattr(_local, "active", False)


class _Watcher:
    """Passes on to `state` the calls, reads and writes of the thread that made it."""

    def __init__(self, state: PythonState, shadow: Callable[[dict[str, Any], str, Any], None]) -> None:
        self.state, self._shadow = state, shadow
        self.tensors, self._outside = TensorState(state), OutsideCalls(state)
        self._called = CalledBuiltins(float_shadow(state.floats) | range_shadow(state.symbols), shadow)
        self._shadows = Reflection(state, self.tensors).shadows
        # Code by its id, which is quicker than its hash. `_codes` keeps the ids from being used again.
        self._entered: dict[int, dict[str, Any]] = {}
        self._trusted: set[int] = set()
        self._codes: list[CodeType] = []
        self._read: set[tuple[int, str, bool]] = set()

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        # This runs some hundred thousand times in a capture, mostly for code that it has seen.
        if event == "call":
            if self._entered.get(id(frame.f_code)) is not frame.f_globals and not self.state.is_busy:
                if frame.f_code not in self._outside.handlers:
                    self._note_code(frame)
                self._handle(self._on_call, frame)
        elif event == "return":
            if id(frame.f_code) in _GENERATOR_READS and argument is not None and not self.state.is_busy:
                self._handle(self._on_generator_state, frame, argument)
        elif event == "c_exception" and argument.__name__ in _MEMORY_READS:
            # Torch raises these itself, and the program may catch that.
            if (
                isinstance(getattr(argument, "__self__", None), internals.FakeTensor)
                and not self.state.is_busy
            ):
                self._handle(lambda: value_dependence(self.state.locate()))
        elif event == "c_call" and id(frame.f_code) not in self._trusted and not self.state.is_busy:
            if is_own_frame(frame):
                return
            if argument.__name__ == "requires_grad_":
                self.tensors.note_requires_grad(argument.__self__)
            elif argument.__name__ in _INFERENCE_READS and acts_for_program(frame):
                self._handle(self.tensors.note_inference_read, argument)
            elif argument.__name__ == "get_state" and argument.__self__ is torch.default_generator:
                if acts_for_program(frame):
                    self._handle(self._refuse_generator_state, self.state.locate())
            elif argument.__module__ != "builtins" or argument.__name__ in ("input", "breakpoint"):
                self._handle(self._outside.on_native_call, frame, argument)

    def _on_generator_state(self, frame: FrameType, state: Any) -> None:
        if acts_for_program(frame.f_back):
            state.__class__ = GeneratorState
            state.on_use = functools.partial(self._refuse_generator_state, self.state.locate())

    def _refuse_generator_state(self, origin: Origin) -> None:
        cause = "forward uses the state of torch's generator, which is not known when the step is compiled."
        raise refusal(cause, origin, "Only pass it to torch.set_rng_state, or read it outside the module.")

    def _note_code(self, frame: FrameType) -> None:
        code = frame.f_code
        self._entered[id(code)] = frame.f_globals
        self._codes.append(code)
        if is_trusted(frame) and "requires_grad_" not in code.co_names:
            self._trusted.add(id(code))

    def _handle(self, handler: Callable[..., object], *args: Any) -> None:
        self.state.is_busy = True
        try:
            handler(*args)
        finally:
            self.state.is_busy = False

    def _on_call(self, frame: FrameType) -> None:
        if handler := self._outside.handlers.get(frame.f_code):
            handler(frame)
        elif is_library_frame(frame):
            self.state.looks_behind |= frame.f_code is inspect.getattr_static.__code__
            if frame.f_back is not None and not is_library_frame(frame.f_back):
                self._outside.on_library_entry(frame)
            self.state.enter(frame.f_code, frozenset())
        else:
            info = code_info(frame.f_code)
            self.state.looks_behind |= info.looks_behind
            self._called.enter(frame.f_code, frame.f_globals)
            self._read_globals(frame.f_globals, info)
            self._read_imports(frame, info)
            self.state.enter(frame.f_code, info.only_appended)
            self.state.namespaces.mention(info.names)

    def _read_globals(self, namespace: dict[str, Any], info: CodeInfo) -> None:
        for name in info.globals:
            if name in namespace:
                if not is_shadow(namespace[name]):
                    self.state.namespaces.read_global(namespace, name, name in info.only_appended)
            elif name in self._shadows:
                self._shadow(namespace, name, self._shadows[name])
            elif not hasattr(builtins, name):
                self.state.namespaces.read_global(namespace, name, name in info.only_appended)
            elif not callable(getattr(builtins, name)):
                self.state.namespaces.read_library_global(builtins, name)
        for name, *attributes in info.chains:
            value: Any = namespace.get(name)
            if value is sys and attributes[0] == "modules":
                self._shadow(namespace, name, SysShadow(self.state))
            for attribute in attributes:
                if not issubclass(type(value), ModuleType) or not is_library(value.__name__):
                    break
                value = self.state.namespaces.read_library_global(value, attribute)

    def _read_imports(self, frame: FrameType, info: CodeInfo) -> None:
        """Watch the modules that the code will find loaded. `on_import` sees the others."""
        names = []
        for name, members in info.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
                names += [name, *(f"{name}.{member}" for member in members)]
                names += [] if members else [name.partition(".")[0]]
        for name in names:
            self.state.namespaces.read_import(name)

    def on_import(self, name: str, load: Callable[[], Any], frame: FrameType) -> Any:
        """Load a module for real, since it stays loaded."""
        if not self.state.is_watching:
            return load()
        with self.state.working():
            with internals.real_tensors():
                module = load()
            while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen")):
                frame = frame.f_back
            if acts_for_program(frame):
                self.state.namespaces.read_import(name)
        return module

    def is_watched(self, module: nn.Module) -> bool:
        return id(module) in self.state.modules and self.state.is_watching

    def on_read(self, module: nn.Module, name: str, frame: FrameType) -> None:
        by_library = is_library_frame(frame)
        appends = not by_library and frame.f_lasti in code_info(frame.f_code).appending_offsets
        if (reads := self.state.reads) is not None:
            if name != "__dict__" and not appends:
                reads.setdefault(id(module), {})[name] = None
            elif frame.f_code is not internals.FIND_IN_TABLES:
                self.state.irregularities += 1
        if not (name == "__dict__" and by_library) and (key := (id(module), name, appends)) not in self._read:
            self._read.add(key)
            with self.state.working():
                self.state.read_attribute(module, name, appends)

    def on_write(self, module: nn.Module, name: str) -> None:
        self.state.irregularities += 1
        if name in (entries := self.state.modules[id(module)][0]).target:
            entries.assigned[name] = None

    def on_log_level(self, logger: logging.Logger, level: int, frame: FrameType) -> None:
        if not logger.name.startswith("torch.") and self.state.is_watching and _logs_for_program(frame):
            self.state.guards.require_unchanged(_is_enabled, logger, level)

    def on_log_record(self, logger: logging.Logger, record: logging.LogRecord, frame: FrameType) -> bool:
        """Keep the program's record for after each call, and say whether it was kept."""
        is_kept = self.state.is_watching and _logs_for_program(frame)
        if is_kept:
            place = record.levelno, record.pathname, record.lineno, record.funcName
            extra = {key: item for key, item in vars(record).items() if key not in _RECORD_FIELDS}
            log = functools.partial(_log, logger, *place, record.exc_info)
            self.state.deferred_calls.append((log, (record.msg, record.args, extra), {}))
        return is_kept


_RECORD_FIELDS = frozenset(vars(logging.makeLogRecord({})))


def _logs_for_program(frame: FrameType) -> bool:
    while frame.f_back is not None and frame.f_globals.get("__name__") == "logging":
        frame = frame.f_back
    return acts_for_program(frame)


def _is_enabled(logger: logging.Logger, level: int) -> bool:
    return logger.isEnabledFor(level)


def _log(
    logger: logging.Logger, level: int, file: str, line: int, function: str, error: Any, *text: Any
) -> None:
    message, args, extra = text
    args = args if isinstance(args, tuple) else (args,)
    logger.handle(logger.makeRecord(logger.name, level, file, line, message, args, error, function, extra))


def _print(*values: object, **options: Any) -> None:
    print(*values, **options)


@contextlib.contextmanager
def bypassing_programs() -> Iterator[None]:
    """Make compiled modules run their own `forward` on this thread, as they do in a capture."""
    was, _local.active = is_capturing(), True
    try:
        yield
    finally:
        _local.active = was


def running_eagerly() -> contextlib.AbstractContextManager[None]:
    """The context for a `forward` that runs eagerly around compiled modules and sharded parameters."""
    return run_plainly(bypassing_programs)


@contextlib.contextmanager
def watching(state: PythonState) -> Iterator[None]:
    """Tell `state` what the block reads, sets, prints and logs."""

    def defer_print(*values: object, **options: Any) -> None:
        state.deferred_calls.append((_print, values, options))

    def redirect(frame: FrameType) -> Callable[..., None] | None:
        return defer_print if state.is_watching and not is_library_frame(frame) else None

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(_lock)
        watcher = _Watcher(state, enter(patches.shadowed_builtins()))
        tensors = watcher.tensors
        enter(patches.unfused_rnns())
        enter(patches.observed_modules(watcher.is_watched, watcher.on_read, watcher.on_write))
        enter(patches.observed_fakes(tensors.read_missing, tensors.write, tensors.read_autograd_state))
        enter(patches.disguised_fakes(tensors.disguise))
        enter(patches.redirected_print(redirect))
        enter(patches.redirected_logging(watcher.on_log_level, watcher.on_log_record))
        enter(patches.redirected_imports(watcher.on_import))
        if state.symbols.env:
            enter(patches.redirected_symbols(NUMBER_METHODS, call_as_number))
            enter(redirecting_floats(state.floats))
        enter(traced_plainly(state))
        state.call_cached = functools.partial(call_cached, state)
        enter(patches.profile_hook(watcher.on_event))
        _local.active, state.thread = True, threading.get_ident()
        try:
            yield
        except TypeError as error:
            if Tripwire.__name__ not in str(error):
                raise
            cause = "forward passes native code an object whose state no guard can follow."
            raise state.refusal(cause, "Do that outside the module.") from error
        finally:
            _local.active, state.thread = False, None
