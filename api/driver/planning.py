"""Turns a plan into the passes that apply it, and settles what it leaves to the compiler."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from ...dialects.func import FuncOp
from ...dialects.ops import type_of
from ...errors import IRError
from ...frontend.capture import Capture
from ...passes.func_pass import FuncPass
from ...passes.pipeline import LowerPass
from ...passes.plan.auto.recipe import LAYER_ROLES, AxisPass, Recipe
from ...passes.plan.auto.search import Request, search
from ...passes.trials import keep_bytes_within
from ...runtime.tensors.dtensors import type_with
from ...sharding.hardware import PROFILES, Hardware
from ..plans import FSDP, Auto, DataParallel, Entry, OneAxis, PlannedAxis, Solved, in_order
from ..precision import float8_passes, precision_passes
from ..ranks.decisions import Decisions
from ..settings import Settings
from .pins import Choice

if TYPE_CHECKING:
    from .compilation import Compilation

RECIPE, KEEP_BYTES = "recipe", "keep_bytes"


def _auto_in(settings: Settings) -> Auto | None:
    return next((entry for entry in settings.plan if isinstance(entry, Auto)), None)


def _asked_to_keep(settings: Settings) -> int | None:
    for entry in settings.plan:
        if isinstance(entry, FSDP) and entry.keep_gathered is not None:
            return sys.maxsize if entry.keep_gathered else 0
    return next((entry.keep_bytes for entry in settings.plan if isinstance(entry, Solved)), None)


def _fsdp_memory(settings: Settings) -> float | None:
    limits = [entry.memory for entry in settings.plan if isinstance(entry, FSDP) and entry.memory is not None]
    return min(limits, default=None)


def is_undecided(settings: Settings, decisions: Decisions) -> bool:
    """Whether compiling may make a decision, for which the ranks communicate."""
    settings = resolved(settings, decisions)
    has_budget = _asked_to_keep(settings) is None and _fsdp_memory(settings) is not None
    return _auto_in(settings) is not None or (has_budget and KEEP_BYTES not in decisions.made)


def entry_for(step: AxisPass, is_data_axis: bool) -> Entry:
    return (FSDP if step.role == "fsdp" else DataParallel)(step.axis) if is_data_axis else PlannedAxis(step)


def resolved(settings: Settings, decisions: Decisions) -> Settings:
    """With the planner's answer in place of `Auto`, once there is one."""
    auto, recipe = _auto_in(settings), decisions.made.get(RECIPE)
    if auto is None or recipe is None:
        return settings
    entries = [entry for entry in settings.plan if entry is not auto]
    entries += [entry_for(step, step.axis in auto.data) for step in recipe.axes]
    entries.append(Solved(recipe.keep_bytes, recipe.bucket_bytes))
    return replace(settings, plan=in_order(entries, settings.mesh))


def _hardware_at_hand() -> Hardware:
    if not torch.cuda.is_initialized():
        return PROFILES["h100"]
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    # The driver, NCCL and the allocator's gaps take the rest.
    return replace(
        PROFILES["a100" if "A100" in device.name else "h100"], memory_bytes=0.93 * device.total_memory
    )


@dataclass(frozen=True)
class _Precision(FuncPass):
    """`resting` gives, by name, the element types in which the caller holds the arguments."""

    settings: Settings
    resting: Mapping[str, str]

    def run(self, func: FuncOp) -> None:
        types = [(type_of(value), argument.name) for value, argument in func.arguments]
        resting = [tensor._replace(dtype=self.resting.get(name, tensor.dtype)) for tensor, name in types]
        for rewrite in precision_passes(func, resting, self.settings):
            rewrite.run(func)


@dataclass(frozen=True, kw_only=True)
class _LowerWithPrecision(LowerPass):
    """The passes that follow the plan in a compilation, for the planner to try on its candidates."""

    precision: _Precision

    def stages(self) -> dict[str, list[FuncPass]]:
        stages = super().stages()
        stages["propagate"] += float8_passes(self.precision.settings)
        stages["partition"].append(self.precision)
        return stages


