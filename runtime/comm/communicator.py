"""One rank's view of the mesh. Generated code knows it as `rt`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ... import torch_internals as internals
from ...errors import CommunicationError
from ...sharding.mesh import Mesh
from ..seeding import SEEDS, draw_seed, kept_with
from .cuts import Cut, geometry
from .groups import Arrival, Finish, Group
from .native_group import NativeGroup
from .process_group import ProcessGroup, waiting
from .rank_store import Noticeboard

_SEED_STEP = 0x2545F4914F6CDD1D


class Handle(NamedTuple):
    wait: Finish


def mesh_of(device_mesh: DeviceMesh) -> Mesh:
    names = device_mesh.mesh_dim_names or tuple(map(str, range(device_mesh.ndim)))
    return Mesh(tuple(names), tuple(device_mesh.shape))


def device_of(device_mesh: DeviceMesh) -> torch.device:
    kind = device_mesh.device_type
    return (
        torch.device(kind)
        if kind == "cpu"
        else torch.device(kind, torch.get_device_module(kind).current_device())
    )


@cache
def group_of(ranks: tuple[int, ...], world: Any) -> Any:
    """Only these ranks need to call it."""
    return dist.new_group(list(ranks), use_local_synchronization=True)


def _timeout(group: Any, device: torch.device) -> timedelta:
    """Torch gives a mesh's groups its default, and not what the user gave `init_process_group`."""
    own, worlds = (
        internals.timeout_of(g, device) or dist.default_pg_timeout for g in (group, dist.group.WORLD)
    )
    return worlds if own == dist.default_pg_timeout else own


def _group(group: Any, device: torch.device) -> Group:
    is_gloo_on_cpu = device.type == "cpu" and "gloo" in dist.get_backend_config(group)
    return ProcessGroup(group, _timeout(group, device)) if is_gloo_on_cpu else NativeGroup(group, device)


