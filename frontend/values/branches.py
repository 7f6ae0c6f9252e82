"""What the running bytecode is about to do with a value: raise on it, or only show it."""

import dis
import re
import sys
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from ..origins import is_library_frame, is_own_frame

# The frames between a program's question and the tracer.
_MACHINERY = (
    "torch.fx.",
    "torch._subclasses.",
    "torch._ops",
    "torch.utils._",
    "torch._dynamo.",
    "torch.overrides",
)
_SPECIAL_METHODS = ("__bool__", "__int__", "__index__", "__float__", "__iter__")
_ASKS_FOR_TRUTH = ("bool", "equal", "allclose", "is_nonzero")
_SHOWS_TEXT = re.compile(r"print|debug|info|warning|error|critical|exception|log|\w*(Error|Exception)")
_CHECKS = re.compile(r"\w*(check|assert)(_with|_value|_index)?")
_MAKES_TEXT = ("format", "str", "repr")
_PASSES_ON = ("PRECALL", "TO_BOOL", "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_LEAVES = ("RETURN_", "YIELD_", "RERAISE")
_MAX_STEPS = 4000


class _Path(NamedTuple):
    """A place in a function, with the truth of the stack's top items and of variables, where it is known."""

    place: int
    stack: tuple[bool | None, ...]
    variables: frozenset[tuple[str, bool | None]]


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

    def only_raises(self, start: int, truth: bool, names: Iterable[str]) -> bool:
        """Whether every path from this instruction ends in a `raise`, if the value on top of the stack and
        the variables in `names` have this truth."""
        queue, seen = [_Path(start, (truth,), frozenset((name, truth) for name in names))], set()
        while queue:
            if (path := queue.pop()) in seen or (step := self.steps[path.place]).opname == "RAISE_VARARGS":
                continue
            seen.add(path)
            goes_back = step.opcode in dis.hasjrel and step.argval <= step.offset
            if step.opname.startswith(_LEAVES) or goes_back or len(seen) > _MAX_STEPS:
                return False
            queue += self._after(path)
        return True

    def _after(self, path: _Path) -> list[_Path]:
        step, following = self.steps[path.place], path._replace(place=path.place + 1)
        name, rest, top = step.opname, path.stack[:-1], path.stack[-1] if path.stack else None
        if name in _PASSES_ON:
            return [following]
        if name == "UNARY_NOT":
            return [following._replace(stack=(*rest, None if top is None else not top))]
        if name == "COPY" and step.arg == 1:
            return [following._replace(stack=(*path.stack, top))]
        if name == "LOAD_FAST":
            return [following._replace(stack=(*path.stack, dict(path.variables).get(step.argval)))]
        if name == "STORE_FAST":
            variables = dict(path.variables) | {step.argval: top}
            return [following._replace(stack=rest, variables=frozenset(variables.items()))]
        if step.opcode not in dis.hasjrel:
            return [_Path(following.place, (), frozenset() if "STORE_FAST" in name else path.variables)]
        jump = path._replace(place=self.at(step.argval))
        if name == "JUMP_FORWARD":
            return [jump]
        if top is None or ("_TRUE" not in name and "_FALSE" not in name):
            return [jump._replace(stack=()), following._replace(stack=())]
        if top != ("_TRUE" in name):
            return [following._replace(stack=rest)]
        return [jump if name.endswith("_OR_POP") else jump._replace(stack=rest)]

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
        or (is_library_frame(frame) and frame.f_code.co_name in _SPECIAL_METHODS)
    ):
        frame = frame.f_back
    return frame


def running_action() -> tuple[FrameType | None, str]:
    """The frame that asks for a value, and the name of the function that it calls, or "[]" if it indexes."""
    if (frame := _asker()) is None or is_library_frame(frame):
        return None, ""
    code = _code_of(frame.f_code)
    name = code.steps[index := code.running(frame)].opname
    if name.startswith("CALL") and (callee := code.callee(index)) is not None:
        return frame, str(code.steps[callee].argval)
    return frame, "[]" if name in ("BINARY_SUBSCR", "BINARY_SLICE") else ""


def may_be_caught(stop: FrameType | None) -> bool:
    """Whether the program might catch an error that is raised now. Frames outside `stop` do not count."""
    frame = sys._getframe(1)
    while frame is not None and frame is not stop:
        if not is_library_frame(frame) and _code_of(frame.f_code).catches(frame.f_lasti):
            return True
        frame = frame.f_back
    return False


def passing_truth() -> bool | None:
    """The answer with which the code that asks for a truth value goes on, if the other only raises."""
    if (frame := _asker()) is None:
        return None
    code = _code_of(frame.f_code)
    index, names = code.running(frame), []
    step = code.steps[index]
    if step.opname.startswith("CALL"):
        if (callee := code.callee(index)) is None or code.steps[callee].argval not in _ASKS_FOR_TRUTH:
            return None
        index += 1
    elif step.opname == "COMPARE_OP":
        index += 1
    elif step.opname not in ("UNARY_NOT", "TO_BOOL") and "JUMP" not in step.opname:
        return None
    elif (before := code.steps[index - 1]).opname == "LOAD_FAST" and not step.is_jump_target:
        variables = frame.f_locals
        names = [name for name, value in variables.items() if value is variables.get(before.argval)]
    if_true, if_false = (code.only_raises(index, truth, names) for truth in (True, False))
    return None if if_true == if_false else if_false


def _receiver(frame: FrameType) -> str:
    """The name of the function for which `frame` is computing an argument."""
    code = _code_of(frame.f_code)
    running = code.running(frame)
    for index in range(running, len(code.steps)):
        if code.steps[index].opname.startswith("CALL") and (callee := code.callee(index)) is not None:
            name = str(code.steps[callee].argval)
            if callee < running and name not in _MAKES_TEXT:
                return name
    return ""


def is_only_shown(frame: FrameType) -> bool:
    """Whether the text that `frame` is making goes straight into a log, a `print` or an error's message."""
    return bool(_SHOWS_TEXT.fullmatch(name := _receiver(frame)) or _CHECKS.fullmatch(name))


def is_passed_to_check(frame: FrameType) -> bool:
    """Whether what `frame` is computing goes to a function such as `torch._check`."""
    return _CHECKS.fullmatch(_receiver(frame)) is not None
