"""Follows what a tensor carries besides its values: attributes, `grad` and `requires_grad`."""

from types import FrameType
from typing import Any

import torch
from torch import nn

from ... import torch_internals as internals
from ..origins import acts_for_program, is_own_frame
from .snapshots import MISSING
from .state import PythonState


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
            self.state.requires_grad_origins[id(fake)] = self.state.locate()

    def read_autograd_state(self, fake: torch.Tensor, name: str, frame: FrameType) -> None:
        state = self.state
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
        real, place = state.real_tensors[id(fake)]
        if not real.is_leaf and not real.retains_grad:
            return
        if real.grad is not None or internals.running_autograd_node() is not None:
            cause = f"the program reads the gradient that {place.path!r} has accumulated."
            raise state.refusal(cause, "Read it outside the module, and pass it in as an argument.")
        state.guards.require(f"{place.source}.grad is None")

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
