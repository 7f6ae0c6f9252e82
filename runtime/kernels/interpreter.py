"""Runs a kernel on CPU tensors in Triton's interpreter, and leaves Triton able to compile afterwards."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from triton.runtime import interpreter as _interpreter

from ... import patches
from . import functions

interpreter: Any = _interpreter


def interpret(function: Any, grid: tuple[int, ...], values: Sequence[Any], constants: Sequence[Any]) -> None:
    with patches.interpreted_triton(functions), np.errstate(all="ignore"):
        arguments = [*map(interpreter._implicit_cvt, values), *constants]
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            function.fn(*arguments)
