"""Keeps a function as each pass left it: for reports, for dumps, and to name a pass that broke it."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ..dialects.func import FuncOp
from ..dialects.loops import unroll
from ..dialects.ops import VerifyError
from ..dialects.program_info import ProgramInfo
from ..dialects.sw import functions, print_module
from ..errors import IRError
from . import progress
from .func_pass import FuncPass
from .stages import Runner

logger = logging.getLogger("shardwright")


class Snapshot(NamedTuple):
    """A function after a pass. Passes build new bodies, so the old ones stay as they were."""

    info: ProgramInfo
    block: Block

    def module(self) -> ModuleOp:
        block = Block(arg_types=self.block.arg_types)
        values = dict(zip(self.block.args, block.args))
        block.add_ops([op.clone(values) for op in self.block.ops])  # pyright: ignore[reportArgumentType]
        return ModuleOp([FuncOp.of("step", self.info, block)])

    def unrolled(self) -> "Snapshot":
        """The function with all of its loops' turns."""
        if not self.info.loops:
            return self
        (func,) = functions(self.module())
        unroll(func)
        return Snapshot(func.info, func.block)

    def text(self) -> str:
        return print_module(self.module())


class PassHistory(Runner):
    """A runner that remembers.

    After each stage it calls `on_stage` with the stage's name, the function and all passes so far. With
    `verifies_stages` it then verifies, which would otherwise take a third of a compile.
    """

    def __init__(
        self,
        on_stage: Callable[[str, Snapshot, Sequence[FuncPass]], None] | None = None,
        verifies_stages: bool = False,
    ) -> None:
        self.on_stage, self.verifies_stages = on_stage, verifies_stages
        self.stages: dict[str, Snapshot] = {}
        self.passes: list[FuncPass] = []
        self._unverified: list[tuple[FuncPass, Snapshot]] = []

    def run_stage(self, stage: str, passes: Sequence[FuncPass], func: FuncOp) -> None:
        start = time.perf_counter()
        for rewrite in passes:
            progress.note(f"running {rewrite.name}")
            rewrite.run_on_any(func)
            self.passes.append(rewrite)
            self._unverified.append((rewrite, Snapshot(func.info, func.block)))
        self.stages[stage] = Snapshot(func.info, func.block)
        logger.debug("stage %s took %.3f s", stage, time.perf_counter() - start)
        if self.on_stage:
            self.on_stage(stage, self.stages[stage], self.passes)
        if self.verifies_stages:
            self.verify(func)

    def verify(self, func: FuncOp) -> None:
        """Verify the function if a pass has run since the last time, and name the one that broke it."""
        unverified, self._unverified = self._unverified, []
        try:
            if unverified:
                func.verify()
        except VerifyError:
            for rewrite, snapshot in unverified:
                try:
                    snapshot.module().verify()
                except VerifyError as error:
                    raise IRError(
                        f"the pass {rewrite.name} left invalid IR, which is a bug in Shardwright.\n  {error}"
                    ) from None
            raise
