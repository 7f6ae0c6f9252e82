"""The ranks that hold one module between them, for work that all of them must finish or give up."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..errors import ShardwrightError
from .communicator import device_of


@cache
def _group_of(ranks: tuple[int, ...], world: Any) -> Any:
    is_everyone = len(ranks) == dist.get_world_size()
    return world if is_everyone else dist.new_group(list(ranks), use_local_synchronization=True)


class Team(NamedTuple):
    """With no `group` there is one process."""

    group: Any
    device: torch.device

    @staticmethod
    def of(module: nn.Module) -> "Team":
        if not isinstance(module, nn.Module):
            raise ShardwrightError(f"{module!r} is not a module.\n  Pass the nn.Module that was compiled.")
        for parameter in module.parameters():
            if isinstance(parameter, DTensor):
                ranks = tuple(sorted(parameter.device_mesh.mesh.flatten().tolist()))
                return Team(_group_of(ranks, dist.group.WORLD), device_of(parameter.device_mesh))
        devices = [*(parameter.device for parameter in module.parameters()), torch.get_default_device()]
        return Team(None, next((device for device in devices if device.type != "meta"), torch.device("cpu")))

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    def gather(self, item: Any) -> list[Any]:
        """Every rank's `item`."""
        if self.group is None:
            return [item]
        items = [item] * dist.get_world_size(self.group)
        dist.all_gather_object(items, item, group=self.group)
        return items

    @contextmanager
    def together(self, what: str) -> Iterator[None]:
        """For a block that does not communicate: if it fails on any rank, it raises on all."""
        failure = message = None
        try:
            yield
        except Exception as error:
            failure = error
            message = str(error) if isinstance(error, ShardwrightError) else f"cannot {what}: {error}"
        for rank, theirs in enumerate(self.gather(message)):
            if message or theirs:
                raise ShardwrightError(message or f"{theirs}\n  This happened on rank {rank}.") from failure
