"""Walks the Python state that a program can read: guards each value, and swaps tensors for fakes.

Arguments are walked whole. A module's attributes, globals, closures and class attributes are
walked when running code first mentions them, so state that the program never reads is not guarded.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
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
from .closures import Closures
from .containers import Containers
from .float_calls import redirected_function
from .floats import Floats, VaryingFloat, may_vary
from .guards import BY_VALUE, UNIQUE, GuardWriter
from .namespaces import Namespaces
from .places import Place
from .settings import AmbientSettings
from .snapshots import CONTEXT, ITEMS, Entries, Items, slot_names
from .stand_ins import CacheStandIn, Tripwire
from .treatment import (
    Transparent,
    is_array,
    is_compared_by_identity,
    is_opaque,
    is_plain_container,
)

__all__ = ["PythonState", "Transparent", "is_plain_container"]


def _changes(snapshot: Entries | Items) -> list[tuple[Any, ...]]:
    if isinstance(snapshot, Entries):
        return list(snapshot.changes())
    return [] if (change := snapshot.change()) is None else [(change[0], *change[1])]


def _parts_of_key(key: Any) -> Iterable[object]:
    return [key()] if isinstance(key, weakref.ref) else key if isinstance(key, Iterable) else [key.__self__]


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
        # What decides whether a layer can stand for another: the ids of the objects that the program can
        # reach in two ways, how often it has used what no description of a layer holds, and whether any of
        # its code looks past what is watched. While set, `reads` collects the attributes read, by module.
        self.reached_twice: set[int] = set()
        self.irregularities = 0
        self.looks_behind = False
        self.reads: dict[int, dict[str, None]] | None = None
        # The ids of the dicts that belong to one module, and the snapshots of all else that has been sorted.
        self._of_modules: set[int] = set()
        self._shared: list[int] = []
        self._sorted = 0
        self._containers = Containers(
            self.guards, self.snapshots, self.known, self.held, self.visit, self._note_keys
        )
        self.namespaces = Namespaces(self.guards, self.snapshots, self.visit, self._containers.watch)
        self._closures = Closures(
            self.guards, self._containers, self.namespaces, self.visit, self._refusal_of
        )
        self.floats = Floats(self.guards, symbols, self.known, self._input_for, locate)
        self._ambient = ambient.process_state()

    @property
    def is_watching(self) -> bool:
        """Whether the code that asks is run by the program."""
        return not self.is_busy and self.thread == threading.get_ident()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Stop watching, since what the walk itself reads and calls is not the program's."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            with patches.profile_hook(None):
                yield
        finally:
            self.is_busy = was_busy

    def refusal(self, cause: str, remedy: str) -> CaptureError:
        return refusal(cause, self.locate(), remedy)

    def hidden_changes(self) -> Iterator[str]:
        """What changed without leaving a write that could be replayed."""
        return (kept.name for kept in self._ambient if kept.read() != kept.before)

    def settings(self) -> AmbientSettings:
        return AmbientSettings(self.guards, self._ambient)

    def shared_changes(self) -> list[tuple[object, tuple[Any, ...]]]:
        """What the program has changed so far, each with where, apart from what only a module leads to."""
        fresh = itertools.islice(self.snapshots, self._sorted, None)
        self._shared += [key for key in fresh if key not in self._of_modules]
        self._sorted = len(self.snapshots)
        keys = [*self._shared, *sorted(self.reached_twice & self._of_modules & self.snapshots.keys())]
        return [(x.target, change) for x in map(self.snapshots.__getitem__, keys) for change in _changes(x)]

    def note_identity(self, value: object, is_only_key: bool) -> None:
        """Note that the program has asked for an object's id. A table that holds that id has been noted."""
        if id(value) not in self.known or issubclass(type(value), tuple | torch.Tensor):
            self.irregularities += 1
        elif not is_only_key:
            self.reached_twice.add(id(value))

    def _note_keys(self, keys: Iterable[object]) -> None:
        """Note the objects by which a table may find its entries. An integer may be an object's id."""
        for key in keys:
            if type(key) is not str:
                self.reached_twice.add(key if type(key) is int else id(key))
                if isinstance(key, tuple | frozenset | weakref.ref | types.MethodType):
                    self._note_keys(_parts_of_key(key))

    def restore(self) -> None:
        self.floats.finish()
        for snapshot in reversed(self.snapshots.values()):
            snapshot.restore()
        for kept in self._ambient:
            if kept.read() != kept.before:
                kept.restore()

    def visit(self, value: Any, place: Place, only_appended: bool = False) -> Any:
        """Guard `value`, and return what the program sees in its place."""
        guards = self.guards
        if type(value) in (Tripwire, CacheStandIn, VaryingFloat):
            return value
        if type(value) in weakref.ProxyTypes:
            return self._tripwire(value, place)
        if isinstance(value, UNIQUE):
            guards.require_identity(place.source, value)
            self._visit_subclass(value, place._replace(source=guards.constant(value)))
            return value
        if type(value) is int:
            self.reached_twice.add(value)
        if type(value) is int and place.is_replaceable:
            return self._visit_integer(value, place)
        if may_vary(value) and place.is_replaceable:
            return self.floats.visit(value, place)
        if isinstance(value, BY_VALUE) or (
            type(value).__module__ == "numpy" and not hasattr(value, "__len__") and not callable(value)
        ):
            guards.require_value(place.source, value)
            self._visit_subclass(value, place)
            self._note_keys(value if isinstance(value, frozenset) else ())
            return value
        if (function := redirected_function(value)) is not value:
            guards.require_identity(place.source, value)
            self.known[id(function)] = function, guards.constant(value)
            return function
        if id(value) in self.snapshots:
            self.reached_twice.add(id(value))
        if id(value) in self.known and not isinstance(value, tuple | types.MethodType):
            self.reached_twice.add(id(value))
            guards.lines.append(f"if {place.source} is not {self.known[id(value)][1]}: return None")
            if isinstance(items := self.snapshots.get(id(value)), Items) and not only_appended:
                self._containers.visit_items(items, place._replace(source=items.source))
            return self._replacements.get(id(value), value)
        if is_opaque(value):
            return self._tripwire(value, place)
        if is_compared_by_identity(value):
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

    def _input_for(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        """The fake for a tensor that the guard makes, which the program may ask for at any time."""
        with self.working():
            return self._fake_of(tensor, place)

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

    def _visit_fixed(self, value: Any, place: Place) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(value, place)
        elif isinstance(value, type):
            self.namespaces.add_class(value)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self.namespaces.add_attributes(value, place._replace(path=value.__name__))
        elif isinstance(value, types.FunctionType):
            self._closures.add_function(value, place)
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
            self._containers.watch(entries, None, place._replace(source=source))
        elif isinstance(value, types.MappingProxyType):
            self.guards.require(
                f"list({place.source}.items()) == {self.guards.constant(list(value.items()))}"
            )
            self._note_keys([*value, *value.values()])
        elif type(value) in (operator.attrgetter, operator.methodcaller):
            self.namespaces.mention(re.findall(r"\w+", repr(value)))
        elif not kinds.is_inert(value):
            self._visit_stateful(value, place)

    def _visit_stateful(self, value: Any, place: Place) -> None:
        if type(value) is kinds.CACHED_FUNCTION:
            self._visit_cached(value, place)
        elif slot_names(value):
            self._containers.visit_slots(value, place, only_appended=False)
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
            # A cache may hold another answer for each module or tensor.
            keys = [x for x in (*args, *kwargs.values()) if not isinstance(x, logging.Logger | type)]
            self.irregularities += not all(
                type(x) in (*BY_VALUE, *UNIQUE) and type(x) is not frozenset for x in keys
            )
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
            return internals.rebuilt_tuple(type(value), items)
        if isinstance(value, types.FunctionType):
            self.guards.require_identity(f"{source}.__code__", value.__code__)
            self._closures.add_function(value, place)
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
        elif is_array(value):
            self._ambient.append(kept := ambient.array_state(repr(path), value))
            describe = self.guards.constant(ambient.contents)
            self.guards.require(f"{describe}({source}) == {self.guards.constant(kept.before)}")
        else:
            self._containers.visit_mutable(value, place, only_appended)
            self.namespaces.add_class(type(value))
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

    def _visit_module(self, module: nn.Module, place: Place) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        entries = self.snapshots[id(attributes)] = Entries(
            ITEMS, attributes, self.guards.constant(attributes), True
        )
        place = place._replace(is_argument=False, is_held=False)
        self.modules[id(module)], self.module_paths[id(module)] = (entries, place), place.path
        for table in (attributes, *map(attributes.__getitem__, internals.MODULE_TABLES)):
            (self.reached_twice if id(table) in self.known else self._of_modules).add(id(table))
        for name in internals.MODULE_TABLES:
            entries.watched.add(name)
            source = self.guards.variable(f"{entries.source}[{name!r}]")
            self.known[id(attributes[name])] = attributes[name], source
            self._containers.visit_dict(attributes[name], place._replace(source=source), "{}.{}")
        self.guards.require_identity(f"type({place.source})", type(module))
        self.namespaces.add_module_class(type(module))

    def read_attribute(self, module: nn.Module, name: str, only_appended: bool = False) -> None:
        entries, place = self.modules[id(module)]
        for key in list(entries.original) if name == "__dict__" else [name]:
            # Torch's own machinery is not replaced on instances, so its absence needs no guard.
            is_machinery = key not in entries.original and key != "forward" and hasattr(nn.Module, key)
            if not is_machinery and key not in entries.assigned:
                if type(hooks := entries.original.get(key)) is collections.OrderedDict:
                    self._of_modules.update(() if id(hooks) in self.known else [id(hooks)])
                source = f"{entries.source}[{self.guards.constant(key)}]"
                self._containers.watch(entries, key, place.at(source, f"{place.path}.{key}"), only_appended)
        self.namespaces.mention([name])

    def enter(self, code: types.CodeType, only_appended: frozenset[str]) -> None:
        """Visit the closures of the functions that have `code`, which starts to run."""
        self._closures.enter(code, only_appended)
