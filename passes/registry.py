"""Finds the passes, so that a new one needs no entry anywhere."""

import importlib
import pkgutil
from functools import cache

from .func_pass import DECLARED, FuncPass


@cache
def _import_all() -> None:
    package = importlib.import_module(__package__ or "")
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)


def all_passes() -> dict[str, type[FuncPass]]:
    """Every pass, by name."""
    _import_all()
    return dict(sorted(DECLARED.items()))
