"""The process groups behind a `DeviceMesh`: their device, their timeout, and those that it lacks."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh

from ... import torch_internals as internals
from .rendezvous import Rendezvous


def device_of(device_mesh: DeviceMesh) -> torch.device:
    kind = device_mesh.device_type
    return (
        torch.device(kind)
        if kind == "cpu"
        else torch.device(kind, torch.get_device_module(kind).current_device())
    )


def timeout_for(group: Any, device: torch.device) -> timedelta:
    """The group's timeout, or the world's if the group has only torch's default.

    Torch gives a mesh's groups that default, and not what the user gave `init_process_group`.
    """
    own = internals.timeout_of(group, device)
    if own is not None and own not in (default_pg_timeout, default_pg_nccl_timeout):
        return own
    return internals.timeout_of(dist.group.WORLD, device) or default_pg_timeout


def apply_timeout(group: Any, device: torch.device) -> None:
    """Give a group the user's timeout, which NCCL's watchdog and torch's own collectives then go by."""
    if (own := internals.timeout_of(group, device)) is not None and own != (
        wanted := timeout_for(group, device)
    ):
        internals.set_timeout(group, wanted)


@cache
def _new_group(ranks: tuple[int, ...], backend: str | None, world: object) -> Any:
    return dist.new_group(list(ranks), backend=backend, use_local_synchronization=True)


def host_group(ranks: tuple[int, ...]) -> Any:
    """A process group of these ranks for Python objects. Only they need to call it."""
    is_world = len(ranks) == dist.get_world_size()
    return dist.group.WORLD if is_world else _new_group(ranks, "gloo", dist.group.WORLD)


def device_group(ranks: tuple[int, ...], device: torch.device) -> Any:
    """A process group for messages between any two of these ranks. Only they need to call it.

    NCCL needs all of a group's ranks in its first call. A world that is bound to a device has had that
    call, and would need all of its ranks to make another group.
    """
    world: Any = dist.group.WORLD
    if len(ranks) == dist.get_world_size() or world.bound_device_id is not None:
        return world
    apply_timeout(group := _new_group(ranks, None, world), device)
    return group


def rendezvous_on(device_mesh: DeviceMesh, ranks: Sequence[int]) -> Rendezvous | None:
    """That of some of the mesh's ranks, with the mesh's timeout."""
    group, device = device_mesh.get_group(0), device_of(device_mesh)
    return Rendezvous.of(ranks, lambda: timeout_for(group, device))
