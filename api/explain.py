"""`explain`: compiles without running, without changing the module and without a process group."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..errors import ShardingError
from ..frontend.capture import capture
from ..frontend.symbolic import History
from ..sharding.hardware import find_hardware
from .compilation import Compilation, assumed_slots, without_collection
from .compiled import target_of
from .entry import owner_of, require_callable
from .pins import initial_choices
from .plans import AxisRole, checked_plan
from .reporting.report import Report
from .settings import OPTIONS, Settings, described_mesh, split_inputs


def dry_compilation(
    module: Callable[..., Any],
    mesh: DeviceMesh | Mapping[str, int] | None,
    plan: AxisRole | Iterable[AxisRole],
    example_inputs: Any,
    options: Mapping[str, Any],
    all_gradients: bool = False,
) -> Compilation:
    """With no mesh, a module that is compiled already brings its own mesh, plan and options."""
    require_callable(module)
    for name in sorted(options.keys() - set(OPTIONS)):
        raise ShardingError(f"there is no option {name!r}.\n  The options are {', '.join(OPTIONS)}.")
    owner, described = owner_of(module), described_mesh(mesh)
    if owner is not None and mesh is None:
        described, plan = owner.settings.mesh, plan or owner.settings.plan
        options = {name: getattr(owner.settings, name) for name in OPTIONS} | dict(options)
    settings = Settings(described, checked_plan(plan, described), **options)
    choices = initial_choices(module if isinstance(module, nn.Module) else None, described, settings.plan)
    if owner is not None and (owner.settings.mesh, owner.settings.plan) == (described, settings.plan):
        choices |= owner.choices
    captured = capture(target_of(module, settings), *split_inputs(example_inputs), History(), "none")
    slots = sorted(captured.trace.incoming) if all_gradients else assumed_slots(captured)
    return Compilation(captured, slots, settings, choices)


def explain(
    module: Callable[..., Any],
    mesh: DeviceMesh | Mapping[str, int] | None = None,
    plan: AxisRole | Iterable[AxisRole] = (),
    *,
    example_inputs: Any,
    hardware: str = "h100",
    **options: Any,
) -> Report:
    """What `compile` would make of one call. `options` are its `batch`, `kernels` and `outputs`.

    `mesh` may be sizes by name, such as `{"dp": 32, "tp": 8}`, and the module may be on the meta device.
    """
    with without_collection():
        return Report(dry_compilation(module, mesh, plan, example_inputs, options), find_hardware(hardware))
