"""Finds a model's repeated layers, and makes a short copy of a function that has many."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from ...dialects.builder import Builder, remove_dead_ops
from ...dialects.func import FuncOp
from ...dialects.ops import Value, types_of
from ...dialects.primitives import Backward, Grad, Output
from ...errors import IRError

_NUMBERED = re.compile(r"(^|\.)\d+(?=\.|$)")


@lru_cache(maxsize=1 << 14)
def layer_of(path: str) -> tuple[str, str]:
    """For "a.3.b": the layer "a.3", and the path "a.*.b" that its equals share."""
    found = _NUMBERED.search(path)
    return (path[: found.end()], f"{path[: found.end(1)]}*{path[found.end() :]}") if found else ("", path)


def _equal_layers(func: FuncOp) -> list[list[str]]:
    """Groups of layers that have the same ops on the same types, each in the order in which they run."""
    contents: dict[str, list[Hashable]] = defaultdict(list)
    for op in func.ops():
        layer, shared_path = layer_of(op.origin.module)
        if layer:
            contents[layer].append((shared_path, op.name, types_of(op.results)))
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for layer, ops in contents.items():
        groups[tuple(ops)].append(layer)
    return list(groups.values())


def shortened(func: FuncOp, count: int) -> FuncOp | None:
    """A function with only `count` of each group of equal layers, at least two, if one can be made.

    It stands in for the whole when costs are estimated. It does not compute the same thing.
    """
    groups = _equal_layers(func)
    group_of = {layer: index for index, group in enumerate(groups) for layer in group}
    dropped = {layer for group in groups for layer in group[count - 1 : -1]}
    builder = Builder(func.mesh, types_of(func.block.args))
    values: dict[Value, Value] = dict(zip(func.block.args, builder.block.args))
    unused = {a.name for a in func.info.arguments if a.role == "param" and layer_of(a.name)[0] in dropped}
    latest: dict[Hashable, list[Value]] = {}
    seen: Counter[str] = Counter()
    try:
        for op in func.ops():
            layer, primitive = layer_of(op.origin.module)[0], op.primitive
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
