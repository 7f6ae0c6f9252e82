"""Finds the user's line, and the module that is running, on Python's stack."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import FrameType, TracebackType

from .. import torch_internals as internals
from ..dialects.attributes import Origin

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "triton", __name__.partition(".")[0]}


@cache
def is_library(module_name: object) -> bool:
    """Whether code from this Python module is taken to depend on its arguments alone."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def is_library_frame(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__"))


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
            module = paths.get(id(frame.f_locals["self"]), module)
    return Origin(file, line, module)
