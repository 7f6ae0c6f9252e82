"""Follows what a tensor carries besides its values: attributes, `grad` and `requires_grad`."""

from collections.abc import Iterator, MutableMapping
from types import FrameType
from typing import Any

import torch
from torch import nn

from ... import torch_internals as internals
from ..origins import acts_for_program, is_library_frame, is_own_frame
from .bytecode import code_info
from .snapshots import MISSING
from .state import PythonState

# What a parameter's attributes gain when it is sharded.
_OF_SHARDING = ("contents", "_is_param")


def _formats_for_caller(frame: FrameType) -> bool:
    return is_library_frame(frame) and "format" in frame.f_code.co_name


class _AttributeView(MutableMapping[str, Any]):
    """A traced tensor's `__dict__`."""

    def __init__(self, tensors: "TensorState", fake: torch.Tensor) -> None:
        self._tensors, self._state, self._fake = tensors, tensors.state, fake

    def __iter__(self) -> Iterator[str]:
        with self._state.working():
            return iter(self._tensors.attribute_names(self._fake))

    def __len__(self) -> int:
        return len([*iter(self)])

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        if (known := self._state.real_tensors.get(id(self._fake))) is None:
            return vars(self._fake)[name]
        with self._state.working():
            return self._state.namespaces.read_own_attribute(*known, name)

    def __setitem__(self, name: str, value: Any) -> None:
        if not self._tensors.assign(self._fake, name, value):
            vars(self._fake)[name] = value

    def __delitem__(self, name: str) -> None:
        raise self._state.refusal("forward deletes an attribute of a tensor.", "Set it to None.")


