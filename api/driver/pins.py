"""Matches a plan's patterns against a module's parameters."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate, Shard

from ...dialects.program_info import Pin, ProgramInfo
from ...errors import ShardingError
from ...runtime.tensors.dtensors import type_with
from ...sharding.mesh import Mesh
from ...sharding.placement import split
from ...sharding.tensor_type import Layout, TensorType
from ..plans import Pinned, Plan, Solved, TensorParallel


@dataclass
class Choice:
    """A parameter's layout in use, and what is settled about it. It is open along the other tensor axes."""

    layout: Layout = ()
    pins: dict[str, Pin] = field(default_factory=dict)

    @staticmethod
    def settled(layout: Layout, info: ProgramInfo) -> "Choice":
        return Choice(layout, {axis: Pin(axis) for axis in info.layout_axes})


def _matches(module: nn.Module, pattern: str) -> Iterator[tuple[str, nn.Parameter, str]]:
    """Each parameter that the pattern covers, with the name that it matched: its own, or a module's."""
    regex = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        parts = name.split(".")
        prefixes = (".".join(parts[:count]) for count in range(len(parts), -1, -1))
        if (matched := next(filter(regex.fullmatch, prefixes), None)) is not None:
            yield name, parameter, matched


def _requests(module: nn.Module, entry: TensorParallel, strict: bool) -> dict[int, tuple[str, Any]]:
    """The name of each parameter, by id, and what is asked for it. The closest match wins, then the first."""
    best: dict[int, tuple[tuple[int, int], str, Any]] = {}
    if entry.layouts is not None and not hasattr(entry.layouts, "items"):
        raise ShardingError(f"layouts is {entry.layouts!r}.\n  Pass a dict such as {{'*.up': 'colwise'}}.")
    for pattern, how in (entry.layouts or {}).items():
        source = f"  The layout comes from TensorParallel({entry.axis!r}, {{{pattern!r}: {how!r}}})."
        if how not in ("colwise", "rowwise") and type(how) not in (Shard, Replicate):
            raise ShardingError(
                f'{how!r} is not a layout.\n{source}\n  Use "colwise", "rowwise", Shard(d) or Replicate().'
            )
        found = list(_matches(module, pattern)) if isinstance(pattern, str) else []
        if not found and strict:
            names = [name for name, _ in (*module.named_modules(), *module.named_parameters()) if name]
            close = difflib.get_close_matches(str(pattern), names, 3, 0) or ["its parameters"]
            raise ShardingError(
                f"the pattern {pattern!r} matches no parameter and no module that has one.\n{source}\n"
                f"  Use whole names, with * for any part. The closest are {', '.join(map(repr, close))}."
            )
        fitting = [
            item for item in found if not isinstance(how, Shard) or -item[1].dim() <= how.dim < item[1].dim()
        ]
        # A module's bias may lack the dimension that its weight is split on, and is then inferred.
        for name, parameter, matched in found:
            if (matched == name or not fitting) and not any(name == item[0] for item in fitting):
                dims = " or ".join(f"Shard({dim})" for dim in range(parameter.dim())) or "Replicate()"
                raise ShardingError(
                    f"cannot split {name!r} {type_with(parameter)} on dimension {getattr(how, 'dim', 0)}: "
                    f"it has {parameter.dim()} dimensions.\n{source}\n"
                    f"  Use {dims}, or leave the pattern out to have the layout inferred."
                )
        for name, parameter, matched in fitting:
            closeness = (name.count(".") - matched.count(".") + (not matched), pattern.count("*"))
            if id(parameter) not in best or closeness < best[id(parameter)][0]:
                best[id(parameter)] = closeness, name, how
    return {key: (name, how) for key, (_, name, how) in best.items()}


def _provisional_dim(owner: nn.Module, parameter: nn.Parameter, rowwise: bool) -> int | None:
    """What the graph will say for torch's own layers, so that they can rest split before it is traced."""
    if parameter.dim() == 1:
        return None if rowwise else 0
    return (
        int(rowwise)
        if type(owner) is nn.Linear
        else int(not rowwise)
        if type(owner) is nn.Embedding
        else None
    )


def _from_file(module: nn.Module | None, entry: Solved, strict: bool) -> dict[int, TensorType]:
    def refuse(difference: str) -> None:
        if strict:
            raise ShardingError(
                f"{entry.file} is a plan for another model: {difference}.\n"
                "  Correct the file, or write a new one with explain(...).save_plan(path)."
            )

    written, found = dict(entry.parameters), {}
    for name, parameter in module.named_parameters() if module is not None else ():
        tensor, actual = written.pop(name, None), type_with(parameter)
        if tensor is None:
            refuse(f"it lacks the parameter {name!r}")
        elif tensor.whole != actual:
            refuse(f"{name!r} is {tensor.whole} there, and {actual} here")
        else:
            found[id(parameter)] = tensor
    for name in written:
        refuse(f"it has a parameter {name!r}, which this model lacks")
    return found


def initial_choices(
    module: nn.Module | None, mesh: Mesh, plan: Plan, strict: bool = True
) -> dict[int, Choice]:
    """What the plan says of each parameter, by its id, before any graph is seen.

    If `strict`, a pattern that matches nothing is an error.
    """
    parameters = {id(parameter): parameter for parameter in module.parameters()} if module is not None else {}
    choices = {key: Choice() for key in parameters}
    for entry in plan:
        if isinstance(entry, Solved) and entry.file:
            info = ProgramInfo(mesh, plan=tuple(role for item in plan for role in item.axis_plans("local")))
            for key, tensor in _from_file(module, entry, strict).items():
                choices[key] = Choice.settled(tensor.layout, info)
        entry = entry.entry if isinstance(entry, Pinned) else entry
        if not isinstance(entry, TensorParallel):
            continue
        root = module if module is not None else nn.Module()
        for key, (name, how) in _requests(root, entry, strict).items():
            parameter, choice, path = parameters[key], choices[key], name.rpartition(".")[0]
            if isinstance(how, str):
                choice.pins[entry.axis] = Pin(entry.axis, how, path)
                dim = _provisional_dim(root.get_submodule(path), parameter, how == "rowwise")
            else:
                choice.pins[entry.axis] = Pin(entry.axis)
                dim = how.dim % parameter.dim() if isinstance(how, Shard) else None
            if dim is not None and mesh.size(entry.axis) > 1:
                choice.layout = type_with(parameter, choice.layout).placed(entry.axis, split(dim)).layout
    return choices
