"""The names that a release wrote into pickles and generated source, and where each is now.

An old module is made only when something imports it. Names here are relative to the package.
"""

import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import patches

# An old module has all the names of its new one.
MOVED_MODULES = {
    "api.compiled": "api.driver.compiled",
    "api.decisions": "api.ranks.decisions",
    "api.owner": "api.driver.owner",
    "api.pins": "api.driver.pins",
    "passes.plan.auto_recipe": "passes.plan.auto.search",
    "runtime.kernel_functions": "runtime.kernels.functions",
    "runtime.kernel_launch": "runtime.kernels.launch",
    "runtime.parameters": "runtime.tensors.parameters",
    "runtime.piecewise": "runtime.tensors.subclasses",
    "runtime.subclasses": "runtime.tensors.subclasses",
}
# What the modules above held that now has another name or home. A module that has not moved is not
# made here, so it must keep an old name itself.
RENAMED = {
    "passes.plan.auto_recipe.AxisPass": "passes.plan.choice.AxisChoice",
    "runtime.piecewise.PiecewiseDTensor": "runtime.tensors.whole.WholeDTensor",
    "runtime.subclasses.Excerpt": "runtime.tensors.held.HeldDTensor",
    "runtime.subclasses.HeldDTensor": "runtime.tensors.held.HeldDTensor",
    "runtime.subclasses.PiecewiseDTensor": "runtime.tensors.whole.WholeDTensor",
}

_PREFIX = f"{__package__}."


def old_names_of(cls: type) -> list[str]:
    """The qualified names under which a release's pickles may name `cls`."""
    home = cls.__module__.removeprefix(_PREFIX)
    names = [f"{old}.{cls.__name__}" for old, new in MOVED_MODULES.items() if new == home]
    names += [old for old, new in RENAMED.items() if new == f"{home}.{cls.__name__}"]
    return [_PREFIX + name for name in names]


class _MovedModuleFinder(MetaPathFinder, Loader):
    """Finds the modules of `MOVED_MODULES` for `import`, and fills each from its new one."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_moved = fullname.startswith(_PREFIX) and fullname.removeprefix(_PREFIX) in MOVED_MODULES
        return ModuleSpec(fullname, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        own = module.__name__.removeprefix(_PREFIX)
        contents = vars(importlib.import_module(_PREFIX + MOVED_MODULES[own]))
        vars(module).update({name: value for name, value in contents.items() if not name.startswith("__")})
        for old, new in RENAMED.items():
            (old_home, _, old_name), (home, _, name) = old.rpartition("."), new.rpartition(".")
            if old_home == own:
                setattr(module, old_name, getattr(importlib.import_module(_PREFIX + home), name))


def install() -> None:
    """Make the old modules importable."""
    patches.add_module_finder(_MovedModuleFinder())
