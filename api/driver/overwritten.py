"""Remembers the Python state that a call's effects overwrite, such as a step counter or a KV cache.

Double backward traces forward again, which must then find the state that the call did.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ...frontend.python.effects import reachable
from ...frontend.python.snapshots import CLASS_ATTRIBUTES, ITEMS, MISSING, SLOTS, refill, slot_names
from .kept_arguments import kept_loosely, restored

# A longer list is taken for a log that forward only appends to, and which would be slow to copy each call.
_MAX_ITEMS = 1024
_SEQUENCES = (list, deque, set)


def _contents(target: Any) -> Any:
    """A copy of a container's items, or of an object's entries by key. None if it has neither."""
    if isinstance(target, dict):
        return dict(dict.items(target))
    if isinstance(target, _SEQUENCES):
        return list(target) if len(target) <= _MAX_ITEMS else None
    if isinstance(target, type):
        return dict(vars(target))
    names = [] if isinstance(target, Tensor) else slot_names(target)
    return {name: SLOTS.get(target, name) for name in names} or None


def _put(target: Any, contents: Any) -> Any:
    """Give `target` these items or entries, and return those that it had in their place."""
    if isinstance(contents, list):
        before = list(target)
        refill(target, contents)
        return before
    accessor = ITEMS if isinstance(target, dict) else CLASS_ATTRIBUTES if isinstance(target, type) else SLOTS
    entries = {key: accessor.get(target, key) for key in contents}
    for key, value in contents.items():
        accessor.put(target, key, value)
    return entries


def _ids_within(arguments: Any) -> dict[int, Any]:
    """By id, all that the arguments hold, with the dicts of their attributes."""
    parts = [part for part in reachable(arguments, ()) if not isinstance(part, Tensor)]
    return {id(x): x for part in parts for x in (part, getattr(part, "__dict__", part))}


def argument_places(objects: Sequence[Any], arguments: Any) -> set[int]:
    """The indices of the objects that lie in the arguments, which is the same for each call of a program."""
    within = _ids_within(arguments)
    return {index for index, target in enumerate(objects) if id(target) in within}


class Overwritten:
    """What one call's effects have replaced in the `objects` that its guard found."""

    def __init__(self) -> None:
        # An object that lies in the arguments is known by its id. See `kept_arguments` for why.
        self._changes: list[tuple[Any, Any]] = []

    @contextmanager
    def recording(
        self, objects: Sequence[Any], in_arguments: set[int], inputs: Sequence[Tensor]
    ) -> Iterator[None]:
        copies = [*map(_contents, objects)]
        yield
        ids = {*map(id, inputs)}
        for index, (target, before) in enumerate(zip(objects, copies)):
            if isinstance(before, dict):
                now = _contents(target)
                keys = (key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING))
                before = {key: before.get(key, MISSING) for key in keys}
            if before is not None:
                self._changes.append(
                    (id(target) if index in in_arguments else target, kept_loosely(before, ids))
                )

    @contextmanager
    def undone(self, arguments: Any) -> Iterator[None]:
        within = _ids_within(arguments) if self._changes else {}
        with ExitStack() as redo:
            for target, before in self._changes:
                if (target := within.get(target) if type(target) is int else target) is not None:
                    redo.callback(_put, target, _put(target, restored(before)))
            yield
