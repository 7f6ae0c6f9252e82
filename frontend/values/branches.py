"""What the running bytecode is about to do with a value: raise on it, or only show it."""

import dis
import re
import sys
from bisect import bisect_right
from functools import lru_cache
from types import CodeType, FrameType

from ..origins import is_library_frame, is_own_frame

# The frames between a program's question and the tracer.
_MACHINERY = ("torch.fx.", "torch._subclasses.", "torch._ops", "torch.utils._", "torch._dynamo.")
_ASKS_FOR_TRUTH = ("bool", "equal", "allclose", "is_nonzero")
_SHOWS_TEXT = re.compile(
    r"print|debug|info|warning|error|critical|exception|log|\w*(check|assert)(_with)?|\w*(Error|Exception)"
)
_MAKES_TEXT = ("format", "str", "repr")
_PASSES_ON = ("PRECALL", "TO_BOOL", "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_LEAVES = ("RETURN_", "YIELD_", "RERAISE")


class _Code:
    """A function's instructions."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.steps = list(bytecode)
        self._offsets = [step.offset for step in self.steps]
        self._handlers = bytecode.exception_entries  # pyright: ignore[reportAttributeAccessIssue]

    def at(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def running(self, frame: FrameType) -> int:
        index = self.at(frame.f_lasti)
        return index + 1 if self.steps[index].opname == "PRECALL" else index

    def callee(self, call: int) -> int | None:
        """The instruction that loads what a call calls. Their texts start at the same place."""
        place = self.steps[call].positions
        for index in reversed(range(call)) if place and place.col_offset is not None else ():
            step = self.steps[index]
            is_name = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
            if is_name and place and step.positions and step.positions[::2] == place[::2]:
                return index
        return None

    def only_raises(self, start: int) -> bool:
        """Whether every path from this instruction ends in a `raise`."""
        queue, seen = [start], set()
        while queue:
            if (index := queue.pop()) in seen or (step := self.steps[index]).opname == "RAISE_VARARGS":
                continue
            seen.add(index)
            is_jump = step.opcode in dis.hasjrel
            if step.opname.startswith(_LEAVES) or (is_jump and step.argval <= step.offset):
                return False
            if is_jump:
                queue.append(self.at(step.argval))
            if step.opname != "JUMP_FORWARD":
                queue.append(index + 1)
        return True

    def catches(self, offset: int) -> bool:
        """Whether an `except` clause covers this offset. `with` and `finally` do not count."""
        while entry := next((e for e in self._handlers if e.start <= offset < e.end), None):
            offset, names = entry.target, [step.opname for step in self.steps[self.at(entry.target) :]]
            if names[0] == "PUSH_EXC_INFO":
                first = next(name for name in names[1:] if not name.startswith(("LOAD_", "BUILD_TUPLE")))
                if first == "CHECK_EXC_MATCH" or names[1] == "POP_TOP":
                    return True
        return False


_code_of = lru_cache(maxsize=256)(_Code)


def _asker() -> FrameType | None:
    frame = sys._getframe(1)
    while frame is not None and (
        is_own_frame(frame)
        or frame.f_globals.get("__name__", "").startswith(_MACHINERY)
        or (is_library_frame(frame) and frame.f_code.co_name == "__bool__")
    ):
        frame = frame.f_back
    return frame


def may_be_caught(stop: FrameType | None) -> bool:
    """Whether the program might catch an error that is raised now. Frames outside `stop` do not count."""
    frame = sys._getframe(1)
    while frame is not None and frame is not stop:
        if not is_library_frame(frame) and _code_of(frame.f_code).catches(frame.f_lasti):
            return True
        frame = frame.f_back
    return False


def passing_truth() -> bool | None:
    """The answer with which the code that asks for a truth value goes on, if with the other it only raises."""
    if (frame := _asker()) is None:
        return None
    code = _code_of(frame.f_code)
    index, is_inverted = code.running(frame), False
    if code.steps[index].opname.startswith("CALL"):
        if (callee := code.callee(index)) is None or code.steps[callee].argval not in _ASKS_FOR_TRUTH:
            return None
        index += 1
    elif code.steps[index].opname == "COMPARE_OP":
        index += 1
    while (step := code.steps[index]).opname in (*_PASSES_ON, "UNARY_NOT"):
        index, is_inverted = index + 1, is_inverted != (step.opname == "UNARY_NOT")
    if not step.opname.startswith("POP_JUMP") or not step.opname.endswith(("_TRUE", "_FALSE")):
        return None
    jumps_on = step.opname.endswith("_TRUE") != is_inverted
    after_jump, otherwise = code.only_raises(code.at(step.argval)), code.only_raises(index + 1)
    return None if after_jump == otherwise else jumps_on == otherwise


def is_only_shown(frame: FrameType) -> bool:
    """Whether the text that `frame` is making goes straight into a log, a `print` or an error's message."""
    code = _code_of(frame.f_code)
    running = code.running(frame)
    for index in range(running, len(code.steps)):
        if code.steps[index].opname.startswith("CALL") and (callee := code.callee(index)) is not None:
            name = str(code.steps[callee].argval)
            if callee < running and name not in _MAKES_TEXT:
                return _SHOWS_TEXT.fullmatch(name) is not None
    return False
