"""Runs a module's own `forward` eagerly when it cannot be compiled. Its children still compile."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import UnsupportedError
from ...frontend.errors import UntraceableError
from ...frontend.origins import current_origin
from ...frontend.python.state import rebuilt_tuple
from ...runtime.comm.random_state import share_random_state
from ...runtime.tensors.forms import Contents, contents_of
from ..ranks.facts import digest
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

    def announce(self, what: str) -> None:
        """Raise on all ranks unless all are about to do `what`. Eager code may take any path on each."""
        if self.is_running and self.owner.device_mesh is not None:
            self.owner.rank_group.gather(None, what)

    def run_alone(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a `forward` that sends nothing."""
        if (dtype := self.owner.settings.fsdp_dtype("param_dtype")) is None:
            return forward(*args, **kwargs)
        with ExitStack() as undo:
            args, kwargs = _cast((args, dict(kwargs)), dtype, undo)
            undo.enter_context(casting_parameters())
            return forward(*args, **kwargs)

    def run(
        self, forward: Callable[..., Any], path: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        owner = self.owner
        if self.is_running or owner.device_mesh is None:
            return self.run_alone(forward, args, kwargs)
        rt, name = owner.communicator(), path or "the module"
        if rt.store is not None:
            rt.store.await_agreement(f"eager-{digest(path)}", rt.ranks_beside(()), f"{name} runs eagerly")
        with self._running(), owner.rank_group.sharing_errors(f"return from {name}"):
            self.announce(f"run {name} eagerly")
            local = owner.settings.info.local_axes
            with internals.without_transforms():
                share_random_state(rt, [axis for axis in rt.mesh.axes if axis not in local])
            result = self.run_alone(forward, args, kwargs)
            _require_no_new_parameters(owner.root)
        return result

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Compare the parameters that the ranks read, or they might gather one with another's shards."""
        self.owner.adopt_new_parameters()
        named = self.owner.root.named_parameters() if self.owner.root is not None else ()
        names = {contents_of(parameter): name for name, parameter in named}

        def before_read(contents: Contents) -> None:
            if contents.home.local_axes and contents in names:
                self.announce(f"read {names[contents]}")

        self.is_running = True
        Contents.before_read.append(before_read)
        try:
            yield
        finally:
            Contents.before_read.remove(before_read)
            self.is_running = False


def _cast(value: Any, dtype: torch.dtype, undo: ExitStack) -> Any:
    """Cast the floats in `value`. Forward may write to lists and dicts, so they change until `undo`."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, tuple):
        items = [_cast(item, dtype, undo) for item in value]
        return value if all(map(operator.is_, items, value)) else rebuilt_tuple(type(value), items)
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
