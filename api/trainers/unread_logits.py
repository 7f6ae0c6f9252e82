"""An adapted `Trainer` has its model drop the logits in the calls of which it reads only the loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer

from ... import torch_internals as internals
from ..driver.compiled import Compiled
from ..entry import owner_of


@contextmanager
def _set_to(subject: Any, name: str, value: bool) -> Iterator[None]:
    before = getattr(subject, name)
    setattr(subject, name, value)
    try:
        yield
    finally:
        setattr(subject, name, before)


class UnreadLogits(Trainer):
    """Comes after a subclass of `Trainer`, so it sees only the calls that `Trainer`'s own methods make."""

    _discards_outputs = False

    def prediction_step(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        # An override of `compute_loss` would get the outputs before they are discarded.
        overrides = [kind for kind in type(self).__mro__ if "compute_loss" in vars(kind)]
        is_plain = all(kind is Trainer or kind.__module__.startswith(__package__ or "") for kind in overrides)
        with _set_to(self, "_discards_outputs", prediction_loss_only and is_plain):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        is_read = self.label_smoother is not None or self.compute_loss_func is not None
        is_read = is_read or (return_outputs and not self._discards_outputs)
        # What has been put around the compiled `forward` sees its outputs too.
        is_read = is_read or not isinstance(model.forward, Compiled) or internals.has_forward_hooks(model)
        if is_read or (owner := owner_of(model)) is None:
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        with _set_to(owner, "reads_only_loss", True):
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
