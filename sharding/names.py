"""Folds names that differ only in a number, as in "layers.{0..31}.weight", and unfolds them."""

import itertools
import re
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

_Value = TypeVar("_Value", bound=Hashable)
_NUMBER = re.compile(r"(?:^|(?<=\.))(?:0|[1-9][0-9]*)(?=\.|$)")
_DIGITS = re.compile(r"[0-9]+")
_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")


def folded(items: Iterable[tuple[str, _Value]]) -> list[tuple[str, _Value, int]]:
    """Each run of consecutive numbers with equal values, and its length, in the order given."""
    runs: list[tuple[str, str, _Value, list[int]]] = []
    open_runs: dict[tuple[str, str, _Value], list[int]] = {}
    for name, value in items:
        if not (found := _NUMBER.search(name)):
            runs.append((name, "", value, []))
            continue
        key, number = (name[: found.start()], name[found.end() :], value), int(found.group())
        if key not in open_runs or open_runs[key][-1] + 1 != number:
            open_runs[key] = []
            runs.append((*key, open_runs[key]))
        open_runs[key].append(number)
    return [
        (head + _spelled(numbers) + tail, value, len(numbers) or 1) for head, tail, value, numbers in runs
    ]


def starred(name: str) -> str:
    """The name with a star for its first number: "layers.*.mlp"."""
    return _NUMBER.sub("*", name, count=1)


def _spelled(numbers: list[int]) -> str:
    return f"{{{numbers[0]}..{numbers[-1]}}}" if len(numbers) > 1 else "".join(map(str, numbers))


def folded_count(name: str) -> int | None:
    """How many names it stands for, if it has a range."""
    return max(0, int(found[2]) + 1 - int(found[1])) if (found := _RANGE.search(name)) else None


def unfolded(name: str) -> Iterator[str]:
    if not (found := _RANGE.search(name)):
        yield name
        return
    for number in range(int(found[1]), int(found[2]) + 1):
        yield f"{name[: found.start()]}{number}{name[found.end() :]}"


class FoldedTable(Generic[_Value]):
    """Values by name, with ranges left folded, so that it takes memory in proportion to its text."""

    def __init__(self, items: Mapping[str, _Value]) -> None:
        self._items = items
        self._ranges: dict[tuple[str, str], list[tuple[range, _Value]]] = {}
        for name, value in items.items():
            if found := _RANGE.search(name):
                around = name[: found.start()], name[found.end() :]
                self._ranges.setdefault(around, []).append((range(int(found[1]), int(found[2]) + 1), value))

    def values_of(self, name: str) -> list[_Value]:
        """The value for the name if that is written out, or else those of all ranges that cover it."""
        if name in self._items:
            return [self._items[name]]
        return [
            value
            for digits in _DIGITS.finditer(name)
            for start, end in itertools.combinations(range(digits.start(), digits.end() + 1), 2)
            for numbers, value in self._ranges.get((name[:start], name[end:]), ())
            if (name[start] != "0" or end - start == 1) and int(name[start:end]) in numbers
        ]

    def first_outside(self, names: Container[str]) -> dict[str, _Value]:
        """The first entry that has none of these names, if there is one."""
        entries = ((name, value) for pattern, value in self._items.items() for name in unfolded(pattern))
        return dict(itertools.islice((entry for entry in entries if entry[0] not in names), 1))
