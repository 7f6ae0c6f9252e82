"""The checked arguments of `compile`, `explain` and `check`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..dialects.program_info import ProgramInfo
from ..errors import ShardingError, UnsupportedError
from ..passes.stages import Schedule
from ..passes.tuning import Machine
from ..runtime.comm.communicator import mesh_of
from ..sharding.mesh import Mesh
from ..versions import triton_problem
from .plans import FSDP, Auto, Plan

_CHOICES = {
    "batch": ("local", "global"),
    "kernels": ("auto", "aten", "triton"),
    "outputs": ("whole", "sharded", "loss"),
    "debug": (False, True),
    "fullgraph": (False, True),
    "dynamic": (None, False, True),
}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_START = "Start the ranks with torchrun, and pass init_device_mesh(device_type, shape, mesh_dim_names=names)."


@dataclass(frozen=True)
class Settings:
    mesh: Mesh = Mesh()
    plan: Plan = ()
    batch: Any = "local"
    kernels: str = "auto"
    outputs: str = "whole"
    float8: bool | Sequence[str] = False
    memory: float | None = None
    debug: bool = False
    fullgraph: bool = False
    dynamic: bool | None = None
    # These are no options: the schedule that the ranks have learned, or else the machine to find one for.
    schedule: Schedule | None = None
    machine: Machine | None = None
    # Nor is this: whether the program is for ranks on different paths, whose tokens cannot travel.
    gathers_experts: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ShardingError(
                    f"{name}={value!r} is not an option.\n  Use one of {', '.join(map(repr, choices))}."
                )
        if self.kernels == "triton" and (problem := triton_problem()):
            raise UnsupportedError(
                f'cannot use kernels="triton": {problem}.\n'
                '  Run pip install "triton>=3.6", or use kernels="aten".'
            )
        float8, memory = self.float8, self.memory
        is_patterns = isinstance(float8, list | tuple) and all(isinstance(item, str) for item in float8)
        if not isinstance(float8, bool) and not is_patterns:
            raise ShardingError(
                f"float8 is {float8!r}.\n  Pass True, or a list of patterns for weights such as ['*.mlp.*']."
            )
        if memory is not None and (type(memory) not in (int, float) or not memory > 0):
            raise ShardingError(f"memory is {memory!r}.\n  Pass a number of bytes for each rank, or None.")
        for name in ("param_dtype", "reduce_dtype"):
            self.fsdp_dtype(name)

    def fsdp_dtype(self, name: str) -> torch.dtype | None:
        """The "param_dtype" or "reduce_dtype" that the plan's FSDP entries ask for."""
        asked = [getattr(entry, name) for entry in self.plan if isinstance(entry, FSDP)]
        asked = [dtype for dtype in asked if dtype is not None]
        if any(dtype not in _FLOATS or dtype != asked[0] for dtype in asked):
            raise ShardingError(
                f"FSDP's {name} is {' and '.join(map(repr, asked))}.\n"
                "  Pass one of torch.bfloat16, float16, float32 and float64. For float8, pass float8=True."
            )
        return asked[0] if asked else None

    @property
    def auto(self) -> Auto | None:
        return next((entry for entry in self.plan if isinstance(entry, Auto)), None)

    @property
    def info(self) -> ProgramInfo:
        """What a program says of its axes once this plan has been applied."""
        roles = [role for entry in self.plan for role in entry.axis_plans(self.batch)]
        return ProgramInfo(self.mesh, plan=tuple(roles))


_NO_OPTIONS = ("mesh", "plan", "schedule", "machine", "gathers_experts")
OPTIONS = tuple(field.name for field in fields(Settings) if field.name not in _NO_OPTIONS)


def described_mesh(mesh: DeviceMesh | Mapping[str, int] | None) -> Mesh:
    """The mesh of a call that needs no process group."""
    if isinstance(mesh, Mapping) and all(isinstance(axis, str) for axis in mesh):
        return Mesh(tuple(mesh), tuple(mesh.values()))
    if mesh is None:
        return Mesh()
    if not isinstance(mesh, DeviceMesh):
        raise ShardingError(
            f"{mesh!r} is not a mesh.\n  Pass a DeviceMesh, or sizes by name such as {{'dp': 4}}."
        )
    if not mesh.mesh_dim_names:
        raise ShardingError("the mesh's axes have no names.\n  Pass mesh_dim_names to init_device_mesh.")
    return mesh_of(mesh)


def live_mesh(mesh: Any) -> Mesh:
    """The mesh of a call that runs on it."""
    if mesh is not None and not (dist.is_available() and dist.is_initialized()):
        raise ShardingError(
            f"there is no process group to run the mesh on.\n  {_START}\n"
            "  To look at a plan without one, use sw.explain or sw.check."
        )
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise ShardingError(f"{mesh!r} is not a DeviceMesh, so it has no process groups.\n  {_START}")
    if mesh is not None and mesh.get_coordinate() is None:
        raise ShardingError("this rank is not in the mesh.\n  Compile only on the ranks that are.")
    if mesh is not None and any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
        # A process group sorts its ranks, so shards would be joined in another order than they were cut.
        raise ShardingError(
            f"the mesh's ranks {mesh.mesh.tolist()} are not in ascending order along each axis.\n"
            "  Sort them, or use init_device_mesh."
        )
    return described_mesh(mesh)


def split_inputs(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
