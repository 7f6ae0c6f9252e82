"""What a loop over equal layers means: the function that `unroll` makes of it.

The ops between `sw.loop_begin` and `sw.loop_end` are the first layer's. They run once for each turn: in order
in forward, and last first in backward. Each turn has its own arguments, random streams, outputs and
gradients. An op that depends on none of these, nor on what is handed on, runs only once.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from ..errors import IRError
from .attributes import location_of, origin_of
from .builder import Rewriter
from .func import FuncOp
from .ops import Op, Value
from .primitive import Primitive
from .primitives import Average, Backward, Collective, Grad, LoopBegin, LoopEdge, LoopEnd, Output
from .program_info import Loop


def lies_in(path: str, module: str) -> bool:
    return path == module or path.startswith(f"{module}.")


def output_ops(func: FuncOp) -> dict[int, Op]:
    """By slot, the op that returns each output. A loop's first turn stands for the others."""
    found = {op.primitive.slot: op for op in func.ops() if isinstance(op.primitive, Output)}
    for loop in func.info.loops:
        for turn in loop.turns:
            found |= {slot: found[first] for first, slot in zip(loop.turns[0].slots, turn.slots)}
    return found


class _TurnValues:
    """What stands in one turn of a loop for the first turn's values, names and numbers."""

    def __init__(self, loop: Loop, index: int, old: Mapping[str, Value], new: Mapping[str, Value]) -> None:
        first, own = loop.turns[0], loop.turns[index]
        self._modules = first.module, own.module
        self._names = {first.module + name: own.module + name for name in loop.arguments}
        self._slots, self._streams = dict(zip(first.slots, own.slots)), dict(zip(first.streams, own.streams))
        self.values = {old[name]: new[own_name] for name, own_name in self._names.items()}
        self._locations: dict[int, LocationAttr] = {}
        if any(new[a].type != new[b].type for a, b in self._names.items()):
            raise IRError(f"the arguments of {own.module!r} and {first.module!r} differ in type")

    def primitive(self, primitive: Any) -> Primitive:
        if isinstance(primitive, Collective):
            return replace(primitive, of=tuple(self._names.get(name, name) for name in primitive.of))
        if isinstance(primitive, Grad | Average):
            return replace(primitive, of=self._names.get(primitive.of, primitive.of))
        if isinstance(primitive, Output):
            return replace(primitive, slot=self._slots[primitive.slot])
        return replace(primitive, stream=self._streams[primitive.stream])

    def location(self, location: LocationAttr) -> LocationAttr:
        if id(location) not in self._locations:
            origin, (first, own) = origin_of(location), self._modules
            if lies_in(origin.module, first):
                origin = origin._replace(module=own + origin.module[len(first) :])
            self._locations[id(location)] = location_of(origin)
        return self._locations[id(location)]


class _Unroller(Rewriter):
    """Writes out the function's last loop."""

    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        self._number, self._loop = len(func.info.loops) - 1, func.info.loops[-1]
        names = [argument.name for argument in func.info.arguments]
        old, new = (dict(zip(names, block.args)) for block in (func.block, self.block))
        self._turns = [_TurnValues(self._loop, index, old, new) for index in range(len(self._loop.turns))]
        # The ops that each turn runs, and those of them whose primitive names something of the turn's.
        self._repeated: set[Op] = set()
        self._renamed: set[Op] = set()

    def _is_edge(self, op: Op, kind: type[LoopEdge]) -> bool:
        return isinstance(op.primitive, kind) and op.primitive.loop == self._number

    def _find_repeated(self, ops: Sequence[Op]) -> None:
        first, is_inside = self._loop.turns[0], False
        varying, names = set(self._turns[0].values), {first.module + name for name in self._loop.arguments}
        for op in ops:
            primitive = op.primitive
            if self._is_edge(op, LoopEdge):
                is_inside = isinstance(primitive, LoopBegin)
                varying.update(op.results if is_inside else ())
                continue
            if isinstance(primitive, Output):
                is_own = primitive.slot in first.slots
            elif isinstance(primitive, Grad | Average | Collective):
                is_own = not names.isdisjoint(
                    primitive.of if isinstance(primitive, Collective) else [primitive.of]
                )
            else:
                is_own = is_inside and getattr(primitive, "stream", None) in first.streams
            if is_own or (is_inside and primitive.has_effect) or not varying.isdisjoint(op.operands):
                if isinstance(primitive, Output | Grad | Backward | LoopEdge) and not is_own:
                    op.fail("it takes a value of which each turn of a loop has its own")
                varying.update(op.results)
                self._repeated.add(op)
                self._renamed.update([op] if is_own else ())

    def _run_turn(self, turn: _TurnValues, ops: Iterable[Op]) -> None:
        own, shared = turn.values, self.values
        for op in ops:
            if op in self._repeated:
                self.location = turn.location(op.location)
                primitive = turn.primitive(op.primitive) if op in self._renamed else op.primitive
                operands = [own.get(value) or shared[value] for value in op.operands]
                own.update(zip(op.results, self.emit(primitive, *operands, like=op.results)))
            else:
                self.location = turn.location(op.location)
                self.bind(op, self.emit(op.primitive, *map(shared.__getitem__, op.operands), like=op.results))

    def _run_loop(self, begin: Op, body: Sequence[Op], end: Op, turns: Sequence[_TurnValues]) -> None:
        if [value.type for value in begin.results] != [value.type for value in end.operands]:
            end.fail("what a turn hands on must have the types that it gets")
        carried = self.operands(begin)
        for turn in turns:
            turn.values.update(zip(begin.results, carried))
            self._run_turn(turn, body)
            body = [op for op in body if op in self._repeated]
            carried = [turn.values.get(value) or self.values[value] for value in end.operands]
        self.values.update(zip(end.results, carried))

    def _run_outside(self, ops: Sequence[Op]) -> None:
        for is_repeated, run in groupby(ops, self._repeated.__contains__):
            row = list(run)
            for turn in self._turns if is_repeated else ():
                self._run_turn(turn, row)
            for op in () if is_repeated else row:
                self.copy(op)

    def run(self) -> None:
        ops, done = list(self.func.ops()), 0
        self._find_repeated(ops)
        edges = [index for index, op in enumerate(ops) if self._is_edge(op, LoopEdge)]
        if [type(ops[index].primitive) for index in edges] not in ([LoopBegin, LoopEnd] * n for n in (1, 2)):
            self.func.fail("a loop needs a begin and an end in forward, and may have them in backward")
        for begin, end, step in zip(edges[::2], edges[1::2], (1, -1)):
            self._run_outside(ops[done:begin])
            self._run_loop(ops[begin], ops[begin + 1 : end], ops[end], self._turns[::step])
            done = end + 1
        self._run_outside(ops[done:])
        self.func.info = replace(self.func.info, loops=self.func.info.loops[:-1])
        self.finish()


def unroll(func: FuncOp) -> None:
    """Write out every turn of the function's loops."""
    while func.info.loops:
        try:
            _Unroller(func).run()
        except KeyError:
            func.fail("a loop names an argument that it lacks, or uses a value before its turn has made it")
