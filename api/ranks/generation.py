"""Lets a module's `generate` end at another step on each rank."""

from typing import Any

from torch import nn

from ...runtime.comm.intents import Activity
from ...runtime.comm.rendezvous import Scope
from ..methods import stand_in_for_method

_METHOD = "generate"


class JointGeneration:
    """Stands in for a module's `generate`. A rank that is done sends its shards until the others are."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.module), _METHOD).__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(vars(self.module).get("forward"), "owner", None)
        if owner is None or not owner.rests_split:
            return self.__wrapped__(*args, **kwargs)
        rt = owner.model.rt
        with rt.everyone.together(Scope(Activity("generate with", owner.model.name), rt.peers)):
            return self.__wrapped__(*args, **kwargs)


def generate_jointly(root: nn.Module) -> None:
    stand_in_for_method(root, _METHOD, JointGeneration)
