"""Text that shows a tensor's value. Under tracing it holds a marker, which each call replaces."""

import re
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..trace import Traced

# From Unicode's area for private use.
_MARKER = re.compile("\ue000(\\d+)\ue001")


class Field(NamedTuple):
    """A tensor, and the format in which it is shown. Without one it is shown as by `repr`."""

    value: Traced
    spec: str | None


def shown(tensor: Tensor | None, spec: str | None) -> str:
    """The text for a field's real tensor, if there is one."""
    return "?" if tensor is None else repr(tensor) if spec is None else format(tensor, spec)


class Texts:
    """The fields of one capture."""

    def __init__(self) -> None:
        self._fields: list[Field] = []

    def marker(self, value: Traced, spec: str | None) -> str:
        self._fields.append(Field(value, spec))
        return f"\ue000{len(self._fields) - 1}\ue001"

    def parts(self, text: str) -> list[str | Field]:
        """The text, cut at its markers."""
        pieces = _MARKER.split(text) if self._fields else [text]
        return [self._fields[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]

    def filled(self, text: str, show: Callable[[Field], str]) -> str:
        return "".join(show(part) if isinstance(part, Field) else part for part in self.parts(text))
