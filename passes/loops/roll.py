"""`sw-roll`: a run of equal layers becomes a loop with one layer's ops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from xdsl.ir import BlockArgument

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.loops import lies_in
from ...dialects.ops import Op, Value
from ...dialects.primitives import Grad, LoopBegin, LoopEnd, Output
from ...dialects.program_info import Loop, LoopTurn
from ..func_pass import FuncPass
from .runs import LayerOps, RunFinder


class _NoLoop(Exception):
    """The layers have the same ops, but are not wired to each other and to the rest as a loop's turns are."""


def _require(condition: object) -> None:
    if not condition:
        raise _NoLoop


class _Wiring:
    """How a run's layers get their inputs, and where their results go. Making it raises `_NoLoop`."""

    def __init__(self, func: FuncOp, ops: Sequence[Op], layers: Sequence[LayerOps]) -> None:
        self._func, self._ops, self.layers = func, ops, layers
        _require(all(a.forward.stop == b.forward.start for a, b in pairwise(layers)))
        _require(
            not layers[0].backward or all(b.backward.stop == a.backward.start for a, b in pairwise(layers))
        )
        self.stretches = range(layers[0].forward.start, layers[-1].forward.stop), _backward_of(layers)
        self._in_forward = sum(len(ops[position].results) for position in layers[0].forward)
        # By value, the layer that makes it and its place among that layer's results.
        self._makers = {
            x: (turn, place) for turn, layer in enumerate(layers) for place, x in enumerate(layer.made)
        }
        # For each phase, what is handed on: its place among a layer's inputs, and among its results.
        self.carried: tuple[list[tuple[int, int]], list[tuple[int, int]]] = [], []
        self._arguments: dict[Value, str] = {}
        self._names: list[str] = []
        self._early = self._defined_above(self.stretches[0].start)
        for port in range(len(layers[0].inputs)):
            self._sort_input(port, [layer.inputs[port] for layer in layers])
        _require(self.carried[0] and (self.carried[1] or not layers[0].backward))
        # The `sw.output` and `sw.grad` ops of each layer's own results.
        self.sinks: list[list[Op]] = [[] for _ in layers]
        self._sort_users()
        self._require_batch()

    def _defined_above(self, position: int) -> set[Value]:
        above = (op for index, op in enumerate(self._ops[:position]) if index not in self.stretches[0])
        return {*self._func.block.args, *(value for op in above for value in op.results)}

    def _sort_input(self, port: int, column: list[Value]) -> None:
        makers = [self._makers.get(value) for value in column]
        if not any(makers) and len(set(column)) == 1:
            return
        if not any(makers):
            self._add_argument(column)
            return
        phase = int(makers[0] is not None)
        turns = range(1, len(column) + 1) if phase else range(-1, len(column) - 1)
        place = next(filter(None, makers))[1]
        _require(makers == [(turn, place) if 0 <= turn < len(column) else None for turn in turns])
        _require((place >= self._in_forward) == phase and (phase or column[0] in self._early))
        self.carried[phase].append((port, place))

    def _add_argument(self, column: list[Value]) -> None:
        kinds = set()
        for value, layer in zip(column, self.layers):
            if not isinstance(value, BlockArgument):
                raise _NoLoop
            argument = self._func.info.arguments[value.index]
            _require(lies_in(argument.name, layer.module))
            kinds.add(replace(argument, name=argument.name[len(layer.module) :]))
            self._arguments[value] = argument.name
        _require(len(kinds) == 1)
        self._names.append(kinds.pop().name)

    def outside(self) -> Iterator[Op]:
        forward, backward = self.stretches
        return (op for index, op in enumerate(self._ops) if index not in forward and index not in backward)

    def last_results(self, phase: int) -> list[Value]:
        """What the layer that runs last in this phase hands on."""
        return [self.layers[0 if phase else -1].made[place] for _, place in self.carried[phase]]

    def _sort_users(self) -> None:
        last, names = {*self.last_results(0), *self.last_results(1)}, set(self._arguments.values())
        streams = {stream for column in self._own_streams() for stream in column}
        uses: list[list[object]] = [[] for _ in self.layers]
        for op in self.outside():
            primitive = op.primitive
            _require(self._arguments.keys().isdisjoint(op.operands))
            _require(getattr(primitive, "stream", None) not in streams)
            is_own_gradient = isinstance(primitive, Grad) and primitive.of in names
            makers = [
                self._makers[x]
                for x in op.operands
                if x in self._makers and (is_own_gradient or x not in last)
            ]
            _require(makers or not is_own_gradient)
            for turn, place in makers:
                module = self.layers[turn].module
                if isinstance(primitive, Output):
                    uses[turn].append((place, replace(primitive, slot=0)))
                elif isinstance(primitive, Grad) and is_own_gradient and lies_in(primitive.of, module):
                    uses[turn].append((place, primitive.of[len(module) :]))
                else:
                    raise _NoLoop
                self.sinks[turn].append(op)
        _require(all(use == uses[0] for use in uses))

    def _own_streams(self) -> list[tuple[int, ...]]:
        """For each random stream that the layers do not share, every layer's."""
        columns = [
            column for column in zip(*(layer.streams for layer in self.layers)) if len(set(column)) > 1
        ]
        every = [stream for column in columns for stream in column]
        _require(len(set(every)) == len(every))
        return columns

    def _require_batch(self) -> None:
        """What is handed on must come from the batch, since plans take it to differ between ranks."""
        varying = {x for x, argument in self._func.arguments if argument.role in ("input", "buffer", "seed")}
        for op in self._ops[: self.stretches[0].start]:
            varying.update(() if varying.isdisjoint(op.operands) else op.results)
        _require(all(self.layers[0].inputs[port] in varying for port, _ in self.carried[0]))

    @property
    def loop(self) -> Loop:
        streams = self._own_streams()
        turns = [
            LoopTurn(
                layer.module,
                tuple(op.primitive.slot for op in sinks if isinstance(op.primitive, Output)),
                tuple(column[index] for column in streams),
            )
            for index, (layer, sinks) in enumerate(zip(self.layers, self.sinks))
        ]
        return Loop(tuple(turns), tuple(self._names))


