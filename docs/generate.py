"""Writes the tables in dialect.md from the code. Run it after changing an op, a pass or a limit."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shardwright.dialects.literals import format_literal
from shardwright.dialects.primitive import PRIMITIVES
from shardwright.dialects.primitives.pointwise import FUNCTIONS, Pointwise
from shardwright.passes.registry import all_passes
from shardwright.sharding import limits
from shardwright.sharding.dtypes import DTYPES

PAGE = Path(__file__).with_name("dialect.md")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _meaning(cls: type) -> str:
    return " ".join((inspect.getdoc(cls) or "").split())


def _fields(cls: Any) -> str:
    return _code(
        field.name + ("" if field.default is dataclasses.MISSING else f"={format_literal(field.default)}")
        for field in dataclasses.fields(cls)
        if field.name != "kind"
    )


def _ops() -> str:
    rows = []
    for cls in sorted(set(PRIMITIVES.values()), key=lambda cls: (cls.__module__, cls.names)):
        least, most = cls.arity
        arity = str(least) if least == most else f"{least} or more" if most is None else f"{least} to {most}"
        names = "The pointwise ops below" if cls is Pointwise else _code(cls.names)
        rows.append((names, arity, _fields(cls), _meaning(cls)))
    return _table(("op", "operands", "parameters", "meaning"), rows)


def _pointwise() -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, function in FUNCTIONS.items():
        groups.setdefault((str(function.arity), ", ".join(function.kinds)), []).append(name)
    return _table(("op", "operands", "elements"), [(_code(names), *key) for key, names in groups.items()])


def _passes() -> str:
    rows = [(f"`{name}`", _fields(cls), _meaning(cls)) for name, cls in all_passes().items()]
    return _table(("pass", "options", "what it does"), rows)


def _limits() -> str:
    rows = [
        ("File size", f"{limits.MAX_MLIR_BYTES >> 20} MiB"),
        ("An alias, with the aliases in it written out", f"{limits.MAX_ALIAS_CHARACTERS:,} characters"),
        ("Dimensions of a tensor", f"{limits.MAX_RANK}"),
        ("Elements of a tensor", f"below 2^{limits.MAX_ELEMENTS.bit_length() - 1}"),
        ("Mesh", f"{limits.MAX_MESH_AXES} axes and {limits.MAX_MESH_RANKS:,} ranks"),
        ("Nested brackets", f"{limits.MAX_NESTING}"),
        ("Terms of a symbolic size, multiplied out", f"{limits.MAX_TERMS:,}"),
    ]
    return _table(("what", "limit"), rows)


PARTS = {
    "dtypes": lambda: _code(DTYPES) + ".",
    "ops": _ops,
    "pointwise": _pointwise,
    "passes": _passes,
    "limits": _limits,
}


def generated(page: str) -> str:
    return re.sub(
        r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{PARTS[found[2]]()}\n\n{found[3]}",
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(generated(PAGE.read_text()))
