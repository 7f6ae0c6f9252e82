"""Changes to torch that last while a program is traced."""

import math
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import FrameType, FunctionType
from typing import Any

from .python import replaced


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


def intercepted_calls(call: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turn each call of a module, with its hooks, into `call(plain function, module, args, kwargs)`."""
    from torch import nn

    plain = nn.Module._call_impl

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call(plain, module, args, kwargs)

    return replaced(nn.Module, _call_impl=call_module)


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
    return replaced(FakeTensor, __getattr__=get_missing, __setattr__=set_attribute, **properties)


@contextmanager
def disguised_fakes(answer: Callable[[Any, str, Any, FrameType], Any]) -> Iterator[None]:
    """Make a fake's class, dict and text `answer(fake, name, the true one, caller's frame)`."""
    from torch._subclasses.fake_tensor import FakeTensor

    bases, plain_repr = FakeTensor.__bases__, FakeTensor.__repr__
    plain_dict = next(vars(base)["__dict__"] for base in FakeTensor.__mro__ if "__dict__" in vars(base))

    def get_class(fake: FakeTensor) -> Any:
        # Each `isinstance` that fails asks for it, and torch has many.
        names = (frame := sys._getframe(1)).f_globals
        is_torch = "__name__" in names and names["__name__"][:6] == "torch."
        return type(fake) if is_torch else answer(fake, "__class__", type(fake), frame)

    def get_dict(fake: FakeTensor) -> Any:
        return answer(fake, "__dict__", plain_dict.__get__(fake), sys._getframe(1))

    def get_text(fake: FakeTensor) -> Any:
        return answer(fake, "__repr__", plain_repr(fake), sys._getframe(1))

    # These two cannot be set on a class that exists, but it can be given another base.
    members = {"__class__": property(get_class, vars(object)["__class__"].__set__), "__slots__": ()}
    members["__dict__"] = property(get_dict, plain_dict.__set__)
    FakeTensor.__bases__ = (type("Tensor", bases, members),)
    try:
        with replaced(FakeTensor, __repr__=get_text):
            yield
    finally:
        FakeTensor.__bases__ = bases


@contextmanager
def redirected_symbols(
    names: Iterable[str], call: Callable[..., Any], adds: bool = False, for_torch: Container[str] = ()
) -> Iterator[None]:
    """Turn these methods of symbolic numbers into `call(caller's frame, name, plain method, *arguments)`.

    If it only `adds` to an earlier redirection, that one still sees the same caller. Torch's own code, which
    makes nearly all such calls, is redirected only for the names in `for_torch`.
    """
    import torch

    def redirected(name: str, plain: Any) -> Any:
        unpatched = getattr(plain, "unpatched", plain)

        def called_by(frame: Any, symbol: Any, *args: Any) -> Any:
            inner = partial(plain.called_by, frame) if adds and hasattr(plain, "called_by") else plain
            return call(frame, name, inner, symbol, *args)

        def method(symbol: Any, *args: Any) -> Any:
            if (frame := sys._getframe(1)).f_globals.get("__name__", "")[
                :6
            ] == "torch." and name not in for_torch:
                return unpatched(symbol, *args)
            return called_by(frame, symbol, *args)

        vars(method).update(called_by=called_by, unpatched=method if name in for_torch else unpatched)

        def get_attribute(symbol: Any, attribute: str) -> Any:
            # Torch reads `node` all the time.
            if (
                attribute == "node"
                or (frame := sys._getframe(1)).f_globals.get("__name__", "")[:6] == "torch."
            ):
                return plain(symbol, attribute)
            return call(frame, name, plain, symbol, attribute)

        return get_attribute if name == "__getattribute__" else method

    with ExitStack() as stack:
        for cls in (torch.SymInt, torch.SymFloat, torch.SymBool):
            methods = {name: redirected(name, getattr(cls, name)) for name in names if hasattr(cls, name)}
            stack.enter_context(replaced(cls, **methods))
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

    return replaced(torch, compile=compile)


@contextmanager
def redirected_floats(call: Callable[..., Any]) -> Iterator[None]:
    """Turn the native functions that would read a float's value into `call(frame, function, *arguments)`."""
    import torch

    def redirected(plain: Any) -> Any:
        return wraps(plain)(lambda *args, **kwargs: call(sys._getframe(1), plain, *args, **kwargs))

    functions = {name: item for name, item in vars(math).items() if callable(item) and name[0] != "_"}
    with (
        replaced(math, **{name: redirected(function) for name, function in functions.items()}),
        replaced(torch, tensor=redirected(torch.tensor), as_tensor=redirected(torch.as_tensor)),
    ):
        yield


def replaced_fake_methods(**methods: Callable[..., Any]) -> AbstractContextManager[None]:
    """Give fake tensors these special methods."""
    from torch._subclasses.fake_tensor import FakeTensor

    return replaced(FakeTensor, **methods)
