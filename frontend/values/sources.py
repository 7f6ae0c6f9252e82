"""When each value of a trace can be known, and which values are the same."""

import enum
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from ... import torch_internals as internals
from ..symbolic import Symbols
from ..trace import WRITE_VIEW, AtenCall, Traced, aten


class Known(enum.IntEnum):
    """When a value is known. One that is made from others is known when the last of them is."""

    ALWAYS = 0
    # Before the graph runs: from the call's inputs, and then with the host's random numbers too.
    FROM_INPUTS = 1
    FROM_DRAWS = 2
    # The same, but an input is on the meta device.
    BY_GUESS = 3
    AT_RUN_TIME = 4


def ancestry(value: Traced, done: Container[Traced]) -> Iterator[Traced]:
    """The values behind `value` that are not `done`, operands first. The caller must add each to `done`."""
    stack = [value]
    while stack:
        top = stack[-1]
        if top in done:
            stack.pop()
        elif missing := [x for x in (top.call.operands() if top.call else ()) if x not in done]:
            stack += reversed(missing)
        else:
            yield stack.pop()


class Sources:
    """Numbers a trace's values so that equal computations get one number, and says when each is known."""

    def __init__(self, symbols: Symbols, known_of_input: Callable[[Traced], Known]) -> None:
        self._symbols, self._known_of_input = symbols, known_of_input
        self._numbers: dict[Traced, int] = {}
        self._by_key: dict[object, int] = {}
        self._known: list[Known] = []
        self._has_floats: list[bool] = []

    def number(self, value: Traced) -> int:
        for part in ancestry(value, self._numbers):
            call = part.call
            key = (self.key(call), call.results.index(part), self._key(part.shape)) if call else part
            self._numbers[part] = self._by_key.setdefault((key, part.dtype, part.device), len(self._known))
            if self._numbers[part] == len(self._known):
                operands = [self._numbers[operand] for operand in call.operands()] if call else []
                self._known.append(self.known_of_call(call) if call else self._known_of_input(part))
                self._has_floats.append(
                    part.dtype.is_floating_point or any(self._has_floats[x] for x in operands)
                )
        return self._numbers[value]

    def known(self, value: Traced) -> Known:
        return self._known[self.number(value)]

    def is_rounded(self, value: Traced) -> bool:
        """Whether two ways to compute it might differ."""
        return self._has_floats[self.number(value)]

    def key(self, call: AtenCall) -> object:
        return call.op, self._key(call.arguments), call.stream

    def _key(self, argument: Any) -> object:
        if isinstance(argument, Traced):
            return Traced, self.number(argument)
        if isinstance(argument, AtenCall):
            return argument.op, self._key(argument.arguments[1:])
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        return internals.expression_of(argument) if isinstance(argument, torch.SymInt) else repr(argument)

    def known_of_call(self, call: AtenCall) -> Known:
        """A custom op may do more than it declares, and `as_strided` needs eager's memory."""
        op = call.arguments[2].op if call.op is WRITE_VIEW else call.op
        if isinstance(op, str) or op.namespace != "aten" or op is aten.as_strided.default:
            return Known.AT_RUN_TIME
        results = [result for result in call.results if result]
        known = self._known_of([call.arguments, [result.shape for result in results]])
        if call.stream is None:
            return known
        is_on_host = not call.is_seeded and all(result.device.type == "cpu" for result in results)
        return max(known, Known.FROM_DRAWS) if is_on_host else Known.AT_RUN_TIME

    def _known_of(self, argument: Any) -> Known:
        if isinstance(argument, Traced):
            return self.known(argument)
        if isinstance(argument, AtenCall):
            return self._known_of(argument.arguments[1:])
        if isinstance(argument, list | tuple):
            return max(map(self._known_of, argument), default=Known.ALWAYS)
        if not isinstance(argument, torch.SymInt):
            return Known.ALWAYS
        is_late = self._symbols.is_late(internals.expression_of(argument))
        return Known.AT_RUN_TIME if is_late else Known.FROM_INPUTS
