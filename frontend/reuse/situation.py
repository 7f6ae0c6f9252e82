"""Describes all that a module's call can depend on, so that two calls with equal descriptions do the same.

The description follows the attributes that such a call is known to read. Modules, tensors and containers are
numbered as they turn up, so each layer's own compare equal. One that the program can also reach by another
way is named by its identity, since code may ask whether the two are the same.
"""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import torch_internals as internals
from ..origins import is_library
from ..python import kinds
from ..python.guards import BY_VALUE, UNIQUE
from ..python.snapshots import MISSING, SLOTS, slot_names
from ..python.state import PythonState
from ..python.treatment import Transparent, is_compared_by_identity
from ..trace import Traced
from ..tracer import Tracer

_PLAIN = frozenset({int, str, bytes, type(None)})
_MAPPINGS = (dict, collections.OrderedDict)


class Indescribable(Exception):
    """A call can reach something whose state a description cannot hold."""


class Call(NamedTuple):
    """A call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reads(NamedTuple):
    """The attributes that a call reads: of each module in turn, and the modules that it finds elsewhere."""

    names: tuple[tuple[str, ...], ...]
    others: tuple[nn.Module, ...]


class Situation:
    """A call's description in `facts`, with the modules and tensors that it has numbered.

    Describing an attribute guards it, as the call's own read would.
    """

    def __init__(
        self,
        state: PythonState,
        tracer: Tracer,
        call: Call,
        names_of: Callable[[int, nn.Module], Collection[str]],
        others: Sequence[nn.Module],
    ) -> None:
        self._state, self._tracer, self._names_of = state, tracer, names_of
        self.facts: list[object] = []
        self.modules: list[nn.Module] = []
        self.names: list[tuple[str, ...]] = []
        self.others: list[nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self.values: list[Traced] = []
        # By id, the number of each object so far, and the object, so that no id is used again.
        self._numbers: dict[int, tuple[int, object]] = {}
        self._value_numbers: dict[Traced, int] = {}
        self._add(call.module)
        self._add_passed((call.args, tuple(call.kwargs.items())))
        for module in others:
            if id(module) not in self._numbers:
                self.others.append(module)
                self._add_identity(module)
                self._add(module)
        for target, change in state.shared_changes():
            self._add_identity(target)
            self._add(change)

    @classmethod
    def given(cls, state: PythonState, tracer: Tracer, call: Call, reads: Reads) -> "Situation":
        """That of a call that reads what another did."""
        names = reads.names
        return cls(
            state, tracer, call, lambda index, _: names[index] if index < len(names) else (), reads.others
        )

    @property
    def reads(self) -> Reads:
        return Reads(tuple(self.names), tuple(self.others))

    def has_objects_of(self, other: "Situation") -> bool:
        """Whether the very same objects are in the same places, and not just like ones."""
        return list(self._numbers) == list(other._numbers)

    def _add_identity(self, value: object) -> None:
        self.facts.append(_Identity(value))

    def _is_new(self, value: object) -> bool:
        """Number an object. For one that has turned up before, its number is all there is to say."""
        if (known := self._numbers.get(id(value))) is not None:
            self.facts.append(("again", known[0]))
        else:
            self._numbers[id(value)] = len(self._numbers), value
        return known is None

    def _add_passed(self, value: Any) -> None:
        """Add arguments. A tensor among them may come from other ops, since it can be stood in for."""
        if type(value) is tuple:
            self.facts.append((tuple, len(value)))
            for item in value:
                self._add_passed(item)
        elif type(value) is internals.FakeTensor:
            is_input = id(value) in self._state.known
            if value.requires_grad and (is_input or value.is_leaf):
                raise Indescribable
            if is_input:
                self._add_identity(value)
            self._add_tensor(value)
        else:
            self._add(value)

    def _add(self, value: Any) -> None:
        kind, facts = type(value), self.facts
        if kind in _PLAIN or value is MISSING:
            if kind is int and value in self._state.known:
                self._state.reached_twice.add(value)
            facts.append(value)
        elif kind is bool or kind is float or kind is complex:
            facts.append((kind, repr(value)))
        elif kind is internals.FakeTensor:
            if value.requires_grad and not value.is_leaf:
                raise Indescribable
            self._add_tensor(value)
        elif kind is torch.SymInt:
            facts.append(_size(value))
        elif issubclass(kind, nn.Module):
            self._add_module(value)
        elif issubclass(kind, tuple) and not getattr(value, "__dict__", None):
            self._add_all(kind, tuple.__iter__(value))
        elif kind is types.MethodType:
            self._add_all(kind, (value.__func__, value.__self__))
        elif kind is slice:
            self._add_all(kind, (value.start, value.stop, value.step))
        elif kind is frozenset:
            self._add_all(kind, value)
        elif issubclass(kind, UNIQUE) or self._is_shared(value):
            # What the program has changed in it is among the shared changes.
            self._add_identity(value)
        elif kind in BY_VALUE or (kind.__module__ == "numpy" and not hasattr(value, "__len__")):
            facts.append((kind, repr(value)))
        elif self._is_new(value):
            self._add_object(value)

    def _is_shared(self, value: object) -> bool:
        return id(value) in self._state.reached_twice and id(value) in self._state.known

    def _add_all(self, kind: type, items: Any) -> None:
        self.facts.append(kind)
        for item in items:
            self._add(item)
        self.facts.append(Ellipsis)

    def _add_object(self, value: Any) -> None:
        kind, is_known = type(value), id(value) in self._state.known
        if id(value) in self._state.reached_twice:
            self._add_identity(value)
        if kind in _MAPPINGS and not getattr(value, "__dict__", None):
            self._add_all(kind, value.items())
        elif kind is list or kind is set:
            self._add_all(kind, value)
        elif kind is functools.partial and not vars(value):
            self._add_all(kind, (value.func, value.args, value.keywords))
        elif kind is weakref.ref:
            self._add_all(kind, (value(),))
        elif issubclass(kind, Transparent) and value.module is not None:
            self._add_all(kind, (value.module, value.wrapped))
        elif _is_record(kind) and not is_compared_by_identity(value):
            slots = [SLOTS.get(value, name) for name in slot_names(value)]
            self._add_all(kind, (*slots, *getattr(value, "__dict__", {}).items()))
        elif kind in _MAPPINGS:
            raise Indescribable
        elif is_known or kinds.is_inert(value) or _is_library_code(value):
            self._add_identity(value)
        else:
            raise Indescribable

    def _add_module(self, module: nn.Module) -> None:
        state = self._state
        if not self._is_new(module):
            return
        if id(module) not in state.modules or slot_names(module):
            raise Indescribable
        names = tuple(self._names_of(len(self.modules), module))
        self.modules.append(module)
        self.names.append(names)
        self.facts.append(type(module))
        if id(module) in state.reached_twice:
            self._add_identity(module)
        attributes = state.modules[id(module)][0].target
        for name in names:
            state.read_attribute(module, name)
            self._add(attributes.get(name, MISSING))
        for name in internals.MODULE_TABLES if names else ():
            self._add_all(dict, attributes[name].items())

    def _add_tensor(self, tensor: Any) -> None:
        state = self._state
        if not self._is_new(tensor):
            return
        is_plain = self._tracer.knows(tensor) and internals.is_plain_fake(tensor)
        if not is_plain or id(tensor) in state.tensor_attributes:
            raise Indescribable
        real, value = state.real_tensors.get(id(tensor), (None,))[0], self._tracer.read(tensor)
        self.tensors.append(tensor)
        self.values.append(value)
        # A view or a detached form of an input shows what the program may find elsewhere too.
        if id(real) in state.reached_twice or (real is None and value.call is None):
            self._add_identity(value if real is None else tensor)
        geometry = [*map(_size, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))]
        number = self._value_numbers.setdefault(value, len(self._value_numbers))
        self.facts.append((type(real), geometry, value.dtype, value.device, tensor.requires_grad, number))


class _Identity:
    """An object that equals only itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


class _Symbolic:
    """A symbolic size. It equals one that guards have since shown to be the same, and adds none."""

    __slots__ = ("node",)

    def __init__(self, node: Any) -> None:
        self.node = node

    def __eq__(self, other: object) -> bool:
        return type(other) is _Symbolic and (other.node is self.node or other.node.expr == self.node.expr)


def _size(size: Any) -> object:
    return size if type(size) is int else _Symbolic(size.node)


def _is_record(kind: type) -> bool:
    """Whether its objects hold nothing but their attributes."""
    is_python = kinds.native_base(kind) is object and not is_library(kind.__module__)
    return is_python or kind is types.SimpleNamespace


def _is_library_code(value: object) -> bool:
    is_code = isinstance(value, type | types.FunctionType) and is_compared_by_identity(value)
    return is_code and is_library(value.__module__)
