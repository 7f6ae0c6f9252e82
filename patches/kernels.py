"""Changes to Triton, for its cache, its interpreter and its use on several threads."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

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


@contextmanager
def restored_warnings() -> Iterator[None]:
    """Put the warning filters back. Triton 3.6 swaps them as it compiles, and threads may leave its own."""
    with warnings.catch_warnings():
        yield


def default_triton_cache(folder_of: Callable[[], str | None]) -> None:
    """Keep Triton's cache in the folder that `folder_of` gives, unless the user has chosen one."""
    if "TRITON_CACHE_DIR" not in os.environ and "TRITON_HOME" not in os.environ and (folder := folder_of()):
        os.environ["TRITON_CACHE_DIR"] = folder
