"""Finds sibling modules that follow one another with the same ops, wired in the same way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ...dialects.attributes import Origin
from ...dialects.func import FuncOp
from ...dialects.loops import lies_in
from ...dialects.ops import Op, Value
from ...dialects.primitives import Backward, Grad, Output


class LayerOps(NamedTuple):
    """A module's stretch of forward and of backward, each as a range of positions.

    `pattern` is the same for layers that do the same to their `inputs`, with their own random `streams`.
    `made` lists their ops' results.
    """

    module: str
    forward: range
    backward: range
    pattern: list[object]
    inputs: list[Value]
    made: list[Value]
    streams: list[int]


def _scopes(path: str) -> Iterator[tuple[str, str]]:
    """The modules that a path lies in, each after its parent."""
    parts = path.split(".") if path else []
    return pairwise(".".join(parts[:count]) for count in range(len(parts) + 1))


class RunFinder:
    """The runs of like layers in one function."""

    def __init__(self, func: FuncOp) -> None:
        self.ops = ops = list(func.ops())
        self._origins: dict[int, Origin] = {}
        self._kinds: dict[tuple[int, ...], int] = {}
        self._numbers: dict[object, int] = {}
        # By module, its first position in forward and in backward, and its children in the order of forward.
        self._starts: tuple[dict[str, int], dict[str, int]] = {}, {}
        self._children: dict[str, list[str]] = defaultdict(list)
        phase, seen = 0, set()
        for position, op in enumerate(ops):
            if type(op.primitive) is Backward:
                phase, seen = 1, set()
            elif id(op.location) not in seen and type(op.primitive) not in (Output, Grad):
                seen.add(id(op.location))
                if id(op.location) not in self._origins:
                    self._origins[id(op.location)] = op.origin
                if (module := self._origins[id(op.location)].module) not in self._starts[phase]:
                    self._note_start(module, phase, position)

    def _note_start(self, module: str, phase: int, position: int) -> None:
        for parent, scope in _scopes(module):
            if scope not in self._starts[phase]:
                self._starts[phase][scope] = position
                self._children[parent] += [] if phase else [scope]

    def runs(self, least: int, parent: str = "") -> Iterator[list[LayerOps]]:
        """The runs of at least `least` layers, outermost first. Those inside a run's layers are left out."""
        children, taken = self._children[parent], set()
        if len(children) >= least:
            layers = [*filter(None, map(self._layer, children, [None, *children], [*children[1:], None]))]
            for _, alike in groupby(layers, lambda layer: layer.pattern):
                if len(run := list(alike)) >= least:
                    taken.update(layer.module for layer in run)
                    yield run
        for child in children:
            yield from () if child in taken else self.runs(least, child)

    def _stretch(self, phase: int, module: str, before: str | None, after: str | None) -> range:
        """From the module's first op to that of the one `after`, or else as long as the one `before`."""
        starts = self._starts[phase]
        if (start := starts.get(module)) is None:
            return range(0)
        if after in starts:
            return range(start, starts[after])
        return range(start, min(len(self.ops), 2 * start - starts.get(before or module, start)))

    def _layer(self, module: str, before: str | None, after: str | None) -> LayerOps | None:
        forward, backward = self._stretch(0, module, before, after), self._stretch(1, module, after, before)
        if not forward or (not backward and module in self._starts[1]):
            return None
        layer = LayerOps(module, forward, backward, [len(forward)], [], [], [])
        pattern, places, numbers = layer.pattern, {}, {}
        for position in (*forward, *backward):
            op = self.ops[position]
            if (form := op.form) not in self._kinds:
                self._kinds[form] = self._kind(op)
            if (kind := self._kinds[form]) < 0:
                return None
            if id(op.location) not in places:
                places[id(op.location)] = self._place(op, module)
            pattern += kind, places[id(op.location)]
            for value in op.operands:
                if value not in numbers:
                    layer.inputs.append(value)
                    numbers[value] = -len(layer.inputs)
                pattern.append(numbers[value])
            for value in op.results:
                numbers[value] = len(layer.made)
                layer.made.append(value)
            if stream := getattr(op.primitive, "stream", None):
                layer.streams.extend([] if stream in layer.streams else [stream])
                pattern.append(layer.streams.index(stream))
        return layer

    def _kind(self, op: Op) -> int:
        """A number for what the op does, whatever its random stream, or -1 if it cannot stand in a loop."""
        primitive: Any = op.primitive
        if isinstance(primitive, Output | Grad | Backward) or primitive.bound_symbols:
            return -1
        primitive = replace(primitive, stream=1) if getattr(primitive, "stream", None) else primitive
        key = primitive, tuple(value.type for value in (*op.operands, *op.results))
        return self._numbers.setdefault(key, len(self._numbers))

    def _place(self, op: Op, module: str) -> Sequence[object]:
        file, line, path = self._origins.get(id(op.location)) or op.origin
        return (file, line, path[len(module) :]) if lies_in(path, module) else (file, line, path, None)
