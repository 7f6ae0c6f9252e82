"""Plans: what each axis of the mesh is for."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import torch

from ..dialects.program_info import AxisPlan
from ..errors import ShardingError
from ..passes.func_pass import FuncPass
from ..passes.plan.data_parallel import DataParallelPass, FSDPPass
from ..passes.plan.tensor_parallel import TensorParallelPass
from ..sharding.mesh import Mesh

Batch: TypeAlias = Literal["local", "global"]


def _require_bytes(plan: object, name: str) -> None:
    value = getattr(plan, name)
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0
    ):
        raise ShardingError(
            f"{type(plan).__name__}'s {name} is {value!r}.\n  Pass a number of bytes, or None."
        )


@dataclass(frozen=True)
class DataParallel:
    """Splits the batch along `axis`, and replicates the parameters.

    Gradients travel in buckets of about `bucket_bytes`. With 0, each travels alone.
    """

    axis: str
    _: KW_ONLY
    bucket_bytes: int | None = None

    def __post_init__(self) -> None:
        _require_bytes(self, "bucket_bytes")

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return [AxisPlan(self.axis, "data", batch == "local")]

    def as_pass(self, batch: Batch) -> FuncPass:
        return DataParallelPass(self.axis, batch)


@dataclass(frozen=True)
class FSDP:
    """Splits the batch along `axis`. Parameters, gradients and optimizer state rest split on dimension 0.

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

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return [AxisPlan(self.axis, "fsdp", batch == "local")]

    def as_pass(self, batch: Batch) -> FuncPass:
        return FSDPPass(self.axis, batch)


@dataclass(frozen=True)
class TensorParallel:
    """Splits the work inside layers along `axis`.

    `layouts` maps names of parameters or modules, in which `*` matches anything, to "colwise",
    "rowwise", `Shard(d)` or `Replicate()`. Other parameters' layouts are inferred from the graph.
    With `sequence`, norms and residuals work on shards of the sequence.
    """

    axis: str
    layouts: Mapping[str, Any] | None = None
    sequence: bool = False

    def axis_plans(self, batch: Batch) -> list[AxisPlan]:
        return [AxisPlan(self.axis, "tensor")]

    def as_pass(self, batch: Batch) -> FuncPass:
        return TensorParallelPass(self.axis, self.sequence)


AxisRole: TypeAlias = DataParallel | FSDP | TensorParallel
Plan: TypeAlias = tuple[AxisRole, ...]


def checked_plan(plan: AxisRole | Iterable[AxisRole] | None, mesh: Mesh) -> Plan:
    """The plan in the order in which it is applied: the data axes first, whatever order it came in."""
    entries = (
        tuple(plan)
        if isinstance(plan, Iterable) and not isinstance(plan, str)
        else (plan,) * (plan is not None)
    )
    roles = [entry for entry in entries if isinstance(entry, AxisRole)]
    for entry in entries:
        if not isinstance(entry, AxisRole):
            raise ShardingError(
                f"{entry!r} is not a plan.\n  Pass a list such as [sw.FSDP('dp'), sw.TensorParallel('tp')]."
            )
    if roles and not mesh.axes:
        raise ShardingError(
            f"the plan {list(roles)} needs a mesh.\n"
            f"  Pass init_device_mesh(device_type, (ranks,), mesh_dim_names=({roles[0].axis!r},))."
        )
    for index, entry in enumerate(roles):
        try:
            mesh.index(entry.axis)
        except ShardingError as error:
            cause, _, remedy = str(error).partition("\n")
            raise ShardingError(
                f"{cause}\n  The name comes from {type(entry).__name__}({entry.axis!r}).\n{remedy}"
            ) from None
        if any(other.axis == entry.axis for other in roles[:index]):
            raise ShardingError(f"the plan uses the axis {entry.axis!r} twice.\n  Give each axis one role.")
    return tuple(sorted(roles, key=lambda entry: (isinstance(entry, TensorParallel), mesh.index(entry.axis))))
