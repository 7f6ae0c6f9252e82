"""Shows the eager code of a module its parameters in `param_dtype`, as a compiled module sees them.

An op beside a plain tensor casts the weight by itself. This covers the rest: `weight.dtype`,
`x.type_as(weight)`, and ops among parameters. Views and writes reach the master weight.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...frontend.origins import is_library_frame, is_own_frame
from ...runtime.step.observers import BACKWARD_CONTEXTS, watch_gradient_requests
from ...runtime.tensors.dispatch import mapped, tensors_in
from ...runtime.tensors.forms import contents_of
from ...runtime.tensors.whole import WholeDTensor

_READ_DTYPE: Any = Tensor.dtype.__get__  # pyright: ignore[reportAttributeAccessIssue]
_CONVERSIONS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")


class _Casting:
    """The eager forwards that are running, and backwards that repeat them."""

    lock, count = threading.Lock(), 0
    # Where the innermost one of this thread started.
    region: ClassVar[ContextVar[object]] = ContextVar("region", default=None)


def _compute_dtype(tensor: Tensor) -> torch.dtype | None:
    contents = contents_of(tensor)
    if contents is None or not contents.root.is_parameter or not tensor.is_floating_point():
        return None
    return contents.home.rule and contents.home.rule.param_dtype


@cache
def _computes(name: str) -> bool:
    """Whether the function of this name makes a new tensor, and writes to none."""
    if name.startswith("__"):
        return name.strip("_") in ("rsub", "rdiv", "rtruediv", "rpow")
    packet: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(packet, "overloads") or name.endswith("_"):
        return False
    returns = [x for each in packet.overloads() for x in internals.schema(getattr(packet, each)).returns]
    is_view = any(x.alias_info and not x.alias_info.is_write for x in returns)
    return not is_view and name != "data" and any("Tensor" in str(x.type) for x in returns)


def _is_asked_by_module(frame: FrameType | None) -> bool:
    if _Casting.region.get() is None and not (
        _intercepting in BACKWARD_CONTEXTS and internals.is_in_op_backward()
    ):
        return False
    while frame is not None and is_library_frame(frame) and not is_own_frame(frame):
        frame = frame.f_back
    # Guards and generated code see the parameters as they are.
    return (
        frame is not None
        and not is_own_frame(frame)
        and not frame.f_code.co_filename.startswith("<shardwright")
    )


def _cast(tensor: Tensor) -> Tensor:
    return tensor.to(_compute_dtype(tensor) or tensor.dtype)


def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if not all(issubclass(other, WholeDTensor) or other is Tensor for other in types):
        # That class calls the function again.
        return NotImplemented
    name, kwargs = getattr(func, "__name__", ""), kwargs or {}
    with internals.without_torch_function():
        is_read = func == _READ_DTYPE or name in _CONVERSIONS
        if not is_read and _computes(name) and "out" not in kwargs:
            is_read = name.startswith("new_") or all(map(contents_of, tensors_in((args, kwargs))))
        if not is_read or not _is_asked_by_module(sys._getframe(1)):
            return func(*args, **kwargs)
        if _Casting.region.get() != internals.recomputed_region():
            # `checkpoint` or a custom function may run this code again in backward.
            watch_gradient_requests()
            BACKWARD_CONTEXTS.add(_intercepting)
        if func == _READ_DTYPE:
            return _compute_dtype(args[0]) or args[0].dtype
        return func(*mapped(_cast, args), **mapped(_cast, kwargs))


@contextmanager
def _intercepting() -> Iterator[None]:
    """Give `WholeDTensor` a `__torch_function__`. It would slow the optimizer down if it stayed."""
    tensor_class: Any = WholeDTensor
    with _Casting.lock:
        _Casting.count += 1
        tensor_class.__torch_function__ = classmethod(_torch_function)
    try:
        yield
    finally:
        with _Casting.lock:
            _Casting.count -= 1
            if not _Casting.count:
                del tensor_class.__torch_function__


@contextmanager
def casting_parameters() -> Iterator[None]:
    """The context of a forward that runs eagerly under `param_dtype`."""
    token = _Casting.region.set(internals.recomputed_region())
    try:
        with _intercepting():
            yield
    finally:
        _Casting.region.reset(token)
