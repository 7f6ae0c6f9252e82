"""Everything that changes Python, torch or Triton while the program runs. `docs/patches.md` lists it.

Each function imports what it patches, since `shardwright-opt` runs without torch, and ATen without Triton.
"""

import builtins
import cProfile
import gc
import linecache
import logging
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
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
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            setattr(owner, name, before[name]) if name in before else delattr(owner, name)


@contextmanager
def shadowed_builtins() -> Iterator[Callable[[dict[str, Any], str, Any], None]]:
    """Give a function that hides a builtin or a global of one Python module, until the block ends."""
    shadowed: list[tuple[dict[str, Any], str, Any, dict[str, Any]]] = []

    def shadow(namespace: dict[str, Any], name: str, value: Any) -> None:
        shadowed.append((namespace, name, value, {name: namespace[name]} if name in namespace else {}))
        namespace[name] = value

    try:
        yield shadow
    finally:
        for namespace, name, value, hidden in shadowed:
            if namespace.get(name) is value:
                namespace.update(hidden) if hidden else namespace.pop(name)


def redirected_logging(
    on_level: Callable[[Any, int, FrameType], None], keeps: Callable[[Any, Any, FrameType], bool]
) -> AbstractContextManager[None]:
    """Report each level that a logger is asked about, and emit no record that `keeps` takes."""
    plain_is_enabled, plain_handle = logging.Logger.isEnabledFor, logging.Logger.handle

    def is_enabled(logger: logging.Logger, level: int) -> bool:
        on_level(logger, level, sys._getframe(1))
        return plain_is_enabled(logger, level)

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not keeps(logger, record, sys._getframe(1)):
            plain_handle(logger, record)

    return _replaced(logging.Logger, isEnabledFor=is_enabled, handle=handle)


def redirected_imports(
    on_import: Callable[[str, Callable[[], Any], FrameType], Any],
) -> AbstractContextManager[None]:
    """Leave it to `on_import` to call the function that loads a module."""
    machinery = sys.modules["_frozen_importlib"]
    plain_load = machinery._find_and_load

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        return on_import(name, lambda: plain_load(name, *args, **kwargs), sys._getframe(1))

    return _replaced(machinery, _find_and_load=load)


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


def observed_fakes(
    read_missing: Callable[[Any, str, FrameType], Any],
    write: Callable[[Any, str, Any, FrameType], bool],
    on_autograd_read: Callable[[Any, str, FrameType], None],
) -> AbstractContextManager[None]:
    """Ask for the attributes that a fake lacks, offer `write` those set, and report reads of autograd's."""
    from torch._subclasses.fake_tensor import FakeTensor

    plain_set, own_globals = FakeTensor.__setattr__, vars(sys.modules[FakeTensor.__module__])

    def get_missing(fake: FakeTensor, name: str) -> Any:
        return read_missing(fake, name, sys._getframe(1))

    def set_attribute(fake: FakeTensor, name: str, value: Any) -> None:
        frame = sys._getframe(1)
        # Each new fake sets several of its own.
        if frame.f_globals is own_globals or not write(fake, name, value, frame):
            plain_set(fake, name, value)

    def observed(name: str) -> property:
        plain = getattr(FakeTensor, name)

        def get(fake: FakeTensor) -> Any:
            on_autograd_read(fake, name, sys._getframe(1))
            return plain.__get__(fake)

        return property(get, plain.__set__, plain.__delete__)

    properties = {name: observed(name) for name in ("grad", "grad_fn", "is_leaf", "_version")}
    return _replaced(FakeTensor, __getattr__=get_missing, __setattr__=set_attribute, **properties)


@contextmanager
def redirected_symbols(names: Iterable[str], call: Callable[..., Any]) -> Iterator[None]:
    """Turn these methods of symbolic numbers into `call(caller's frame, name, plain method, *arguments)`."""
    import torch

    def redirected(name: str, plain: Any) -> Any:
        def method(symbol: Any, *args: Any) -> Any:
            return call(sys._getframe(1), name, plain, symbol, *args)

        def get_attribute(symbol: Any, attribute: str) -> Any:
            # Torch reads `node` all the time.
            if attribute == "node":
                return plain(symbol, attribute)
            return call(sys._getframe(1), name, plain, symbol, attribute)

        return get_attribute if name == "__getattribute__" else method

    with ExitStack() as stack:
        for cls in (torch.SymInt, torch.SymFloat, torch.SymBool):
            methods = {name: redirected(name, getattr(cls, name)) for name in names if hasattr(cls, name)}
            stack.enter_context(_replaced(cls, **methods))
        yield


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


def uncompiled_operators(plain: dict[str, Callable[..., Any]]) -> AbstractContextManager[None]:
    """Make `torch.compile` answer `plain[name]` for torch's own function of that name, on this thread."""
    import torch

    usual, thread = torch.compile, threading.get_ident()

    @wraps(usual)
    def compile(function: Any = None, /, **options: Any) -> Any:
        is_torchs = type(function) is FunctionType and str(function.__module__).startswith("torch.")
        if is_torchs and function.__name__ in plain and threading.get_ident() == thread:
            return plain[function.__name__]
        return usual(**options) if function is None else usual(function, **options)

    return _replaced(torch, compile=compile)


@contextmanager
def redirected_floats(call: Callable[..., Any]) -> Iterator[None]:
    """Turn the native functions that would read a float's value into `call(frame, function, *arguments)`."""
    import torch

    def redirected(plain: Any) -> Any:
        return wraps(plain)(lambda *args, **kwargs: call(sys._getframe(1), plain, *args, **kwargs))

    functions = {name: item for name, item in vars(math).items() if callable(item) and name[0] != "_"}
    with (
        _replaced(math, **{name: redirected(function) for name, function in functions.items()}),
        _replaced(torch, tensor=redirected(torch.tensor), as_tensor=redirected(torch.as_tensor)),
    ):
        yield


def intercept_gradient_requests(
    on_hook: Callable[[Any, Any], Any], on_retain: Callable[[Any], None], on_backward: Callable[..., Any]
) -> None:
    """Tell `on_retain` of each `retain_grad`, and offer each hook to `on_hook`, which may return a handle.

    `on_backward` runs each backward pass, and gets torch's entry to its engine first.
    """
    import torch

    tensor: Any = torch.Tensor
    autograd: Any = torch.autograd
    plain_hook, plain_retain = tensor.register_hook, tensor.retain_grad

    @wraps(plain_hook)
    def register_hook(self: Any, hook: Any) -> Any:
        return on_hook(self, hook) or plain_hook(self, hook)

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


# Triton


def default_triton_cache(folder_of: Callable[[], str | None]) -> None:
    """Keep Triton's cache in the folder that `folder_of` gives, unless the user has chosen one."""
    if "TRITON_CACHE_DIR" not in os.environ and "TRITON_HOME" not in os.environ and (folder := folder_of()):
        os.environ["TRITON_CACHE_DIR"] = folder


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
