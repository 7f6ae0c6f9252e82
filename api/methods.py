"""Stands in for a method on the modules that have it, and leaves their classes alone."""

import inspect
from collections.abc import Callable

from torch import nn


def stand_in_for_method(root: nn.Module, name: str, make: Callable[[nn.Module], object]) -> None:
    for module in root.modules():
        if inspect.isfunction(getattr(type(module), name, None)):
            vars(module).setdefault(name, make(module))