def _backward_of(layers: Sequence[LayerOps]) -> range:
    return range(layers[-1].backward.start, layers[0].backward.stop)


class _Roller(Rewriter):
    """Keeps the first layer of each run."""

    def run(self, ops: Sequence[Op], wirings: Sequence[_Wiring]) -> None:
        stretches = {
            stretch.start: (number, phase)
            for number, wiring in enumerate(wirings)
            for phase, stretch in enumerate(wiring.stretches)
            if stretch
        }
        dropped = {op for wiring in wirings for sinks in wiring.sinks[1:] for op in sinks}
        # What stands for a layer's inputs inside each loop.
        inner: list[dict[Value, Value]] = [{} for _ in wirings]
        position = 0
        while position < len(ops):
            if position in stretches:
                number, phase = stretches[position]
                self._write_loop(ops, wirings[number], number, phase, inner[number])
                position = wirings[number].stretches[phase].stop
                continue
            op = ops[position]
            own = next((inner[n] for n, wiring in enumerate(wirings) if op in wiring.sinks[0]), None)
            if own is not None:
                self._copy_within(op, own)
            elif op not in dropped:
                self.copy(op)
            position += 1
        self.func.info = replace(self.func.info, loops=tuple(wiring.loop for wiring in wirings))
        self.finish()

    def _copy_within(self, op: Op, inner: dict[Value, Value]) -> None:
        self.location = op.location
        operands = [inner.get(value) or self.values[value] for value in op.operands]
        inner.update(zip(op.results, self.emit(op.primitive, *operands)))

    def _write_loop(
        self, ops: Sequence[Op], wiring: _Wiring, number: int, phase: int, inner: dict[Value, Value]
    ) -> None:
        first, carried = wiring.layers[0], wiring.carried[phase]
        body = [ops[position] for position in (first.backward if phase else first.forward)]
        given = [self.values[wiring.layers[-1 if phase else 0].inputs[port]] for port, _ in carried]
        self.location = body[0].location
        inner.update(zip((first.inputs[port] for port, _ in carried), self.emit(LoopBegin(number), *given)))
        for op in body:
            self._copy_within(op, inner)
        handed = self.emit(LoopEnd(number), *(inner[first.made[place]] for _, place in carried))
        self.values.update(zip(wiring.last_results(phase), handed))


def _wiring(func: FuncOp, ops: Sequence[Op], run: Sequence[LayerOps], least: int) -> _Wiring | None:
    """That of the run, or of the run without a layer at an end, where wiring often differs."""
    for layers in (run, run[1:], run[:-1], run[1:-1]):
        try:
            return _Wiring(func, ops, layers) if len(layers) >= least else None
        except _NoLoop:
            continue
    return None


@dataclass(frozen=True)
class RollPass(FuncPass):
    """Makes a loop of each run of `least` or more sibling modules with equal ops, one feeding the next."""

    name = "sw-roll"
    least: int = 4

    def run(self, func: FuncOp) -> None:
        if func.info.partitioned or func.info.plan or func.has_kernels:
            return
        finder, wirings = RunFinder(func), list[_Wiring]()
        for run in finder.runs(max(2, self.least)):
            wiring = _wiring(func, finder.ops, run, max(2, self.least))
            if wiring is not None and not any(_overlap(wiring, other) for other in wirings):
                wirings.append(wiring)
        if wirings:
            _Roller(func).run(finder.ops, wirings)


def _overlap(one: _Wiring, other: _Wiring) -> bool:
    pairs = zip(one.stretches, other.stretches)
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs)
