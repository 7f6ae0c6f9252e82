"""Keeps the plain tensors that shared a parameter's memory before sharding in step with its shards.

They keep that memory. It is gathered into when one is used after the parameter has changed, and a write
to it is passed on. So they send nothing until the first update, and cost nothing while they are not used.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import torch_internals as internals
from .dispatch import mapped, tensors_in
from .dtensors import address_span

# The attribute under which an alias keeps its `SharedStorage` alive.
_STORAGE = "_shared_storage"
# These read no element. `__get__` is any property but those that hand the memory out.
_METADATA = frozenset(
    """__get__ __set__ __len__ __hash__ size dim ndimension numel nelement stride storage_offset element_size
    is_contiguous is_floating_point is_complex is_inference get_device register_hook requires_grad_
    register_post_accumulate_grad_hook""".split()
)
_MEMORY_PROPERTIES = (Tensor.data, Tensor.__cuda_array_interface__)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes between which it lies in its storage, which `share_memory_` may move."""
    (start, stop), base = address_span(tensor), tensor.untyped_storage().data_ptr()
    return start - base, stop - base


class Mirror:
    """The `memory` that a parameter had, and a detached form of the parameter that replaced it."""

    def __init__(self, memory: Tensor, sharded: Any) -> None:
        self.memory, self.sharded, self.span = memory, sharded, _span(memory)
        self._seen = sharded.contents.version

    def is_exactly(self, tensor: Tensor) -> bool:
        with internals.without_torch_function():
            return self.memory.is_set_to(tensor) and self.memory.dtype == tensor.dtype

    def overlaps(self, tensor: Tensor) -> bool:
        start, stop = _span(tensor)
        return max(start, self.span[0]) < min(stop, self.span[1])

    def refresh(self) -> None:
        if self._seen != self.sharded.contents.version:
            with internals.real_tensors(), torch.inference_mode(self.memory.is_inference()):
                self.memory.copy_(self.sharded.contents.whole())
            self._seen = self.sharded.contents.version

    def pass_write_on(self) -> None:
        self.sharded.copy_(self.memory.to(self.sharded.device))


class SharedStorage:
    """The mirrors in one storage. It lives as long as any alias does."""

    by_id: ClassVar["weakref.WeakValueDictionary[int, SharedStorage]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.mirrors: list[Mirror] = []


class ParameterAlias:
    """What is mixed into the class of a plain tensor that lies in a mirror."""

    __slots__ = ()
    plain_class: type[Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_read = name not in _METADATA or (name == "__get__" and func.__self__ in _MEMORY_PROPERTIES)
        with _as_plain(tensors_in((args, kwargs)), is_read) as aliases:
            before = internals.versions(aliases)
            result = func(*args, **kwargs)
            # Collectives and fused optimizers do not count their writes.
            is_uncounted = name.startswith("_fused") or "c10d" in str(getattr(func, "__module__", ""))
            changes = zip(aliases, before, internals.versions(aliases))
            written = [alias for alias, old, new in changes if is_uncounted or old != new]
            if written and hasattr(result, "wait"):
                result.wait()
            for mirror in dict.fromkeys(mirror for alias in written for mirror in mirrors_of(alias)):
                mirror.pass_write_on()
            mapped(follow, result)
        return result

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with _as_plain([self], True):
            # The result holds the very dict of attributes, which is about to get one of ours back.
            own = vars(self)
            self.__dict__ = dict(own)
            try:
                return self.__reduce_ex__(protocol)
            finally:
                self.__dict__ = own

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        with _as_plain([self], True):
            return self.__deepcopy__(memo)


@cache
def _alias_class(cls: type[Tensor]) -> type:
    return type(
        cls.__name__, (ParameterAlias, cls), {"plain_class": cls, "__slots__": (), "__module__": __name__}
    )


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether its elements lie in a storage of its own kind, where another tensor may share them."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # pyright: ignore
    with internals.without_torch_function():
        is_dense = is_plain and tensor.layout == torch.strided and not tensor.is_nested
        return is_dense and not tensor.is_meta and tensor.numel() > 0 and internals.has_storage(tensor)


def mirrors_of(tensor: Tensor) -> list[Mirror]:
    if not SharedStorage.by_id or not has_plain_memory(tensor):
        return []
    with internals.without_torch_function():
        storage = SharedStorage.by_id.get(internals.storage_id(tensor))
        return [mirror for mirror in storage.mirrors if mirror.overlaps(tensor)] if storage else []


def follow(tensor: Any) -> None:
    """Make a tensor an alias, if it lies in a mirror."""
    if not isinstance(tensor, ParameterAlias) and mirrors_of(tensor):
        vars(tensor)[_STORAGE] = SharedStorage.by_id[internals.storage_id(tensor)]
        tensor.__class__ = _alias_class(type(tensor))


def release(tensor: Any) -> SharedStorage | None:
    """Give an alias its own class back. Its storage is followed for as long as the result is held."""
    if _STORAGE not in vars(tensor):
        return None
    tensor.__class__ = tensor.plain_class
    return vars(tensor).pop(_STORAGE)


def refresh(tensor: Tensor) -> None:
    for mirror in mirrors_of(tensor):
        mirror.refresh()


@contextmanager
def _as_plain(tensors: list[Tensor], is_read: bool) -> Iterator[list[Tensor]]:
    """A context in which the aliases among `tensors`, which it gives, are what they were before sharding."""
    aliases: list[Any] = [tensor for tensor in tensors if isinstance(tensor, ParameterAlias)]
    storages = [*map(release, aliases)]
    try:
        for alias in aliases if is_read else ():
            refresh(alias)
        yield aliases
    finally:
        for alias in aliases:
            follow(alias)
        storages.clear()


def follow_all(mirrors: list[Mirror], candidates: list[Tensor]) -> None:
    """Make aliases of the `candidates` that lie in these mirrors. The mirrors of no alias are dropped."""
    own = {id(mirror.memory) for mirror in mirrors}
    own |= {id(mirror.memory) for storage in SharedStorage.by_id.values() for mirror in storage.mirrors}
    in_storage: dict[int, list[Tensor]] = {internals.storage_id(mirror.memory): [] for mirror in mirrors}
    storages = []
    with internals.without_torch_function():
        for tensor in candidates:
            if id(tensor) not in own and has_plain_memory(tensor):
                in_storage.get(internals.storage_id(tensor), []).append(tensor)
        for mirror in mirrors:
            if any(map(mirror.overlaps, in_storage[key := internals.storage_id(mirror.memory)])):
                storages.append(SharedStorage.by_id.setdefault(key, SharedStorage()))
                storages[-1].mirrors.append(mirror)
    for tensors in in_storage.values():
        for tensor in tensors:
            follow(tensor)
