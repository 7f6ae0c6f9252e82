"""Mutable containers that capture puts fake tensors into, compares afterwards, and then restores."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import repeat
from operator import is_
from types import CellType, ModuleType
from typing import Any

MISSING: Any = object()


class Accessor:
    """Reads and writes the entries of one kind of container, past any methods that it overrides."""

    def get(self, target: Any, key: Any) -> Any:
        return dict.get(target, key, MISSING)

    def put(self, target: Any, key: Any, value: Any) -> None:
        base = OrderedDict if isinstance(target, OrderedDict) else dict
        if value is not MISSING:
            base.__setitem__(target, key, value)
        elif dict.__contains__(target, key):
            base.__delitem__(target, key)


class _ClassAccessor(Accessor):
    def get(self, target: Any, key: Any) -> Any:
        return vars(target).get(key, MISSING)

    def put(self, target: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(target, key, value)
        elif key in vars(target):
            type.__delattr__(target, key)


class _SlotAccessor(Accessor):
    def get(self, target: Any, key: Any) -> Any:
        try:
            return object.__getattribute__(target, key)
        except (AttributeError, ValueError):
            return MISSING

    def put(self, target: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            object.__setattr__(target, key, value)
        elif self.get(target, key) is not MISSING:
            object.__delattr__(target, key)


class _ContextAccessor(Accessor):
    def get(self, target: Any, key: Any) -> Any:
        try:
            return target.get()
        except LookupError:
            return MISSING

    def put(self, target: Any, key: Any, value: Any) -> None:
        # A variable cannot be unset, and need not be: a capture runs in a copy of the context.
        if value is not MISSING:
            target.set(value)


ITEMS, CLASS_ATTRIBUTES, SLOTS, CONTEXT = Accessor(), _ClassAccessor(), _SlotAccessor(), _ContextAccessor()


def slot_names(value: object) -> list[str]:
    if isinstance(value, CellType):
        return ["cell_contents"]
    members = [item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items()]
    return [name for name, member in members if type(member).__name__ == "member_descriptor"]


class Entries:
    """A snapshot of a dict, a namespace or an object's slots. With `whole`, unwatched keys count too."""

    def __init__(self, accessor: Accessor, target: Any, source: str, whole: bool) -> None:
        self.accessor, self.target, self.source, self.whole = accessor, target, source, whole
        self.original: dict[Any, Any] = dict(dict.items(target)) if whole else {}
        self.seen = dict(self.original)
        self.watched: set[Any] = set()
        # Keys that the program assigned, if only the value that they had.
        self.assigned: dict[Any, None] = {}
        self.paths: dict[Any, str] = {}
        # For a namespace that is not taken whole: its contents, and the keys that it had.
        self._contents: Mapping[Any, Any] = {}
        self._first_keys: frozenset[Any] = frozenset()

    def watch_additions(self, contents: Mapping[Any, Any]) -> None:
        self._contents, self._first_keys = contents, frozenset(contents)

    def _is_added(self, key: Any) -> bool:
        """Whether the program has added it. Python's own notes and lazily imported modules may stay."""
        is_new = key in self._contents and key not in self._first_keys
        return is_new and not str(key).startswith("__") and not isinstance(self._contents[key], ModuleType)

    def watch(self, key: Any, substitute: Callable[[Any], Any]) -> None:
        self.watched.add(key)
        if not self.whole and not self._is_added(key):
            self.original[key] = self.seen[key] = self.accessor.get(self.target, key)
        value = self.original.get(key, MISSING)
        if (replacement := substitute(value)) is not value and self.accessor.get(self.target, key) is value:
            self.seen[key] = replacement
            self.accessor.put(self.target, key, replacement)

    def assign(self, key: Any, value: Any) -> None:
        """Write for the program, which need not have read what was there."""
        if key not in self.watched:
            self.watched.add(key)
            self.original[key] = self.seen[key] = self.accessor.get(self.target, key)
        self.assigned[key] = None
        self.accessor.put(self.target, key, value)

    def _keys(self) -> list[Any]:
        if not self._first_keys.issuperset(self._contents):
            for key in sorted(self._contents.keys() - self._first_keys, key=str):
                if self._is_added(key):
                    self.seen.setdefault(key, MISSING)
        return list(dict.fromkeys([*self.seen, *(dict.keys(self.target) if self.whole else ())]))

    def _holds_just(self, entries: dict[Any, Any]) -> bool:
        """Whether a dict that is taken whole has these very keys and values, as nearly all do."""
        target = self.target
        if not self.whole or dict.__len__(target) != len(entries):
            return False
        return not entries or (
            all(map(is_, dict.values(target), entries.values())) and all(map(is_, dict.keys(target), entries))
        )

    def _holds_watched(self) -> bool:
        """Whether a namespace has gained no keys, and those that are watched have their values."""
        if self.accessor is ITEMS:
            values = map(dict.get, repeat(self.target), self.seen, repeat(MISSING))
        else:
            values = map(self.accessor.get, repeat(self.target), self.seen)
        return all(map(is_, values, self.seen.values())) and self._first_keys.issuperset(self._contents)

    def changes(self) -> Iterator[tuple[Any, Any]]:
        if not self.assigned and (self._holds_just(self.seen) if self.whole else self._holds_watched()):
            return
        for key in self._keys():
            value = self.accessor.get(self.target, key)
            if value is not self.seen.get(key, MISSING) or key in self.assigned:
                yield key, value

    def settle(self) -> None:
        """Take the present state as the one to compare with."""
        if not self._holds_just(self.seen):
            self.seen = {key: self.accessor.get(self.target, key) for key in self._keys()}
        self.assigned.clear()

    def restore(self) -> None:
        if self._holds_just(self.original):
            return
        reordered = self.whole and list(dict.keys(self.target))[: len(self.original)] != list(self.original)
        for key in self._keys() if reordered else ():
            self.accessor.put(self.target, key, MISSING)
        for key in [*self.original, *self._keys()]:
            if self.accessor.get(self.target, key) is not (value := self.original.get(key, MISSING)):
                self.accessor.put(self.target, key, value)


def refill(target: Any, items: Any) -> None:
    base: Any = next(kind for kind in (list, deque, set) if isinstance(target, kind))
    base.clear(target)
    getattr(base, "update" if base is set else "extend")(target, items)


class Items:
    """A snapshot of a list, deque or set. If the program only appends to it, what it held does not matter."""

    def __init__(self, target: Any, source: str) -> None:
        self.target, self.source = target, source
        self.original = list(target)
        self.seen = list(target)
        self.is_read = False

    def substitute(self, index: int, replacement: Any) -> None:
        if replacement is not self.seen[index]:
            self.seen[index] = self.target[index] = replacement

    def change(self) -> tuple[bool, list[Any]] | None:
        """Whether the program only appended, and the items that it appended or left."""
        now = list(self.target)
        kept = len(now) >= len(self.seen) and all(old is new for old, new in zip(self.seen, now))
        if kept and len(now) == len(self.seen):
            return None
        return (True, now[len(self.seen) :]) if kept and not isinstance(self.target, set) else (False, now)

    def settle(self) -> None:
        self.seen = list(self.target)

    def restore(self) -> None:
        now = list(self.target)
        if len(now) != len(self.original) or any(old is not new for old, new in zip(self.original, now)):
            refill(self.target, self.original)
