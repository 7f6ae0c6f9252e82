"""Plans as JSON: each axis's role and each parameter's layout. Activations follow from those."""

import dataclasses
import math
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from textwrap import shorten
from typing import Any, NoReturn

import torch

from ..errors import ShardingError, ShardwrightError
from ..passes.budget import Level
from ..passes.plan.choice import AxisChoice
from ..sharding.hardware import PROFILES, Hardware, hardware_from
from ..sharding.json_file import read_json, write_json
from ..sharding.limits import MAX_PLAN_PARAMETERS
from ..sharding.mesh import Mesh
from ..sharding.names import FoldedTable, folded, folded_count
from ..sharding.paths import local_path
from ..sharding.roles import ROLES, Role
from ..sharding.syntax import parse_type
from ..sharding.tensor_type import TensorType
from .plans import (
    DATA_ENTRIES,
    FSDP,
    DataParallel,
    OneAxis,
    PipelineParallel,
    Plan,
    PlanItem,
    PlannedAxis,
    Solved,
    checked_entries,
    entry_for,
    in_order,
)
from .settings import Settings

FORMAT = "shardwright plan"
VERSION = 1
UNUSED = "none"
_SIZES, _LEVEL = ("keep_bytes", "bucket_bytes"), ("group", "layers")


def _options(kind: type) -> dict[str, Any]:
    """The options of an entry, with their defaults."""
    return {field.name: field.default for field in dataclasses.fields(kind) if field.name != "axis"}


def _axis_record(entry: OneAxis | None) -> dict[str, Any]:
    if entry is None:
        return {"role": UNUSED}
    record: dict[str, Any] = {"role": entry.role.name}
    if isinstance(entry, PlannedAxis) and entry.role.weighs_memory:
        return record | {"memory_price": entry.step.price}
    if isinstance(entry, PipelineParallel):
        return record | {name: getattr(entry, name) for name in _options(PipelineParallel)}
    if not isinstance(entry, DataParallel | FSDP):
        return record | {"own_batches": True} if entry.axis_plans("local")[0].local else record
    record["own_batches"] = True
    for name, default in _options(type(entry)).items():
        if (value := getattr(entry, name)) != default and value != math.inf:
            record[name] = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    return record


def write_plan(
    path: str | os.PathLike[str], mesh: Mesh, plan: Plan, parameters: Mapping[str, TensorType]
) -> None:
    entries = {entry.axis: entry for entry in plan if isinstance(entry, OneAxis)}
    axes = {axis: {"size": mesh.size(axis)} | _axis_record(entries.get(axis)) for axis in mesh.axes}
    record: dict[str, Any] = {"axes": axes}
    for entry in plan:
        if isinstance(entry, PlannedAxis) and entry.role.weighs_memory:
            hardware = entry.step.hardware
            record["hardware"] = (
                hardware.name if PROFILES.get(hardware.name) == hardware else hardware.record()
            )
        if isinstance(entry, Solved):
            limits = {"keep_bytes": entry.keep_bytes, "bucket_bytes": entry.bucket_bytes}
            record |= {key: "all" if n == sys.maxsize else n for key, n in limits.items() if n is not None}
            record |= {"recompute": dict(zip(_LEVEL, entry.recompute))} if entry.recompute else {}
    record["parameters"] = {name: str(tensor) for name, tensor, _ in folded(parameters.items())}
    write_json(path, FORMAT, VERSION, record)


