"""Puts modules, optimizers and other objects back as they were when a load fails part of the way."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import torch_internals as internals
from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors.dtensors import own_part
from ...runtime.tensors.parameters import install
from ...runtime.tensors.subclasses import empty_on, with_shard

_Undo = Callable[[], object]


def _refill(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)


def _module_undo(module: nn.Module) -> _Undo:
    tensors, parts = [*module.parameters(), *module.buffers()], list(module.modules())
    # Each with an outline, which keeps the shape and the layout that it has now.
    copies = [
        (tensor, empty_on(tensor, torch.device("meta")), own_part(tensor).detach().to("cpu", copy=True))
        for tensor in tensors
        if not tensor.is_meta
    ]
    unfilled = {id(p): empty_on(p, p.device) for p in module.parameters() if p.is_meta}
    tables = [
        (table, dict(table)) for part in parts for table in (vars(part), *internals.tensor_tables(part))
    ]
    extras = [
        (part, copy.deepcopy(part.get_extra_state()))
        for part in parts
        if type(part).get_extra_state is not nn.Module.get_extra_state
    ]

    def undo() -> None:
        for part, state in extras:
            # The load may have failed in this very method.
            with contextlib.suppress(Exception):
                part.set_extra_state(state)
        for table, items in tables:
            _refill(table, items)
        install(module, {id(p): unfilled[id(p)] for p in tensors if id(p) in unfilled and not p.is_meta})
        for tensor, outline, values in copies:
            if (tensor.shape, tensor.dtype) != (outline.shape, outline.dtype):
                tensor.data = with_shard(values.to(tensor.device), outline)
            else:
                own_part(tensor).detach().copy_(values)

    return undo


def _parked(value: Any) -> Callable[[], Any]:
    """A function that gives `value` back. Meanwhile it takes no memory on an accelerator."""
    if not isinstance(value, Tensor) or value.device.type in ("cpu", "meta"):
        return lambda: value
    model, device, values = empty_on(value, torch.device("meta")), value.device, own_part(value).cpu()

    def restored() -> Tensor:
        own_part(tensor := empty_on(model, device)).copy_(values)
        return tensor

    return restored


def _optimizer_undo(optimizer: Optimizer) -> _Undo:
    attributes, state, groups = dict(vars(optimizer)), optimizer.state, optimizer.param_groups
    parked = {key: {kind: _parked(x) for kind, x in entry.items()} for key, entry in state.items()}

    def undo() -> None:
        _refill(vars(optimizer), attributes)
        optimizer.state, optimizer.param_groups = state, groups
        _refill(state, {key: {kind: get() for kind, get in entry.items()} for key, entry in parked.items()})

    return undo


def _undo_of(target: Any) -> _Undo:
    if isinstance(target, nn.Module):
        return _module_undo(target)
    if isinstance(target, Optimizer):
        return _optimizer_undo(target)
    if not hasattr(target, "state_dict"):
        return lambda: None
    state = copy.deepcopy(target.state_dict())

    def undo() -> None:
        with contextlib.suppress(Exception):
            target.load_state_dict(state)

    return undo


@contextlib.contextmanager
def undone_on_failure(targets: Iterable[object], group: RankGroup, what: str) -> Iterator[None]:
    """Keep the state of `targets` in host memory during the block, and put it back if that fails."""
    with group.sharing_io_errors(what):
        undos = [_undo_of(target) for target in targets]
    try:
        yield
    except BaseException:
        for undo in reversed(undos):
            undo()
        raise