@dataclass(frozen=True)
class _PlanWithAuto(FuncPass):
    """One rank searches, and all apply its answer together with the hand plans."""

    name = "sw-auto"
    settings: Settings
    auto: Auto
    decisions: Decisions
    lowering: LowerPass
    examples: Sequence[torch.Tensor | None]

    def _search(self, func: FuncOp) -> Recipe:
        settings, auto = self.settings, self.auto
        hardware = auto.hardware or _hardware_at_hand()
        limits = [
            limit for limit in (auto.memory, settings.memory, _fsdp_memory(settings)) if limit is not None
        ]
        pairs = zip(func.info.arguments, self.examples)
        resting = {
            argument.name: type_with(example).dtype for argument, example in pairs if example is not None
        }
        request = Request(
            axes=auto.axes,
            data=auto.data,
            local=settings.batch == "local",
            memory=min(limits, default=hardware.memory_bytes),
            hardware=hardware,
            lowering=_LowerWithPrecision(**vars(self.lowering), precision=_Precision(settings, resting)),
            given=tuple((e.axis, e.as_pass(settings.batch)) for e in settings.plan if isinstance(e, OneAxis)),
            keep_bytes=_asked_to_keep(settings),
            # Within the other limits, recomputation may yet make it fit.
            must_fit=not limits or (auto.memory is not None and auto.memory < (settings.memory or math.inf)),
            may_shrink_buckets=all(getattr(entry, "bucket_bytes", None) is None for entry in settings.plan),
        )
        return search(func, request)

    def run(self, func: FuncOp) -> None:
        inputs = [type_of(value) for value, argument in func.arguments if argument.role == "input"]
        load = sum(map(func.info.costs.local_bytes, inputs))
        self.decisions.by_one_rank(RECIPE, lambda: self._search(func), load)
        for rewrite in plan_passes(resolved(self.settings, self.decisions), self.decisions, LowerPass):
            rewrite.run(func)


def plan_passes(
    settings: Settings,
    decisions: Decisions,
    lowering: Callable[[], LowerPass],
    examples: Sequence[torch.Tensor | None] = (),
) -> list[FuncPass]:
    """`lowering` says how the planned function will be lowered, but for the memory that it may use."""
    if auto := _auto_in(settings):
        return [_PlanWithAuto(settings, auto, decisions, lowering(), examples)]
    return [entry.as_pass(settings.batch) for entry in settings.plan if isinstance(entry, OneAxis)]


def within_memory(lowering: LowerPass, func: FuncOp, settings: Settings, decisions: Decisions) -> LowerPass:
    """With as many gathered parameters kept for backward as the plan asks for, or has room for."""
    settings = resolved(settings, decisions)
    for entry in settings.plan:
        if isinstance(entry, Solved) and entry.bucket_bytes is not None:
            lowering = replace(lowering, bucket_bytes=min(lowering.bucket_bytes, entry.bucket_bytes))
    keep_bytes, memory = _asked_to_keep(settings), _fsdp_memory(settings)
    if keep_bytes is None and memory is not None and func.phases()[1] is not None:
        keep_bytes = decisions.least(KEEP_BYTES, lambda: keep_bytes_within(memory, func, lowering))
    return lowering if keep_bytes is None else replace(lowering, keep_bytes=keep_bytes)


def with_layouts_by_name(
    settings: Settings, choices: Mapping[int, Choice], capture: Capture
) -> tuple[Settings, Mapping[int, Choice]]:
    """Hands the settled layouts along the planner's axes to their passes, and leaves the arguments open.

    Each pass then meets the function as it did in the search, and makes the same program of it.
    """
    planned = [e for e in settings.plan if isinstance(e, PlannedAxis) and e.step.role in LAYER_ROLES]
    if not planned:
        return settings, choices
    axes, pins = {entry.axis for entry in planned}, Choice.settled((), settings.info).pins
    layouts, opened = {}, dict(choices)
    for item in capture.inputs:
        if (choice := choices.get(id(item.example))) and pins.items() <= choice.pins.items():
            layouts[item.name] = choice.layout
            try:
                layout = type_with(item.example, choice.layout).without(axes).canonical(settings.mesh).layout
            except IRError:
                continue
            opened[id(item.example)] = Choice(layout, {a: pin for a, pin in pins.items() if a not in axes})
    plan = [
        PlannedAxis(replace(entry.step, layouts=tuple(layouts.items())))
        if isinstance(entry, PlannedAxis) and entry.axis in axes
        else entry
        for entry in settings.plan
    ]
    return replace(settings, plan=tuple(plan)), opened


def inferred_choices(
    compilation: "Compilation", settings: Settings, choices: Mapping[int, Choice]
) -> dict[int, Choice]:
    """The choices for the parameters that a graph uses, now settled along every axis."""
    info = settings.info
    return {
        id(example): Choice.settled(info.in_use(tensor).layout, info)
        for example, tensor in zip(compilation.examples, compilation.argument_types)
        if id(example) in choices
    }
