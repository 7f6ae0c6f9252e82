"""Plans: what each axis of the mesh is for."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, TypeAlias

import torch

from ..dialects.program_info import AxisPlan, ProgramInfo
from ..errors import ShardingError
from ..passes.budget import Level
from ..passes.plan.choice import AxisChoice, RolePass
from ..passes.plan.context_parallel import ContextParallelPass
from ..passes.plan.data_parallel import DataParallelPass, ExpertParallelPass, FSDPPass
from ..passes.plan.pipeline_parallel import PipelineParallelPass, require_microbatches
from ..passes.plan.tensor_parallel import TensorParallelPass
from ..sharding import roles
from ..sharding.hardware import Hardware, find_hardware
from ..sharding.mesh import MICROBATCH, Mesh
from ..sharding.schedules import FASTEST, schedules_named
from ..sharding.tensor_type import TensorType

Batch: TypeAlias = Literal["local", "global"]


def _require_bytes(plan: object, name: str) -> None:
    value = getattr(plan, name)
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0
    ):
        raise ShardingError(
            f"{type(plan).__name__}'s {name} is {value!r}.\n  Pass a number of bytes, or None."
        )


class OneAxis:
    """The base of the entries that give one axis its role."""

    axis: str

    def as_pass(self, batch: Batch) -> RolePass:
        raise NotImplementedError

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return [self.as_pass(batch).plan]

    @property
    def role(self) -> roles.Role:
        return self.axis_plans("local")[0].role


@dataclass(frozen=True)
class DataParallel(OneAxis):
    """Splits the batch along `axis`, and replicates the parameters.

    Gradients travel in buckets of about `bucket_bytes`, by default a layer. With 0, each travels alone.
    """

    axis: str
    _: KW_ONLY
    bucket_bytes: int | None = None

    def __post_init__(self) -> None:
        _require_bytes(self, "bucket_bytes")

    def as_pass(self, batch: Batch) -> RolePass:
        return DataParallelPass(self.axis, batch)


@dataclass(frozen=True)
class FSDP(OneAxis):
    """Splits the batch along `axis`. Parameters, gradients and optimizer state rest split.

    That is on dimension 0, unless a large parameter would split unevenly there.

    Parameters and gradients travel in buckets of about `bucket_bytes`. Gathered parameters stay
    until backward if `keep_gathered` is true, and are gathered again if it is false. Otherwise as
    many stay as fit: within `memory` bytes a rank for the whole step if that is given, and else
    within a small fixed allowance.

    With `param_dtype`, parameters are gathered and computed with in that type while they rest in
    their own. Gradients are reduced in `reduce_dtype`, by default the parameters' own.
    """

    axis: str
    _: KW_ONLY
    bucket_bytes: int | None = None
    keep_gathered: bool | None = None
    memory: int | None = None
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        _require_bytes(self, "bucket_bytes")
        _require_bytes(self, "memory")

    def as_pass(self, batch: Batch) -> RolePass:
        return FSDPPass(self.axis, batch)


@dataclass(frozen=True)
class ExpertParallel(FSDP):
    """Splits the batch along `axis`. A mixture's experts stay split along it, and tokens travel to them.

    Other parameters rest split as under `FSDP`, whose options it takes.
    """

    def as_pass(self, batch: Batch) -> RolePass:
        return ExpertParallelPass(self.axis, batch)


@dataclass(frozen=True)
class TensorParallel(OneAxis):
    """Splits the work inside layers along `axis`.

    `layouts` maps names of parameters or modules, in which `*` matches anything, to "colwise",
    "rowwise", `Shard(d)` or `Replicate()`. Other parameters' layouts are inferred from the graph.
    With `sequence`, norms and residuals work on shards of the sequence.
    """

    axis: str
    layouts: Mapping[str, Any] | None = None
    sequence: bool = False

    def as_pass(self, batch: Batch) -> RolePass:
        return TensorParallelPass(self.axis, self.sequence)


@dataclass(frozen=True)
class ContextParallel(OneAxis):
    """Splits the sequence along `axis`, whose ranks pass the same batch. Parameters rest as under FSDP."""

    axis: str

    def as_pass(self, batch: Batch) -> RolePass:
        return ContextParallelPass(self.axis)


@dataclass(frozen=True)
class PipelineParallel(OneAxis):
    """Splits the layers into stages along `axis`, whose ranks pass the same batch and all get the outputs.

    The batch goes through them as `microbatches`, by the `schedule` "gpipe", "1f1b", "interleaved" or
    "zero-bubble". What is left open is chosen for the least time that fits in memory.
    """

    axis: str
    microbatches: int | None = None
    schedule: str = FASTEST

    def __post_init__(self) -> None:
        require_microbatches(self.microbatches)
        schedules_named(self.schedule)

    def as_pass(self, batch: Batch) -> RolePass:
        return PipelineParallelPass(self.axis, self.microbatches, self.schedule)


@dataclass(frozen=True, init=False)
class Auto:
    """Lets the planner choose the fastest layouts along `axes`, by default all that no entry names.

    A step must fit in `memory` bytes a rank, Adam's state included, or by default in the device.
    Activations are recomputed if that is the fastest way to fit.
    `data` names the axes along which ranks pass their own batches. Along the others they pass the
    same one. Times are predicted for `hardware`, which is as in `explain`.

    A `TensorParallel` entry for one of the same axes only pins the layouts that it names.
    """

    axes: tuple[str, ...]
    memory: float | None
    data: tuple[str, ...]
    hardware: Hardware | None = field(repr=False)

    def __init__(
        self,
        *axes: str,
        memory: float | None = None,
        data: str | Iterable[str] = (),
        hardware: str | os.PathLike[str] | Hardware | None = None,
    ) -> None:
        names = tuple(data) if isinstance(data, Iterable) and not isinstance(data, str) else (data,)
        for name in (*axes, *names):
            if not isinstance(name, str):
                raise ShardingError(
                    f"{name!r} is not the name of an axis.\n  Write Auto('dp', 'tp', data='dp')."
                )
        found = None if hardware is None else find_hardware(hardware)
        vars(self).update(axes=axes, memory=memory, data=names, hardware=found)
        _require_bytes(self, "memory")

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        """The roles until the planner has run. Along data axes that is FSDP, which needs the least."""
        return [
            AxisPlan(axis, roles.FSDP, batch == "local") if axis in self.data else AxisPlan(axis, roles.AUTO)
            for axis in self.axes
        ]


@dataclass(frozen=True)
class Pinned:
    """A `TensorParallel` entry whose axis the planner has."""

    entry: TensorParallel

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return []


@dataclass(frozen=True)
class PlannedAxis(OneAxis):
    """An axis with the role that the planner or a plan file gave it.

    Unless it `takes_batch_option`, all ranks along it pass one batch.
    """

    step: AxisChoice
    takes_batch_option: bool = False

    @property
    def axis(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.step.axis

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return [AxisPlan(self.axis, self.step.role, self.takes_batch_option and batch == "local")]

    def as_pass(self, batch: Batch) -> RolePass:
        return replace(self.step, local=self.axis_plans(batch)[0].local).as_pass()


@dataclass(frozen=True)
class Solved:
    """What the planner or a plan file says besides the roles. A `file` gives each parameter's type in use."""

    keep_bytes: int | None = None
    bucket_bytes: int | None = None
    file: str = ""
    parameters: tuple[tuple[str, TensorType], ...] = ()
    recompute: Level = ()

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return []


