"""What becomes of references to a parameter from before it was sharded."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals as internals
from ...errors import ShardingError, UnsupportedError
from .aliases import has_plain_memory
from .dispatch import mapped
from .dtensors import address_span
from .forms import ViewContents, contents_of


class ReplacedParameter(nn.Parameter):
    """A parameter that was sharded, which passes every use on to its `replacement`.

    A plain tensor cannot become a DTensor in place, and lists or other modules may still hold it.
    """

    replacement: nn.Parameter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(current, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        # The replacement's class overrides some of a tensor's methods and properties.
        if name == "__set__":
            return setattr(args[0], func.__self__.__name__, args[1])
        if getattr(Tensor, name, None) is func and isinstance(args[0], Tensor):
            func = getattr(type(args[0]), name)
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "replacement":
            raise AttributeError(name)
        return getattr(self.replacement, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.replacement, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.replacement, name)

    # A copy is the replacement's copy, so that it stays tied to it.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.replacement, memo)

    def __reduce_ex__(self, proto: Any) -> Any:
        return current, (self.replacement,)


def current(tensor: Any) -> Any:
    """The replacement of a parameter that has one, and any other tensor itself."""
    return tensor.replacement if type(tensor) is ReplacedParameter else tensor


def _refuse_gradient(gradient: Tensor) -> None:
    raise UnsupportedError(
        "a gradient has reached a parameter that was replaced when its module was sharded.\n"
        "  Read the parameter from the module, and run forward after sw.compile."
    )


def pass_on(old: Any, new: nn.Parameter) -> None:
    """Move the hooks of `old` to `new`, free its memory, and make it stand for `new` from now on."""
    internals.move_hooks(old, new)
    # Native code that still gets at it must not find a plausible number.
    filling = torch.nan if old.is_floating_point() else 0
    old.grad, old.data = None, old.detach().new_full((), filling).expand(old.shape)
    # A custom autograd.Function takes its arguments as they are.
    internals.set_first_hook(old, _refuse_gradient)
    old.__dict__, old.__class__ = {"replacement": new}, ReplacedParameter


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Whether tensors with overlapping spans have elements in common, unlike the columns of one matrix."""
    if first.dtype != second.dtype or (first.is_contiguous() and second.is_contiguous()):
        return True
    spans, size = (address_span(first), address_span(second)), first.element_size()
    start, stop = min(span[0] for span in spans), max(span[1] for span in spans)
    marks = torch.zeros((stop - start) // size, dtype=torch.bool, device="cpu")
    one, other = (
        marks.as_strided(x.shape, x.stride(), (x.data_ptr() - start) // size) for x in (first, second)
    )
    one.fill_(True)
    return bool(other.any())


def require_untied(tensors: Mapping[str, Tensor]) -> None:
    """Refuse a trained parameter whose memory is also another tensor's, since each gets shards of its own."""

    def refuse(first: str, second: str) -> None:
        if tensors[first].requires_grad or tensors[second].requires_grad:
            raise ShardingError(
                f"{first!r} and {second!r} are different tensors on the same memory, and sharding would "
                "untie them.\n  Give both modules one nn.Parameter and take any view of it in forward, or "
                "clone one of the two."
            )

    spans, roots = [], {}
    for name, tensor in tensors.items():
        if contents := contents_of(tensor := current(tensor)):
            other, first = roots.setdefault(contents.root, (name, contents))
            if other != name and (isinstance(contents, ViewContents) != isinstance(first, ViewContents)):
                refuse(other, name)
        elif has_plain_memory(tensor):
            with internals.without_torch_function():
                spans.append((*address_span(tensor), name))
    open_spans: list[tuple[int, str]] = []
    for start, stop, name in sorted(spans):
        open_spans = [span for span in open_spans if span[0] > start]
        for _, other in open_spans:
            if _share_elements(tensors[other], tensors[name]):
                refuse(other, name)
        open_spans.append((stop, name))
