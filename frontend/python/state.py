"""Walks the Python state that a program can read: guards each value, and swaps tensors for fakes.

Arguments are walked whole. A module's attributes, globals, closures and class attributes are
walked when running code first mentions them, so state that the program never reads is not guarded.
"""

import argparse
import collections
import dataclasses
import functools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import torch_internals as internals
from ..origins import is_library
from ..symbolic import Symbols
from .guards import BY_VALUE, UNIQUE, GuardWriter
from .snapshots import CLASS_ATTRIBUTES, ITEMS, MISSING, SLOTS, Accessor, Entries, Items, slot_names

# A longer container of plain values is guarded by one comparison.
_MAX_ITEM_GUARDS = 32
_PLAIN = (type(None), bool, int, float, str)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_RECORDS += (torch.distributions.Distribution,)


class Transparent:
    """A wrapper that does nothing under capture but call what it wraps, which may be in `wrapped`."""

    wrapped: Any = None


class Place(NamedTuple):
    """How the guard reaches a value, how a person would name it, and whether it came as an argument."""

    source: str
    path: str
    is_argument: bool = False
    # Whether it lies inside an object that is no module, container or dataclass, such as a cache.
    is_held: bool = False

    def at(self, source: str, path: str) -> "Place":
        return self._replace(source=source, path=path.lstrip("."))


def _fingerprint(value: object) -> object:
    try:
        return pickle.dumps(value)
    except Exception:  # It may fail in any way, and then there is nothing to compare.
        return None