Entry: TypeAlias = OneAxis | Auto | Pinned | Solved
Plan: TypeAlias = tuple[Entry, ...]
# What a caller may pass as a plan, alone or in a list: an entry, or the path of a plan file.
PlanItem: TypeAlias = Entry | str | os.PathLike[str]


# The entries that have options of their own, for an axis along which ranks may pass their own batches.
DATA_ENTRIES: dict[roles.Role, type[DataParallel | FSDP]] = {
    roles.DATA: DataParallel,
    roles.FSDP: FSDP,
    roles.EXPERT: ExpertParallel,
}


def entry_for(choice: AxisChoice, has_own_batches: bool) -> OneAxis:
    """The entry for what the planner or a plan file has chosen."""
    if has_own_batches and choice.role in DATA_ENTRIES:
        return DATA_ENTRIES[choice.role](choice.axis)
    return PlannedAxis(choice, has_own_batches)


def entry_by_hand(axis: str, role: roles.Role) -> OneAxis:
    """The entry that a person would write for a role."""
    if role in (roles.TENSOR, roles.SEQUENCE):
        return TensorParallel(axis, sequence=role == roles.SEQUENCE)
    if role == roles.CONTEXT:
        return ContextParallel(axis)
    if role == roles.PIPELINE:
        return PipelineParallel(axis)
    return entry_for(AxisChoice(axis, role), role.splits_batch)


