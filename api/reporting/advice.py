"""What a search for a mesh prints: the lines to paste, and the next best plans."""

from collections.abc import Mapping, Sequence

from ...passes.plan.auto.meshes import Job
from ...sharding.costs import format_bytes
from ..meshes import Simulated
from ..plans import Entry, OneAxis, PipelineParallel, TensorParallel
from .summary import Table, table_lines

_LISTED = 6


def _written(entry: Entry) -> str:
    assert isinstance(entry, OneAxis)
    options = ""
    if isinstance(entry, PipelineParallel):
        options = f', microbatches={entry.microbatches}, schedule="{entry.schedule}"'
    elif isinstance(entry, TensorParallel) and entry.sequence:
        options = ", sequence=True"
    return f'sw.{type(entry).__name__}("{entry.axis}"{options})'


def _lines_to_paste(best: Simulated, device: str, outputs: str) -> list[str]:
    job = best.job
    options = f'outputs="{outputs}", memory={int(job.memory):_}'
    names = str(job.mesh.axes).replace("'", '"')
    lines = [f"model = sw.compile(model, {options})"]
    if job.plan:
        lines = [
            f'mesh = init_device_mesh("{device}", {job.mesh.sizes}, mesh_dim_names={names})',
            f"plan = [{', '.join(map(_written, best.plan))}]",
            f"model = sw.compile(model, mesh, plan, {options})",
        ]
    batch = f"# Pass {job.rows} row{'s' * (job.rows > 1)} in each call, as the first dimension."
    if job.calls > 1:
        batch += f" Accumulate gradients over {job.calls} calls."
    if shared := [entry.axis for entry in job.plan if not entry.local]:
        batch += f" Ranks that differ only along {' or '.join(shared)} pass the same rows."
    return [*lines, batch]


def sizes_of(job: Job) -> str:
    """A job's mesh, as `--mesh` takes it."""
    return ",".join(f"{axis}={size}" for axis, size in zip(job.mesh.axes, job.mesh.sizes))


def advice_of(
    simulated: Sequence[Simulated], sketched: Sequence[Job], work: tuple[int, str], options: Mapping[str, str]
) -> str:
    """The text. `work` counts and names what a global batch holds, and `options` go into the lines."""
    count, unit = work
    found = [(x.job, x.seconds, format_bytes(x.report.peak_bytes), "simulation") for x in simulated]
    found += [(job, job.seconds, "", "sketch") for job in sketched]
    rows = [
        (
            sizes_of(job) or "dp=1",
            ",".join(f"{entry.axis}={entry.role.name}" for entry in job.plan) or "dp=data",
            str(job.rows),
            str(job.calls),
            f"{count / seconds:,.0f}",
            *rest,
        )
        for job, seconds, *rest in found[:_LISTED]
    ]
    header = ("--mesh", "--plan", "--rows", "calls", f"{unit} a second", "peak", "by")
    table = Table("The best plans, this one first", header, rows, (2, 3, 4, 5))
    lines = _lines_to_paste(simulated[0], **options)
    return "\n".join([*table_lines(table), "", "To use it", *(f"  {line}" for line in lines)])
