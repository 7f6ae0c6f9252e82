"""Remembers what fake kernels return, so that an op on operands like earlier ones runs no kernel.

Torch's own cache takes longer than the rest of tracing an op, and with symbolic sizes many times as long.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from . import schemas
from .size_nodes import SizeNode
from .trace import aten

_LITERALS = frozenset({type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
# Their results depend on values, on the memory around an operand, or on torch's switches.
_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)
_NAMES = ("as_strided", "conv", "lift", "sparse", "nested", "quantize", "mkldnn", "cudnn", "miopen")

# The common ops that return their first operand with its metadata as it was.
_IN_PLACE = (aten.copy_.default, aten.add_.Tensor, aten.mul_.Tensor)


class _Unlike(Exception):
    """An operand or a result that its metadata does not describe."""


class _Result(NamedTuple):
    """A result's metadata, and which tensor among the operands it shares memory with, if any."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    base: int | None

    def as_fake(self, mode: Any, operands: list[Any]) -> torch.Tensor:
        base = None if self.base is None else operands[self.base]
        return internals.new_fake(mode, self.shape, self.strides, self.offset, self.dtype, self.device, base)


@cache
def _is_function_of_metadata(op: Any) -> bool:
    if op.namespace != "aten" or op in (aten.detach.default, aten.alias.default):
        return op.namespace == "aten"
    is_excluded = any(tag in op.tags for tag in _TAGS) or any(name in op.name() for name in _NAMES)
    return not is_excluded and (not schemas.info_of(op).written or op in _IN_PLACE)


def sizes_key(sizes: Any) -> tuple[object, ...]:
    """Sizes as a key, which compares without asking about any symbol."""
    return tuple([size if type(size) is int else size.node for size in sizes])


def _metadata(tensor: Any) -> tuple[object, ...]:
    if type(tensor) is not internals.FakeTensor or not internals.is_plain_fake(tensor):
        raise _Unlike
    geometry = sizes_key((*tensor.shape, *tensor.stride(), tensor.storage_offset()))
    if not {int, SizeNode}.issuperset(map(type, geometry)):
        raise _Unlike
    return geometry, tensor.dtype, tensor.fake_device, tensor.requires_grad


def _key(value: Any, tensors: list[Any]) -> object:
    """The arguments as a key. The tensors among them are added to `tensors`."""
    kind = type(value)
    if kind is int or kind in _LITERALS:
        return value
    if kind is list or kind is tuple:
        return tuple([_key(item, tensors) for item in value])
    if kind is bool or kind is float:
        return kind, repr(value)
    if kind is torch.SymInt and type(value.node) is SizeNode:
        return value.node
    tensors.append(value)
    return _metadata(value)


class KernelResults:
    """The results of one capture's fake kernels, by op and operands."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Any, ...]] = {}

    def call(self, op: Any, kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """What `kernel` returns for `op`, below autograd."""
        tensors: list[Any] = []
        try:
            if not _is_function_of_metadata(op):
                raise _Unlike
            key = op, _key((args, [*kwargs.items()]), tensors), torch.get_default_dtype()
        except _Unlike:
            return kernel(*args, **kwargs)
        if (known := self._known.get(key)) is None:
            returned = kernel(*args, **kwargs)
            with suppress(_Unlike):
                self._known[key] = () if op in _IN_PLACE else self._described(returned, tensors)
            return returned
        if not known:
            return args[0]
        mode, container, results = known
        made = [result and result.as_fake(mode, tensors) for result in results]
        return container(made) if container else made[0]

    def _described(self, returned: Any, operands: list[Any]) -> tuple[Any, Any, list[_Result | None]]:
        container = type(returned) if type(returned) in (list, tuple) else None
        items = returned if container else [returned]
        tensors = [item for item in items if item is not None]
        storages = [*map(internals.storage_id, operands)]
        results, fresh = [], set()
        for item in items:
            if item is None:
                results.append(None)
                continue
            _metadata(item)
            storage = internals.storage_id(item)
            base = storages.index(storage) if storage in storages else None
            is_shared = storages.count(storage) > 1 or storage in fresh
            if is_shared or item.requires_grad or any(item is operand for operand in operands):
                raise _Unlike
            if base is None:
                fresh.add(storage)
                if sizes_key([item.storage_offset()]) != (0,):
                    raise _Unlike
            geometry = tuple(item.shape), item.stride(), item.storage_offset()
            results.append(_Result(*geometry, item.dtype, item.fake_device, base))
        if not tensors:
            raise _Unlike
        return tensors[0].fake_mode, container, results
