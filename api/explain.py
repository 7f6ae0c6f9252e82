"""`explain`: compiles without running, without changing the module and without a process group."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..errors import ShardingError
from ..frontend.estimate import GuessedCapture
from ..passes import progress
from ..passes.tuning import Machine
from ..runtime.tensors.dtensors import type_with
from ..sharding.hardware import Hardware, find_hardware
from ..sharding.tensor_type import TensorType
from .driver.compilation import Compilation, assumed_slots, compiling
from .driver.compiled import example_capture
from .driver.pins import initial_choices
from .driver.planning import resolved, with_layouts_by_name
from .entry import owner_of, require_callable
from .plan_file import checked_plan
from .plans import Auto, PlanItem
from .ranks.decisions import Decisions
from .reporting.report import Report
from .settings import OPTIONS, Settings, described_mesh


class _DryRun(NamedTuple):
    compilation: Compilation
    # With the planner's answer in place of `Auto`.
    settings: Settings
    # Each of the module's parameters, as it is in use.
    parameters: dict[str, TensorType]
    estimate: GuessedCapture


def dry_run(
    module: Callable[..., Any],
    mesh: DeviceMesh | Mapping[str, int] | None,
    plan: PlanItem | Iterable[PlanItem],
    example_inputs: Any,
    options: Mapping[str, Any],
    hardware: Hardware | None,
    all_gradients: bool = False,
) -> _DryRun:
    require_callable(module)
    for name in sorted(options.keys() - set(OPTIONS)):
        raise ShardingError(f"there is no option {name!r}.\n  The options are {', '.join(OPTIONS)}.")
    owner, described, decisions = owner_of(module), described_mesh(mesh), Decisions()
    if owner is not None and mesh is None:
        described, plan = owner.settings.mesh, plan or owner.settings.plan
        options = {name: getattr(owner.settings, name) for name in OPTIONS} | dict(options)
    entries = checked_plan(plan, described, module)
    root = module if isinstance(module, nn.Module) else None
    choices = initial_choices(root, described, entries)
    schedule, machine = None, hardware and Machine(hardware)
    if owner is not None and (owner.settings.mesh, owner.settings.plan) == (described, entries):
        choices, decisions = choices | owner.choices, Decisions(None, owner.decisions.made)
        schedule = owner.schedule
    entries = tuple(
        Auto(*e.axes, memory=e.memory, data=e.data, hardware=e.hardware or hardware)
        if isinstance(e, Auto)
        else e
        for e in entries
    )
    settings = resolved(
        Settings(described, entries, **options, schedule=schedule, machine=machine), decisions
    )
    estimate = example_capture(module, settings, example_inputs)
    captured = estimate.capture
    progress.note("importing")
    applied = with_layouts_by_name(settings, choices, captured)
    slots = sorted(captured.trace.incoming) if all_gradients else assumed_slots(captured)
    compilation = Compilation(captured, slots, *applied, decisions)
    settings = resolved(settings, decisions)
    choices |= compilation.settled_choices(settings, choices)
    named = root.named_parameters() if root is not None else ()
    parameters = {name: type_with(p, choices[id(p)].layout) for name, p in named}
    return _DryRun(compilation, settings, parameters, estimate)


def dry_compilation(
    module: Callable[..., Any],
    mesh: DeviceMesh | Mapping[str, int] | None,
    plan: PlanItem | Iterable[PlanItem],
    example_inputs: Any,
    options: Mapping[str, Any],
    all_gradients: bool = False,
) -> Compilation:
    """A whole call that has been planned. With no mesh, a compiled module brings its own settings."""
    options = {**options, "fullgraph": True}
    return dry_run(module, mesh, plan, example_inputs, options, None, all_gradients).compilation


def report_of(module: Callable[..., Any], dry: _DryRun, hardware: Hardware) -> Report:
    title = type(module).__name__ if isinstance(module, nn.Module) else getattr(module, "__name__", "step")
    return Report(title, *dry, hardware)


def explain(
    module: Callable[..., Any],
    mesh: DeviceMesh | Mapping[str, int] | None = None,
    plan: PlanItem | Iterable[PlanItem] = (),
    *,
    example_inputs: Any,
    hardware: str | os.PathLike[str] | Hardware = "h100",
    **options: Any,
) -> Report:
    """What `compile` would make of one call. `options` are its `batch`, `kernels` and `outputs`.

    `mesh` may be sizes by name, such as `{"dp": 32, "tp": 8}`, and the module may be on the meta device.
    `hardware` is "h100", "a100", "local" after `shardwright calibrate`, or a file that it wrote.
    """
    profile = find_hardware(hardware)
    with compiling(), progress.shown():
        return report_of(module, dry_run(module, mesh, plan, example_inputs, options, profile), profile)
