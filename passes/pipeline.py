"""The one pipeline, which `compile`, `explain`, the planner and `shardwright-opt` all run.

`stages.py` has the order of its passes. This adds the searches that settle their options.
"""

import sys
import zlib
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar, cast

from ..dialects.func import FuncOp
from ..dialects.loops import unroll
from ..dialects.ops import type_of
from ..dialects.program_info import ProgramInfo
from ..errors import ShardingError
from .budget import keep_bytes_within, least_recomputation, recomputing
from .func_pass import FuncPass
from .plan.auto.search import Goal, Recipe, search
from .plan.pipeline_parallel import PipelineParallelPass
from .stages import Runner, Schedule, StageOptions, in_turn
from .trials import trial
from .tuning import Machine, tuned_schedule

_Value = TypeVar("_Value")

# The names of the decisions that ranks make together.
RECIPE, RECOMPUTATION, KEEP_BYTES, STAGING = "recipe", "recomputation", "keep_bytes", "staging"
# Under a budget, a bucket that holds a layer takes at most this share of it.
BUCKET_SHARE = 1 / 64


def _load(func: FuncOp) -> int:
    return sum(
        func.info.costs.local_bytes(type_of(value)) for value, a in func.arguments if a.role == "input"
    )


class Decider:
    """Makes the choices that depend on sizes, for one process. A subclass makes ranks agree on them."""

    def least(
        self, name: str, compute: Callable[[], _Value], key: Callable[[_Value], Any] | None = None
    ) -> _Value:
        """The least of the values that the ranks compute."""
        return compute()

    def by_one_rank(self, name: str, compute: Callable[[], _Value], load: int) -> _Value:
        """The value that the rank with the largest `load` computes."""
        return compute()


@dataclass(frozen=True)
class Pipeline:
    """Plans and lowers a function.

    With a `goal`, the planner chooses its axes' roles. With `memory`, a rank's peak is brought within that
    many bytes. If it cannot be, that is an error when it `must_fit`, and otherwise a warning.
    With a `machine`, the schedule is tuned for it.
    """

    options: StageOptions = StageOptions()
    goal: Goal | None = None
    memory: float | None = None
    must_fit: bool = True
    machine: Machine | None = None

    def plan(self, func: FuncOp, runner: Runner, decider: Decider) -> None:
        """Run the stage "plan"."""
        options = self.options
        if (goal := self.goal) is not None:
            unroll(func)
            recipe = decider.by_one_rank(RECIPE, lambda: self._search(func, goal), _load(func))
            steps = (choice.as_pass().within(goal.hardware, self.memory) for choice in recipe.axes)
            options = replace(options, plan=(*options.plan, *steps))
        runner.run(func, self._with_one_order(func, options, decider), "plan", "plan")

    def _with_one_order(self, func: FuncOp, options: StageOptions, decider: Decider) -> StageOptions:
        """The options with the same stages for all programs of these parameters, if ranks have own batches.

        Those ranks meet in each stage's gathers and, if they trade tokens, in each micro-batch.
        """
        steps = in_turn(options.plan, func)
        info = reduce(ProgramInfo.planning, (step.plan for step in steps), func.info)
        index = next((i for i, step in enumerate(steps) if step.axis == info.pipeline_axis), None)
        if index is None or not info.stages_beside_other_batches:
            return options
        step = cast(PipelineParallelPass, steps[index])

        def settle() -> tuple[int, str, tuple[str, ...]]:
            with trial(func):
                Runner().run(func, StageOptions(steps[:index]), "plan", "plan")
                return step.choices(func)

        names = sorted(argument.name for argument in info.arguments if argument.role == "param")
        subject = f"{STAGING} {zlib.crc32(repr(names).encode())}"
        count, schedule, starts = decider.by_one_rank(subject, settle, _load(func))
        count = count if info.expert_axis in info.local_axes else step.microbatches
        step = replace(step, microbatches=count, schedule=schedule, starts=starts)
        return replace(options, plan=(*steps[:index], step, *steps[index + 1 :]))

    def _search(self, func: FuncOp, goal: Goal) -> Recipe:
        with trial(func):
            # With no plan, the stage only places the arguments.
            Runner().run(func, StageOptions(), "plan", "plan")
            return search(func, goal, self.options)

    def lower(self, func: FuncOp, runner: Runner, decider: Decider) -> None:
        """Run the stages after "plan"."""
        runner.run(func, self.settled(func, runner, decider), "recompute")

    def settled(self, func: FuncOp, runner: Runner, decider: Decider) -> StageOptions:
        """Run the stages after "plan" through "chunk-loss", and settle the options of the others."""
        runner.run(func, self.options, "propagate", "chunk-loss")
        has_budget = self.memory is not None and func.phases()[1] is not None
        try:
            options = self._within_memory(func, decider) if has_budget else self.options
        except ShardingError:
            if self.options.schedule == Schedule():
                raise
            # It was learned for another batch.
            usual = replace(self, options=replace(self.options, schedule=Schedule()))
            options = usual._within_memory(func, decider)
        if self.machine is None:
            return options
        # Whoever has chosen what stays gathered has counted on this peak. A running model's next batch may
        # need what the budget leaves now.
        is_running = self.memory is not None and self.machine.compute_seconds is not None
        memory = self.memory if self.options.keep_bytes is None and not is_running else 0
        return replace(options, schedule=tuned_schedule(func, options, self.machine, memory))

    def lowering_decides(self, info: ProgramInfo, decided: Container[str]) -> bool:
        """Whether lowering a function with a backward asks the decider for anything not `decided` yet."""
        if self.memory is None:
            return False
        is_level_open = info.gathers_beside_other_batches and RECOMPUTATION not in decided
        return is_level_open or (self._tunes_keep_bytes(info) and KEEP_BYTES not in decided)

    def _tunes_keep_bytes(self, info: ProgramInfo) -> bool:
        return self.options.keep_bytes is None and info.gathers_again

    def _within_memory(self, func: FuncOp, decider: Decider) -> StageOptions:
        budget = self.memory or 0
        options = replace(self.options, most_bucket_bytes=int(min(budget, sys.maxsize) * BUCKET_SHARE) + 1)
        level = (decider if func.info.gathers_beside_other_batches else Decider()).least(
            RECOMPUTATION,
            lambda: least_recomputation(func, options, budget, self.must_fit),
            key=lambda level: [-count for count in level] or [0],
        )
        options = recomputing(options, level)
        if not self._tunes_keep_bytes(func.info):
            return options
        keep_bytes = decider.least(KEEP_BYTES, lambda: keep_bytes_within(func, options, budget))
        return replace(options, keep_bytes=keep_bytes)


@dataclass(frozen=True)
class LowerPass(FuncPass):
    """Runs all of the pipeline that follows the plan. With `fuse` off, every op runs through ATen.

    `float8` and `reduce` are as in `sw-float8` and `sw-master-weights`. With `memory`, it recomputes and
    gathers again as little as keeps a rank within that many bytes.
    """

    name = "sw-lower"

    bucket_bytes: int | None = None
    keep_bytes: int | None = None
    fuse: bool = True
    float8: tuple[str, ...] = ()
    reduce: str = ""
    memory: int | None = None

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        if not func.has_kernels:
            options = StageOptions(
                (), self.float8, self.reduce, None, self.keep_bytes, self.bucket_bytes, self.fuse
            )
            Pipeline(options, memory=self.memory).lower(func, Runner(), Decider())
