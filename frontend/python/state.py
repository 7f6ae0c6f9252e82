"""Walks the Python state that a program can read: guards each value, and swaps tensors for fakes.

Arguments are walked whole. A module's attributes, globals, closures and class attributes are
walked when running code first mentions them, so state that the program never reads is not guarded.
"""

import argparse
import array
import collections
import contextlib
import contextvars
import dataclasses
import functools
import logging
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ... import patches
from ... import torch_internals as internals
from ...dialects.attributes import Origin
from ...errors import CaptureError
from ..errors import refusal
from ..origins import is_library
from ..symbolic import Symbols
from . import ambient, kinds
from .guards import BY_VALUE, UNIQUE, GuardWriter
from .namespaces import Namespaces
from .places import Place
from .snapshots import CONTEXT, ITEMS, MISSING, SLOTS, Entries, Items, slot_names
from .stand_ins import CacheStandIn, Tripwire

# A longer container of plain values is guarded by one comparison.
_MAX_ITEM_GUARDS = 32
_PLAIN = (type(None), bool, int, float, str)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_RECORDS += (torch.distributions.Distribution, threading.local)
_WALKED = (torch.Tensor, tuple, list, dict, set, collections.deque, types.MethodType, types.CellType)
_WALKED += (functools.partial, weakref.ref, bytearray, array.array, *_RECORDS)
_CODE = (nn.Module, type, types.ModuleType, staticmethod, classmethod, property)


class Transparent:
    """A wrapper that does nothing under capture but call what it wraps, which may be in `wrapped`."""

    wrapped: Any = None


