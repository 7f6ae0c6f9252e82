"""Walks dicts, lists, sets and the attributes of plain objects, with a snapshot of each."""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any

from ..origins import is_library
from .guards import GuardWriter
from .places import Place
from .snapshots import ITEMS, MISSING, SLOTS, Entries, Items, slot_names
from .treatment import CODE, are_plain, is_plain_container

# A longer container of plain values is guarded by one comparison.
_MAX_ITEM_GUARDS = 32


class Containers:
    """The mutable objects that one capture has reached. The arguments are `PythonState`'s own."""

    def __init__(
        self,
        guards: GuardWriter,
        snapshots: dict[int, Entries | Items],
        known: dict[int, tuple[object, str]],
        held: set[int],
        visit: Callable[..., Any],
        note_keys: Callable[[Iterable[object]], None],
    ) -> None:
        self._guards, self.snapshots, self._visit = guards, snapshots, visit
        self._known, self._held, self._note_keys = known, held, note_keys

    def visit_mutable(self, value: Any, place: Place, only_appended: bool) -> None:
        place = place._replace(is_replaceable=True)
        if place.is_argument and not is_plain_container(value) and not isinstance(value, types.CellType):
            place = place._replace(is_held=True)
        if place.is_held:
            self._held.update((id(value), id(getattr(value, "__dict__", value))))
        if isinstance(value, dict):
            self.visit_dict(value, place, "{}[{!r}]")
        elif isinstance(value, list | set | collections.deque):
            items = self.snapshots[id(value)] = Items(value, place.source)
            if not only_appended:
                self.visit_items(items, place)
        elif slot_names(value):
            self.visit_slots(value, place, only_appended)
        if type(value) is not collections.OrderedDict and isinstance(getattr(value, "__dict__", None), dict):
            source = self._guards.variable(f"{place.source}.__dict__")
            self._known[id(vars(value))] = vars(value), source
            self.visit_dict(vars(value), place._replace(source=source), "{}.{}")

    def visit_slots(self, value: Any, place: Place, only_appended: bool) -> None:
        entries = self.snapshots[id(value)] = Entries(SLOTS, value, place.source, whole=False)
        for name in slot_names(value):
            source = f"{self._guards.constant(SLOTS.get)}({place.source}, {name!r})"
            if isinstance(value, types.CellType) and SLOTS.get(value, name) is not MISSING:
                self.watch(entries, name, place.at(f"{place.source}.{name}", place.path), only_appended)
            else:
                self.watch(entries, name, place.at(source, f"{place.path}.{name}"))

    def visit_dict(self, value: dict[Any, Any], place: Place, path_format: str) -> None:
        source, constant = place.source, self._guards.constant
        entries = self.snapshots[id(value)] = Entries(ITEMS, value, source, whole=True)
        self._note_keys(dict.keys(value))
        if len(value) > _MAX_ITEM_GUARDS and are_plain(value.values()):
            self._note_keys(value.values())
            self._guards.require(f"list({source}.items()) == {constant(list(value.items()))}")
            return
        if value:
            self._guards.require(f"[*{source}] == {constant(list(value))}")
        else:
            self._guards.require_empty(
                source if type(value) in (dict, collections.OrderedDict) else f"len({source})"
            )
        self._visit_keys(list(dict.keys(value)), place)
        plain = type(value) in (dict, collections.OrderedDict)
        for key in list(dict.keys(value)):
            item = f"{source}[{constant(key)}]" if plain else f"dict.__getitem__({source}, {constant(key)})"
            label = key if isinstance(key, str | int) else type(key).__name__
            self.watch(entries, key, place.at(item, path_format.format(place.path, label)))

    def visit_items(self, items: Items, place: Place) -> None:
        if items.is_read:
            return
        items.is_read = True
        source, original = place.source, items.original
        if isinstance(items.target, set):
            self._guards.require(f"{source} == {self._guards.constant(set(original))}")
            self._note_keys(original)
            self._visit_keys(original, place)
        elif len(original) > _MAX_ITEM_GUARDS and are_plain(original):
            self._note_keys(original)
            self._guards.require(f"list({source}) == {self._guards.constant(original)}")
        else:
            self._guards.require(f"len({source}) == {len(original)}")
            for index, item in enumerate(original):
                items.substitute(
                    index, self._visit(item, place.at(f"{source}[{index}]", f"{place.path}[{index}]"))
                )

    def watch(self, entries: Entries, key: Any, place: Place, only_appended: bool = False) -> None:
        def substitute(value: Any) -> Any:
            if value is MISSING and entries.accessor is ITEMS:
                self._guards.require(f"{self._guards.constant(key)} not in {entries.source}")
                return value
            return self._visit(value, place, only_appended)

        if key not in entries.watched:
            entries.paths[key] = place.path
            entries.watch(key, substitute)
        elif not only_appended and isinstance(
            items := self.snapshots.get(id(entries.original.get(key))), Items
        ):
            self.visit_items(items, place._replace(source=items.source))

    def _visit_keys(self, keys: Iterable[object], place: Place) -> None:
        for key in keys:
            if not is_library(type(key).__module__) and not isinstance(key, CODE):
                self._visit(key, place.at(self._guards.constant(key), f"{place.path}.{type(key).__name__}"))
