"""The page's two charts, as SVG over one time axis. The script zooms them by their `viewBox`."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape

from ...dialects.analysis.steps import TaskRun
from ...dialects.attributes import origin_of
from ...dialects.ops import Op
from ...dialects.primitives.stages import ONCE
from ...passes.analysis.allocations import ACTIVATIONS, COMMUNICATION, GRADIENTS, OPTIMIZER, PARAMETERS
from ...passes.analysis.timing import Span
from ...sharding.costs import format_bytes, format_seconds
from .summary import Findings, source_line

WIDTH, HEIGHT = 1000, 100
# Room above the peak, for its label.
HEADROOM = 1.12
# From the bottom: what stays all along lies lowest.
STACK = (PARAMETERS, OPTIMIZER, GRADIENTS, ACTIVATIONS, COMMUNICATION)


def _x(findings: Findings, seconds: float) -> str:
    return f"{seconds / (findings.timeline.seconds or 1) * WIDTH:.3f}"


def _svg(label: str, shapes: Sequence[str]) -> str:
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {frame} role="img" aria-label="{escape(label)}">{"".join(shapes)}</svg>'


def _legend(names: Sequence[str]) -> str:
    items = [f'<li><i class="{name.split()[0]}"></i>{name}</li>' for name in names]
    return f'<ul class="legend">{"".join(items)}</ul>'


def _phase_starts(findings: Findings) -> dict[str, float]:
    (forward, marker, _), timeline = findings.func.phases(), findings.timeline
    if marker is not None and timeline.runs:
        # In the second, gradients may only be delivered, which leaves no room for a name.
        return {"the call": 0.0, "": timeline.ends[0]}
    return {} if marker is None else {"forward": 0.0, "backward": timeline.ends[len(forward)]}


def _backward_line(findings: Findings) -> str:
    starts = [*_phase_starts(findings).values()][1:]
    return "".join(f'<path class="rule" d="M{_x(findings, start)} 0V{HEIGHT}"/>' for start in starts)


def _memory_times(findings: Findings) -> list[float]:
    """The time from which each of the memory's totals holds."""
    timeline = findings.timeline
    if not timeline.runs:
        return [0.0, *timeline.ends]
    runs = timeline.runs[findings.memory.rank]
    return [*(time for run in runs for time in (run.start, run.end)), timeline.seconds]


def memory_chart(findings: Findings) -> str:
    memory, starts = findings.memory, _memory_times(findings)
    scale = HEIGHT / HEADROOM / (memory.peak or 1)
    levels, areas, at_peak = [0] * len(starts), [], memory.by_kind()
    for kind in STACK:
        levels = [below + count for below, count in zip(levels, memory.curve(kind))]
        steps = [
            f"H{_x(findings, start)}V{HEIGHT - level * scale:.2f}"
            for start, level, before in zip(starts, levels, [None, *levels])
            if level != before
        ]
        tip = f"{kind}: {format_bytes(at_peak[kind])} at the peak"
        path = f"M0 {HEIGHT}{''.join(steps)}H{WIDTH}V{HEIGHT}Z"
        areas.insert(0, f'<path class="{kind.split()[0]}" d="{path}" data-tip="{tip}"/>')
    peak = f'<path class="rule" d="M0 {HEIGHT - memory.peak * scale:.2f}H{WIDTH}"/>'
    ticks = "".join(
        f'<span style="bottom:{share * 100 / HEADROOM:.1f}%">{format_bytes(memory.peak * share)}</span>'
        for share in (0, 0.5, 1)
    )
    svg = _svg("Memory over the step", [*areas, peak, _backward_line(findings)])
    phases = "".join(
        f'<span class="phase" data-at="{start / (findings.timeline.seconds or 1):.5f}">{name}</span>'
        for name, start in _phase_starts(findings).items()
    )
    plot = f'<div class="scale">{ticks}</div><div class="plot">{svg}{phases}</div>'
    return f'{_legend(STACK)}<div class="lane" id="memory">{plot}</div>'


def _category(span: Span) -> str:
    name = span.op.name.removeprefix("sw.")
    return name if span.axis or name == "matmul" else "attention" if name.startswith("attention") else "other"


def _bar(findings: Findings, span: Span, sent: int | None) -> str:
    origin = origin_of(span.op.location)
    name = getattr(span.op.primitive, "target", "") if isinstance(span.op, Op) else ""
    first = f"{name or span.op.name.removeprefix('sw.')}: {format_seconds(span.end - span.start)}"
    lines = [
        first + ("" if sent is None else f", sends {format_bytes(sent)}"),
        origin.module,
        source_line(origin),
    ]
    place = f'x="{_x(findings, span.start)}" width="{_x(findings, span.end - span.start)}" height="{HEIGHT}"'
    return f'<rect class="{_category(span)}" {place} data-tip="{escape(chr(10).join(filter(None, lines)))}"/>'


def _run_bar(findings: Findings, run: TaskRun) -> str:
    task, seconds = run.task, run.end - run.start
    owner = "all ranks" if task.stage is None else f"stage {task.stage}"
    work = f"{task.work} of micro-batch {run.microbatch}" if task.repeats else "once a step"
    place = f'x="{_x(findings, run.start)}" width="{_x(findings, seconds)}" height="{HEIGHT}"'
    shade = " later" * ((task.stage or 0) >= len(findings.timeline.runs))
    tip = f"{owner}, {work}: {format_seconds(seconds)}"
    return f'<rect class="{task.work} task{shade}" {place} data-tip="{tip}"/>'


def _lane(findings: Findings, name: str, bars: Sequence[str]) -> str:
    svg = _svg(name, [*bars, _backward_line(findings)])
    return f'<div class="lane work"><div class="name">{escape(name)}</div>{svg}</div>'


def timeline_chart(findings: Findings) -> str:
    """A lane for the compute, or for each rank of a pipeline, and one for each axis's traffic."""
    timeline, lanes = findings.timeline, defaultdict[str, list[str]](list)
    calls = iter(findings.collectives)
    for span in timeline.spans:
        lanes[span.axis].append(_bar(findings, span, next(calls).bytes if span.axis else None))
    rows = [
        _lane(findings, f"rank {rank}", [_run_bar(findings, run) for run in runs])
        for rank, runs in enumerate(timeline.runs)
    ] or [_lane(findings, "compute", lanes[""])]
    rows += [_lane(findings, axis, lanes[axis]) for axis in findings.settings.mesh.axes if axis in lanes]
    works = [run.task.work for runs in timeline.runs for run in runs if run.task.repeats]
    spans = sorted(timeline.spans, key=lambda span: (bool(span.axis), _category(span)))
    legend = _legend(list(dict.fromkeys([*works, *[ONCE] * bool(timeline.runs), *map(_category, spans)])))
    note = f"Gaps are bubbles. The traffic is rank {timeline.rank}'s"
    note += f", and the memory rank {findings.memory.rank}'s."
    return (
        legend
        + f'<div id="timeline">{"".join(rows)}</div>'
        + f'<p class="hint">{note}</p>' * bool(timeline.runs)
    )
