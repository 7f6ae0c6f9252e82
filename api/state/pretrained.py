"""Lets a sharded module's own `save_pretrained` see whole weights."""

import contextlib
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import ShardwrightError
from ...runtime.comm.rank_group import RankGroup
from ...runtime.progress import progress
from ...runtime.tensors.aliases import refresh
from ...runtime.tensors.dtensors import whole_of
from ...sharding.paths import local_path
from ..methods import stand_in_for_method
from ..ranks.attendance import require_all_ranks
from . import adapters
from .foreign_shards import is_split

_METHOD = "save_pretrained"


def _require_values(tensors: Iterable[Tensor]) -> None:
    if any(isinstance(tensor, DTensor) and tensor.is_meta for tensor in tensors):
        raise ShardwrightError("cannot save a module on the meta device.\n  Fill it with sw.materialize.")


def _gathered(tensors: Iterable[Tensor], keep: bool) -> dict[int, Tensor]:
    """By id, the whole value of each DTensor in host memory. All ranks send, and some `keep` the result."""
    found, unique = {}, {id(tensor): tensor for tensor in tensors if isinstance(tensor, DTensor)}
    total = sum(tensor.numel() * tensor.element_size() for tensor in unique.values())
    with progress("Gathering", total, is_shown=keep) as bar:
        for key, tensor in unique.items():
            whole = whole_of(tensor)
            if keep:
                whole, is_parameter = whole.cpu().contiguous(), isinstance(tensor, nn.Parameter)
                found[key] = nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
            bar.update(whole.nbytes)
    return found


@contextlib.contextmanager
def _standing_in(module: nn.Module, wholes: Mapping[int, Tensor]) -> Iterator[None]:
    tables = [table for part in module.modules() for table in internals.tensor_tables(part)]
    places = [(table, name, old) for table in tables for name, old in table.items() if id(old) in wholes]
    try:
        for table, name, old in places:
            table[name] = wholes[id(old)]
        yield
    finally:
        for table, name, old in places:
            table[name] = old


class WholeSaver:
    """Stands in for a module's `save_pretrained`, and calls it with plain tensors in place of DTensors."""

    # Inside `whole_for_writers`, whether this rank is one.
    writes: bool | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.module), _METHOD).__get__(self.module)

    def _call(self, wholes: Mapping[int, Tensor], state: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def whole(argument: Any) -> Any:
            if state is None or argument is not state:
                return argument
            return {name: wholes.get(id(x), x) for name, x in state.items()}

        with _standing_in(self.module, wholes):
            return self.__wrapped__(*map(whole, args), **{name: whole(x) for name, x in kwargs.items()})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.writes is not None:
            return self.__wrapped__(*args, **kwargs) if self.writes else None
        given = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments | kwargs
        folder, state = next(iter(given.values()), None), given.get("state_dict")
        folder = local_path(folder) if isinstance(folder, str | os.PathLike) else None
        tensors = [*self.module.parameters(), *self.module.buffers()] if state is None else [*state.values()]
        _require_values(tensors)
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                # All ranks take part in updating an alias, and only one may go on to read it.
                refresh(tensor)
        if (split := next(filter(is_split, tensors), None)) is None:
            return self._call(_gathered(tensors, keep=True), state, args, kwargs)
        group, what = RankGroup.on(split.device_mesh), "save the pretrained model"
        require_all_ranks(group, _METHOD, "Call it on all ranks, since each holds a part of the weights.")
        # Of the ranks that would write to one folder, the first does.
        wishes = group.gather(str(folder) if given.get("is_main_process", True) else None, what)
        writes = wishes[group.rank] is not None and wishes.index(wishes[group.rank]) == group.rank
        wholes = _gathered(tensors, keep=writes)
        with group.sharing_io_errors(what):
            return self._call(wholes, state, args, kwargs) if writes else None


def gather_for_save_pretrained(root: nn.Module) -> None:
    stand_in_for_method(root, _METHOD, WholeSaver)


@contextlib.contextmanager
def whole_for_writers(module: nn.Module, writes: bool, call: str) -> Iterator[None]:
    """A context for all ranks, in which those that `writes` see whole weights and may save them alone."""
    savers = [saver for part in module.modules() if isinstance(saver := vars(part).get(_METHOD), WholeSaver)]
    tensors = adapters.saved_parameters(module) if adapters.is_wrapper(module) else [*module.parameters()]
    group = RankGroup.of(module) if any(map(is_split, module.parameters())) else RankGroup.on(None)
    require_all_ranks(group, call, "Call it on all ranks, since each holds a part of the weights.")
    _require_values(tensors)
    for tensor in tensors:
        refresh(tensor)
    wholes = _gathered(tensors, keep=writes)
    with group.sharing_errors("save the model"), _standing_in(module, wholes):
        for saver in savers:
            saver.writes = writes
        try:
            yield
        finally:
            for saver in savers:
                del saver.writes
