"""Everything that changes Python, torch or Triton while the program runs. `docs/patches.md` lists it.

Each function imports what it patches, since `shardwright-opt` runs without torch, and ATen without Triton.
"""

import builtins
import cProfile
import gc
import linecache
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from types import FrameType, FunctionType, ModuleType
from typing import Any

from .versions import release

# Python


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause the garbage collector, which would double the time of work that makes many lasting objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def profile_hook(hook: Callable[[FrameType, str, Any], object] | None) -> Iterator[None]:
    """Make `hook` this thread's profile function. With None it has none."""
    before = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        # cProfile's hook is no Python function, and only its owner can put it back.
        before.enable() if isinstance(before, cProfile.Profile) else sys.setprofile(before)


@contextmanager
def redirected_print(redirect: Callable[[FrameType], Callable[..., None] | None]) -> Iterator[None]:
    """Send each `print` to the function that `redirect` gives for the calling frame, if it gives one."""
    plain_print = builtins.print

    def print_or_redirect(*values: object, **options: Any) -> None:
        (redirect(sys._getframe(1)) or plain_print)(*values, **options)

    builtins.print = print_or_redirect
    try:
        yield
    finally:
        builtins.print = plain_print


@contextmanager
def ignored_warning(pattern: str) -> Iterator[None]:
    """Hide the warnings whose text starts with a match of `pattern`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", pattern)
        yield


def register_source(filename: str, source: str, owner: object) -> None:
    """Let tracebacks and `inspect` find `source` under `filename`, for as long as `owner` lives."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(owner, linecache.cache.pop, filename, None)


def add_module_finder(finder: Any) -> None:
    """Make `import` ask `finder` for the modules that it finds nowhere else."""
    sys.meta_path.append(finder)


def prepend_import_path(folder: str) -> None:
    """Make `import` look in `folder` first."""
    sys.path.insert(0, folder)


# Torch


@contextmanager
def observed_modules(
    is_watched: Callable[[Any], bool],
    on_read: Callable[[Any, str, FrameType], None],
    on_write: Callable[[Any, str], None],
) -> Iterator[None]:
    """Report each attribute that is about to be read, or has been set, on a module that `is_watched`."""
    from torch import nn

    module_class: Any = nn.Module
    plain_set = nn.Module.__setattr__

    def get_attribute(module: nn.Module, name: str) -> Any:
        if is_watched(module):
            on_read(module, name, sys._getframe(1))
        return object.__getattribute__(module, name)

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        plain_set(module, name, value)
        if is_watched(module):
            on_write(module, name)

    module_class.__getattribute__, module_class.__setattr__ = get_attribute, set_attribute
    try:
        yield
    finally:
        module_class.__setattr__ = plain_set
        del module_class.__getattribute__


@contextmanager
def unfused_rnns() -> Iterator[None]:
    """Run recurrent layers as ordinary ops. Fused kernels pass backward a workspace of unknown size."""
    import torch

    functions: Any = torch._VF
    _C: Any = torch._C

    def enable(mkldnn: bool, cudnn: bool) -> None:
        _C._set_mkldnn_enabled(mkldnn)
        _C._set_cudnn_enabled(cudnn)

    def unfused(function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            before = _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()
            enable(False, False)
            try:
                return function(*args, **kwargs)
            finally:
                enable(*before)

        return run

    names = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    vars(functions).update({name: unfused(getattr(functions, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            vars(functions).pop(name, None)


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


# Triton

# Held while `triton.language` is replaced, and by whatever needs the real one.
TRITON_LOCK = threading.RLock()

# An object, the name of one of its attributes, and the value to give it.
_Patch = tuple[Any, str, Any]
_MISSING = object()


def _apply(patches: Sequence[_Patch]) -> None:
    for owner, name, value in patches:
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)


def _interpreter_fixes(interpreter: Any, functions: ModuleType) -> list[_Patch]:
    """The patches for what Triton's interpreter lacks, or has only wrongly or slowly."""
    import numpy as np
    import torch
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.language.semantic import TritonSemantic
    from triton.runtime.jit import JITFunction

    builder, reducer = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, binary, reduce = builder.cast_impl, builder.binary_op, reducer.apply_impl
    extremes = {id(functions.maximum): np.max, id(functions.minimum): np.min}
    library: dict[str, Callable[..., Any]] = {
        "pow": np.power,
        "tanh": np.tanh,
        "log1p": np.log1p,
        "expm1": np.expm1,
        "fast_dividef": np.divide,
        "rsqrt": lambda x: 1 / np.sqrt(x),
    }

    def wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            data = function(*(operand.handle.data for operand in operands))
            return tl.tensor(interpreter.TensorHandle(data, operands[-1].dtype), operands[-1].type)

        return run

    def cast_rounding(self: Any, source: Any, target: Any) -> Any:
        types = (source.dtype.scalar, target.scalar)
        if types == (tl.float32, tl.bfloat16):
            data = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16).numpy()
        elif types == (tl.bfloat16, tl.float32):
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        else:
            return cast(self, source, target)
        return interpreter.TensorHandle(data, target.scalar)

    def binary_typed(self: Any, *arguments: Any) -> Any:
        """Type a comparison as bool. Triton gives it its operands' type, and a scalar broadcasts as that."""
        result = binary(self, *arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def reduce_at_once(self: Any, operands: Any) -> Any:
        extreme = extremes.get(id(self.combine_fn))
        return reduce(self, operands) if extreme is None else self.min_max(operands[0], extreme)

    return [
        (builder, "cast_impl", cast_rounding),
        (builder, "binary_op", binary_typed),
        # Its checks take half of the time, and report nothing outside Triton's debug mode.
        (TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
        (reducer, "apply_impl", reduce_at_once),
        (JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs)),
        (tl.tensor, "__index__", lambda self: self.handle.data.item()),
        *((libdevice, name, wrapped(function)) for name, function in library.items()),
    ]


@cache
def _interpreter_patches(functions: ModuleType) -> tuple[list[_Patch], list[_Patch]]:
    """The replacements and their undoing. Triton finds them anew at each call, which takes milliseconds."""
    import triton.language as tl
    from triton.language import core
    from triton.runtime import interpreter

    fixes = _interpreter_fixes(interpreter, functions)
    owners = [tl, core, tl.math, tl.tensor, tl.dtype, core.tensor_descriptor_base]
    before = {owner: dict(vars(owner)) for owner in (*owners, *(owner for owner, _, _ in fixes))}
    # It patches the modules that the function's globals hold.
    interpreter._patch_lang(FunctionType(_apply.__code__, {"tl": tl, "core": core}))
    _apply(fixes)
    patches = [
        (owner, name, value)
        for owner, old in before.items()
        for name, value in vars(owner).items()
        if old.get(name, _MISSING) is not value
    ]
    undoing = [(owner, name, before[owner].get(name, _MISSING)) for owner, name, _ in patches]
    _apply(undoing)
    return patches, undoing


@contextmanager
def interpreted_triton(functions: ModuleType) -> Iterator[None]:
    """Replace much of `triton.language` by the interpreter's forms. `functions` has our device functions."""
    with TRITON_LOCK:
        patches, undoing = _interpreter_patches(functions)
        _apply(patches)
        try:
            yield
        finally:
            _apply(undoing)