class Communicator:
    """`world` holds every rank of the mesh, whose numbers in it are `ranks`, in row-major order."""

    def __init__(
        self,
        mesh: Mesh,
        coordinate: tuple[int, ...],
        device: torch.device,
        groups: Mapping[str, Group],
        world: Group | None = None,
        ranks: Sequence[int] = (),
    ) -> None:
        self.mesh, self.coordinate, self.device = mesh, coordinate, device
        self.groups, self._world, self._ranks = groups, world, ranks
        self.fails_late = any(isinstance(group, NativeGroup) for group in groups.values())
        # While it is off, gradients are `held` on each rank, whole and not yet averaged.
        self.syncing = True
        self.held: dict[str, Tensor] = {}
        self.watches: dict[str, Any] = {}
        # By axis, what the running program mixes into its messages' tags.
        self.salts: Mapping[str, int] = {}

    @staticmethod
    def alone(device: torch.device) -> "Communicator":
        return Communicator(Mesh(), (), device, {})

    @staticmethod
    def on(device_mesh: DeviceMesh) -> "Communicator":
        mesh, device = mesh_of(device_mesh), device_of(device_mesh)
        groups = {axis: _group(device_mesh.get_group(dim), device) for dim, axis in enumerate(mesh.axes)}
        coordinate, ranks = tuple(device_mesh.get_coordinate() or ()), device_mesh.mesh.flatten().tolist()
        return Communicator(mesh, coordinate, device, groups, _group(dist.group.WORLD, device), ranks)

    @cached_property
    def board(self) -> Noticeboard | None:
        """None unless there are other processes."""
        if not isinstance(self._world, ProcessGroup) or self.mesh.ranks == 1 or "fake" in dist.get_backend():
            return None
        return Noticeboard(self._ranks, _timeout(self._world.group, self.device).total_seconds())

    @cached_property
    def _everyone(self) -> tuple[Group | None, Sequence[int]]:
        """A group for messages between any two ranks of the mesh, and their numbers in it.

        NCCL needs all of a group's ranks in its first call, so it must hold no others.
        """
        if not isinstance(self._world, NativeGroup) or self._world.size == len(self._ranks):
            return self._world, self._ranks
        members = tuple(sorted(self._ranks))
        return NativeGroup(group_of(members, dist.group.WORLD), self.device), [
            *map(members.index, self._ranks)
        ]

    def news(self) -> str:
        return self.board.news() if self.board else ""

    def ranks_beside(self, fixed: Sequence[str]) -> list[int]:
        """Those whose coordinates along the `fixed` axes are this one's."""
        dims, places = [*map(self.mesh.index, fixed)], zip(self._ranks, self.mesh.coordinates())
        return [rank for rank, place in places if all(place[dim] == self.coordinate[dim] for dim in dims)]

    def shard(self, axis: str, tensor: Tensor | None, cut: Cut) -> Tensor | None:
        group = self.groups[axis]
        return None if tensor is None else geometry(cut, group.size).take(tensor, group.index)

    def first_only(self, axis: str, tensor: Tensor) -> Tensor:
        """As a sum that is spread over `axis`."""
        return torch.zeros_like(tensor) if self.groups[axis].index else tensor

    def accumulated(self, parameter: str, gradient: Tensor) -> Tensor | None:
        """The rank's gradient so far, or None if it is not to be sent yet."""
        if (held := self.held.pop(parameter, None)) is not None:
            gradient = held.add_(gradient)
        if self.syncing:
            return gradient
        self.held[parameter] = gradient.clone() if held is None else gradient
        return None

    def _start(
        self, kind: str, axis: str, tensors: list[Any], details: list[Any], tag: int, *more: Any
    ) -> Handle:
        tag ^= self.salts.get(axis, 0)
        if self.syncing or all(tensor is not None for tensor in tensors):
            return Handle(getattr(self.groups[axis], kind)(tensors, details, tag, *more))
        present = [index for index, tensor in enumerate(tensors) if tensor is not None]
        chosen = [[items[index] for index in present] for items in (tensors, details)]
        finish = getattr(self.groups[axis], kind)(*chosen, tag, *[()] * len(more)) if present else list

        def wait() -> list[Any]:
            results = dict(zip(present, finish()))
            return [results.get(index) for index in range(len(tensors))]

        return Handle(wait)

    def all_gather(self, axis: str, tensors: list[Tensor], cuts: list[Cut], tag: int) -> Handle:
        return self._start("all_gather", axis, tensors, cuts, tag)

    def all_to_all(self, axis: str, tensors: list[Tensor], cuts: list[tuple[Cut, Cut]], tag: int) -> Handle:
        return self._start("all_to_all", axis, tensors, cuts, tag)

    def reduce_scatter(
        self, axis: str, tensors: list[Tensor], details: list[tuple[str, Cut]], tag: int
    ) -> Handle:
        return self._start("reduce_scatter", axis, tensors, details, tag)

    def all_reduce(
        self, axis: str, tensors: list[Tensor], reductions: list[str], tag: int, spent: Sequence[int] = ()
    ) -> Handle:
        return self._start("all_reduce", axis, tensors, reductions, tag, spent)

    def permute(
        self, axes: tuple[str, str], tensors: list[Any], shapes: list[tuple[int, ...]], tag: int
    ) -> Handle:
        """Trade tensors with the rank whose coordinates along the two axes are this one's, swapped."""
        if tensors[0] is None:
            return Handle(lambda: tensors)
        first, second = map(self.mesh.index, axes)
        other = list(self.coordinate)
        other[first], other[second] = other[second], other[first]
        everyone, numbers = self._everyone
        if tuple(other) == self.coordinate or everyone is None:
            if everyone is not None:
                everyone.exchange({}, {}, tag)()
            copies = [tensor.clone() for tensor in tensors]
            return Handle(lambda: copies)
        position = 0
        for index, size in zip(other, self.mesh.sizes):
            position = position * size + index
        peer = numbers[position]
        receive = everyone.exchange({peer: tensors}, {peer: [*map(Arrival, shapes, tensors)]}, tag)
        return Handle(lambda: receive()[peer])

    def from_first(self, tensor: Tensor, axes: Sequence[str], what: str) -> Tensor:
        """Overwrite a dense tensor with the first rank's along each of `axes`."""
        for axis in axes:
            group = self.groups[axis]
            if isinstance(group, ProcessGroup) and group.size > 1 and tensor.numel():
                data = tensor.view(-1).view(torch.uint8)
                work = dist.broadcast(data, group=group.group, group_src=0, async_op=True)
                try:
                    waiting([work], timeout=group.timeout)()
                except CommunicationError as error:
                    label, cause = f"the broadcast of {what} over {axis!r}", error.__cause__ or error
                    raise CommunicationError.of(label, cause, self.news()) from cause
        return tensor

    def seed(self, local_axes: Sequence[str]) -> Tensor:
        """A step's seed, from torch's generator. Only ranks with their own batches have their own."""
        position = 0
        for axis in local_axes:
            position = position * self.mesh.size(axis) + self.groups[axis].index
        seed = draw_seed(self.device, position * _SEED_STEP % SEEDS)
        shared = [axis for axis in self.mesh.axes if axis not in local_axes and self.mesh.size(axis) > 1]
        if any(self.groups[axis].index for axis in shared):
            kept_with(seed).clear()
        return self.from_first(seed, shared, "the random seed")
