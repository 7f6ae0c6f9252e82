"""Finds the user's line, and the module that is running, on Python's stack."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import FrameType, TracebackType

from .. import torch_internals as internals
from ..dialects.attributes import Origin

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "triton", _PACKAGE}
# Torch calls these, which would be taken for the program's code.
_LIBRARIES |= {"sympy", "mpmath", "typing_extensions"}
# What these read, such as source files and the clock, is their own business and not their caller's.
_SELF_CONTAINED = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "inspect", "linecache"}
_SELF_CONTAINED |= {"logging", "platform", "traceback", "warnings", "_py_warnings"}
_HELPERS = (sys.stdlib_module_names | {"numpy"}) - _SELF_CONTAINED
_REFLECTION = f"{__package__}.python.reflection"


@cache
def is_library(module_name: object) -> bool:
    """Whether code from this Python module is taken to depend on its arguments alone."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def is_library_frame(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__"))


def is_own_frame(frame: FrameType) -> bool:
    return _role(frame.f_globals.get("__name__")) == "own"


@cache
def _role(module_name: object) -> str:
    if not is_library(module_name):
        return "program"
    package = str(module_name).partition(".")[0]
    if package == _PACKAGE:
        return "own"
    return "helper" if package in _HELPERS else "library"


def may_act_for_program(frame: FrameType) -> bool:
    return _role(frame.f_globals.get("__name__")) in ("program", "helper")


def acts_for_program(frame: FrameType | None) -> bool:
    """Whether `frame` is the user's, or a general helper's that the user's code has called."""
    while frame is not None:
        name = frame.f_globals.get("__name__")
        if _role(name) != "helper" and name != _REFLECTION:
            return _role(name) == "program"
        frame = frame.f_back
    return False


def _outward(frame: FrameType | None, stop: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def current_origin(paths: Mapping[int, str], stop: FrameType | None = None) -> Origin:
    """The user's line and module. `paths` names modules by id. Frames outside `stop` do not count."""
    file, line, module = "", 0, None
    for frame in _outward(sys._getframe(1), stop):
        if not file and not is_library_frame(frame):
            file, line = frame.f_code.co_filename, frame.f_lineno
        if module is None and frame.f_code is internals.CALL_MODULE:
            module = paths.get(id(frame.f_locals["self"]))
        if file and module is not None:
            break
    return Origin(file, line, module or "")


def _inward(traceback: TracebackType | None) -> Iterable[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def origin_of_error(error: BaseException, paths: Mapping[int, str], outermost: str) -> Origin:
    """The user's line that raised `error`, and the innermost of the modules in `paths` that was running."""
    file, line, module = "", 0, outermost
    for entry in _inward(error.__traceback__):
        frame = entry.tb_frame
        if not is_library_frame(frame):
            file, line = frame.f_code.co_filename, entry.tb_lineno
        elif frame.f_code is internals.CALL_MODULE:
            module = paths.get(id(frame.f_locals.get("self")), module)
    return Origin(file, line, module)
