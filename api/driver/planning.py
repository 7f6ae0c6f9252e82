"""Feeds what earlier compiles have settled, roles and layouts, into the next."""

from collections.abc import Mapping
from dataclasses import replace

from ...errors import IRError
from ...frontend.capture import Capture
from ...passes.pipeline import RECIPE
from ...runtime.tensors.dtensors import type_with
from ..plans import PlannedAxis, Solved, entry_for, in_order
from ..ranks.decisions import Decisions
from ..settings import Settings
from .pins import Choice


def resolved(settings: Settings, decisions: Decisions) -> Settings:
    """The settings with the planner's answer in place of `Auto`, once there is one."""
    auto, recipe = settings.auto, decisions.made.get(RECIPE)
    if auto is None or recipe is None:
        return settings
    entries = [entry for entry in settings.plan if entry is not auto]
    entries += [entry_for(step, has_own_batches=step.axis in auto.data) for step in recipe.axes]
    entries.append(Solved(recipe.keep_bytes, recipe.bucket_bytes, recompute=recipe.recompute))
    return replace(settings, plan=in_order(entries, settings.mesh))


def with_layouts_by_name(
    settings: Settings, choices: Mapping[int, Choice], capture: Capture
) -> tuple[Settings, Mapping[int, Choice]]:
    """Hands the settled layouts along the planner's axes to their passes, and leaves the arguments open.

    Each pass then meets the function as it did in the search, and makes the same program of it.
    """
    planned = [e for e in settings.plan if isinstance(e, PlannedAxis) and e.step.role.splits_parameters]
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
