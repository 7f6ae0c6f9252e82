"""Versions of the builtins with which a program looks at classes and namespaces.

They shadow the plain ones in the program's Python modules while it is traced. They hide the classes of
fakes and symbols, and report the names that are computed at run time.
"""

import sys
from collections.abc import Iterator, MutableMapping
from types import ModuleType
from typing import Any

from torch import nn

from ... import torch_internals as internals
from ..origins import is_library
from .bytecode import code_info
from .numbers import PLAIN_TYPES
from .stand_ins import Shadow, Tripwire, behind, is_shadow
from .state import PythonState
from .tensor_state import TensorState


class _NamespaceView(MutableMapping[str, Any]):
    """A Python module's globals, each guarded once it is used."""

    def __init__(self, state: PythonState, namespace: dict[str, Any]) -> None:
        self._state, self._namespace = state, namespace

    def _watch(self, name: str) -> dict[str, Any]:
        if self._state.is_watching and type(name) is str and not name.startswith("__"):
            with self._state.working():
                self._state.namespaces.read_global(self._namespace, name, only_appended=False)
        return self._namespace

    def __getitem__(self, name: str) -> Any:
        return self._watch(name)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._watch(name)[name] = value

    def __delitem__(self, name: str) -> None:
        del self._watch(name)[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, value in self._namespace.items() if not is_shadow(value)])

    def __len__(self) -> int:
        return len(list(iter(self)))


class _ModulesView(_NamespaceView):
    """`sys.modules`, in which each module is watched once it is looked up."""

    def _watch(self, name: str) -> dict[str, Any]:
        if self._state.is_watching and type(name) is str:
            with self._state.working():
                self._state.guards.require_unchanged(self._namespace.__contains__, name)
                self._state.namespaces.read_import(name)
        return self._namespace


class SysShadow(Shadow):
    """`sys`, with a view for its `modules`."""

    def __init__(self, state: PythonState) -> None:
        vars(self).update(modules=_ModulesView(state, sys.modules), _state=state, _plain=sys)

    def __getattr__(self, name: str) -> Any:
        if self._state.is_watching:
            with self._state.working():
                self._state.namespaces.read_library_global(sys, name)
        return getattr(sys, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._plain, name, value)


class _TypeShadow(Shadow):
    """`type`, which is a class as well as a function."""

    def __init__(self, reflection: "Reflection") -> None:
        self._reflection = reflection

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            module = sys._getframe(1).f_globals.get("__name__")
            return type(args[0], args[1], {"__module__": module, **args[2]}, **kwargs)
        cls = self._reflection.eager_type(args[0])
        return self if cls is type else cls

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, type)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type,)

    def __getitem__(self, item: Any) -> Any:
        return type[item]

    def __or__(self, other: Any) -> Any:
        return type | other

    def __ror__(self, other: Any) -> Any:
        return other | type

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("_reflection", "__class__", "__mro_entries__")
        return object.__getattribute__(self, name) if is_own else getattr(type, name)


class Reflection(Shadow):
    """The shadows of one capture, in `shadows` by name."""

    def __init__(self, state: PythonState, tensors: TensorState) -> None:
        self._state, self._tensors = state, tensors
        self.shadows: dict[str, Any] = {
            "type": _TypeShadow(self),
            "isinstance": self._isinstance,
            "getattr": self._getattr,
            "hasattr": self._hasattr,
            "id": self._id,
            "globals": self._globals,
            "vars": self._vars,
        }

    def eager_type(self, value: Any) -> type:
        cls = type(value)
        if cls is Tripwire:
            return type(behind(value))
        if not self._state.is_watching:
            return cls
        return self._tensors.eager_type(value) if cls is internals.FakeTensor else PLAIN_TYPES.get(cls, cls)

    def _isinstance(self, value: Any, classes: Any, /) -> bool:
        if type(value) is Tripwire:
            return isinstance(behind(value), classes)
        # Code that asks for the class of a fake or a symbol knows about tracing, and may know the truth.
        if isinstance(value, classes):
            return True
        cls = self.eager_type(value)
        try:
            return cls is not type(value) and issubclass(cls, classes)
        except TypeError:  # A protocol with attributes can be asked only about instances.
            return False

    def _look_up(self, owner: Any, name: str) -> None:
        # A module reports its own attributes, and so does a tensor.
        if type(name) is str and self._state.is_watching and type(owner) is not internals.FakeTensor:
            with self._state.working():
                if not isinstance(owner, nn.Module):
                    self._state.namespaces.look_up(owner, name)
                elif name == "__dict__" and id(owner) in self._state.modules:
                    self._state.read_attribute(owner, name)

    def _getattr(self, owner: Any, name: str, /, *default: Any) -> Any:
        self._look_up(owner, name)
        return getattr(owner, name, *default)

    def _hasattr(self, owner: Any, name: str, /) -> bool:
        self._look_up(owner, name)
        return hasattr(owner, name)

    def _id(self, value: object, /) -> int:
        frame = sys._getframe(1)
        self._state.note_identity(value, frame.f_lasti in code_info(frame.f_code).key_offsets)
        return self._tensors.eager_id(behind(value) if type(value) is Tripwire else value)

    def _globals(self) -> Any:
        frame = sys._getframe(1)
        # These need the dict itself. The code that they run is watched like any other.
        if not self._state.is_watching or {"eval", "exec"}.intersection(frame.f_code.co_names):
            return frame.f_globals
        return _NamespaceView(self._state, frame.f_globals)

    def _vars(self, *owner: Any) -> Any:
        if not owner:
            return sys._getframe(1).f_locals
        if isinstance(owner[0], ModuleType) and self._state.is_watching and not is_library(owner[0].__name__):
            return _NamespaceView(self._state, vars(owner[0]))
        self._look_up(owner[0], "__dict__")
        return vars(owner[0])