class TensorState:
    """Answers for the fake tensors of one capture as the real ones would."""

    def __init__(self, state: PythonState) -> None:
        self.state = state

    def read_missing(self, fake: torch.Tensor, name: str, frame: FrameType) -> Any:
        """An attribute that the fake lacks."""
        state, value = self.state, MISSING
        is_input = id(fake) in state.real_tensors and not name.startswith("__")
        if is_input and state.is_watching and acts_for_program(frame):
            with state.working():
                value = self._read_real(fake, name)
        if value is MISSING:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return value

    def _read_real(self, fake: torch.Tensor, name: str) -> Any:
        real, place = self.state.real_tensors[id(fake)]
        self.state.irregularities += 1
        if name in internals.DTENSOR_ATTRIBUTES and internals.is_dtensor(real):
            return MISSING
        value = self.state.namespaces.read_own_attribute(real, place, name)
        if value is MISSING and not internals.is_dtensor(real) and hasattr(type(real), name):
            value = self.state.namespaces.read_class_attribute(type(real), name)
            return value.__get__(fake, type(real)) if hasattr(type(value), "__get__") else value
        return value

    def write(self, fake: torch.Tensor, name: str, value: Any, frame: FrameType) -> bool:
        """Note an assignment, and say whether that is all there is to do."""
        state = self.state
        if name == "grad" or name == "requires_grad":
            self._write_autograd_state(fake, name, value, frame)
        if hasattr(torch.Tensor, name) or not state.is_watching or not acts_for_program(frame):
            return False
        return self.assign(fake, name, value)

    def assign(self, fake: torch.Tensor, name: str, value: Any) -> bool:
        """Set an attribute of the real tensor, and say whether there is one."""
        state = self.state
        state.irregularities += 1
        if id(fake) not in state.real_tensors:
            state.tensor_attributes.setdefault(id(fake), (fake, set()))[1].add(name)
            return False
        with state.working():
            state.namespaces.write_own_attribute(*state.real_tensors[id(fake)], name, value)
        return True

    def _write_autograd_state(self, fake: torch.Tensor, name: str, value: Any, frame: FrameType) -> None:
        state = self.state
        if id(fake) not in state.real_tensors or not state.is_watching or is_own_frame(frame):
            return
        if name == "requires_grad":
            self.note_requires_grad(fake)
        elif value is not None:
            cause = f"forward sets the gradient of {state.real_tensors[id(fake)][1].path!r}."
            raise state.refusal(cause, "Do that outside the module.")
        else:
            self._read_grad(fake)

    def note_requires_grad(self, fake: torch.Tensor) -> None:
        if id(fake) in self.state.real_tensors:
            self.state.irregularities += 1
            self.state.requires_grad_origins[id(fake)] = self.state.locate()

    def read_autograd_state(self, fake: torch.Tensor, name: str, frame: FrameType) -> None:
        state = self.state
        if state.reads is not None and acts_for_program(frame):
            state.irregularities += 1
        if id(fake) not in state.real_tensors or not state.is_watching or is_own_frame(frame):
            return
        real, place = state.real_tensors[id(fake)]
        if name == "grad":
            self._read_grad(fake)
        elif acts_for_program(frame):
            if name not in ("grad_fn", "is_leaf"):
                raise state.refusal(
                    f"forward reads the {name} of {place.path!r}.", "Read it outside the module."
                )
            state.guards.require(f"{place.source}.is_leaf is {real.is_leaf}")

    def _read_grad(self, fake: torch.Tensor) -> None:
        """Guard that an input has no gradient yet, since its fake has none."""
        state = self.state
        state.irregularities += 1
        real, place = state.real_tensors[id(fake)]
        if not real.is_leaf and not real.retains_grad:
            return
        if real.grad is not None or internals.running_autograd_node() is not None:
            cause = f"the program reads the gradient that {place.path!r} has accumulated."
            raise state.refusal(cause, "Read it outside the module, and pass it in as an argument.")
        state.guards.require(f"{place.source}.grad is None")

    def disguise(self, fake: torch.Tensor, name: str, true: Any, frame: FrameType) -> Any:
        """What the code in `frame` is told of a fake's `__class__`, `__dict__` or `__repr__`."""
        while name == "__repr__" and frame.f_back is not None and _formats_for_caller(frame):
            frame = frame.f_back
        if not acts_for_program(frame) or not self.state.is_watching:
            return true
        if name == "__class__":
            return self.eager_type(fake)
        if name == "__dict__":
            return _AttributeView(self, fake)
        info = code_info(frame.f_code)
        if frame.f_lasti in info.assertion_offsets or frame.f_lasti in info.raising_offsets:
            return true
        cause = "a tensor is formatted as text, and its values are not known when the step is compiled."
        raise self.state.refusal(cause, "Pass the tensor itself, or format it outside the module.")

    def attribute_names(self, fake: torch.Tensor) -> list[str]:
        """The keys that its `__dict__` would have in eager."""
        self.state.irregularities += 1
        if id(fake) not in self.state.real_tensors:
            return sorted(vars(fake).keys() & self.state.tensor_attributes.get(id(fake), (fake, ()))[1])
        real, place = self.state.real_tensors[id(fake)]
        snapshot = self.state.snapshots.get(id(vars(real)))
        added = [key for key, value in getattr(snapshot, "original", {}).items() if value is MISSING]
        before = [key for key in vars(real) if key not in added]
        self.state.guards.require(f"[*{place.source}.__dict__] == {self.state.guards.constant(before)}")
        return [key for key in vars(real) if not (internals.is_dtensor(real) and key in _OF_SHARDING)]

    def note_inference_read(self, function: Any) -> None:
        """Guard or refuse a question about inference mode, which tracing turns off."""
        self.state.irregularities += 1
        real, place = self.state.real_tensors.get(id(function.__self__), (None, None))
        if self.state.namespaces.is_in_inference_mode or (real is not None and real.is_inference()):
            cause = "forward asks about inference mode, in which a step cannot be traced."
            raise self.state.refusal(cause, "Ask torch.is_grad_enabled(), or call it under torch.no_grad().")
        self.state.guards.require_unchanged(torch.is_inference_mode_enabled)
        if place is not None:
            self.state.guards.require(f"not {place.source}.is_inference()")

    def eager_id(self, value: object) -> int:
        """The id by which a table outside the call may know a parameter or a buffer."""
        real, place = self.state.real_tensors.get(id(value), (None, None))
        if place is None or place.is_argument or not self.state.is_watching:
            return id(value)
        self.state.guards.require_identity(place.source, real)
        return id(real)

    def eager_type(self, fake: torch.Tensor) -> type:
        """The class that it would have in eager, unsharded."""
        real = self.state.real_tensors[id(fake)][0] if id(fake) in self.state.real_tensors else fake
        if real is fake or internals.is_dtensor(real):
            return nn.Parameter if isinstance(real, nn.Parameter) else torch.Tensor
        return type(real)
