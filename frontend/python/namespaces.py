"""Watches the attributes of classes, Python modules, functions and libraries' objects.

These hold far more than a program reads, so an attribute is watched once running code mentions its name.
"""

import contextlib
import inspect
import keyword
import logging
import sys
from collections.abc import Callable, Iterable
from copy import copy
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ..origins import is_library
from . import kinds
from .guards import BY_VALUE, UNIQUE, GuardWriter, same_value
from .places import Place
from .snapshots import CLASS_ATTRIBUTES, ITEMS, MISSING, Accessor, Entries, Items
from .stand_ins import is_shadow

_SETTINGS = (type(None), bool, int, float, str, list, dict)
# Imports change these, and tracing replaces `print`.
_UNGUARDED = {("sys", "modules"), ("sys", "path"), ("sys", "meta_path"), ("builtins", "print")}


class _Namespace(NamedTuple):
    entries: Entries
    contents: Any
    source: str
    label: str


def _same_defaults(now: Any, before: Any) -> bool:
    """Whether a function has as many defaults as before, and the plain ones have the same values."""
    if now is None or len(now) != len(before):
        return False
    keys = before if isinstance(before, dict) else range(len(before))
    plain = [key for key in keys if isinstance(before[key], UNIQUE + BY_VALUE)]
    return all(same_value(now[key], before[key]) for key in plain)


