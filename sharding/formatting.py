"""Writes names, sizes and layouts as the text that `syntax.py` reads."""

import json
import re

from .placement import REDUCTIONS, Layout, Part
from .sizes import Shape, Size

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def quote(text: str) -> str:
    return json.dumps(text)


def printable(text: str) -> str:
    """The text with escapes for whatever could move a terminal's cursor or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_name(name: str) -> str:
    return name if NAME.fullmatch(name) else quote(name)


def _format_parts(axis: str, parts: tuple[Part, ...]) -> str:
    def spell(part: Part) -> str:
        factors = (part.outer, f"{part.count}@{format_name(axis)}", part.inner)
        return ", ".join(str(factor) for factor in factors if factor != 1)

    return "(" + " | ".join(map(spell, parts)) + ")"


def _format_dim(size: Size, cuts: Layout) -> str:
    text, plain = str(size), []

    def flush() -> str:
        names = ", ".join(plain)
        suffix = "" if not plain else f"@{names}" if len(plain) == 1 else f"@({names})"
        plain.clear()
        return suffix

    for index, (axis, placement) in enumerate(cuts):
        if not placement.parts:
            plain.append(format_name(axis))
        elif index == 0:
            text = _format_parts(axis, placement.parts)
        else:
            text += f"{flush()} then {_format_parts(axis, placement.parts)}"
    return text + flush()


def format_dims(shape: Shape, layout: Layout) -> str:
    """The sizes with their splits, such as "8@dp, 16"."""
    return ", ".join(
        _format_dim(size, tuple(entry for entry in layout if entry[1].dim == dim and entry[1].home is None))
        for dim, size in enumerate(shape)
    )


def format_marks(layout: Layout) -> str:
    """What follows the sizes, such as " partial[tp] varying[dp]"."""
    text = ""
    for kind in (*REDUCTIONS, "varying"):
        if axes := [format_name(axis) for axis, placement in layout if placement.kind == kind]:
            keyword = {"sum": "partial", "varying": "varying"}.get(kind, f"partial_{kind}")
            text += f" {keyword}[{', '.join(axes)}]"
    return text + "".join(f" on[{format_name(axis)} = {p.home}]" for axis, p in layout if p.home is not None)
