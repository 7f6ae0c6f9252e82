"""Runs a module's own `forward` eagerly when it cannot be compiled. Its children still compile."""

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ...frontend.errors import UntraceableError
from ...frontend.origins import current_origin
from ...frontend.python.watch import running_eagerly
from ...runtime.comm.random_state import share_random_state
from ...runtime.comm.rendezvous import Scope
from ...runtime.tensors.dispatch import tensors_in
from ...runtime.tensors.sources import ShardedModel
from .eager_dtype import casting_parameters
from .owner import Owner

logger = logging.getLogger("shardwright")

# After this many refused captures that no earlier one foretold, a module stops trying.
_MAX_REFUSALS = 8


class EagerModule(NamedTuple):
    """A module that runs eagerly, by its path, with the line that is the cause. Its callers do so too."""

    module: str
    file: str
    line: int
    reason: str

    @staticmethod
    def of(error: UntraceableError) -> "EagerModule":
        return EagerModule(error.origin.module, error.origin.file, error.origin.line, error.cause)


def mode_refusal(path: str, fullgraph: bool) -> UntraceableError | None:
    """Why this thread's autograd modes need each op to run on its own, if they do."""
    if internals.is_transformed():
        cause = "torch.func and forward-mode differentiation need each op to run on its own."
        remedy = "Use backward() or torch.autograd.grad."
    elif torch.is_anomaly_enabled() and not fullgraph:
        cause, remedy = "detect_anomaly names the op that fails only if each runs on its own.", ""
    else:
        return None
    return UntraceableError(cause, current_origin({})._replace(module=path), remedy)


class Refusals:
    """The calls of one module that could not be captured, so that calls like them need not try."""

    def __init__(self) -> None:
        self._guards: list[Callable[[tuple[Any, ...], dict[str, Any]], object]] = []

    def add(self, error: UntraceableError) -> None:
        if error.applies is None or len(self._guards) + 1 >= _MAX_REFUSALS:
            self._guards = [lambda args, kwargs: True]
        else:
            self._guards.append(error.applies)

    def foretell(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return any(guard(args, kwargs) for guard in self._guards)


class EagerRunner:
    """What the modules of one `owner` share when they run eagerly."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.is_running = False
        self._logged: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return EagerRunner, (None,), {"owner": self.owner}

    @property
    def is_allowed(self) -> bool:
        """A function's parameters stay plain, so eager code would not average their gradients."""
        settings = self.owner.settings
        return not settings.fullgraph and (self.owner.root is not None or not settings.info.local_axes)

    def accept(self, error: UntraceableError, name: str, once_per: object) -> None:
        """Log that the module `name` runs eagerly, or raise `error` if it may not."""
        if not self.is_allowed:
            raise error
        if once_per not in self._logged:
            self._logged.add(once_per)
            logger.warning("%s runs eagerly: %s", error.origin.module or name, error)

    def run_alone(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a `forward` that sends nothing."""
        with running_eagerly(), ExitStack() as undo:
            if (dtype := self.owner.settings.fsdp_dtype("param_dtype")) is not None:
                args, kwargs = _cast((args, dict(kwargs)), dtype, undo)
                undo.enter_context(casting_parameters())
            return forward(*args, **kwargs)

    def run(
        self,
        forward: Callable[..., Any],
        module: nn.Module | None,
        path: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a `forward` that may send. The outermost is a scope, in which ranks' paths may differ."""
        owner = self.owner
        if self.is_running or owner.device_mesh is None:
            return self.run_alone(forward, args, kwargs)
        model, rests_split = owner.model, owner.rests_split
        rt, activity = model.rt, model.forward_of(path)
        ranks, peers = (rt.everyone, rt.peers) if rests_split else (rt.peers, None)
        if rests_split:
            model.enter_backward()
        self.is_running = True
        try:
            with ranks.together(Scope(activity, peers)) if ranks else nullcontext():
                owner.adopt_new_parameters()
                with internals.without_transforms():
                    share_random_state(rt, [axis for axis in rt.mesh.axes if axis not in rt.local_axes])
                result = self.run_alone(forward, args, kwargs)
                _require_no_new_parameters(owner.root)
        finally:
            self.is_running = False
        if rt.has_other_batches and module is not None and any(p.requires_grad for p in module.parameters()):
            _open_backward_at(result, model, rests_split)
        return result


def _open_backward_at(result: object, model: ShardedModel, rests_split: bool) -> None:
    """Make a backward from `result` serve the other ranks, even if this one's path has no parameter."""

    def enter(gradients: object) -> None:
        if model.rt.syncing or rests_split:
            model.enter_backward()
        else:
            model.answer_calls()

    for tensor in tensors_in(result) if not internals.is_transformed() else ():
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(enter)


def _cast(value: Any, dtype: torch.dtype, undo: ExitStack) -> Any:
    """Cast the floats in `value`. Forward may write to lists and dicts, so they change until `undo`."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, tuple):
        items = [_cast(item, dtype, undo) for item in value]
        return value if all(map(operator.is_, items, value)) else internals.rebuilt_tuple(type(value), items)
    for key, item in _entries(value):
        if (cast := _cast(item, dtype, undo)) is not item:
            value[key] = cast
            undo.callback(_put_back, value, cast, item)
    return value


def _entries(value: object) -> list[tuple[Any, Any]]:
    return (
        [*value.items()]
        if isinstance(value, dict)
        else [*enumerate(value)]
        if isinstance(value, list)
        else []
    )


def _put_back(container: Any, cast: object, original: object) -> None:
    for key, item in _entries(container):
        if item is cast:
            container[key] = original


def _require_no_new_parameters(root: nn.Module | None) -> None:
    for name, parameter in root.named_parameters() if root is not None else ():
        if isinstance(parameter, nn.Parameter) and not isinstance(parameter, DTensor):
            raise UnsupportedError(
                f"the parameter {name!r} was made during forward, so each rank has used its own.\n"
                "  Make it in __init__, or call the module again: it is sharded from then on."
            )