class Namespaces:
    """The namespaces that one capture has reached. `watch` guards one entry, and `visit` any value."""

    def __init__(
        self,
        guards: GuardWriter,
        snapshots: dict[int, Entries | Items],
        visit: Callable[[Any, Place], Any],
        watch: Callable[[Entries, Any, Place, bool], None],
    ) -> None:
        self._guards, self._snapshots, self._visit, self._watch = guards, snapshots, visit, watch
        self._names: set[str] = set()
        self._namespaces: dict[int, _Namespace] = {}
        # The names that matter only if some code runs, since the program itself need not mention them.
        self._waiting: dict[CodeType, list[tuple[_Namespace, Iterable[str]]]] = {}
        self._entered: set[CodeType] = set()
        self._seen: set[object] = set()
        self._functions: dict[CodeType, list[tuple[FunctionType, Place]]] = {}
        # What the caller would find, since tracing turns it off.
        self.is_in_inference_mode = torch.is_inference_mode_enabled()

    def _is_first(self, *key: object) -> bool:
        is_first = key not in self._seen
        self._seen.add(key)
        return is_first

    def _entries(self, target: Any, accessor: Accessor, source: str = "") -> Entries:
        if id(target) not in self._snapshots:
            source = source or self._guards.constant(target)
            self._snapshots[id(target)] = Entries(accessor, target, source, whole=False)
        entries = self._snapshots[id(target)]
        assert isinstance(entries, Entries)
        return entries

    def _add(self, namespace: _Namespace) -> _Namespace:
        self._namespaces[id(namespace.entries.target)] = namespace
        namespace.entries.watch_additions(namespace.contents)
        self._watch_mentioned(namespace, self._names)
        return namespace

    def _watch_name(self, namespace: _Namespace, name: str) -> None:
        entries, _, source, label = namespace
        self._watch(entries, name, Place(f"{source}[{name!r}]", f"{label}.{name}"), False)

    def _watch_mentioned(self, namespace: _Namespace, names: set[str]) -> None:
        for name in sorted(names.intersection(namespace.contents)):
            if not name.startswith("__") and not is_shadow(namespace.contents[name]):
                self._watch_name(namespace, name)

    def _watch_once_run(self, code: CodeType, namespace: _Namespace, names: Iterable[str]) -> None:
        if code not in self._entered:
            self._waiting.setdefault(code, []).append((namespace, names))
            return
        for name in names:
            if name in namespace.contents:
                self._watch_name(namespace, name)

    def mention(self, names: Iterable[str]) -> None:
        """Watch these names on every namespace in sight, since running code mentions them."""
        if fresh := set(names) - self._names:
            self._names |= fresh
            for namespace in list(self._namespaces.values()):
                self._watch_mentioned(namespace, fresh)

    def enter(self, code: CodeType) -> None:
        self._entered.add(code)
        for namespace, names in self._waiting.pop(code, ()):
            self._watch_once_run(code, namespace, names)
        for function, place in self._functions.pop(code, ()):
            self._watch_defaults(function, place)

    def _watch_defaults(self, function: FunctionType, place: Place) -> None:
        """Guard which defaults a function has, and the plain ones' values. The walk visits the others."""
        guards, source, code = self._guards, place.source, function.__code__
        if code not in self._entered:
            self._functions.setdefault(code, []).append((function, place))
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                now, before = f"{source}.{name}", guards.constant(copy(defaults))
                # The copy of a tuple is that tuple, so this is mostly quick.
                guards.require(f"{now} is {before} or {guards.constant(_same_defaults)}({now}, {before})")

    def add_class(self, cls: type) -> None:
        for base in (*cls.__mro__, *inspect.getmro(type(cls))):
            if not is_library(base.__module__) and id(base) not in self._namespaces:
                entries, contents = self._entries(base, CLASS_ATTRIBUTES), vars(base)
                namespace = self._add(
                    _Namespace(entries, contents, self._guards.constant(contents), base.__name__)
                )
                self._guards.require_no_additions(contents, self._names)
                # Python calls special methods without any code naming them.
                for name, member in list(contents.items()):
                    function = member.__func__ if type(member) in (staticmethod, classmethod) else member
                    if name.startswith("__") and type(function) is FunctionType:
                        self._watch_once_run(function.__code__, namespace, [name])
                    elif name == "__call__":
                        self._watch_name(namespace, name)

    def add_module_class(self, cls: Any) -> None:
        if is_library(cls.__module__) and self._is_first(cls):
            self._guards.require_unreplaced(cls, "forward")
        self.add_class(cls)

    def add_attributes(self, owner: Any, place: Place) -> _Namespace:
        if isinstance(owner, FunctionType):
            self._watch_defaults(owner, place)
        if id(contents := vars(owner)) in self._namespaces:
            return self._namespaces[id(contents)]
        source = "" if isinstance(owner, ModuleType) else f"{place.source}.__dict__"
        entries = self._entries(contents, ITEMS, source)
        return self._add(_Namespace(entries, contents, entries.source, place.path))

    def add_library_object(self, owner: Any, place: Place) -> None:
        """Watch the attributes that the program mentions, and those that the methods it runs do."""
        namespace = self.add_attributes(owner, place)
        for code in kinds.method_codes(type(owner)):
            self._watch_once_run(code, namespace, code.co_names)

    def add_logger(self, logger: logging.Logger) -> None:
        """Watch its level, and the cached methods that libraries add to its class to log something once."""
        self._guards.require_unchanged(getattr, logger, "level")
        entries = self._entries(logging.Logger, CLASS_ATTRIBUTES)
        for name, method in list(vars(logging.Logger).items()):
            if type(method) is kinds.CACHED_FUNCTION:
                self._watch(entries, name, Place(f"{entries.source}.{name}", f"Logger.{name}"), False)

    def look_up(self, owner: Any, name: str) -> None:
        """Watch an attribute that the program asks for by a name that it may have computed, or may lack."""
        if isinstance(owner, ModuleType) and is_library(owner.__name__):
            if self.read_library_global(owner, name) is MISSING:
                self._guards.require_unchanged(vars(owner).__contains__, name)
        elif isinstance(owner, type):
            self.mention(vars(owner) if name == "__dict__" else [name])
        elif not name.startswith("__"):
            self.mention([name])
            with contextlib.suppress(AttributeError, KeyError):
                self._watch_name(self._namespaces[id(object.__getattribute__(owner, "__dict__"))], name)

    def read_global(self, namespace: dict[str, Any], name: str, only_appended: bool = False) -> None:
        entries = self._entries(namespace, ITEMS)
        path = f"{namespace.get('__name__', '')}.{name}"
        self._watch(entries, name, Place(f"{entries.source}[{name!r}]", path), only_appended)

    def read_import(self, name: str) -> None:
        if not is_library(name) and name in sys.modules and self._is_first("import", name):
            self._visit(sys.modules[name], Place(f"{self._guards.constant(sys.modules)}[{name!r}]", name))

    def read_library_global(self, module: ModuleType, name: str) -> Any:
        """Guard a library's function against being replaced, or a setting that it holds. Returns it."""
        value = vars(module).get(name, MISSING)
        if (
            value is not MISSING
            and (module.__name__, name) not in _UNGUARDED
            and self._is_first(module, name)
        ):
            is_users = type(value) is FunctionType and not is_library(value.__globals__.get("__name__"))
            if is_users or type(value) in _SETTINGS:
                self.read_global(vars(module), name)
            elif callable(value) and name.isidentifier() and not keyword.iskeyword(name):
                self._guards.require_unreplaced(module, name)
        return value

    def read_own_attribute(self, owner: object, place: Place, name: str) -> Any:
        entries = self._entries(vars(owner), ITEMS, f"{place.source}.__dict__")
        self._watch(entries, name, place.at(f"{entries.source}[{name!r}]", f"{place.path}.{name}"), False)
        return vars(owner).get(name, MISSING)

    def write_own_attribute(self, owner: object, place: Place, name: str, value: object) -> None:
        self._entries(vars(owner), ITEMS, f"{place.source}.__dict__").assign(name, value)

    def read_class_attribute(self, cls: type, name: str) -> Any:
        self.add_class(cls)
        self.mention([name])
        return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