class PythonState:
    """The Python objects that one capture has reached, with their guards and snapshots."""

    def __init__(
        self,
        symbols: Symbols,
        fake_of: Callable[[torch.Tensor, Place], torch.Tensor],
        locate: Callable[[], Origin],
    ) -> None:
        self.guards, self.symbols, self._fake_of, self.locate = GuardWriter(), symbols, fake_of, locate
        # The thread on which the program is running, and whether the walk has interrupted it.
        self.thread: int | None = None
        self.is_busy = False
        # By the id of a fake: the tensor that it stands for, the attributes that the program gave it, and
        # where the program set its `requires_grad`.
        self.real_tensors: dict[int, tuple[torch.Tensor, Place]] = {}
        self.tensor_attributes: dict[int, tuple[torch.Tensor, set[str]]] = {}
        self.requires_grad_origins: dict[int, Origin] = {}
        self.deferred_calls: list[tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]] = []
        self.call_cached: Any = None
        self.cached_results: dict[object, object] = {}
        self.snapshots: dict[int, Entries | Items] = {}
        self.modules: dict[int, tuple[Entries, Place]] = {}
        self.module_paths: dict[int, str] = {}
        # By id, what the guard finds again on each call: the object, and where it finds it.
        self.known: dict[int, tuple[object, str]] = {}
        self.held: set[int] = set()
        self._replacements: dict[int, object] = {}
        self._functions: dict[types.CodeType, list[tuple[types.FunctionType, Place]]] = {}
        self._called: dict[types.CodeType, frozenset[str]] = {}
        self.namespaces = Namespaces(self.guards, self.snapshots, self.visit, self._watch)
        self._ambient = ambient.process_state()

    @property
    def is_watching(self) -> bool:
        """Whether the code that asks is run by the program."""
        return not self.is_busy and self.thread == threading.get_ident()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Stop watching, since what the walk itself reads and calls is not the program's."""
        self.is_busy = True
        try:
            with patches.profile_hook(None):
                yield
        finally:
            self.is_busy = False

    def refusal(self, cause: str, remedy: str) -> CaptureError:
        return refusal(cause, self.locate(), remedy)

    def hidden_changes(self) -> Iterator[str]:
        """What changed without leaving a write that could be replayed."""
        return (kept.name for kept in self._ambient if kept.read() != kept.before)

    def restore(self) -> None:
        for snapshot in reversed(self.snapshots.values()):
            snapshot.restore()
        for kept in self._ambient:
            if kept.read() != kept.before:
                kept.restore()

    def visit(self, value: Any, place: Place, only_appended: bool = False) -> Any:
        """Guard `value`, and return what the program sees in its place."""
        guards = self.guards
        if type(value) in (Tripwire, CacheStandIn):
            return value
        if type(value) in weakref.ProxyTypes:
            return self._tripwire(value, place)
        if isinstance(value, UNIQUE):
            guards.require_identity(place.source, value)
            self._visit_subclass(value, place._replace(source=guards.constant(value)))
            return value
        if type(value) is int:
            return self._visit_integer(value, place)
        if isinstance(value, BY_VALUE) or (
            type(value).__module__ == "numpy" and not hasattr(value, "__len__") and not callable(value)
        ):
            guards.require_value(place.source, value)
            self._visit_subclass(value, place)
            return value
        if id(value) in self.known and not isinstance(value, tuple | types.MethodType):
            guards.lines.append(f"if {place.source} is not {self.known[id(value)][1]}: return None")
            if isinstance(items := self.snapshots.get(id(value)), Items) and not only_appended:
                self._visit_items(items, place._replace(source=items.source))
            return self._replacements.get(id(value), value)
        if self._is_opaque(value):
            return self._tripwire(value, place)
        if self._is_compared_by_identity(value):
            guards.require_identity(place.source, value)
            self.known[id(value)] = value, guards.constant(value)
            self._visit_fixed(value, place._replace(source=guards.constant(value)))
            return self._replacements.get(id(value), value)
        place = place._replace(source=guards.variable(place.source))
        self.known[id(value)] = value, place.source
        if isinstance(value, torch.Tensor):
            self._replacements[id(value)] = fake = self._fake_of(value, place)
            self.known[id(fake)], self.real_tensors[id(fake)] = (fake, place.source), (value, place)
            return fake
        # Hooks come in many empty OrderedDicts, and `args`, `kwargs` and cells are what they are.
        is_evident = place.source in ("args", "kwargs") or (
            place.path.endswith("_hooks") and not place.is_argument
        )
        is_evident &= type(value) in (tuple, dict, collections.OrderedDict)
        if not is_evident and type(value) is not types.CellType:
            guards.require_identity(f"type({place.source})", type(value))
        return self._visit_contents(value, place, only_appended)

    def _visit_integer(self, value: int, place: Place) -> Any:
        replacement = self.symbols.integer(value, place.path, place.source)
        if replacement is value:
            self.guards.require_value(place.source, value)
        else:
            self.guards.require(f"type({place.source}) is int")
        return replacement

    def _is_opaque(self, value: Any) -> bool:
        if isinstance(value, _WALKED):
            return kinds.is_keyed_by_tensors(value)
        if _is_method_of_container(value):
            return self._is_opaque(value.__self__)
        if isinstance(value, (*_CODE, types.FunctionType, contextvars.ContextVar)) or _is_array(value):
            return False
        if type(value) is types.MappingProxyType:
            return not _are_plain(value.values())
        is_followed = type(value) is kinds.CACHED_FUNCTION or isinstance(value, Transparent)
        return not (is_followed or kinds.is_inert(value) or kinds.keeps_state_in_attributes(value))

    def _tripwire(self, value: object, place: Place) -> Tripwire:
        """Guard only the class of an object whose state cannot be read, and refuse any use of it."""
        source = self.guards.variable(place.source)
        self.guards.require_identity(f"type({source})", type(value))
        tripwire = Tripwire(value, functools.partial(self._refuse_use, value, place))
        self.known[id(value)], self.known[id(tripwire)] = (value, source), (tripwire, source)
        self._replacements[id(value)] = tripwire
        return tripwire

    def _refuse_use(self, value: object, place: Place) -> None:
        if self.is_watching:
            raise self._refusal_of(value, place)

    def _refusal_of(self, value: object, place: Place) -> CaptureError:
        cause = f"forward uses {place.path!r}, a {type(value).__name__} whose state no guard can follow."
        return self.refusal(cause, "Use it outside the module, and pass the value in as an argument.")

    def _is_compared_by_identity(self, value: object) -> bool:
        if isinstance(value, (*_CODE, Transparent)):
            return True
        if isinstance(value, types.FunctionType):
            return "<locals>" not in value.__code__.co_qualname and value.__closure__ is None
        if isinstance(value, _WALKED) or _is_array(value) or _is_method_of_container(value):
            return False
        return is_library(type(value).__module__) or not (hasattr(value, "__dict__") or slot_names(value))

    def _visit_fixed(self, value: Any, place: Place) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(value, place)
        elif isinstance(value, type):
            self.namespaces.add_class(value)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self.namespaces.add_attributes(value, place._replace(path=value.__name__))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, place)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit_descriptor(value, place)
        elif isinstance(value, Transparent):
            if value.wrapped is not None:
                self.visit(value.wrapped, place.at(f"{place.source}.wrapped", place.path))
        elif isinstance(value, logging.Logger):
            self.namespaces.add_logger(value)
        elif isinstance(value, contextvars.ContextVar):
            entries = self.snapshots[id(value)] = Entries(CONTEXT, value, place.source, whole=False)
            source = f"{self.guards.constant(CONTEXT.get)}({place.source}, None)"
            self._watch(entries, None, place._replace(source=source))
        elif isinstance(value, types.MappingProxyType):
            self.guards.require(
                f"list({place.source}.items()) == {self.guards.constant(list(value.items()))}"
            )
        elif type(value) in (operator.attrgetter, operator.methodcaller):
            self.namespaces.mention(re.findall(r"\w+", repr(value)))
        elif not kinds.is_inert(value):
            self._visit_stateful(value, place)

    def _visit_stateful(self, value: Any, place: Place) -> None:
        if type(value) is kinds.CACHED_FUNCTION:
            self._visit_cached(value, place)
        elif slot_names(value):
            self._visit_slots(value, place, only_appended=False)
        if type(value) is not kinds.CACHED_FUNCTION and hasattr(value, "__dict__"):
            self.namespaces.add_library_object(value, place)
        self.namespaces.add_class(type(value))

    def _visit_descriptor(self, value: Any, place: Place) -> None:
        names = ("fget", "fset", "fdel") if isinstance(value, property) else ("__func__",)
        parts = [getattr(value, name) for name in names]
        # A descriptor's functions are read-only, so they are constants.
        seen = [
            part and self.visit(part, place._replace(source=self.guards.constant(part))) for part in parts
        ]
        if any(old is not new for old, new in zip(parts, seen)):
            kind: Any = next(
                kind for kind in (property, staticmethod, classmethod) if isinstance(value, kind)
            )
            self._replacements[id(value)] = kind(*seen)

    def _visit_cached(self, cached: Any, place: Place) -> None:
        def call(caller: types.FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (
                self.call_cached(cached, caller, args, kwargs)
                if self.is_watching
                else cached(*args, **kwargs)
            )

        stand_in = CacheStandIn(cached, call, functools.partial(self._refuse_use, cached, place))
        self._replacements[id(cached)], self.known[id(stand_in)] = stand_in, (stand_in, place.source)

    def _visit_subclass(self, value: object, place: Place) -> None:
        """Watch what the program's own class adds to an enum, a number, a string or a tuple."""
        if not is_library(type(value).__module__):
            self.namespaces.add_class(type(value))
            if hasattr(value, "__dict__"):
                self.namespaces.add_attributes(value, place)

    def _visit_keys(self, keys: Iterable[object], place: Place) -> None:
        for key in keys:
            if not is_library(type(key).__module__) and not isinstance(key, _CODE):
                self.visit(key, place.at(self.guards.constant(key), f"{place.path}.{type(key).__name__}"))

    def _visit_contents(self, value: Any, place: Place, only_appended: bool) -> Any:
        source, path = place.source, place.path
        if isinstance(value, tuple):
            self._visit_subclass(value, place)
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
        elif isinstance(value, types.BuiltinMethodType):
            self.guards.require(f"{source}.__name__ == {value.__name__!r}")
            if (
                owner := self.visit(value.__self__, place._replace(source=f"{source}.__self__"))
            ) is not value.__self__:
                self._replacements[id(value)] = method = getattr(owner, value.__name__)
                return method
        elif isinstance(value, weakref.ref):
            if (target := self.visit(value(), place._replace(source=f"{source}()"))) is not value():
                self._replacements[id(value)] = reference = weakref.ref(target)
                self.known[id(reference)] = reference, source
                return reference
        elif _is_array(value):
            self._ambient.append(kept := ambient.array_state(repr(path), value))
            describe = self.guards.constant(ambient.contents)
            self.guards.require(f"{describe}({source}) == {self.guards.constant(kept.before)}")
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
        if isinstance(value, types.MethodType) and type(parts[1]) is Tripwire:
            return self._tripwire(value, place)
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
        elif slot_names(value):
            self._visit_slots(value, place, only_appended)
        if type(value) is not collections.OrderedDict and isinstance(getattr(value, "__dict__", None), dict):
            source = self.guards.variable(f"{place.source}.__dict__")
            self.known[id(vars(value))] = vars(value), source
            self._visit_dict(vars(value), place._replace(source=source), "{}.{}")
        self.namespaces.add_class(type(value))

    def _visit_slots(self, value: Any, place: Place, only_appended: bool) -> None:
        entries = self.snapshots[id(value)] = Entries(SLOTS, value, place.source, whole=False)
        for name in slot_names(value):
            source = f"{self.guards.constant(SLOTS.get)}({place.source}, {name!r})"
            if isinstance(value, types.CellType) and SLOTS.get(value, name) is not MISSING:
                self._watch(entries, name, place.at(f"{place.source}.{name}", place.path), only_appended)
            else:
                self._watch(entries, name, place.at(source, f"{place.path}.{name}"))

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
        self._visit_keys(list(dict.keys(value)), place)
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
            self._visit_keys(original, place)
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
        self.guards.require_identity(f"type({place.source})", type(module))
        self.namespaces.add_module_class(type(module))

    def read_attribute(self, module: nn.Module, name: str, only_appended: bool = False) -> None:
        entries, place = self.modules[id(module)]
        for key in list(entries.original) if name == "__dict__" else [name]:
            # Torch's own machinery is not replaced on instances, so its absence needs no guard.
            is_machinery = key not in entries.original and key != "forward" and hasattr(nn.Module, key)
            if not is_machinery and key not in entries.assigned:
                source = f"{entries.source}[{self.guards.constant(key)}]"
                self._watch(entries, key, place.at(source, f"{place.path}.{key}"), only_appended)
        self.namespaces.mention([name])

    def _visit_function(self, function: types.FunctionType, place: Place) -> None:
        self._functions.setdefault(function.__code__, []).append((function, place))
        if not is_library(function.__globals__.get("__name__")):
            self.namespaces.add_attributes(function, place)
        if function.__code__ in self._called:
            self._visit_closure(function, place, self._called[function.__code__])

    def enter(self, code: types.CodeType, only_appended: frozenset[str]) -> None:
        """Visit the closures of the functions that have `code`, which starts to run."""
        if code not in self._called:
            self._called[code] = only_appended
            for function, place in list(self._functions.get(code, ())):
                self._visit_closure(function, place, only_appended)
            self.namespaces.enter(code)

    def _visit_closure(
        self, function: types.FunctionType, place: Place, only_appended: frozenset[str]
    ) -> None:
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            if name != "__class__":
                where = place.at(f"{place.source}.__closure__[{index}]", f"{place.path}.{name}")
                self.visit(cell, where, name in only_appended)
                if name not in only_appended and isinstance(entries := self.snapshots.get(id(cell)), Entries):
                    self._watch(entries, "cell_contents", where)
        is_fixed = self._is_compared_by_identity(function) and not is_library(function.__module__)
        if is_fixed and function.__defaults__:
            self.guards.require_identity(f"{place.source}.__defaults__", function.__defaults__)
        # Defaults are bound before the frame starts, so only mutable ones can be swapped in time.
        defaults = [
            (f"__defaults__[{index}]", item) for index, item in enumerate(function.__defaults__ or ())
        ]
        defaults += [
            (f"__kwdefaults__[{key!r}]", item) for key, item in (function.__kwdefaults__ or {}).items()
        ]
        for source, item in defaults:
            if not isinstance(item, UNIQUE) and (place.is_argument or not isinstance(item, BY_VALUE)):
                where = place.at(f"{place.source}.{source}", f"{place.path}.{source}")
                if type(self.visit(item, where)) in (Tripwire, CacheStandIn) and not is_library(
                    function.__module__
                ):
                    raise self._refusal_of(item, where)


def is_plain_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple | set | collections.deque) or dataclasses.is_dataclass(value)


def rebuilt_tuple(cls: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of class `cls`. Torch's take a sequence, and named ones must bypass their own constructor."""
    return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)


def _are_plain(values: Iterable[object]) -> bool:
    return all(type(value) in _PLAIN and value == value for value in values)


def _is_method_of_container(value: object) -> bool:
    return isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _WALKED)


def _is_array(value: object) -> bool:
    return type(value).__name__ == "ndarray" or type(value) in (bytearray, array.array)
