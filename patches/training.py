"""Lasting changes to autograd, optimizers and DTensor."""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any

from ..versions import release


def intercept_gradient_requests(
    on_hook: Callable[..., Any], on_retain: Callable[[Any], None], on_backward: Callable[..., Any]
) -> None:
    """Tell `on_retain` of each `retain_grad`, and leave each hook and each backward pass to the other two.

    They get torch's own function before its arguments.
    """
    import torch

    tensor: Any = torch.Tensor
    autograd: Any = torch.autograd
    plain_hook, plain_retain = tensor.register_hook, tensor.retain_grad

    @wraps(plain_hook)
    def register_hook(self: Any, hook: Any) -> Any:
        return on_hook(plain_hook, self, hook)

    @wraps(plain_retain)
    def retain_grad(self: Any) -> None:
        on_retain(self)
        plain_retain(self)

    tensor.register_hook, tensor.retain_grad = register_hook, retain_grad
    autograd._engine_run_backward = partial(on_backward, autograd._engine_run_backward)


def before_optimizer_steps(hook: Callable[[Any, Any, Any], None]) -> None:
    """Make every optimizer call `hook(optimizer, args, kwargs)` before each step."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(hook)


@cache
def before_optimizer_loads(hook: Callable[[Any, Any], None]) -> None:
    """Make every optimizer call `hook(optimizer, state_dict)` before it loads one."""
    from torch.optim import Optimizer

    load = Optimizer.load_state_dict

    @wraps(load)
    def load_state_dict(self: Any, state_dict: Any) -> None:
        hook(self, state_dict)
        load(self, state_dict)

    Optimizer.load_state_dict = load_state_dict


def allow_loading(cls: type, other_names: Iterable[str]) -> None:
    """Let `torch.load` build `cls` without being told to trust the file, also under these qualified names."""
    import torch

    torch.serialization.add_safe_globals([cls, *((cls, name) for name in other_names)])


def allow_foreach(cls: type) -> None:
    """Add a tensor class to the lists of those for which optimizers and clipping take their fast paths."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def override_dtensor_op(op: Any, handler: Any) -> None:
    """Make DTensor call `handler(op, args, kwargs)` in place of its own rule for `op`."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher._custom_op_handlers[op] = handler


def override_swap(handler: Callable[[Any, Any, Any], None]) -> None:
    """Make `torch.utils.swap_tensors` call `handler(first, second, swap)`, where `swap` is torch's own."""
    import torch

    swap = torch.utils.swap_tensors
    torch.utils.swap_tensors = lambda t1, t2: handler(t1, t2, swap)


def shorten_updates(*handlers: Callable[..., Any]) -> None:
    """Make clipping's two halves and Adam call these, with torch's own function before its arguments."""
    from torch.nn.utils import clip_grad

    modules = clip_grad, clip_grad, sys.modules["torch.optim.adam"]
    for module, name, handler in zip(
        modules, ("_get_total_norm", "_clip_grads_with_norm_", "adam"), handlers
    ):
        if (usual := getattr(module, name, None)) is not None:
            setattr(module, name, _handled_by(handler, usual))


def _handled_by(handler: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    from torch.compiler import disable, is_dynamo_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return handler(usual, *args, **kwargs)
        # `torch.compile` traces torch's own function on other tensors, and leaves ours to run eagerly.
        first = args[0][0] if args and isinstance(args[0], list) and args[0] else None
        is_ours = hasattr(type(first), "pieces")
        return disable(handler)(usual, *args, **kwargs) if is_ours else usual(*args, **kwargs)

    return call


def _every_operator() -> list[Any]:
    import torch

    found = []
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        found.append(getattr(packet, overload or "default", None))
    return [op for op in found if op is not None]


def dispatch_to_subclasses(*classes: Any) -> None:
    """Make torch call the `__torch_dispatch__` of these subclasses of DTensor, which it may skip before 2.13.

    It looks up the dispatcher's table of custom handlers for each op, so it is shown one that takes all ops.
    Without these classes among the operands the op is called again, and that once torch sees its own table.
    """
    import torch
    from torch.distributed.tensor import DTensor

    if release(torch.__version__) >= (2, 13):
        return
    dispatcher, thread = DTensor._op_dispatcher, threading.local()
    original = dispatcher._custom_op_handlers
    own = original

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if type(item) in classes:
                    return item.__torch_dispatch__(op, (type(item),), args, kwargs)
        thread.is_plain = True
        try:
            return op(*args, **kwargs)
        finally:
            thread.is_plain = False

    class HandlerTable(dict[Any, Any]):
        """A table that passes others' changes, such as `loss_parallel`'s, on to torch's own."""

        def __setitem__(self, op: Any, handler: Any) -> None:
            own[op] = handler
            self.setdefault(op, handle)

        def update(self, handlers: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
            for op, handler in handlers.items():
                self[op] = handler

        def pop(self, *arguments: Any) -> Any:
            return own.pop(*arguments)

    table = HandlerTable(dict.fromkeys([*_every_operator(), *own], handle))

    def shown(_: object) -> dict[Any, Any]:
        is_plain, thread.is_plain = getattr(thread, "is_plain", False), False
        return own if is_plain else table

    def replace(_: object, handlers: dict[Any, Any]) -> None:
        nonlocal own
        own = original | {op: handler for op, handler in handlers.items() if handler is not handle}

    members = {"_custom_op_handlers": property(shown, replace)}
    dispatcher.__class__ = type("Dispatcher", (type(dispatcher),), members)
