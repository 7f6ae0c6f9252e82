"""Finds and plans the submodules that compile inside a module that runs eagerly, for `check`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from .. import torch_internals as internals
from ..frontend.capture import capture
from ..frontend.errors import UntraceableError
from ..frontend.symbolic import History
from ..sharding.mesh import Mesh
from .driver.compilation import Compilation
from .driver.compiled import original_forward, target_of
from .driver.pins import initial_choices
from .driver.planning import with_layouts_by_name
from .explain import dry_run
from .ranks.facts import argument_facts
from .settings import Settings

# A call's positional arguments and keywords.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class PartPlanner:
    """Plans a submodule's calls with the layouts that `compile` would infer from the root's example."""

    def __init__(
        self, root: nn.Module, mesh: Any, plan: Any, inputs: Any, options: Mapping[str, Any]
    ) -> None:
        dry = dry_run(root, mesh, plan, inputs, options, None)
        self._settings, choices = dry.settings, initial_choices(root, dry.settings.mesh, dry.settings.plan)
        choices |= dry.compilation.settled_choices(dry.settings, choices)
        self._choices = {name: choices[id(p)] for name, p in root.named_parameters(remove_duplicate=False)}

    def compilation(self, path: str, part: nn.Module, call: Call, is_alone: bool) -> Compilation:
        """That of a copy of the submodule at `path`, under the plan or alone on one device."""
        settings = Settings(Mesh(), (), kernels="aten") if is_alone else self._settings
        named = () if is_alone else part.named_parameters(path)
        captured = capture(target_of(part, settings, path), *call, History(), "none")
        applied = with_layouts_by_name(settings, {id(p): self._choices[name] for name, p in named}, captured)
        return Compilation(captured, sorted(captured.trace.incoming), *applied)


def for_each_compiled_call(root: nn.Module, call: Call, visit: Callable[[str, nn.Module, Call], None]) -> int:
    """Run `root` eagerly, and `visit` each call of an outermost submodule that compiles. Returns how many.

    `visit` tells that one does not by raising `UntraceableError`. Calls that look alike are visited once.
    """
    parts = {path: (part, vars(part).get("forward")) for path, part in root.named_modules() if path}
    compiles: dict[tuple[str, str], bool] = {}

    def attach() -> None:
        for path, (part, _) in parts.items():
            vars(part)["forward"] = partial(forward, path, original_forward(part))

    def detach() -> None:
        for part, own in parts.values():
            vars(part).update(forward=own) if own else vars(part).pop("forward")

    def forward(path: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            detach()
            undo.callback(attach)
            if (key := (path, repr(argument_facts(args, kwargs)))) not in compiles:
                try:
                    with internals.without_saved_tensor_hooks():
                        visit(path, parts[path][0], (args, kwargs))
                    compiles[key] = True
                except UntraceableError:
                    compiles[key] = False
            if compiles[key]:
                return plain(*args, **kwargs)
        return plain(*args, **kwargs)

    attach()
    original_forward(root)(*call[0], **call[1])
    return sum(compiles.values())
