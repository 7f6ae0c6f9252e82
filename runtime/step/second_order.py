"""Leads the gradient of a double backward through the outputs that are watched, as eager's graph does.

A derivative is a step of its own that repeats forward, so it would go past the first step's outputs.
"""

import weakref
from collections.abc import Collection, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...errors import BackwardError


class _Watch(NamedTuple):
    """A hook on an output, or with no `handle` its `retain_grad`."""

    slot: int
    tensor: "weakref.ref[Tensor]"
    handle: RemovableHandle | None

    def is_active(self) -> bool:
        if self.handle is None:
            return self.tensor() is not None
        return self.handle.id in (self.handle.hooks_dict_ref() or ())


# By a derivative's node: the node of the step that it repeats, and the outputs that it goes past.
_bypasses: MutableMapping[Any, tuple["weakref.ref[Any]", Collection[int]]] = weakref.WeakKeyDictionary()


def _is_step(node: Any) -> bool:
    return getattr(node, "step_call", None) is not None


def _active_watches(node: Any) -> list[_Watch]:
    return [watch for watch in vars(node).get("watches", ()) if watch.is_active()]


def note_watch(tensor: Tensor, handle: RemovableHandle | None) -> None:
    if _is_step(node := tensor.grad_fn):
        vars(node).setdefault("watches", []).append(_Watch(tensor.output_nr, weakref.ref(tensor), handle))


def watched_outputs(node: Any) -> dict[int, Tensor]:
    """By slot, the outputs of a step that have hooks or keep their gradients, and are still at hand."""
    tensors = {watch.slot: x for watch in _active_watches(node) if (x := watch.tensor()) is not None}
    return {slot: tensors[slot] for slot in sorted(tensors) if tensors[slot].grad_fn is node}


def note_derivative(node: Any, gradients: Sequence[Tensor | None]) -> None:
    """Note the step that has made `gradients` by repeating that of `node`."""
    for made in {gradient.grad_fn for gradient in gradients if gradient is not None}:
        if _is_step(made) and (slots := made.step_call.bypassed):  # pyright: ignore
            _bypasses[made] = weakref.ref(node), slots


def has_bypasses() -> bool:
    return bool(_bypasses)


def require_no_bypass(roots: Iterable[Any], named: Collection[tuple[Any, int]]) -> None:
    """Refuse a backward from these nodes if it would go past an output that is watched, or that it names."""
    suspects = set()
    for derivative, (reference, slots) in list(_bypasses.items()):
        if (node := reference()) is not None:
            wanted = {watch.slot for watch in _active_watches(node)}
            if any(slot in wanted or (node, slot) in named for slot in slots):
                suspects.add(derivative)
    queue, seen = list(roots) if suspects else [], set()
    while queue:
        if (node := queue.pop()) in suspects:
            raise BackwardError(
                "a double backward would go past an output whose gradient is asked for.\n  Call its "
                "register_hook or retain_grad before the first backward, and keep the tensor until then."
            )
        if node is not None and node not in seen:
            seen.add(node)
            queue += [following for following, _ in node.next_functions]