class _PlanReader:
    def __init__(self, path: str | os.PathLike[str], mesh: Mesh, names: Iterable[str]) -> None:
        self.path, self.mesh, self.names = os.fspath(path), mesh, list(names)
        self.record = read_json(path, FORMAT, VERSION)

    def fail(self, cause: str, remedy: str) -> NoReturn:
        raise ShardingError(f"{self.path}: {shorten(cause, 400)}.\n  {remedy}.") from None

    def table(self, value: Any, what: str, keys: Collection[str] | None = None) -> dict[str, Any]:
        if not isinstance(value, dict):
            self.fail(f"{what} is {value!r}", "Write an object in braces")
        for key in value if keys is not None else ():
            if key not in (keys or ()):
                self.fail(f"{what} has the unknown key {key!r}", f"Its keys are {', '.join(keys or ())}")
        return value

    def require_mesh(self, axes: dict[str, Any]) -> None:
        """Axes are matched by name, since the keys of a JSON object have no order."""
        written = {axis: self.table(entry, f"the axis {axis!r}").get("size") for axis, entry in axes.items()}
        actual = dict(zip(self.mesh.axes, self.mesh.sizes))
        for index, axis in enumerate(actual | written):
            if axis not in written or axis not in actual or written[axis] != actual[axis]:
                theirs, ours = (f"{axis}={s[axis]!r}" if axis in s else "missing" for s in (written, actual))
                raise ShardingError(
                    f"{self.path} is a plan for another mesh: axis {index} is {theirs} there, "
                    f"and {ours} here.\n  Use its mesh, or write a new one with explain(...).save_plan(path)."
                )

    def hardware(self) -> Hardware:
        value = self.record.get("hardware", "h100")
        if isinstance(value, dict):
            return hardware_from(value, self.path)
        if not isinstance(value, str) or value not in PROFILES:
            self.fail(
                f"there is no hardware {value!r}", f"Use {' or '.join(PROFILES)}, or an object of figures"
            )
        return PROFILES[value]

    def data_entry(self, axis: str, role: Role, record: dict[str, Any]) -> OneAxis:
        kind = DATA_ENTRIES[role]
        self.table(record, f"the axis {axis!r}", ["size", "role", "own_batches", *_options(kind)])
        options = {name: value for name, value in record.items() if name in _options(kind)}
        for name, value in options.items():
            if name.endswith("dtype") and value is not None:
                options[name] = vars(torch).get(str(value), value)
        if not isinstance(keeps := options.get("keep_gathered"), bool | None):
            self.fail(f"keep_gathered is {keeps!r}", "Write true or false")
        try:
            entry = kind(axis, **options)
            Settings(self.mesh, (entry,))
        except ShardwrightError as error:
            raise ShardingError(f"{self.path}: {error}") from None
        return entry

    def pipeline_entry(self, axis: str, record: dict[str, Any]) -> OneAxis:
        options = _options(PipelineParallel)
        self.table(record, f"the axis {axis!r}", ["size", "role", "own_batches", *options])
        try:
            return PipelineParallel(
                axis, **{name: record.get(name, usual) for name, usual in options.items()}
            )
        except ShardwrightError as error:
            raise ShardingError(f"{self.path}: {error}") from None

    def entry(self, axis: str, record: dict[str, Any]) -> OneAxis | None:
        name, own, names = record.get("role"), record.get("own_batches", False), (*ROLES, UNUSED)
        if name not in names:
            self.fail(f"the role of {axis!r} is {name!r}", f"Use one of {', '.join(names)}")
        role, data_roles = ROLES.get(name), sorted(role.name for role in ROLES.values() if role.splits_batch)
        if not isinstance(own, bool) or (own and name not in data_roles):
            remedy = f"It is true or false, and true only for {' or '.join(data_roles)}"
            self.fail(f"own_batches is {own!r} on {axis!r}", remedy)
        if own and role in DATA_ENTRIES:
            return self.data_entry(axis, role, record)
        if role is not None and role.splits_layers:
            return self.pipeline_entry(axis, record)
        self.table(record, f"the axis {axis!r}", ["size", "role", "own_batches", "memory_price"])
        price = record.get("memory_price", 0.0)
        if type(price) not in (int, float) or not 0 <= price <= 1:
            self.fail(f"memory_price is {price!r}", "Write the seconds that a byte is worth, from 0 to 1")
        return role and entry_for(AxisChoice(axis, role, False, price, self.hardware()), own)

    def count(self, key: str) -> int | None:
        value = self.record.get(key)
        if value not in (None, "all") and (type(value) not in (int, float) or not 0 <= value <= sys.maxsize):
            self.fail(f"{key} is {value!r}", 'Write a number of bytes, or "all"')
        return None if value is None else sys.maxsize if value == "all" else int(value)

    def level(self) -> Level:
        if (record := self.record.get("recompute")) is None:
            return ()
        level = self.table(record, "recompute", _LEVEL).get("group", 1), record.get("layers")
        if any(type(count) is not int or not 0 <= count <= sys.maxsize for count in level) or not level[0]:
            self.fail(f"recompute is {record!r}", 'Write, for example, {"layers": 12, "group": 1}')
        return level

    def tensor(self, name: str, text: Any, roles: Mapping[str, Role]) -> TensorType:
        example = 'Write a type such as "f32[64@tp, 16]"'
        if not isinstance(text, str):
            self.fail(f"{name!r} is {text!r}", example)
        try:
            written = parse_type(text)
            tensor = written.canonical(self.mesh)
        except ShardwrightError as error:
            self.fail(f"{name!r} is {text!r}: {str(error).splitlines()[0].rstrip('.')}", example)
        if tensor.pending or not all(placement.is_split for _, placement in tensor.layout):
            self.fail(f"{name!r} is {text!r}, but a parameter can only be split or whole", example)
        for axis, placement in tensor.layout:
            if placement.home is not None and not (axis in roles and roles[axis].splits_layers):
                self.fail(
                    f"{name!r} is on one rank along {axis!r}, which has no stages", "Make its role pipeline"
                )
            if placement.home is None and not (axis in roles and roles[axis].splits_parameters):
                self.fail(
                    f"{name!r} is split along {axis!r}, whose role does not split parameters in use",
                    f"Leave {axis!r} out, as fsdp splits them at rest by itself, or make its role tensor",
                )
        return tensor.without(axis for axis in roles if self.mesh.size(axis) == 1).canonical(self.mesh)

    def parameters(self, roles: Mapping[str, Role]) -> dict[str, TensorType]:
        """Each parameter's type, and that of the first one that the model lacks."""
        table = self.table(self.record.get("parameters"), "parameters")
        if sum(folded_count(pattern) or 1 for pattern in table) > MAX_PLAN_PARAMETERS:
            self.fail(f"it names more than {MAX_PLAN_PARAMETERS} parameters", "Shorten its ranges")
        types = FoldedTable({pattern: self.tensor(pattern, text, roles) for pattern, text in table.items()})
        found: dict[str, TensorType] = {}
        for name in self.names:
            for tensor in types.values_of(name):
                if name in found:
                    self.fail(f"two ranges cover {name!r}", "Shorten one of them")
                found[name] = tensor
        return found | types.first_outside(found)

    def plan(self) -> Plan:
        self.table(self.record, "the plan", ["axes", "hardware", *_SIZES, "recompute", "parameters"])
        axes = self.table(self.record.get("axes"), "axes")
        self.require_mesh(axes)
        entries = [entry for axis in self.mesh.axes if (entry := self.entry(axis, axes[axis]))]
        parameters = self.parameters({entry.axis: entry.role for entry in entries})
        keep_bytes, bucket_bytes = map(self.count, _SIZES)
        solved = Solved(keep_bytes, bucket_bytes, self.path, tuple(parameters.items()), self.level())
        return in_order([*entries, solved], self.mesh)


def checked_plan(plan: PlanItem | Iterable[PlanItem] | None, mesh: Mesh, subject: object) -> Plan:
    """What a caller passed as a plan for `subject`: an entry, several, or the path of a file."""
    if isinstance(plan, Iterable) and not isinstance(plan, str):
        given = tuple(plan)
    else:
        given = () if plan is None else (plan,)
    if len(given) == 1 and isinstance(given[0], str | os.PathLike) and os.path.exists(local_path(given[0])):
        names = dict(subject.named_parameters()) if isinstance(subject, torch.nn.Module) else ()
        return _PlanReader(given[0], mesh, names).plan()
    return checked_entries(given, mesh)
