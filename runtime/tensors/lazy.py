"""Tensors that are computed a block at a time, from only the blocks of their sources that this needs."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...errors import UnsupportedError

Box = tuple[slice, ...]
Reader = Callable[[Box], Tensor]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def _with(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], slice(start, stop), *box[dim + 1 :])


def _read_joined(parts: Sequence["LazyTensor"], dim: int, box: Box) -> Tensor:
    starts = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    spans = [
        (part, max(box[dim].start - at, 0), min(box[dim].stop - at, part.shape[dim]))
        for part, at in zip(parts, starts)
    ]
    return torch.cat(
        [part.read(_with(box, dim, start, stop)) for part, start, stop in spans if start < stop], dim
    )


def _read_stacked(parts: Sequence["LazyTensor"], dim: int, box: Box) -> Tensor:
    return torch.stack([part.read((*box[:dim], *box[dim + 1 :])) for part in parts[box[dim]]], dim)


def _read_part(source: "LazyTensor", dim: int, offset: int, box: Box) -> Tensor:
    return source.read(_with(box, dim, box[dim].start + offset, box[dim].stop + offset))


def _read_transposed(source: "LazyTensor", first: int, second: int, box: Box) -> Tensor:
    swapped = list(box)
    swapped[first], swapped[second] = box[second], box[first]
    return source.read(tuple(swapped)).transpose(first, second)


def _block_readers(name: str, args: Sequence[Any], kwargs: Any, results: Sequence[Tensor]) -> list[Reader]:
    """A reader for each result of an op that only moves blocks, and none for any other."""

    def dim_at(position: int, keyword: str = "dim") -> int:
        return (args[position] if len(args) > position else kwargs.get(keyword, 0)) % results[0].dim()

    if name in ("cat", "stack") and all(isinstance(part, LazyTensor) for part in args[0]):
        return [partial(_read_joined if name == "cat" else _read_stacked, list(args[0]), dim_at(1))]
    if name in ("chunk", "split"):
        offsets = itertools.accumulate((result.shape[dim_at(2)] for result in results[:-1]), initial=0)
        return [partial(_read_part, args[0], dim_at(2), offset) for offset in offsets]
    if name == "squeeze" and results[0].dim() == args[0].dim() - 1:
        dim = next(
            (d for d, size in enumerate(results[0].shape) if args[0].shape[d] != size), results[0].dim()
        )
        return [lambda box: args[0].read((*box[:dim], slice(0, 1), *box[dim:])).squeeze(dim)]
    if name == "transpose":
        return [partial(_read_transposed, args[0], dim_at(1, "dim0"), dim_at(2, "dim1"))]
    return [args[0].read] if name == "clone" else []


class LazyTensor(Tensor):
    """A tensor on the meta device whose `read` gives the values in a box.

    Unless it `is_blockwise`, each read computes all of it. `sources` are what it is made of.
    """

    read: Reader
    is_blockwise: bool
    sources: list[Any]

    @staticmethod
    def of(like: Tensor, read: Reader, sources: list[Any], is_blockwise: bool = True) -> "LazyTensor":
        tensor = torch.empty(like.shape, dtype=like.dtype, device="meta").as_subclass(LazyTensor)
        vars(tensor).update(read=read, sources=sources, is_blockwise=is_blockwise)
        return tensor

    def whole(self) -> Tensor:
        return self.read(whole_box(self.shape))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise UnsupportedError(f"cannot convert weights with {name}, which writes in place.")
        returned = Tensor.__torch_function__(func, (), args, kwargs)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        operands = [x for x in internals.leaves_of((args, kwargs)) if isinstance(x, LazyTensor)]
        if not results or not isinstance(results[0], Tensor) or isinstance(returned, LazyTensor):
            return returned
        # A copy, since the caller may empty its lists.
        inputs = internals.tree_map_only(LazyTensor, lambda x: x, (args, kwargs))

        def computed(index: int, box: Box) -> Tensor:
            args, kwargs = internals.tree_map_only(LazyTensor, LazyTensor.whole, inputs)
            values = func(*args, **kwargs)
            return (values[index] if isinstance(values, tuple | list) else values)[box]

        sources = list({id(source): source for x in operands for source in x.sources}.values())
        readers = _block_readers(name, args, kwargs, results)
        is_blockwise = bool(readers) and all(operand.is_blockwise for operand in operands)
        readers = readers or [partial(computed, index) for index in range(len(results))]
        lazy = [cls.of(result, read, sources, is_blockwise) for result, read in zip(results, readers)]
        return tuple(lazy) if isinstance(returned, tuple | list) else lazy[0]