class PythonState:
    """The Python objects that one capture has reached, with their guards and snapshots."""

    def __init__(self, symbols: Symbols, fake_of: Callable[[torch.Tensor, Place], torch.Tensor]) -> None:
        self.guards, self.symbols, self._fake_of = GuardWriter(), symbols, fake_of
        self.snapshots: dict[int, Entries | Items] = {}
        self.modules: dict[int, tuple[Entries, Place]] = {}
        self.module_paths: dict[int, str] = {}
        # By id, what the guard finds again on each call: the object, and where it finds it.
        self.known: dict[int, tuple[object, str]] = {}
        self.held: set[int] = set()
        self._replacements: dict[int, object] = {}
        self._functions: dict[types.CodeType, list[tuple[types.FunctionType, Place]]] = {}
        self._called: dict[types.CodeType, frozenset[str]] = {}
        self._names: set[str] = set()
        self._namespaces: dict[int, tuple[Entries, Any, str]] = {}
        self._fingerprints: list[tuple[str, Callable[[], object], object]] = []
        self._keep_fingerprint("Python's random module", random.getstate)
        if numpy := sys.modules.get("numpy"):
            self._keep_fingerprint("numpy.random", lambda: _fingerprint(numpy.random.get_state()))

    def _keep_fingerprint(self, name: str, take: Callable[[], object]) -> None:
        self._fingerprints.append((name, take, take()))

    def hidden_changes(self) -> Iterator[str]:
        """What changed without leaving a write that could be replayed."""
        return (name for name, take, before in self._fingerprints if take() != before)

    def restore(self) -> None:
        for snapshot in reversed(self.snapshots.values()):
            snapshot.restore()

    def visit(self, value: Any, place: Place, only_appended: bool = False) -> Any:
        """Guard `value`, and return what the program sees in its place."""
        guards = self.guards
        if isinstance(value, UNIQUE):
            guards.require_identity(place.source, value)
            return value
        if type(value) is int:
            return self._visit_integer(value, place)
        if isinstance(value, BY_VALUE) or (
            type(value).__module__ == "numpy" and not hasattr(value, "__len__")
        ):
            guards.require_value(place.source, value)
            return value
        if id(value) in self.known and not isinstance(value, tuple | types.MethodType):
            guards.lines.append(f"if {place.source} is not {self.known[id(value)][1]}: return None")
            if isinstance(items := self.snapshots.get(id(value)), Items) and not only_appended:
                self._visit_items(items, place._replace(source=items.source))
            return self._replacements.get(id(value), value)
        if self._is_compared_by_identity(value):
            guards.require_identity(place.source, value)
            self.known[id(value)] = value, guards.constant(value)
            self._visit_fixed(value, place._replace(source=guards.constant(value)))
            return value
        place = place._replace(source=guards.variable(place.source))
        self.known[id(value)] = value, place.source
        if isinstance(value, torch.Tensor):
            self._replacements[id(value)] = fake = self._fake_of(value, place)
            self.known[id(fake)] = fake, place.source
            return fake
        # Hooks come in many empty OrderedDicts, and `args` and `kwargs` are what they are.
        is_evident = place.source in ("args", "kwargs") or (
            place.path.endswith("_hooks") and not place.is_argument
        )
        if not is_evident or type(value) not in (tuple, dict, collections.OrderedDict):
            guards.require_identity(f"type({place.source})", type(value))
        return self._visit_contents(value, place, only_appended)

    def _visit_integer(self, value: int, place: Place) -> Any:
        replacement = self.symbols.integer(value, place.path, place.source)
        if replacement is value:
            self.guards.require_value(place.source, value)
        else:
            self.guards.require(f"type({place.source}) is int")
        return replacement

    def _is_compared_by_identity(self, value: object) -> bool:
        if isinstance(value, nn.Module | type | types.ModuleType | Transparent):
            return True
        if isinstance(value, types.FunctionType):
            return "<locals>" not in value.__code__.co_qualname and value.__closure__ is None
        walked = (torch.Tensor, tuple, list, dict, set, collections.deque, types.MethodType, types.CellType)
        if isinstance(value, (*walked, functools.partial, *_RECORDS)) or type(value).__name__ == "ndarray":
            return False
        return is_library(type(value).__module__) or not (hasattr(value, "__dict__") or slot_names(value))

    def _visit_fixed(self, value: Any, place: Place) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(value, place)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._add_namespace(vars(value), ITEMS, value.__name__)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, place)
        elif isinstance(value, staticmethod | classmethod | property):
            name = "fget" if isinstance(value, property) else "__func__"
            self.visit(getattr(value, name), place.at(f"{place.source}.{name}", place.path))
        elif isinstance(value, Transparent):
            if value.wrapped is not None:
                self.visit(value.wrapped, place.at(f"{place.source}.wrapped", place.path))
        elif isinstance(value, types.GeneratorType):
            self._keep_fingerprint(repr(place.path), lambda: value.gi_frame and repr(value.gi_frame.f_locals))
        elif isinstance(value, Iterator | random.Random) or type(value).__module__.startswith("numpy.random"):
            self._keep_fingerprint(repr(place.path), lambda: _fingerprint(value))

    def _visit_contents(self, value: Any, place: Place, only_appended: bool) -> Any:
        source, path = place.source, place.path
        if isinstance(value, tuple):
            self.guards.require(f"len({source}) == {len(value)}")
            items = [
                self.visit(item, place.at(f"{source}[{i}]", f"{path}[{i}]")) for i, item in enumerate(value)
            ]
            if all(old is new for old, new in zip(value, items)):
                return value
            del self.known[id(value)]
            return rebuilt_tuple(type(value), items)
        if isinstance(value, types.FunctionType):
            self.guards.require_identity(f"{source}.__code__", value.__code__)
            self._visit_function(value, place)
        elif isinstance(value, types.MethodType | functools.partial):
            return self._visit_bound(value, place)
        elif type(value).__name__ == "ndarray":
            describe = self.guards.constant(_array_contents)
            self.guards.require(f"{describe}({source}) == {self.guards.constant(_array_contents(value))}")
            self._keep_fingerprint(repr(path), lambda: _array_contents(value))
        else:
            self._visit_mutable(value, place, only_appended)
        return value

    def _visit_bound(self, value: Any, place: Place) -> Any:
        names = (
            ("func", "args", "keywords") if isinstance(value, functools.partial) else ("__func__", "__self__")
        )
        parts = [
            self.visit(getattr(value, n), place.at(f"{place.source}.{n}", f"{place.path}.{n}")) for n in names
        ]
        if all(part is getattr(value, name) for part, name in zip(parts, names)):
            return value
        bound = (
            functools.partial(parts[0], *parts[1], **parts[2])
            if len(parts) == 3
            else types.MethodType(*parts)
        )
        self._replacements[id(value)] = bound
        return bound

    def _visit_mutable(self, value: Any, place: Place, only_appended: bool) -> None:
        if place.is_argument and not is_plain_container(value) and not isinstance(value, types.CellType):
            place = place._replace(is_held=True)
        if place.is_held:
            self.held.update((id(value), id(getattr(value, "__dict__", value))))
        if isinstance(value, dict):
            self._visit_dict(value, place, "{}[{!r}]")
        elif isinstance(value, list | set | collections.deque):
            items = self.snapshots[id(value)] = Items(value, place.source)
            if not only_appended:
                self._visit_items(items, place)
        elif names := slot_names(value):
            entries = self.snapshots[id(value)] = Entries(SLOTS, value, place.source, whole=False)
            for name in names:
                source = f"{self.guards.constant(SLOTS.get)}({place.source}, {name!r})"
                if isinstance(value, types.CellType) and SLOTS.get(value, name) is not MISSING:
                    self._watch(entries, name, place.at(f"{place.source}.{name}", place.path), only_appended)
                else:
                    self._watch(entries, name, place.at(source, f"{place.path}.{name}"))
        if type(value) is not collections.OrderedDict and isinstance(getattr(value, "__dict__", None), dict):
            source = self.guards.variable(f"{place.source}.__dict__")
            self.known[id(vars(value))] = vars(value), source
            self._visit_dict(vars(value), place._replace(source=source), "{}.{}")
        self._visit_class(type(value))

    def _visit_dict(self, value: dict[Any, Any], place: Place, path_format: str) -> None:
        source, constant = place.source, self.guards.constant
        entries = self.snapshots[id(value)] = Entries(ITEMS, value, source, whole=True)
        if len(value) > _MAX_ITEM_GUARDS and _are_plain(value.values()):
            self.guards.require(f"list({source}.items()) == {constant(list(value.items()))}")
            return
        if value:
            self.guards.require(f"[*{source}] == {constant(list(value))}")
        else:
            self.guards.require_empty(
                source if type(value) in (dict, collections.OrderedDict) else f"len({source})"
            )
        plain = type(value) in (dict, collections.OrderedDict)
        for key in list(dict.keys(value)):
            item = f"{source}[{constant(key)}]" if plain else f"dict.__getitem__({source}, {constant(key)})"
            label = key if isinstance(key, str | int) else type(key).__name__
            self._watch(entries, key, place.at(item, path_format.format(place.path, label)))

    def _visit_items(self, items: Items, place: Place) -> None:
        if items.is_read:
            return
        items.is_read = True
        source, original = place.source, items.original
        if isinstance(items.target, set):
            self.guards.require(f"{source} == {self.guards.constant(set(original))}")
        elif len(original) > _MAX_ITEM_GUARDS and _are_plain(original):
            self.guards.require(f"list({source}) == {self.guards.constant(original)}")
        else:
            self.guards.require(f"len({source}) == {len(original)}")
            for index, item in enumerate(original):
                items.substitute(
                    index, self.visit(item, place.at(f"{source}[{index}]", f"{place.path}[{index}]"))
                )

    def _watch(self, entries: Entries, key: Any, place: Place, only_appended: bool = False) -> None:
        def substitute(value: Any) -> Any:
            if value is MISSING and entries.accessor is ITEMS:
                self.guards.require(f"{self.guards.constant(key)} not in {entries.source}")
                return value
            return self.visit(value, place, only_appended)

        if key not in entries.watched:
            entries.paths[key] = place.path
            entries.watch(key, substitute)
        elif not only_appended and isinstance(
            items := self.snapshots.get(id(entries.original.get(key))), Items
        ):
            self._visit_items(items, place._replace(source=items.source))

    def _visit_module(self, module: nn.Module, place: Place) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        entries = self.snapshots[id(attributes)] = Entries(
            ITEMS, attributes, self.guards.constant(attributes), True
        )
        place = place._replace(is_argument=False, is_held=False)
        self.modules[id(module)], self.module_paths[id(module)] = (entries, place), place.path
        for name in internals.MODULE_TABLES:
            entries.watched.add(name)
            source = self.guards.variable(f"{entries.source}[{name!r}]")
            self.known[id(attributes[name])] = attributes[name], source
            self._visit_dict(attributes[name], place._replace(source=source), "{}.{}")
        self._visit_class(type(module))

    def read_attribute(self, module: nn.Module, name: str, only_appended: bool = False) -> None:
        entries, place = self.modules[id(module)]
        for key in list(entries.original) if name == "__dict__" else [name]:
            # Torch's own machinery is not replaced on instances, so its absence needs no guard.
            is_machinery = key not in entries.original and key != "forward" and hasattr(nn.Module, key)
            if not is_machinery and key not in entries.assigned:
                source = f"{entries.source}[{self.guards.constant(key)}]"
                self._watch(entries, key, place.at(source, f"{place.path}.{key}"), only_appended)
        self.mention([name])

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if not is_library(base.__module__):
                self._add_namespace(base, CLASS_ATTRIBUTES, base.__name__)

    def _namespace(self, target: Any, accessor: Accessor) -> Entries:
        entries = self.snapshots.setdefault(
            id(target), Entries(accessor, target, self.guards.constant(target), False)
        )
        assert isinstance(entries, Entries)
        return entries

    def _add_namespace(self, target: Any, accessor: Accessor, label: str) -> None:
        if id(target) not in self._namespaces:
            contents = target if accessor is ITEMS else vars(target)
            self._namespaces[id(target)] = self._namespace(target, accessor), contents, label
            self._watch_names(id(target), self._names | {"__call__"})

    def _watch_names(self, namespace: int, names: set[str]) -> None:
        entries, contents, label = self._namespaces[namespace]
        for name in sorted(names.intersection(contents)):
            if not name.startswith("__") or name == "__call__":
                source = f"{self.guards.constant(contents)}[{name!r}]"
                self._watch(entries, name, Place(source, f"{label}.{name}"))

    def mention(self, names: Iterable[str]) -> None:
        """Watch these names on every class and Python module in sight, since running code mentions them."""
        if fresh := set(names) - self._names:
            self._names |= fresh
            for namespace in list(self._namespaces):
                self._watch_names(namespace, fresh)

    def read_global(self, namespace: dict[str, Any], name: str, only_appended: bool) -> None:
        entries = self._namespace(namespace, ITEMS)
        path = f"{namespace.get('__name__', '')}.{name}"
        self._watch(entries, name, Place(f"{entries.source}[{name!r}]", path), only_appended)

    def _visit_function(self, function: types.FunctionType, place: Place) -> None:
        self._functions.setdefault(function.__code__, []).append((function, place))
        if function.__code__ in self._called:
            self._visit_closure(function, place, self._called[function.__code__])

    def enter(self, code: types.CodeType, only_appended: frozenset[str]) -> None:
        """Visit the closures of the functions that have `code`, which starts to run."""
        if code not in self._called:
            self._called[code] = only_appended
            for function, place in list(self._functions.get(code, ())):
                self._visit_closure(function, place, only_appended)

    def _visit_closure(
        self, function: types.FunctionType, place: Place, only_appended: frozenset[str]
    ) -> None:
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            if name != "__class__":
                where = place.at(f"{place.source}.__closure__[{index}]", f"{place.path}.{name}")
                self.visit(cell, where, name in only_appended)
                if name not in only_appended and isinstance(entries := self.snapshots.get(id(cell)), Entries):
                    self._watch(entries, "cell_contents", where)
        # Defaults are bound before the frame starts, so only mutable ones can be swapped in time.
        defaults = [
            (f"__defaults__[{index}]", item) for index, item in enumerate(function.__defaults__ or ())
        ]
        defaults += [
            (f"__kwdefaults__[{key!r}]", item) for key, item in (function.__kwdefaults__ or {}).items()
        ]
        for source, item in defaults:
            if not isinstance(item, UNIQUE) and (place.is_argument or not isinstance(item, BY_VALUE)):
                self.visit(item, place.at(f"{place.source}.{source}", f"{place.path}.{source}"))


def is_plain_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple | set | collections.deque) or dataclasses.is_dataclass(value)


def rebuilt_tuple(cls: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of class `cls`. Torch's take a sequence, and named ones must bypass their own constructor."""
    return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)


def _are_plain(values: Iterable[object]) -> bool:
    return all(type(value) in _PLAIN and value == value for value in values)


def _array_contents(array: Any) -> tuple[object, ...]:
    return array.shape, array.dtype, array.tobytes()
