"""Finds the passes, so that a new one needs no entry anywhere."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from .func_pass import FuncPass


@cache
def _import_all() -> None:
    package = importlib.import_module(__package__ or "")
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)


def _descendants(cls: type[FuncPass]) -> Iterator[type[FuncPass]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def all_passes() -> dict[str, type[FuncPass]]:
    """Every pass, by name."""
    _import_all()
    return dict(
        sorted((cls.name, cls) for cls in dict.fromkeys(_descendants(FuncPass)) if "name" in vars(cls))
    )
