"""Runs a kernel on CPU tensors in Triton's interpreter, and leaves Triton able to compile afterwards.

The interpreter works by replacing much of `triton.language`. This is the one module that knows how.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as _interpreter
from triton.runtime.jit import JITFunction

from . import functions as kernel_functions

interpreter: Any = _interpreter
# Held while `triton.language` is replaced, and by whatever needs the real one.
LANGUAGE_LOCK = threading.RLock()

_Patch = tuple[Any, str, Any]
_MISSING = object()
_LIBRARY: dict[str, Callable[..., Any]] = {
    "pow": np.power,
    "tanh": np.tanh,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "fast_dividef": np.divide,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _apply(patches: Sequence[_Patch]) -> None:
    for owner, name, value in patches:
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)


def _library_function(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*operands: Any) -> Any:
        data = function(*(operand.handle.data for operand in operands))
        return tl.tensor(interpreter.TensorHandle(data, operands[-1].dtype), operands[-1].type)

    return run


def _additions() -> list[_Patch]:
    """What the interpreter lacks, or has only wrongly or slowly."""
    builder, reducer = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, binary, reduce = builder.cast_impl, builder.binary_op, reducer.apply_impl
    extremes = {id(kernel_functions.maximum): np.max, id(kernel_functions.minimum): np.min}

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
        """It gives a comparison its operands' type, and a scalar one then broadcasts as that."""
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
        *((libdevice, name, _library_function(function)) for name, function in _LIBRARY.items()),
    ]


@cache
def _patches() -> tuple[list[_Patch], list[_Patch]]:
    """The replacements and their undoing. Triton finds them anew at each call, which takes milliseconds."""
    additions = _additions()
    owners = [tl, core, tl.math, tl.tensor, tl.dtype, core.tensor_descriptor_base]
    before = {owner: dict(vars(owner)) for owner in (*owners, *(owner for owner, _, _ in additions))}
    # It patches the modules that the function's globals hold, and this module has both.
    interpreter._patch_lang(_apply)
    _apply(additions)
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
def _interpreting() -> Iterator[None]:
    with LANGUAGE_LOCK, np.errstate(all="ignore"):
        patches, undoing = _patches()
        _apply(patches)
        try:
            yield
        finally:
            _apply(undoing)


def interpret(function: Any, grid: tuple[int, ...], values: Sequence[Any], constants: Sequence[Any]) -> None:
    with _interpreting():
        arguments = [*map(interpreter._implicit_cvt, values), *constants]
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            function.fn(*arguments)
