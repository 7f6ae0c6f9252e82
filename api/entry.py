"""`compile`, `shard` and `no_sync`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..errors import ShardingError
from ..passes.pipeline import RECIPE
from ..runtime.comm.rank_group import RankGroup
from .driver.compilation import assumed_slots, compiling
from .driver.compiled import Compiled, example_capture, target_of
from .driver.fallback import EagerRunner
from .driver.owner import Owner
from .driver.pins import Choice, initial_choices
from .plan_file import checked_plan
from .plans import PlanItem
from .ranks.facts import require_same, setup_facts
from .ranks.generation import generate_jointly
from .settings import OPTIONS, Settings, live_mesh
from .state.foreign_shards import refuse_foreign_shards
from .state.pretrained import gather_for_save_pretrained

_Subject = TypeVar("_Subject", bound=Callable[..., Any])
_SAME_SETUP = "Build the same module on all ranks, and pass the same mesh, plan and options."


def owner_of(subject: object) -> Owner | None:
    """The owner, if `compile` or `shard` was called on this very module or function."""
    if not isinstance(subject, nn.Module):
        return subject.owner if isinstance(subject, Compiled) and subject.module is None else None
    # A library may have wrapped the module's own `forward` since. Its submodules still know.
    for module in subject.modules():
        if isinstance(compiled := vars(module).get("forward"), Compiled):
            return compiled.owner if compiled.owner.root is subject else None
    return None


def require_callable(subject: object) -> None:
    if not callable(subject) or isinstance(subject, type):
        raise ShardingError(f"cannot compile {subject!r}.\n  Pass an nn.Module or a function.")


def _require_ordinary_parts(root: nn.Module, is_sharded: bool) -> None:
    for path, module in root.named_modules():
        name = f"the module {path!r}" if path else "the module"
        if isinstance(module, torch.jit.ScriptModule):
            raise ShardingError(f"{name} is TorchScript.\n  Pass the module that it was made from.")
        if is_sharded and any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise ShardingError(f"{name} has no shapes yet.\n  Call it once before sharding it.")


def _require_matching_patterns(root: nn.Module, settings: Settings) -> None:
    for pattern in () if isinstance(settings.float8, bool) else settings.float8:
        if not any(fnmatchcase(name, pattern) for name, _ in root.named_parameters()):
            raise ShardingError(
                f"the float8 pattern {pattern!r} matches no parameter.\n"
                "  Use whole names, with * for any part, such as '*.mlp.*'."
            )


def _prepared(
    subject: Callable[..., Any], device_mesh: DeviceMesh | None, settings: Settings, example_inputs: Any
) -> tuple[Owner, dict[int, Choice]]:
    """The owner and the layouts. All that can fail does so here, before the module is touched."""
    require_callable(subject)
    root = subject if isinstance(subject, nn.Module) else None
    if root is not None:
        _require_ordinary_parts(root, is_sharded=device_mesh is not None)
        _require_matching_patterns(root, settings)
    owner, previous = Owner(root, device_mesh, settings), owner_of(subject)
    choices = initial_choices(root, settings.mesh, settings.plan) if device_mesh is not None else {}
    if device_mesh is not None:
        facts = setup_facts(root, settings, example_inputs is not None)
        require_same(RankGroup.on(device_mesh), facts, _SAME_SETUP)
    if previous and previous.device_mesh is device_mesh and previous.settings.plan == settings.plan:
        choices |= {key: choice for key, choice in previous.choices.items() if key in choices}
        # The layouts stand. What was settled for a memory budget depends on the other options too.
        made = previous.decisions.made.items()
        owner.decisions.made = {k: v for k, v in made if k == RECIPE or settings == previous.settings}
        owner.is_inferred = previous.is_inferred
    if example_inputs is not None:
        with compiling(), owner.on_trial():
            captured = example_capture(subject, settings, example_inputs).capture
            choices |= owner.infer(captured, assumed_slots(captured), choices)
        owner.is_inferred = True
    return owner, choices


def _attach(
    subject: _Subject,
    device_mesh: DeviceMesh | None,
    plan: PlanItem | Iterable[PlanItem],
    options: Mapping[str, Any],
    example_inputs: Any,
) -> _Subject:
    mesh = live_mesh(device_mesh)
    with RankGroup.on(device_mesh).sharing_errors("shard the module"):
        settings = Settings(mesh, checked_plan(plan, mesh, subject), **options)
        owner, choices = _prepared(subject, device_mesh, settings, example_inputs)
    owner.introduce()
    if owner.root is not None and device_mesh is not None:
        generate_jointly(owner.root)
        refuse_foreign_shards(owner.root, device_mesh)
        gather_for_save_pretrained(owner.root)
    owner.distribute(choices)
    if owner.root is None:
        return cast(_Subject, Compiled(owner, None, target_of(subject, settings).function, ""))
    for module in owner.root.modules():
        if not isinstance(vars(module).get("forward"), Compiled) and (previous := owner_of(module)):
            previous.is_replaced = True
    fallback = EagerRunner(owner)
    for path, module in owner.root.named_modules():
        own = vars(module).get("forward")
        vars(module)["forward"] = Compiled(
            owner, module, own.wrapped if isinstance(own, Compiled) else own, path, fallback
        )
    return subject


def compile(
    module: _Subject,
    mesh: DeviceMesh | None = None,
    plan: PlanItem | Iterable[PlanItem] = (),
    *,
    batch: str = "local",
    example_inputs: Any = None,
    kernels: str = "auto",
    outputs: str = "whole",
    float8: bool | Sequence[str] = False,
    memory: float | None = None,
    debug: bool = False,
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> _Subject:
    """Compile a module in place and return it, or return a compiled form of a function.

    With no `mesh` it runs on one device, unless `shard` gives it one before or afterwards.

    Args:
        plan: What each axis of `mesh` is for.
        batch: "local" if ranks along a data axis pass their own batches and gradients are averaged,
            or "global" if all pass the same batch and everything equals one process.
        example_inputs: A tuple of arguments or a dict of keywords, to infer layouts from now and
            not at the first call.
        kernels: "triton", "aten", or "auto" for Triton on a GPU.
        outputs: "whole" tensors, "sharded" DTensors, or "loss" for the scalars alone.
        float8: Whether linear layers multiply in float8, or patterns for the weights of those that do.
        memory: The bytes that a rank may hold in a step, Adam's state included. Backward recomputes
            as little as is needed to stay within them.
        debug: Whether the ranks compare their modes and inputs on every call, and not just the first,
            and the IR is verified after every stage.
        fullgraph: Whether code that cannot be traced or guarded is an error. Otherwise the innermost
            module that holds it runs eagerly.
        dynamic: True for a first call that compiles for all sizes, None to do so once a size has changed,
            or False for a program for each size.
    """
    previous = owner_of(module)
    if mesh is None and previous is not None:
        mesh, plan = previous.device_mesh, plan or previous.settings.plan
    options: dict[str, Any] = {"batch": batch, "kernels": kernels, "outputs": outputs}
    options |= {
        "float8": float8,
        "memory": memory,
        "debug": debug,
        "fullgraph": fullgraph,
        "dynamic": dynamic,
    }
    return _attach(module, mesh, plan, options, example_inputs)


def shard(module: _Subject, mesh: DeviceMesh, plan: PlanItem | Iterable[PlanItem]) -> _Subject:
    """Attach a plan, before or after `compile`. A module that is only sharded compiles with the defaults."""
    if mesh is None:
        raise ShardingError(
            "shard needs a mesh.\n  Pass init_device_mesh(device_type, shape, mesh_dim_names=names)."
        )
    previous = owner_of(module)
    options = {name: getattr(previous.settings, name) for name in OPTIONS} if previous else {}
    return _attach(module, mesh, plan, options, None)


@contextmanager
def no_sync(module: Callable[..., Any]) -> Iterator[None]:
    """A context in which backward sends no gradients. The next one outside sends what has accumulated.

    Until then each rank holds whole gradients apart from `.grad`, and `zero_grad` clears them too.
    With `batch="global"` it changes nothing.
    """
    owner = owner_of(module)
    if owner is None:
        raise ShardingError("no_sync needs the module that was compiled.\n  Pass what sw.compile returned.")
    rt = owner.communicator()
    was, rt.syncing = rt.syncing, False
    try:
        yield
    finally:
        rt.syncing = was
