"""The tables of a report, and their form in a terminal."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...dialects.attributes import Origin, origin_of
from ...dialects.func import FuncOp
from ...passes.analysis.allocations import MemoryProfile
from ...passes.analysis.timing import Timeline
from ...sharding.costs import format_bytes, format_seconds
from ...sharding.formatting import printable
from ...sharding.hardware import Hardware
from ...sharding.names import folded, starred
from ...sharding.schedules import FORWARD
from ...sharding.tensor_type import TensorType
from ..driver.fallback import EagerModule
from ..plans import OneAxis
from ..settings import Settings
from .mixtures import Routing, experts_note
from .traffic import CollectiveCall, DenseMask, Fallback


class Findings(NamedTuple):
    """All that a report shows."""

    title: str
    settings: Settings
    hardware: Hardware
    func: FuncOp
    # In use.
    parameters: Mapping[str, TensorType]
    collectives: Sequence[CollectiveCall]
    fallbacks: Sequence[Fallback]
    unsplit: Sequence[Fallback]
    dense_masks: Sequence[DenseMask]
    routings: list[Routing]
    memory: MemoryProfile
    timeline: Timeline
    eager: Sequence[EagerModule]
    # Where tracing had to stop, if it had to.
    stop: Origin | None

    @property
    def owners(self) -> set[str]:
        """The modules that have parameters of their own."""
        return {name.rpartition(".")[0] for name in self.parameters}


class Table(NamedTuple):
    """A table of a report. The columns in `numbers` are aligned to the right."""

    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numbers: tuple[int, ...] = ()


def source_line(origin: Origin) -> str:
    return f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""


def headline(findings: Findings) -> str:
    mesh = findings.settings.mesh
    return f"{findings.title} on {mesh.ranks} x {findings.hardware.name}" + (
        f", mesh {mesh}" if mesh.axes else ""
    )


def time_note(findings: Findings) -> str:
    timeline = findings.timeline
    phases = "forward and backward" if findings.func.phases()[1] is not None else "forward only"
    waiting = timeline.seconds - timeline.compute_seconds
    if timeline.runs:
        return f"{phases}, {format_seconds(waiting)} of it bubbles and communication on the busiest rank"
    if not findings.collectives:
        return phases
    return f"{phases}, {format_seconds(waiting)} of it communication that nothing hides"


def memory_note(findings: Findings) -> str:
    capacity = findings.hardware.memory_bytes
    return f"{'fits' if findings.memory.peak <= capacity else 'DOES NOT FIT'} in {format_bytes(capacity)}"


def _axes(findings: Findings) -> Table:
    settings, rows = findings.settings, []
    entries = {entry.axis: entry for entry in settings.plan if isinstance(entry, OneAxis)}
    for axis, size in zip(settings.mesh.axes, settings.mesh.sizes):
        sent = sum(call.bytes for call in findings.collectives if call.axes[0] == axis)
        busy = sum(span.end - span.start for span in findings.timeline.spans if span.axis == axis)
        batch = "each rank's own" if axis in settings.info.local_axes else "the same"
        role = entries[axis].role.title if axis in entries else "unused"
        rows.append((axis, str(size), role, batch, format_bytes(sent), format_seconds(busy)))
    return Table("Mesh", ("axis", "ranks", "role", "batch", "sent", "in flight"), rows, (1, 4, 5))


def _stages(findings: Findings) -> Table:
    pipelining, timeline, rows = findings.func.info.pipelining, findings.timeline, []
    if pipelining is None:
        return Table("", (), [])
    tasks, layers = findings.func.tasks(), defaultdict[int | None, dict[str, None]](dict)
    for task in (task for task in tasks.bodies if task.work == FORWARD or tasks.microbatches == 1):
        layers[task.stage].update(
            dict.fromkeys(filter(None, (origin_of(op.location).module for op in task.ops)))
        )
    owners = findings.owners
    for number, stage in enumerate(pipelining.stages):
        runs, modules = timeline.runs[stage.rank], [name for name in layers[number] if name in owners]
        own = sum(run.end - run.start for run in runs if run.task.stage == number)
        idle = 1 - sum(run.end - run.start for run in runs) / (timeline.seconds or 1)
        ends = (modules[0], modules[-1]) if modules else ("", "")
        rows.append((str(number), str(stage.rank), *ends, format_seconds(own), f"{idle:.0%}"))
    count = f"{tasks.microbatches} micro-batch{'es' * (tasks.microbatches > 1)}"
    header = ("stage", "rank", "from", "through", "time", "its rank idles")
    return Table(f"Pipeline: {pipelining.schedule}, {count}", header, rows, (0, 1, 4, 5))


def _memory(findings: Findings) -> Table:
    peak = findings.memory.peak or 1
    rows = [
        (kind, format_bytes(count), f"{count / peak:.0%}")
        for kind, count in findings.memory.by_kind().items()
    ]
    return Table("Memory at the peak", ("kind", "size", "share"), rows, (1, 2))


def _layouts(findings: Findings) -> Table:
    info = findings.settings.info
    rows = [
        (name, str(info.at_rest(tensor)), str(tensor))
        for name, tensor, _ in folded(findings.parameters.items())
    ]
    if all(rest == use for _, rest, use in rows):
        return Table("Parameters", ("name", "layout"), [row[:2] for row in rows])
    return Table("Parameters", ("name", "at rest", "in use"), list(rows))


def _module(origins: Sequence[Origin]) -> str:
    """One name for the modules of several equal calls."""
    names = folded((name, None) for name in sorted({o.module for o in origins}, key=lambda n: (len(n), n)))
    return names[0][0] if len(names) == 1 else starred(origins[0].module)


def _collectives(findings: Findings) -> Table:
    groups: dict[tuple[str, ...], list[Origin]] = {}
    for call in findings.collectives:
        where = source_line(call.origin), starred(call.origin.module)
        key = (call.phase, call.kind, ", ".join(call.axes), format_bytes(call.bytes), *where)
        groups.setdefault(key, []).append(call.origin)
    rows = [(key[0], str(len(origins)), *key[1:-1], _module(origins)) for key, origins in groups.items()]
    header = ("phase", "times", "kind", "over", "each sends", "source", "module")
    return Table("Collectives", header, rows, (1, 4))


def _gathering(title: str, items: Sequence[Fallback]) -> Table:
    counts, sent = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for item in items:
        counts[item.op, source_line(item.origin)] += 1
        sent[item.op, source_line(item.origin)] += item.bytes
    rows = [(key[0], str(count), format_bytes(sent[key]), key[1]) for key, count in counts.items()]
    return Table(title, ("op", "times", "sent to make operands whole", "source"), rows, (1, 2))


def _fallbacks(findings: Findings) -> Table:
    return _gathering("Ops with no sharding rule", findings.fallbacks)


def _unsplit(findings: Findings) -> Table:
    return _gathering("Ops that get the whole sequence", findings.unsplit)


def _dense_masks(findings: Findings) -> Table:
    counts = Counter((source_line(origin), count) for origin, count in findings.dense_masks)
    rows = [(line, str(times), format_bytes(count)) for (line, count), times in counts.items()]
    return Table(
        "Masks and scores that are square in the length", ("source", "times", "each holds"), rows, (1, 2)
    )


def _mixtures(findings: Findings) -> Table:
    groups: dict[tuple[str, str], list[Origin]] = {}
    for origin, tokens in findings.routings:
        groups.setdefault((starred(origin.module), tokens), []).append(origin)
    rows = [(_module(origins) or findings.title, tokens) for (_, tokens), origins in groups.items()]
    if (axis := findings.func.info.expert_axis) is None:
        return Table("Mixtures of experts", ("module", "tokens"), rows)
    title = f"Mixtures of experts: {experts_note(findings.routings, axis)}"
    return Table(title, ("module", "tokens"), rows or [("none", "")])


def _eager(findings: Findings) -> Table:
    groups: dict[tuple[str, str], list[Origin]] = {}
    for module, file, line, reason in findings.eager:
        groups.setdefault((source_line(Origin(file, line)), reason), []).append(Origin(file, line, module))
    rows = [(_module(origins) or findings.title, *key) for key, origins in groups.items()]
    title = "Modules that run eagerly, as do their callers"
    return Table(title, ("module", "source", "reason"), rows)


def _omissions(findings: Findings) -> Table:
    rows = [
        ("The cost of running eagerly, and of compiling the children one by one.",),
        ("Other paths and sizes than those that were guessed for the values that Python reads.",),
    ]
    if findings.stop is not None:
        rows.append((f"All that follows {source_line(findings.stop)}, where tracing needed real values.",))
    return Table("Left out of these figures", ("what",), rows if findings.eager else [])


def tables_of(findings: Findings) -> list[Table]:
    makers = _eager, _omissions, _axes, _stages, _memory, _mixtures, _layouts, _collectives
    makers += _fallbacks, _unsplit, _dense_masks
    tables = (make(findings) for make in makers)
    return [table for table in tables if table.rows]


def table_lines(table: Table) -> list[str]:
    rows = [list(map(printable, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = [
        [
            cell.rjust(n) if index in table.numbers else cell.ljust(n)
            for index, (cell, n) in enumerate(zip(row, widths))
        ]
        for row in rows
    ]
    return ["", table.title, *(f"  {'  '.join(row)}".rstrip() for row in cells)]


def summary_of(findings: Findings) -> str:
    lines = [
        printable(headline(findings)),
        f"  Predicted step time  {format_seconds(findings.timeline.seconds)} ({time_note(findings)})",
        f"  Peak memory a rank   {format_bytes(findings.memory.peak)} ({memory_note(findings)})",
    ]
    return "\n".join(lines + [line for table in tables_of(findings) for line in table_lines(table)])