def with_schedule_of(info: ProgramInfo, plan: Plan) -> Plan:
    """The plan with the micro-batches and the schedule that a program of it has."""
    if (pipelining := info.pipelining) is None:
        return plan
    settled = PipelineParallel(pipelining.axis, info.mesh.size(MICROBATCH), pipelining.schedule)
    return tuple(settled if isinstance(x, OneAxis) and x.axis == settled.axis else x for x in plan)


def in_order(entries: Iterable[Entry], mesh: Mesh) -> Plan:
    """The entries in the order in which they are applied."""

    def order(entry: Entry) -> tuple[float, int]:
        if not isinstance(entry, OneAxis):
            return math.inf, isinstance(entry, Solved)
        return entry.as_pass("local").turn, mesh.index(entry.axis)

    return tuple(sorted(entries, key=order))


def _require_axes(entry: Entry, axes: Iterable[str], mesh: Mesh) -> None:
    for axis in axes:
        try:
            mesh.index(axis)
        except ShardingError as error:
            cause, _, remedy = str(error).partition("\n")
            raise ShardingError(
                f"{cause}\n  The name comes from {type(entry).__name__}({axis!r}).\n{remedy}"
            ) from None


def _with_axes(auto: Auto, entries: list[Entry], mesh: Mesh) -> Auto:
    _require_axes(auto, auto.data, mesh)
    taken = {entry.axis for entry in entries if isinstance(entry, OneAxis)}
    axes = sorted(auto.axes or set(mesh.axes) - taken, key=mesh.index)
    if not axes:
        raise ShardingError("Auto has no axis left to plan.\n  Name its axes, or leave it out.")
    for axis in auto.data:
        if axis not in axes:
            raise ShardingError(f"Auto does not plan its data axis {axis!r}.\n  Name it among its axes too.")
    return Auto(*axes, memory=auto.memory, data=auto.data, hardware=auto.hardware)


def _axes_of(entry: Entry) -> list[str]:
    return [role.axis for role in entry.axis_plans("local")]


def checked_entries(given: Sequence[object], mesh: Mesh) -> Plan:
    """The entries in the order in which they are applied, whatever order they came in."""
    entries: list[Entry] = []
    for entry in given:
        if not isinstance(entry, Entry):
            is_missing = isinstance(entry, str | os.PathLike) and not os.path.exists(entry)
            raise ShardingError(
                f"{entry!r} is not a plan{', and there is no such file' if is_missing else ''}.\n"
                "  Pass a list such as [sw.FSDP('dp'), sw.TensorParallel('tp')], "
                "or the path of a plan file on its own."
            )
        if not mesh.axes:
            axis = next(iter(_axes_of(entry)), "dp")
            raise ShardingError(
                f"the plan {list(given)} needs a mesh.\n"
                f"  Pass init_device_mesh(device_type, (ranks,), mesh_dim_names=({axis!r},))."
            )
        _require_axes(entry, _axes_of(entry), mesh)
        entries.append(entry)
    autos = [_with_axes(entry, entries, mesh) for entry in entries if isinstance(entry, Auto)]
    if len(autos) > 1:
        raise ShardingError("the plan has two Auto entries.\n  Name all their axes in one.")
    for auto in autos:
        shared = set(auto.axes) - set(auto.data)
        entries = [
            Pinned(entry)
            if isinstance(entry, TensorParallel) and entry.layouts and entry.axis in shared
            else entry
            for entry in entries
            if not isinstance(entry, Auto)
        ] + autos
    axes = [axis for entry in entries for axis in _axes_of(entry)]
    for index, axis in enumerate(axes):
        if axis in axes[:index]:
            raise ShardingError(f"the plan uses the axis {axis!r} twice.\n  Give each axis one role.")
    # Planning refuses what roles cannot share, before any parameter is moved.
    functools.reduce(
        ProgramInfo.planning, (x for e in entries for x in e.axis_plans("local")), ProgramInfo(mesh)
    )
    return in_order(entries, mesh)
