"""Sees what the user's code reads while it is traced: attributes of modules, globals and closures."""

import builtins
import dis
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

from ... import patches
from ..origins import is_library_frame
from .state import PythonState

# Watching patches `nn.Module` for all threads, so only one may do it at a time.
_lock = threading.RLock()
_local = threading.local()


def is_capturing() -> bool:
    return getattr(_local, "active", False)


class _CodeInfo(NamedTuple):
    """The globals and names that a function's bytecode uses."""

    globals: tuple[str, ...]
    names: frozenset[str]
    # Variables, and offsets of attribute loads, whose value is only ever appended to.
    only_appended: frozenset[str]
    appending_offsets: frozenset[int]


@lru_cache(maxsize=4096)
def _code_info(code: CodeType) -> _CodeInfo:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    appended, read, offsets = set(), set(), set()
    for step, following in zip(steps, steps[1:]):  # noqa: RUF007
        appends = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval == "append"
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_FAST"):
            (appended if appends else read).add(step.argval)
        elif step.opname == "LOAD_ATTR" and appends:
            offsets.update(range(step.offset, following.offset))
    used = dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    texts = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    return _CodeInfo(
        tuple(used), frozenset((*code.co_names, *texts)), frozenset(appended - read), frozenset(offsets)
    )


class _Watcher:
    """Passes on to `state` the calls, reads and writes of the thread that made it."""

    def __init__(self, state: PythonState) -> None:
        self.state = state
        self.thread = threading.get_ident()
        self.busy = False
        self._entered: set[tuple[CodeType, int]] = set()
        self._read: set[tuple[int, str, bool]] = set()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Stop watching, since what the walk itself reads and calls is not the program's."""
        self.busy = True
        try:
            with patches.profile_hook(None):
                yield
        finally:
            self.busy = False

    def on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event != "call" or self.busy or (key := (frame.f_code, id(frame.f_globals))) in self._entered:
            return
        self._entered.add(key)
        self.busy = True
        try:
            self._on_call(frame)
        finally:
            self.busy = False

    def _on_call(self, frame: FrameType) -> None:
        if is_library_frame(frame):
            self.state.enter(frame.f_code, frozenset())
        elif frame.f_code.co_name != "<module>":
            info = _code_info(frame.f_code)
            for name in info.globals:
                if name in frame.f_globals or not hasattr(builtins, name):
                    self.state.read_global(frame.f_globals, name, name in info.only_appended)
            self.state.enter(frame.f_code, info.only_appended)
            self.state.mention(info.names)

    def is_watched(self, module: nn.Module) -> bool:
        return not self.busy and id(module) in self.state.modules and threading.get_ident() == self.thread

    def on_read(self, module: nn.Module, name: str, frame: FrameType) -> None:
        by_library = is_library_frame(frame)
        appends = not by_library and frame.f_lasti in _code_info(frame.f_code).appending_offsets
        if not (name == "__dict__" and by_library) and (key := (id(module), name, appends)) not in self._read:
            self._read.add(key)
            with self.working():
                self.state.read_attribute(module, name, appends)

    def on_write(self, module: nn.Module, name: str) -> None:
        if name in (entries := self.state.modules[id(module)][0]).target:
            entries.assigned[name] = None


@contextmanager
def watching(state: PythonState, on_print: Callable[..., None]) -> Iterator[None]:
    """Tell `state` what the block reads and sets, and send the program's `print` calls to `on_print`."""
    watcher = _Watcher(state)

    def redirect(frame: FrameType) -> Callable[..., None] | None:
        return on_print if threading.get_ident() == watcher.thread and not is_library_frame(frame) else None

    with (
        _lock,
        patches.unfused_rnns(),
        patches.observed_modules(watcher.is_watched, watcher.on_read, watcher.on_write),
        patches.redirected_print(redirect),
        patches.profile_hook(watcher.on_event),
    ):
        _local.active = True
        try:
            yield
        finally:
            _local.active = False
