"""The one pipeline, which `compile`, `explain`, the planner and `shardwright-opt` all run.

`stages.py` has the order of its passes. This adds the searches that settle their options.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..dialects.func import FuncOp
from ..dialects.ops import type_of
from ..dialects.program_info import ProgramInfo
from .budget import keep_bytes_within, least_recomputation, recomputing
from .func_pass import FuncPass
from .lower.bucket import DEFAULT_BUCKET_BYTES
from .plan.auto.search import Goal, Recipe, search
from .stages import Runner, StageOptions
from .trials import trial

_Value = TypeVar("_Value")

# The names of the decisions that ranks make together.
RECIPE, RECOMPUTATION, KEEP_BYTES = "recipe", "recomputation", "keep_bytes"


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


def _gathers_beside_other_batches(info: ProgramInfo) -> bool:
    """Whether recomputing changes gathers that ranks with their own batches must meet in."""
    return not set(info.local_axes).isdisjoint(info.resting_axes)


@dataclass(frozen=True)
class Pipeline:
    """Plans and lowers a function.

    With a `goal`, the planner chooses its axes' roles. With `memory`, a rank's peak is brought within that
    many bytes. If it cannot be, that is an error when it `must_fit`, and otherwise a warning.
    """

    options: StageOptions = StageOptions()
    goal: Goal | None = None
    memory: float | None = None
    must_fit: bool = True

    def plan(self, func: FuncOp, runner: Runner, decider: Decider) -> None:
        """Run the stage "plan"."""
        options = self.options
        if (goal := self.goal) is not None:
            inputs = [type_of(value) for value, argument in func.arguments if argument.role == "input"]
            load = sum(map(func.info.costs.local_bytes, inputs))
            recipe = decider.by_one_rank(RECIPE, lambda: self._search(func, goal), load)
            options = replace(options, plan=(*options.plan, *(choice.as_pass() for choice in recipe.axes)))
        runner.run(func, options, "plan", "plan")

    def _search(self, func: FuncOp, goal: Goal) -> Recipe:
        with trial(func):
            # With no plan, the stage only places the arguments.
            Runner().run(func, StageOptions(), "plan", "plan")
            return search(func, goal, self.options)

    def lower(self, func: FuncOp, runner: Runner, decider: Decider) -> None:
        """Run the stages after "plan"."""
        runner.run(func, self.options, "propagate", "precision")
        has_budget = self.memory is not None and func.phases()[1] is not None
        runner.run(func, self._within_memory(func, decider) if has_budget else self.options, "recompute")

    def lowering_decides(self, info: ProgramInfo, decided: Container[str]) -> bool:
        """Whether lowering a function with a backward asks the decider for anything not `decided` yet."""
        if self.memory is None:
            return False
        is_level_open = _gathers_beside_other_batches(info) and RECOMPUTATION not in decided
        return is_level_open or (self._tunes_keep_bytes(info) and KEEP_BYTES not in decided)

    def _tunes_keep_bytes(self, info: ProgramInfo) -> bool:
        return self.options.keep_bytes is None and bool(info.resting_axes)

    def _within_memory(self, func: FuncOp, decider: Decider) -> StageOptions:
        budget = self.memory or 0
        level = (decider if _gathers_beside_other_batches(func.info) else Decider()).least(
            RECOMPUTATION,
            lambda: least_recomputation(func, self.options, budget, self.must_fit),
            key=lambda level: [-count for count in level] or [0],
        )
        options = recomputing(self.options, level)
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

    bucket_bytes: int = DEFAULT_BUCKET_BYTES
    keep_bytes: int | None = None
    fuse: bool = True
    float8: tuple[str, ...] = ()
    reduce: str = ""
    memory: int | None = None

    def run(self, func: FuncOp) -> None:
        if not func.has_kernels:
            options = StageOptions(
                (), self.float8, self.reduce, None, self.keep_bytes, self.bucket_bytes, self.fuse
            )
            Pipeline(options, memory=self.memory).lower(func, Runner(), Decider())
