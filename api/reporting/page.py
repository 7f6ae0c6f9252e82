"""The report as one HTML file, which loads nothing from anywhere."""

from collections.abc import Mapping
from html import escape
from importlib import resources
from string import Template

from ...sharding.costs import format_bytes, format_seconds
from .charts import memory_chart, timeline_chart
from .summary import Findings, Table, headline, memory_note, tables_of, time_note


def _asset(name: str) -> str:
    return resources.files(__package__ or "").joinpath(name).read_text(encoding="utf-8")


def _table(table: Table) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        styles = [' class="number"' if index in table.numbers else "" for index in range(len(cells))]
        return (
            "<tr>" + "".join(f"<{tag}{s}>{escape(cell)}</{tag}>" for s, cell in zip(styles, cells)) + "</tr>"
        )

    width = "half" if table.title in ("Mesh", "Memory at the peak") else ""
    body = "\n".join(row("td", cells) for cells in table.rows)
    return (
        f'<section class="{width}"><h2>{escape(table.title)}</h2>'
        f'<div class="scroll"><table><thead>{row("th", table.header)}</thead><tbody>{body}</tbody>'
        "</table></div></section>"
    )


def _pane(name: str, texts: Mapping[str, str], shown: str) -> str:
    """The HTML of a pane with a tab for each text. Equal texts share one copy."""
    ids = {text: f"{name}-{index}" for index, text in enumerate(dict.fromkeys(texts.values()))}
    tabs = [
        f'<button role="tab" aria-controls="{ids[text]}" aria-selected="{str(label == shown).lower()}">'
        f"{escape(label)}</button>"
        for label, text in texts.items()
    ]
    panels = [
        f'<pre role="tabpanel" tabindex="0" id="{key}"{"" if text == texts[shown] else " hidden"}>'
        f"{escape(text, False)}</pre>"
        for text, key in ids.items()
    ]
    return f'<div class="pane" id="{name}"><div role="tablist">{"".join(tabs)}</div>{"".join(panels)}</div>'


def page_of(findings: Findings, stages: Mapping[str, str], code: Mapping[str, str]) -> str:
    return Template(_asset("page.html")).substitute(
        title=escape(headline(findings)),
        style=_asset("page.css"),
        script=_asset("page.js"),
        seconds=findings.timeline.seconds,
        time=format_seconds(findings.timeline.seconds),
        time_note=time_note(findings),
        peak=format_bytes(findings.memory.peak),
        memory_note=memory_note(findings),
        sent=format_bytes(sum(call.bytes for call in findings.collectives)),
        collectives=len(findings.collectives),
        memory_chart=memory_chart(findings),
        timeline_chart=timeline_chart(findings),
        tables="\n".join(map(_table, tables_of(findings))),
        panes=_pane("ir", stages, "final") + _pane("code", code, "Python"),
    )
