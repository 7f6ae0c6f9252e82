"""Searches for the fastest plan that fits.

An integer program lays out one axis, by costs that add up. A step's true time and peak do not add
up, so each solution is lowered and simulated, beside the hand plans. A model with many equal layers
is explored on two short copies, and only the best candidates are tried at full length.
"""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import NamedTuple, TypeAlias

from ....dialects.func import FuncOp
from ....dialects.ops import type_of
from ....dialects.program_info import ProgramInfo
from ....errors import IRError, ShardingError
from ....sharding.costs import format_bytes
from ....sharding.hardware import Hardware
from ....sharding.placement import WHOLE, split
from ....sharding.roles import AUTO, DATA, ROLES, SEQUENCE, TENSOR, Role
from ... import progress
from ...analysis.layers import shortened
from ...budget import Level
from ...pipelining.units import rows_of
from ...stages import StageOptions, in_turn
from ..choice import AxisChoice, Layouts
from .sketch import Rough, Sketch
from .trials import Outcome, Steps, Trials, merit

Candidate: TypeAlias = tuple[AxisChoice, ...]

# The lengths of the short copies, and how much smaller than the whole they must be to pay.
SHORT_LENGTHS = (2, 3)
SHORTENING = 2
# How far an estimate from the short copies may be off.
TIME_MARGIN = 1.05
PEAK_MARGIN = 1.1
# How many pipelines are simulated at most, and how far the sketch of one may be off.
PIPELINES, SKETCH_MARGIN = 2, 1.1
# A pipeline must be this much faster, since it rules out ranks that take different paths.
PIPELINE_GAIN = 1.05
# Every layout of the parameters is tried if that lowers at most this many ops in all.
EXHAUSTIVE_OPS = 2500
# Prices of memory, as powers of two times the step's time for each byte of its peak.
LOWEST_PRICE, HIGHEST_PRICE, PRICE_STEPS = -8, 8, 3


class Estimate(NamedTuple):
    """A guess from the short copies.

    `fastest` is the time with all gathered parameters kept, and `peak` the least that was seen.
    No schedule takes less than `least`. If it `recomputes`, it does not fit otherwise.
    """

    seconds: float
    peak: float
    fastest: float
    least: float
    recomputes: bool = False


@dataclass(frozen=True)
class Goal:
    """What the planner is asked: roles for `axes`, within `memory` bytes a rank on `hardware`.

    The axes in `data` must split the batch, and along them it is a rank's own if it is `local`.
    """

    axes: tuple[str, ...]
    data: tuple[str, ...]
    local: bool
    memory: float
    hardware: Hardware
    # Otherwise, when nothing fits, the answer is the plan with the smallest peak.
    must_fit: bool = True
    recomputes: bool = True


@dataclass(frozen=True)
class Recipe:
    """What the planner answers: its axes' roles, how to lower the result, and what is predicted of it."""

    axes: Candidate
    keep_bytes: int
    bucket_bytes: int | None
    seconds: float
    peak_bytes: int
    recompute: Level = ()


