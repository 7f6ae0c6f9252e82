"""Views of `WholeDTensor`s. Taking one sends nothing: it is replayed on the whole tensor when it is used."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from .forms import Contents, ShardForm, ViewContents

aten: Any = torch.ops.aten


def tensor_with(contents: Contents) -> Any:
    """Another tensor on the same memory."""
    form, local = contents.home, contents.local
    if isinstance(contents, ViewContents):
        placements = form.spec(local.dtype).placements
        spec = internals.new_spec(form.device_mesh, placements, form.shape, local.dtype, local.stride())
        tensor = internals.new_view(ShardForm.view_class, spec, local, contents.root.local.device)
    else:
        tensor = internals.new_dtensor(ShardForm.tensor_class, local, form.spec(local.dtype))
    tensor.contents = contents
    return tensor


def alias(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.is_inference_mode_enabled() and not args[0].is_inference():
        # It is to share a version counter, which an inference tensor cannot.
        with torch.inference_mode(False):
            return tensor_with(args[0].contents)
    return tensor_with(args[0].contents)


def view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, *details = args
    if torch.is_inference_mode_enabled() and not tensor.is_inference():
        with torch.inference_mode(False), torch.no_grad():
            return view(func, args, kwargs)
    source = tensor.contents
    is_view = isinstance(source, ViewContents)
    before = source.local if is_view else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def step(whole: Tensor) -> Any:
        return func(whole, *details, **kwargs)

    def made(outline: Tensor, replay: Any) -> Tensor:
        is_same = _geometry(outline) == _geometry(before)
        return tensor_with(source if is_same else ViewContents(source, replay, outline))

    after = step(before)
    if isinstance(after, Tensor):
        return made(after, step)
    return [made(outline, lambda whole, at=at: step(whole)[at]) for at, outline in enumerate(after)]


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_conj(), x.is_neg()


def view_in_place(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op such as `squeeze_`, which changes a tensor's shape and not its elements."""
    tensor, name = args[0], func.overloadpacket.__name__
    if name in ("resize_", "resize_as_", "set_") or tensor.contents.is_parameter:
        raise UnsupportedError(
            f"{name} cannot change the shape or the memory of a sharded tensor.\n"
            "  Assign a new tensor to its .data, or a new nn.Parameter to the module."
        )
    internals.set_data(tensor, seen := view(getattr(aten, name[:-1]), args, kwargs))
    internals.become(tensor, seen)
    return tensor
