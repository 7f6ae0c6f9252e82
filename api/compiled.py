"""What stands in for a module's `forward`, or for a function: it finds or compiles the program for a call."""

import functools
import inspect
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..errors import ShardingError, ShardwrightError
from ..frontend.capture import Capture, Target, capture
from ..frontend.state import Transparent
from ..frontend.symbolic import History
from ..frontend.watch import is_capturing
from ..runtime.dtensors import layout_of
from ..runtime.parameters import Changes
from .compilation import without_collection
from .owner import Owner
from .program import Program
from .settings import Settings

logger = logging.getLogger("shardwright")

MAX_PROGRAMS = 32


def original_forward(module: nn.Module) -> Callable[..., Any]:
    own = vars(module).get("forward")
    own = own.wrapped if isinstance(own, Compiled) else own
    return own or types.MethodType(type(module).forward, module)


def target_of(subject: Callable[..., Any], settings: Settings, path: str = "") -> Target:
    options = path, settings.outputs, layout_of, settings.fsdp_dtype("param_dtype")
    if isinstance(subject, nn.Module):
        return Target(original_forward(subject), subject, *options)
    function = subject.wrapped if isinstance(subject, Compiled) and subject.module is None else subject
    return Target(function, None, *options)


class Compiled(Transparent):
    """`wrapped` is the function, or the module's own `forward` attribute if it had one."""

    def __init__(self, owner: Owner, module: nn.Module | None, wrapped: Any, path: str) -> None:
        self.owner, self.module, self.wrapped, self.path = owner, module, wrapped, path
        self.compiles = 0
        self._programs: list[Program] = []
        self._history = History()
        self._habits: dict[object, tuple[int, ...]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles again: programs are tied to the objects that they were captured from."""
        return (
            Compiled,
            (None, None, None, self.path),
            {k: vars(self)[k] for k in ("owner", "module", "wrapped")},
        )

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.wrapped or types.MethodType(type(self.module).forward, self.module)  # pyright: ignore

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """So that code which inspects `forward` finds what it would on the original."""
        if name not in (*functools.WRAPPER_ASSIGNMENTS, "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return self.__wrapped__(*args, **kwargs)
        programs = self._programs
        for program in programs:
            if (match := program.guard(args, kwargs)) is not None:
                if program.changes_seen != Changes.count and not program.still_fits_parameters():
                    programs.remove(program)
                    break
                if program is not programs[0]:
                    programs.remove(program)
                    programs.insert(0, program)
                return program(match)
        return self._compile_and_run(args, kwargs)

    def _compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.owner.adopt_new_parameters()
        with without_collection():
            program = self._compile(args, kwargs)
        self.compiles += 1
        logger.info(
            "compiled %s (%d so far)", self.path or type(self.module or self.wrapped).__name__, self.compiles
        )
        if self.compiles == MAX_PROGRAMS:
            logger.warning(
                "%s has compiled %d times. Something that it reads, such as a float or a growing "
                "list, changes on "
                "each call. Pass such values as tensors.",
                self.path or "the module",
                MAX_PROGRAMS,
            )
        if (match := program.guard(args, kwargs)) is None:
            raise ShardwrightError(
                "the program's state changed while it was compiled.\n  Call it from one thread."
            )
        self._programs[:] = [program, *self._programs[: MAX_PROGRAMS - 1]]
        return program(match)

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Sizes become symbols once any has changed. Where that fails, fewer do."""
        target = target_of(
            self.module if self.module is not None else self.wrapped, self.owner.settings, self.path
        )

        def attempt(reach: str) -> Capture:
            return capture(target, args, kwargs, self._history, reach)

        static = None if self._history.note_arguments(args, kwargs) else attempt("none")
        for reach in ("all", "changed") if static is None or static.symbols.wanted else ():
            try:
                program = self._program(attempt(reach))
                if program.guard(args, kwargs) is not None:
                    return program
            except Exception as error:  # Whatever is wrong with the program itself shows again below.
                logger.debug("cannot compile for all sizes (%s): %s", reach, error, exc_info=True)
        return self._program(static or attempt("none"))

    def _program(self, captured: Capture) -> Program:
        for item in captured.inputs:
            if item.example.is_meta:
                raise ShardingError(
                    f"{item.name!r} is on the meta device and has no values to compute with.\n"
                    "  Fill the module first, or look at it with sw.explain."
                )
        with torch.no_grad():
            return Program(captured, self.owner, self._habits)
