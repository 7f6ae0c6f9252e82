"""Finds a model's repeated layers, and makes a short copy of a function that has many.

Layers are sibling modules that do the same heavy ops, one feeding the next. What they are called, and what
holds them, plays no part.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...dialects.builder import Builder, remove_dead_ops
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, types_of
from ...dialects.primitives import Backward, Grad, Output
from ...errors import IRError


class LayerPath(NamedTuple):
    """The layer that a module or parameter lies in, or "", and a key that its twins in like layers share."""

    layer: str
    twins: Hashable


def is_heavy(op: Op) -> bool:
    """Whether arithmetic bounds it."""
    return op.primitive.flops(types_of(op.operands), types_of(op.results)) != 0


def _scopes(path: str) -> list[str]:
    """The modules that a path lies in, outermost first: "a", "a.b" and "a.b.c" for "a.b.c"."""
    parts = path.split(".") if path else []
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


class Layers:
    """The layers of one function, found in its forward."""

    def __init__(self, func: FuncOp) -> None:
        self._ops = func.forward_ops()
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        # By module, the positions of the heavy ops within it.
        self._heavy: dict[str, list[int]] = defaultdict(list)
        for position, op in enumerate(self._ops):
            scopes = _scopes(op.origin.module) if is_heavy(op) else []
            for parent, scope in zip(["", *scopes], scopes):
                self._children[parent][scope] = None
                self._heavy[scope].append(position)
        self._kinds = self._within("")
        self._paths: dict[str, LayerPath] = {}

    def of(self, path: str) -> LayerPath:
        if path not in self._paths:
            layer = next((scope for scope in _scopes(path) if scope in self._kinds), "")
            self._paths[path] = LayerPath(layer, (self._kinds.get(layer), path[len(layer) :]))
        return self._paths[path]

    def _within(self, scope: str) -> dict[str, str]:
        """The layers below a module, each with the first layer of its kind."""
        inner = {child: self._within(child) for child in self._children[scope]}
        # Two linear layers in a row are no reason to look inside a block.
        blocks = {
            child: {layer: kind for layer, kind in layers.items() if len(self._heavy[layer]) > 1}
            for child, layers in inner.items()
        }
        alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for child in inner:
            alike[tuple(self._ops[position].name for position in self._heavy[child])].append(child)
        found = {
            child: children[0]
            for children in alike.values()
            # Of two stacks in a row, the blocks are the layers.
            if len(children) >= max(2, len(blocks[children[0]])) and self._feeds(*children[:2])
            for child in children
        }
        has_layers = bool(found)
        for child in (child for child in inner if child not in found):
            found |= (blocks[child] or {child: child}) if has_layers else inner[child]
        return found

    def _feeds(self, first: str, second: str) -> bool:
        """Whether one module's work needs the other's, unlike that of experts or of q, k and v."""
        sources, reached = set(self._heavy[first]), set[Value]()
        for position in range(self._heavy[first][0], self._heavy[second][-1] + 1):
            op = self._ops[position]
            if position in sources or not reached.isdisjoint(op.operands):
                reached.update(op.results)
        return any(not reached.isdisjoint(self._ops[position].operands) for position in self._heavy[second])


def layer_bytes(sizes: Mapping[str, int]) -> int:
    """The size of a layer, from the parameters' names and sizes alone, or 0 if there are no layers.

    They are the equal sibling modules that hold the most between them.
    """
    contents: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for name, count in sizes.items():
        for end in (index for index, letter in enumerate(name) if letter == "."):
            contents[name[:end]].append((name[end:], count))
    twins = Counter((path.rpartition(".")[0], frozenset(held)) for path, held in contents.items() if held[1:])
    found = [(sum(size for _, size in held), count) for (_, held), count in twins.items() if count > 1]
    return max(found, key=lambda item: (item[0] * item[1], -item[0]), default=(0, 0))[0]


def _equal_layers(func: FuncOp, layers: Layers) -> list[list[str]]:
    """Groups of layers that have the same ops on the same types, each in the order in which they run."""
    contents: dict[str, list[Hashable]] = defaultdict(list)
    for op in func.ops():
        layer, twins = layers.of(op.origin.module)
        if layer:
            contents[layer].append((twins, op.name, types_of(op.results)))
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for layer, ops in contents.items():
        groups[tuple(ops)].append(layer)
    return list(groups.values())


def shortened(func: FuncOp, count: int) -> FuncOp | None:
    """A function with only `count` of each group of equal layers, at least two, if one can be made.

    It stands in for the whole when costs are estimated. It does not compute the same thing.
    """
    layers = Layers(func)
    groups = _equal_layers(func, layers)
    group_of = {layer: index for index, group in enumerate(groups) for layer in group}
    dropped = {layer for group in groups for layer in group[count - 1 : -1]}
    builder = Builder(func.mesh, types_of(func.block.args))
    values: dict[Value, Value] = dict(zip(func.block.args, builder.block.args))
    unused = {a.name for a in func.info.arguments if a.role == "param" and layers.of(a.name)[0] in dropped}
    latest: dict[Hashable, list[Value]] = {}
    seen: Counter[str] = Counter()
    try:
        for op in func.ops():
            layer, primitive = layers.of(op.origin.module)[0], op.primitive
            seen[layer] += 1
            twin = (group_of.get(layer), seen[layer])
            if isinstance(primitive, Grad) and primitive.of in unused:
                continue
            if layer in dropped and not isinstance(primitive, Grad | Backward | Output):
                # What a dropped layer makes is taken from the same op in the equal layer that ran last.
                values.update(zip(op.results, latest[twin]))
                continue
            builder.location = op.location
            latest[twin] = list(builder.emit(primitive, *(values[value] for value in op.operands)))
            values.update(zip(op.results, latest[twin]))
    except (KeyError, IRError):
        return None
    remove_dead_ops(builder.block)
    arguments = []
    for value, argument in zip(list(builder.block.args), func.info.arguments):
        if argument.name in unused and value.first_use is None:
            builder.block.erase_arg(value)
        else:
            arguments.append(argument)
    return FuncOp.of(func.symbol, replace(func.info, arguments=tuple(arguments)), builder.block)
