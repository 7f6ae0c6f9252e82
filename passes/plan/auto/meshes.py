"""Lists the meshes of so many ranks for a global batch, the most promising first."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....dialects.program_info import AxisPlan
from ....sharding import roles
from ....sharding.mesh import Mesh
from ....sharding.roles import Role
from .sketch import Rough, Sketch

# Outermost first. The axes that send the most, and can hide the least, lie within a node.
_AXES = {
    "pp": roles.PIPELINE,
    "replica": roles.DATA,
    "dp": roles.FSDP,
    "ep": roles.EXPERT,
    "cp": roles.CONTEXT,
    "tp": roles.SEQUENCE,
}
_MOST_PIPELINE_RANKS = 32
# Attention on fewer positions a rank no longer keeps a device busy.
_LEAST_POSITIONS = 512
# Each further axis must promise this much, since a sketch leaves out what it costs to have one.
_AXIS_GAIN = 1.02


class Job(NamedTuple):
    """A way to run a global batch: `calls` times, each rank passes `rows` and has `memory` bytes for them."""

    mesh: Mesh
    plan: tuple[AxisPlan, ...]
    rows: int
    calls: int
    memory: float
    rough: Rough

    @property
    def seconds(self) -> float:
        return self.calls * self.rough.seconds


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _suits(sketch: Sketch, role: Role, size: int) -> bool:
    if role.splits_layers:
        return size <= min(_MOST_PIPELINE_RANKS, sketch.units // 2)
    if role.holds_experts:
        return sketch.experts > 0 and sketch.experts % size == 0
    if role.splits_sequence:
        return size <= sketch.length // _LEAST_POSITIONS
    if role.splits_parameters:
        return sketch.hardware.network.node_ranks % size == 0 and sketch.heads % size == 0
    return True


def _sizes(sketch: Sketch, axes: Sequence[str], ranks: int, rows: int) -> Iterator[dict[str, int]]:
    """The ways to share the ranks among the axes, such that those that split the batch divide the rows."""
    if ranks == 1:
        yield {}
    elif axes:
        axis, role = axes[0], _AXES[axes[0]]
        yield from _sizes(sketch, axes[1:], ranks, rows)
        for size in _divisors(math.gcd(ranks, rows) if role.splits_batch else ranks)[1:]:
            if _suits(sketch, role, size):
                left = rows // size if role.splits_batch else rows
                yield from ({axis: size} | rest for rest in _sizes(sketch, axes[1:], ranks // size, left))


def _role(sketch: Sketch, axis: str) -> Role:
    return roles.TENSOR if _AXES[axis].splits_parameters and not sketch.length else _AXES[axis]


def sketched_job(sketch: Sketch, sizes: dict[str, int], global_rows: int, memory: float) -> Job:
    """The job on this mesh, with gradients accumulated over several calls if that saves recomputation."""
    mesh = Mesh(tuple(sizes), tuple(sizes.values()))
    plan = tuple(AxisPlan(axis, _role(sketch, axis), _AXES[axis].splits_batch) for axis in sizes)
    rows = global_rows // math.prod(sizes[entry.axis] for entry in plan if entry.local)
    jobs: list[Job] = []
    for calls in _divisors(rows):
        rough = sketch.step(mesh, plan, rows // calls, memory)
        # A simulated peak leaves out the gradients that an earlier call has left.
        left = memory - (sketch.gradient_bytes(mesh, plan) if calls > 1 else 0)
        jobs.append(Job(mesh, plan, rows // calls, calls, left, rough))
        if not rough.recomputes:
            break
    return min(jobs, key=_promise)


def _promise(job: Job) -> tuple[float, float]:
    return job.rough.excess, job.seconds * _AXIS_GAIN ** len(job.plan)


def sketched_jobs(sketch: Sketch, ranks: int, global_rows: int, memory: float) -> list[Job]:
    """Those that fit by their time, and then the others by what they lack."""
    meshes = _sizes(sketch, list(_AXES), ranks, global_rows)
    return sorted((sketched_job(sketch, sizes, global_rows, memory) for sizes in meshes), key=_promise)