class _Search:
    def __init__(self, func: FuncOp, goal: Goal, options: StageOptions) -> None:
        self.func, self.goal, self.options, self.memory = func, goal, options, goal.memory
        self.full = Trials(func, options, goal.hardware, goal.recomputes)
        self.short = self._short_copies()
        self.estimates: dict[Candidate, Estimate] = {}
        self.outcomes: dict[Candidate, Outcome] = {}
        self.hand_plans: set[Candidate] = set()
        planned = reduce(ProgramInfo.planning, (step.plan for step in options.plan), func.info)
        self._is_staged = planned.pipeline_axis is not None
        self._has_experts = not planned.expert_axis and any(op.primitive.is_routed for op in func.ops())

    def _short_copies(self) -> list[Trials]:
        goal, copies = self.goal, [shortened(self.func, length) for length in SHORT_LENGTHS]
        trials = [Trials(copy, self.options, goal.hardware, goal.recomputes) for copy in copies if copy]
        pays = len(trials) == 2 and trials[0].size < trials[1].size <= self.full.size / SHORTENING
        return trials if pays else []

    def _steps(self, candidate: Candidate) -> Steps:
        return in_turn([*self.options.plan, *(choice.as_pass() for choice in candidate)], self.func)

    def _roles(self, axis: str, staging: bool = False) -> list[Role]:
        """The roles that an axis can have: those of a pipeline if it is for `staging`, or else the others."""
        if self.func.mesh.size(axis) == 1:
            return [] if staging else [DATA if axis in self.goal.data else AUTO]
        roles = [role for role in ROLES.values() if self._has_experts or not role.holds_experts]
        roles = [role for role in roles if role.splits_layers == staging]
        if axis in self.goal.data:
            return [role for role in roles if role.splits_batch]
        is_pinned = any(
            a.role == "param" and (a.pin(axis) or type_of(value).placement(axis) != WHOLE)
            for value, a in self.func.arguments
        )
        return [role for role in roles if role.splits_parameters or not is_pinned]

    def _candidate(self, roles: Iterable[Role], price: float = 0.0) -> Candidate:
        goal = self.goal
        limit = int(goal.memory) if goal.memory < math.inf else None
        return tuple(
            AxisChoice(axis, role, goal.local and axis in goal.data)
            if role.splits_batch
            else AxisChoice(axis, role, hardware=goal.hardware, memory=limit)
            if role.splits_layers
            else AxisChoice(axis, role, False, price if role.weighs_memory else 0.0, goal.hardware)
            for axis, role in zip(goal.axes, roles)
        )

    def _hand_plans(self) -> Iterator[Candidate]:
        """The usual plans. On three axes or more, only those that nest the roles as people do."""
        usual = [role for role in ROLES.values() if role.usual_depth is not None]
        options = [[role for role in self._roles(axis) if role in usual] or [AUTO] for axis in self.goal.axes]
        for roles in itertools.product(*options):
            depths = [role.usual_depth or 0 for role, choices in zip(roles, options) if choices == usual]
            if len(roles) < 3 or depths == sorted(depths):
                yield self._candidate(roles)

    def _confirm(self, candidate: Candidate) -> Outcome:
        if candidate not in self.outcomes:
            progress.note(f"simulating {_described(candidate)}")
            fitting = [outcome.seconds for outcome in self.outcomes.values() if outcome.peak <= self.memory]
            to_beat = min(fitting, default=math.inf)
            self.outcomes[candidate] = self.full.best(self._steps(candidate), self.memory, to_beat)
        return self.outcomes[candidate]

    def _extrapolated(
        self, candidate: Candidate, keep_bytes: int, recomputes: bool = False
    ) -> tuple[float, float, float]:
        steps = self._steps(candidate)
        first, second = (trials.outcome(steps, keep_bytes, recomputes) for trials in self.short)
        reach = (self.full.size - self.short[0].size) / (self.short[1].size - self.short[0].size)
        return (
            first.seconds + reach * (second.seconds - first.seconds),
            first.peak + reach * (second.peak - first.peak),
            first.least_seconds + reach * (second.least_seconds - first.least_seconds),
        )

    def _estimate(self, candidate: Candidate) -> Estimate:
        if candidate in self.estimates:
            return self.estimates[candidate]
        if not self.short:
            outcome = self._confirm(candidate)
            seconds, least = outcome.seconds, outcome.least_seconds
            estimate = Estimate(seconds, outcome.peak, seconds, least, bool(outcome.level))
        else:
            progress.note(f"trying plan {len(self.estimates) + 1}: {_described(candidate)}")
            given = self.options.keep_bytes
            fast, large, least = self._extrapolated(candidate, sys.maxsize if given is None else given)
            estimate = Estimate(fast, large, fast, least)
            # Each way to save memory is used in part, if that is enough.
            for recomputes in [False] * (given is None) + [True] * bool(self.full.segments):
                if estimate.peak > self.memory:
                    slow, small, _ = self._extrapolated(candidate, given or 0, recomputes)
                    spare = min(1, max(0, (self.memory - small) / max(1, estimate.peak - small)))
                    seconds = slow + spare * (estimate.seconds - slow)
                    estimate = Estimate(seconds, small, fast, least, recomputes)
        self.estimates[candidate] = estimate
        return estimate

    def _promise(self, candidate: Candidate) -> tuple[float, ...]:
        estimate = self._estimate(candidate)
        return (0, estimate.seconds, estimate.peak) if estimate.peak <= self.memory else (1, estimate.peak)

    def _best_estimated(self) -> Candidate:
        return min(self.estimates, key=self._promise)

    def _try_prices(self, roles: Sequence[Role]) -> None:
        """Find about the lowest price of memory at which the plan fits with nothing recomputed."""
        known = self.estimates[self._best_estimated()]
        unit = known.seconds / max(1, known.peak)

        def fits(power: float) -> bool:
            price = float(f"{unit * 2**power:.3g}")
            estimate = self._estimate(self._candidate(roles, price))
            return estimate.peak <= self.memory and not estimate.recomputes

        low, high = LOWEST_PRICE, HIGHEST_PRICE
        if (
            fits(low)
            or self._estimate(next(reversed(self.estimates))).fastest > self._to_beat()
            or not fits(high)
        ):
            return
        for _ in range(PRICE_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if fits(middle) else (middle, high)

    def _to_beat(self) -> float:
        return min((e.seconds for e in self.estimates.values() if e.peak <= self.memory), default=math.inf)

    def _explore(self) -> None:
        self.hand_plans.update(candidates := list(self._hand_plans()))
        for candidate in candidates:
            self._estimate(candidate)
        options = [self._roles(axis) for axis in self.goal.axes]
        searched: set[tuple[Role, ...]] = set()

        def attempt(roles: tuple[Role, ...]) -> None:
            if sum(role.holds_experts for role in roles) > 1:
                return
            if not any(role.weighs_memory for role in roles):
                self._estimate(self._candidate(roles))
            elif roles not in searched:
                searched.add(roles)
                self._try_prices(roles)

        # From the innermost axis outward, try the other roles beside the best plan so far.
        for index in reversed(range(len(options))):
            best = [step.role for step in self._best_estimated()]
            for role in options[index]:
                if role != best[index] or role.weighs_memory:
                    attempt((*best[:index], role, *best[index + 1 :]))
        if len(options) < 3:
            best = [step.role for step in self._best_estimated()]
            attempt(tuple(AUTO if AUTO in choices else role for role, choices in zip(best, options)))

    def _try_every_layout(self) -> None:
        """Try all layouts of a small graph. Prices reach only the lower hull of time against memory."""
        best = self._best_estimated()
        free = [i for i, step in enumerate(best) if TENSOR in self._roles(step.axis)]
        if self.short or len(free) != 1:
            return
        axis, roles = best[free[0]].axis, [step.role for step in best]
        open_ = [(value, a) for value, a in self.func.arguments if a.role == "param" and not a.pin(axis)]
        open_ = [(value, a) for value, a in open_ if type_of(value).placement(axis) == WHOLE]
        options = [[WHOLE, *map(split, range(type_of(value).rank))] for value, _ in open_]
        if math.prod(map(len, options)) * self.full.size > EXHAUSTIVE_OPS:
            return
        others = dict(self.full.layouts(self._steps(best[: free[0]] + best[free[0] + 1 :])))
        for placements, role in itertools.product(itertools.product(*options), (AUTO, TENSOR)):
            layouts = tuple(
                (a.name, type_of(value)._replace(layout=others[a.name]).placed(axis, placement).layout)
                for (value, a), placement in zip(open_, placements)
            )
            roles[free[0]] = role
            self._estimate(_settled(self._candidate(roles), layouts))

    def _best_confirmed(self) -> Candidate:
        def handicapped(candidate: Candidate) -> tuple[float, ...]:
            outcome, is_staged = self.outcomes[candidate], any(step.role.splits_layers for step in candidate)
            return merit(outcome._replace(seconds=outcome.seconds * PIPELINE_GAIN**is_staged), self.memory)

        return min(self.outcomes, key=handicapped)

    def _confirm_the_promising(self) -> None:
        """Simulate all that may beat the best so far, with the benefit of the doubt for the hand plans."""
        ordered = sorted(self.estimates, key=self._promise)
        for candidate in ordered if self.short else ():
            estimate, is_hand_plan = self.estimates[candidate], candidate in self.hand_plans
            best = self.outcomes[self._best_confirmed()] if self.outcomes else None
            if best is None:
                may_win = True
            elif best.peak > self.memory:
                may_win = estimate.peak < best.peak * (PEAK_MARGIN if is_hand_plan else 1)
            else:
                seconds = (
                    estimate.least / TIME_MARGIN**0.5 if is_hand_plan else estimate.seconds * TIME_MARGIN**0.2
                )
                may_win = seconds < best.seconds and estimate.peak <= self.memory * PEAK_MARGIN
            if may_win:
                self._confirm(candidate)

    def _pipelines(self) -> Iterator[Candidate]:
        """The plans with a pipeline, whose other axes have a usual role or that of the best plan without."""
        best = [step.role for step in self._best_estimated()] if self.estimates else []
        options = [
            [
                role
                for role in self._roles(axis)
                if role.usual_depth is not None or role.holds_experts or role in (SEQUENCE, *best[i : i + 1])
                if not role.weighs_memory or self.func.mesh.size(axis) == 1
            ]
            + self._roles(axis, staging=True)
            for i, axis in enumerate(self.goal.axes)
        ]
        for roles in itertools.product(*options):
            stagings = sum(role.splits_layers for role in roles) + self._is_staged
            if stagings == 1 and sum(role.holds_experts for role in roles) < 2:
                yield self._candidate(roles)

    def _try_pipelines(self) -> None:
        """A short copy has too few layers for the stages, so a sketch says which are worth simulating."""
        if not (candidates := list(self._pipelines())):
            return
        func, goal = self.func, self.goal
        rows = rows_of(func)
        sketch = Sketch(func, goal.hardware, rows)

        @cache
        def sketched(candidate: Candidate) -> Rough:
            steps = *self.options.plan, *(choice.as_pass() for choice in candidate)
            plan = [*func.info.plan, *(step.plan for step in steps)]
            return sketch.step(func.mesh, plan, rows, self.memory)

        for candidate in sorted(candidates, key=sketched)[:PIPELINES]:
            seconds = (outcome.seconds for outcome in self.outcomes.values() if outcome.peak <= self.memory)
            rough, to_beat = sketched(candidate), min([self._to_beat(), *seconds])
            margin = SKETCH_MARGIN if self.short and not self.outcomes else 1 if self.short else math.inf
            if to_beat == math.inf or (rough.seconds < margin * to_beat and rough.excess < self.memory):
                # Not every program can be cut into stages.
                with suppress(*(() if self._is_staged else (IRError,))):
                    self._confirm(candidate)

    def run(self) -> Recipe:
        if not (self._is_staged and self.short):
            self._explore()
            self._try_every_layout()
        self._try_pipelines()
        self._confirm_the_promising()
        # What counts is the program that the ranks will make from the answer, with its layouts settled.
        while True:
            best = self._best_confirmed()
            settled = _settled(best, self.full.layouts(self._steps(best)))
            if settled == best:
                break
            del self.outcomes[best]
            self._confirm(settled)
        outcome = self.outcomes[best]
        if outcome.peak > self.memory and self.goal.must_fit:
            raise ShardingError(
                f"no plan fits in {format_bytes(self.memory)} a rank. The smallest peak that can be reached "
                f"is {format_bytes(outcome.peak)} ({outcome.peak} bytes), with {_described(best)}.\n"
                f"  It consists of {outcome.account}.\n"
                "  Raise memory, or use more ranks or a smaller batch."
            )
        sizes = outcome.keep_bytes, outcome.bucket_bytes
        return Recipe(best, *sizes, outcome.seconds, outcome.peak, outcome.level)


def _settled(candidate: Candidate, layouts: Layouts) -> Candidate:
    return tuple(
        replace(step, layouts=layouts) if step.role.splits_parameters else step for step in candidate
    )


def _described(candidate: Candidate) -> str:
    return ", ".join(f"{step.role.name} on {step.axis!r}" for step in candidate)


def search(func: FuncOp, goal: Goal, options: StageOptions) -> Recipe:
    """The best roles for the goal's axes, beside the plan in `options`. `func` is left as it is."""
    return _Search(func, goal, options).run()
