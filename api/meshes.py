"""Chooses a mesh and its plan for so many ranks: all are sketched, and the most promising are simulated."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..dialects.loops import unroll
from ..errors import MemoryLimitError, ShardingError
from ..passes import progress
from ..passes.plan.auto.meshes import Job, sketched_jobs
from ..passes.plan.auto.sketch import Sketch
from ..sharding.costs import format_bytes
from ..sharding.hardware import Hardware
from ..torch_internals import leaves_of, tree_map_only
from .driver.compilation import compiling
from .explain import dry_run, report_of
from .plans import Plan, entry_by_hand, with_schedule_of
from .reporting.report import Report

logger = logging.getLogger("shardwright")

# Jobs are simulated until they have had this many ops in all, or are this many.
_SIMULATED_OPS, _MOST_SIMULATED = 30_000, 4
# How far a sketch may be off, and how many of those that turn out too large are tried.
_SKETCH_MARGIN, _MOST_TOO_LARGE = 1.1, 3


class Simulated(NamedTuple):
    """A job with its report, and its plan with all choices settled."""

    job: Job
    plan: Plan
    report: Report

    @property
    def seconds(self) -> float:
        return self.job.calls * self.report.step_seconds


class MeshSearch:
    """The jobs for a module whose first tensor input has the rows as its first dimension."""

    def __init__(
        self, module: Callable[..., Any], example_inputs: Any, hardware: Hardware, options: Mapping[str, Any]
    ) -> None:
        self._module, self._inputs, self._hardware, self._options = module, example_inputs, hardware, options
        tensors = [x for x in leaves_of(example_inputs) if isinstance(x, Tensor) and x.dim()]
        if not tensors:
            raise ShardingError("no input has rows to share among the ranks.\n  Give a mesh with --mesh.")
        first = tensors[0]
        self._rows = len(first)
        # The positions in a row, if it is one of tokens.
        self.tokens = first.shape[1] if first.dim() == 2 and not first.is_floating_point() else None
        self.shapes = [list(tensor.shape) for tensor in tensors if len(tensor) == self._rows]
        with compiling():
            func = dry_run(module, None, (), example_inputs, options, None).compilation.func
            unroll(func)
            self.sketch, self._size = Sketch(func, hardware, self._rows), len(func.block.ops)

    def _inputs_with(self, rows: int) -> Any:
        def resized(tensor: Tensor) -> Tensor:
            is_batch = tensor.dim() and len(tensor) == self._rows
            return tensor[:1].repeat(rows, *[1] * (tensor.dim() - 1)) if is_batch else tensor

        return tree_map_only(Tensor, resized, self._inputs)

    def simulate(self, job: Job) -> Simulated:
        sizes, options = (
            dict(zip(job.mesh.axes, job.mesh.sizes)),
            {**self._options, "memory": int(job.memory)},
        )
        plan = [entry_by_hand(entry.axis, entry.role) for entry in job.plan]
        with compiling():
            progress.note(f"simulating {job.mesh}")
            dry = dry_run(
                self._module, sizes or None, plan, self._inputs_with(job.rows), options, self._hardware
            )
            report = report_of(self._module, dry, self._hardware)
        return Simulated(job, with_schedule_of(dry.compilation.func.info, tuple(plan)), report)

    def _refusal(self, job: Job, error: Exception) -> ShardingError:
        return ShardingError(
            f"the model fails when the inputs of shapes {self.shapes} get a first dimension of {job.rows}: "
            f"{error}\n  If those are not the batch, give --mesh. Otherwise change --global-rows."
        )

    def run(self, ranks: int, global_rows: int, memory: float) -> tuple[list[Simulated], list[Job]]:
        """The simulated jobs that fit and then the others that may, each the fastest first."""
        progress.note("sketching meshes")
        jobs = sketched_jobs(self.sketch, ranks, global_rows, memory)
        if not jobs:
            raise ShardingError(
                f"no mesh of {ranks} ranks suits this model and a batch of {global_rows}.\n"
                f"  Make --global-rows a multiple of {ranks}, or give a mesh with --mesh."
            )
        most = min(_MOST_SIMULATED, max(1, _SIMULATED_OPS // self._size))
        found: list[Simulated] = []
        errors: list[MemoryLimitError] = []
        refusal: ShardingError | None = None
        while jobs and len(found) < most and len(errors) < _MOST_TOO_LARGE:
            if found and (jobs[0].rough.excess or jobs[0].seconds > _SKETCH_MARGIN * found[0].job.seconds):
                break
            if jobs[0].rough.excess > memory:
                break
            job = jobs.pop(0)
            try:
                found.append(self.simulate(job))
            except MemoryLimitError as error:
                logger.info("a mesh does not fit: %s", error)
                errors.append(error)
            except Exception as error:
                if job.rows == self._rows:
                    raise
                # The model traced with its own rows, so it is these that it cannot take.
                refusal, jobs = refusal or self._refusal(job, error), [x for x in jobs if x.rows != job.rows]
        if not found and refusal:
            raise refusal
        if not found:
            need = errors[0].peak if errors else memory + jobs[0].rough.excess
            raise ShardingError(
                f"no mesh of {ranks} ranks fits in {format_bytes(memory)} a rank. The most promising needs "
                f"about {format_bytes(need)}.\n  Raise --memory, or use more ranks or shorter rows."
            )
        return sorted(found, key=lambda x: x.seconds), [job for job in jobs if not job.rough.excess]
