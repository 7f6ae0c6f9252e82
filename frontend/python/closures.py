"""Walks the closures and defaults of the functions that a program can reach, once their code runs."""

import types
from collections.abc import Callable
from typing import Any

from ..origins import is_library
from .containers import Containers
from .guards import BY_VALUE, UNIQUE, GuardWriter
from .namespaces import Namespaces
from .places import Place
from .snapshots import Entries
from .stand_ins import CacheStandIn, Tripwire
from .treatment import is_compared_by_identity


class Closures:
    """The functions that one capture has reached. `refusal_of` gives the error for using an opaque object."""

    def __init__(
        self,
        guards: GuardWriter,
        containers: Containers,
        namespaces: Namespaces,
        visit: Callable[..., Any],
        refusal_of: Callable[[object, Place], Exception],
    ) -> None:
        self._guards, self._containers, self._namespaces = guards, containers, namespaces
        self._visit, self._refusal_of = visit, refusal_of
        self._functions: dict[types.CodeType, list[tuple[types.FunctionType, Place]]] = {}
        self._called: dict[types.CodeType, frozenset[str]] = {}

    def add_function(self, function: types.FunctionType, place: Place) -> None:
        self._functions.setdefault(function.__code__, []).append((function, place))
        if not is_library(function.__globals__.get("__name__")):
            self._namespaces.add_attributes(function, place)
        if function.__code__ in self._called:
            self._visit_closure(function, place, self._called[function.__code__])

    def enter(self, code: types.CodeType, only_appended: frozenset[str]) -> None:
        """Visit the closures of the functions that have `code`, which starts to run."""
        if code not in self._called:
            self._called[code] = only_appended
            for function, place in list(self._functions.get(code, ())):
                self._visit_closure(function, place, only_appended)
            self._namespaces.enter(code)

    def _visit_closure(
        self, function: types.FunctionType, place: Place, only_appended: frozenset[str]
    ) -> None:
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            if name != "__class__":
                where = place.at(f"{place.source}.__closure__[{index}]", f"{place.path}.{name}")
                self._visit(cell, where, name in only_appended)
                if name not in only_appended and isinstance(
                    entries := self._containers.snapshots.get(id(cell)), Entries
                ):
                    self._containers.watch(entries, "cell_contents", where)
        is_fixed = is_compared_by_identity(function) and not is_library(function.__module__)
        if is_fixed and function.__defaults__:
            self._guards.require_identity(f"{place.source}.__defaults__", function.__defaults__)
        self._visit_defaults(function, place)

    def _visit_defaults(self, function: types.FunctionType, place: Place) -> None:
        """Defaults are bound before the frame starts, so only mutable ones can be swapped in time."""
        defaults = [
            (f"__defaults__[{index}]", item) for index, item in enumerate(function.__defaults__ or ())
        ]
        defaults += [
            (f"__kwdefaults__[{key!r}]", item) for key, item in (function.__kwdefaults__ or {}).items()
        ]
        for source, item in defaults:
            if not isinstance(item, UNIQUE) and (place.is_argument or not isinstance(item, BY_VALUE)):
                where = place.at(f"{place.source}.{source}", f"{place.path}.{source}")
                seen = self._visit(item, where._replace(is_replaceable=False))
                if type(seen) in (Tripwire, CacheStandIn) and not is_library(function.__module__):
                    raise self._refusal_of(item, where)
