"""Judges the calls by which a program leaves Python's objects: the clock, files, the environment, torch's
switches. A native function is known to be pure, or is guarded, or is refused before it runs."""

import datetime
import io
import logging
import os
import random
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from ... import torch_internals as internals
from ..origins import acts_for_program, is_library, is_library_frame, may_act_for_program
from .kinds import native_base
from .state import PythonState

_PURE_MODULES = frozenset(
    """builtins math cmath operator itertools functools collections heapq bisect struct re sre string json
    abc typing types weakref contextvars warnings decimal datetime statistics array codecs binascii zlib
    unicodedata hashlib md5 sha1 sha2 sha256 sha512 sha3 blake2 pickle ast opcode stat sys gc thread
    numpy torch optree pydantic_core regex""".split()
)
_IMPURE = {"builtins.input", "builtins.breakpoint", "thread.start_new_thread", "thread.start_joinable_thread"}
_IMPURE |= {"datetime.now", "datetime.utcnow", "datetime.today"}
_PURE = {
    "posix.fspath",
    "posix.getpid",
    "posix.cpu_count",
    "posix._path_normpath",
    "posix._path_splitroot_ex",
}
# Torch's modules whose work is to reach outside.
_OUTSIDE_MODULES = ("torch.serialization", "torch.hub", "torch.cuda.memory", "torch.utils.tensorboard")
# Torch's modules through which a program reads or sets a switch.
_SWITCH_MODULES = re.compile(r"torch(\.random|\.backends.*|\.nn\.functional|\.nn\.attention)?")
_ENVIRONMENT: Any = type(os.environ)
_GLOBAL_RANDOM = getattr(random.random, "__self__", None)
_PASS_IT_IN = "Do that outside the module, and pass the value in as an argument."
_DRAW_WITH_TORCH = "Use torch's random ops, or pass the value in as an argument."


def is_trusted(frame: FrameType) -> bool:
    """Whether the native calls of this frame are a library's own business."""
    return not may_act_for_program(frame) and not _SWITCH_MODULES.fullmatch(frame.f_globals["__name__"])


def _module_of(function: Any) -> str:
    """The package that defines a native function or method, without the underscore of an accelerator."""
    owner = function.__self__
    if function.__module__ is not None or owner is None:
        name = function.__module__ or "builtins"
    elif isinstance(owner, ModuleType):
        name = owner.__name__
    else:
        cls = native_base(owner if isinstance(owner, type) else type(owner))
        name = "builtins" if hasattr(object, function.__name__) else cls.__module__
    return str(name).partition(".")[0].lstrip("_")


class OutsideCalls:
    """Guards or refuses the calls of one capture that depend on more than their arguments."""

    def __init__(self, state: PythonState) -> None:
        self.state = state
        self._variables: set[str] = set()
        # Python functions of which every call counts.
        self.handlers: dict[CodeType, Callable[[FrameType], None]] = {
            _ENVIRONMENT.__getitem__.__code__: self._read_variable,
            _ENVIRONMENT.__iter__.__code__: self._read_all_variables,
            _ENVIRONMENT.__len__.__code__: self._read_all_variables,
            logging.Logger.getEffectiveLevel.__code__: self._read_log_level,
        }

    def _read_log_level(self, frame: FrameType) -> None:
        if acts_for_program(frame.f_back):
            self.state.guards.require_unchanged(frame.f_locals["self"].getEffectiveLevel)

    def _read_variable(self, frame: FrameType) -> None:
        name = frame.f_locals["key"]
        if type(name) is str and name not in self._variables and acts_for_program(frame):
            self._variables.add(name)
            self.state.guards.require_unchanged(os.getenv, name)

    def _read_all_variables(self, frame: FrameType) -> None:
        if acts_for_program(frame):
            self.state.guards.require_unchanged(os.environ.copy)

    def on_library_entry(self, frame: FrameType) -> None:
        """Judge a library's Python function that the program calls itself."""
        module = frame.f_globals["__name__"]
        if module.startswith(_OUTSIDE_MODULES):
            cause = f"forward calls {module}.{frame.f_code.co_qualname}, which no guard can follow."
            raise self.state.refusal(cause, _PASS_IT_IN)
        if module == "torch.distributed.distributed_c10d":
            self.state.guards.require_unchanged(internals.default_process_group)

    def on_native_call(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        if isinstance(owner, torch.Generator):
            self._on_generator(frame, name, owner)
        elif (module := _module_of(function)) == "torch":
            if not isinstance(owner, torch.Tensor):
                self._on_torch(frame, function)
            elif name == "data_ptr" and not is_library_frame(frame):
                raise self.state.refusal("forward reads a tensor's address.", _PASS_IT_IN)
        elif not self._is_pure(frame, module, name, owner) and acts_for_program(frame):
            if module == "random":
                cause = "forward draws from Python's random module, and that cannot be replayed."
                raise self.state.refusal(cause, _DRAW_WITH_TORCH)
            label = f"{module}.{function.__qualname__}".replace("posix.", "os.")
            cause = f"forward calls {label}, whose result or effect no guard can follow."
            raise self.state.refusal(cause, _PASS_IT_IN)

    def _is_pure(self, frame: FrameType, module: str, name: str, owner: object) -> bool:
        # An object with state that gets here was made in forward, since older ones are behind tripwires.
        if module == "random":
            is_unseeded = name == "seed" and frame.f_locals.get("a") is None
            return owner is not _GLOBAL_RANDOM and not is_unseeded
        if isinstance(owner, io.StringIO | io.BytesIO):
            return owner is not sys.stdout and owner is not sys.stderr
        if isinstance(owner, type) and issubclass(owner, datetime.date):
            module = "datetime"
        label = f"{module}.{name}"
        return label in _PURE or (module in _PURE_MODULES and label not in _IMPURE)

    def _on_generator(self, frame: FrameType, name: str, generator: torch.Generator) -> None:
        if generator is not torch.default_generator:
            if not is_library_frame(frame):
                cause = "forward uses a torch.Generator of its own, which a compiled step cannot advance."
                raise self.state.refusal(cause, "Drop the generator, and seed with torch.manual_seed.")
        elif name == "seed" or (name == "initial_seed" and self._is_asked_by_program(frame)):
            cause = f"forward calls torch.{name}, whose result is not known when the step is compiled."
            raise self.state.refusal(cause, "Seed outside the module.")

    def _on_torch(self, frame: FrameType, function: Any) -> None:
        name = function.__name__
        if name in internals.ATTENTION_CALLS:
            for switch in internals.ATTENTION_SWITCHES:
                self.state.guards.require_unchanged(switch)
        elif name in internals.PRECISION_SETTERS and self._is_asked_by_program(frame):
            cause = "forward changes the precision of matmuls, and that cannot be replayed."
            raise self.state.refusal(cause, "Set it outside the module.")
        elif internals.reads_a_switch(name) and self._is_asked_by_program(frame):
            self.state.guards.require_unchanged(function)

    def _is_asked_by_program(self, frame: FrameType | None) -> bool:
        while frame is not None and _SWITCH_MODULES.fullmatch(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        return frame is not None and not is_library(frame.f_globals.get("__name__"))
