"""One rank's view of the mesh. Generated code knows it as `rt`."""

from collections.abc import Collection, Mapping, Sequence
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
from .collectives import Collectives, Finish, Incoming
from .cuts import Cut, geometry
from .gloo_collectives import GlooCollectives
from .native_collectives import NativeCollectives
from .rank_store import RankStore
from .torch_transport import BatchedTransport, GlooTransport, TorchTransport

_SEED_STEP = 0x2545F4914F6CDD1D


class Handle(NamedTuple):
    """A collective that has started."""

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
    """The process group of these ranks. Only they need to call it."""
    return dist.new_group(list(ranks), use_local_synchronization=True)


def _timeout(group: Any, device: torch.device) -> timedelta:
    """The group's timeout, or the world's if the group has only torch's default.

    Torch gives a mesh's groups that default, and not what the user gave `init_process_group`.
    """
    own, worlds = (
        internals.timeout_of(g, device) or dist.default_pg_timeout for g in (group, dist.group.WORLD)
    )
    return worlds if own == dist.default_pg_timeout else own


def _collectives(group: Any, device: torch.device) -> Collectives:
    """The transport and the algorithms that suit a process group's backend."""
    if device.type == "cpu" and "gloo" in dist.get_backend_config(group):
        return GlooCollectives(GlooTransport(group, _timeout(group, device)))
    return NativeCollectives(BatchedTransport(group, device))


class Communicator:
    """One rank's `collectives` along each axis of a mesh.

    `world` holds every rank of the mesh, whose numbers in it are `ranks`, in row-major order.
    """

    def __init__(
        self,
        mesh: Mesh,
        coordinate: tuple[int, ...],
        device: torch.device,
        collectives: Mapping[str, Collectives],
        world: Collectives | None = None,
        ranks: Sequence[int] = (),
    ) -> None:
        self.mesh, self.coordinate, self.device = mesh, coordinate, device
        self.collectives, self._world, self._ranks = collectives, world, ranks
        self.fails_late = any(isinstance(along.transport, BatchedTransport) for along in collectives.values())
        # While it is off, gradients are `held` on each rank, whole and not yet averaged.
        self.syncing = True
        self.held: dict[str, Tensor] = {}
        self.watches: dict[str, Any] = {}
        # The axes over which they are averaged, and the gradients that the running backward sends at once.
        self.local_axes: tuple[str, ...] = ()
        self.direct: Collection[str] = ()
        # By axis, what the running program mixes into its messages' tags.
        self.salts: Mapping[str, int] = {}

    @staticmethod
    def alone(device: torch.device) -> "Communicator":
        return Communicator(Mesh(), (), device, {})

    @staticmethod
    def on(device_mesh: DeviceMesh) -> "Communicator":
        mesh, device = mesh_of(device_mesh), device_of(device_mesh)
        along = {axis: _collectives(device_mesh.get_group(dim), device) for dim, axis in enumerate(mesh.axes)}
        coordinate, ranks = tuple(device_mesh.get_coordinate() or ()), device_mesh.mesh.flatten().tolist()
        return Communicator(mesh, coordinate, device, along, _collectives(dist.group.WORLD, device), ranks)

    @cached_property
    def store(self) -> RankStore | None:
        """The store that the mesh's ranks share, or None unless there are other processes."""
        transport = self._world and self._world.transport
        if not isinstance(transport, TorchTransport) or self.mesh.ranks == 1 or "fake" in dist.get_backend():
            return None
        return RankStore(self._ranks, _timeout(transport.group, self.device).total_seconds())

    @cached_property
    def _everyone(self) -> tuple[Collectives | None, Sequence[int]]:
        """A group for messages between any two ranks of the mesh, and their numbers in it.

        NCCL needs all of a group's ranks in its first call, so it must hold no others.
        """
        if not isinstance(self._world, NativeCollectives) or self._world.size == len(self._ranks):
            return self._world, self._ranks
        members = tuple(sorted(self._ranks))
        transport = BatchedTransport(group_of(members, dist.group.WORLD), self.device)
        return NativeCollectives(transport), [*map(members.index, self._ranks)]

    def recent_failure(self) -> str:
        """A line for an error about what another rank has reported, if one has."""
        return self.store.recent_failure() if self.store else ""

    def ranks_beside(self, fixed: Sequence[str]) -> list[int]:
        """The ranks whose coordinates along the `fixed` axes are this one's."""
        dims, places = [*map(self.mesh.index, fixed)], zip(self._ranks, self.mesh.coordinates())
        return [rank for rank, place in places if all(place[dim] == self.coordinate[dim] for dim in dims)]

    def shard(self, axis: str, tensor: Tensor | None, cut: Cut) -> Tensor | None:
        along = self.collectives[axis]
        return None if tensor is None else geometry(cut, along.size).take(tensor, along.index)

    def first_only(self, axis: str, tensor: Tensor) -> Tensor:
        """`tensor` as a pending sum over `axis`: itself on the first rank, and zeros on the others."""
        return torch.zeros_like(tensor) if self.collectives[axis].index else tensor

    def accumulated(self, parameter: str, gradient: Tensor) -> Tensor | None:
        """The rank's gradient so far, or None if it is not to be sent yet."""
        if parameter in self.direct:
            return gradient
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
            return Handle(getattr(self.collectives[axis], kind)(tensors, details, tag, *more))
        present = [index for index, tensor in enumerate(tensors) if tensor is not None]
        chosen = [[items[index] for index in present] for items in (tensors, details)]
        finish = getattr(self.collectives[axis], kind)(*chosen, tag, *[()] * len(more)) if present else list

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
        receive = everyone.exchange({peer: tensors}, {peer: [*map(Incoming, shapes, tensors)]}, tag)
        return Handle(lambda: receive()[peer])

    def from_first(self, tensor: Tensor, axes: Sequence[str], what: str) -> Tensor:
        """Overwrite a dense tensor with the first rank's along each of `axes`."""
        for axis in axes:
            transport = self.collectives[axis].transport
            if transport.size > 1 and tensor.numel():
                wait = transport.broadcast(tensor)
                try:
                    wait()
                except CommunicationError as error:
                    label, cause = f"the broadcast of {what} over {axis!r}", error.__cause__ or error
                    raise CommunicationError.of(label, cause, self.recent_failure()) from cause
        return tensor

    def seed(self, local_axes: Sequence[str]) -> Tensor:
        """A step's seed, from torch's generator. Only ranks with their own batches have their own."""
        position = 0
        for axis in local_axes:
            position = position * self.mesh.size(axis) + self.collectives[axis].index
        seed = draw_seed(self.device, position * _SEED_STEP % SEEDS)
        shared = [axis for axis in self.mesh.axes if axis not in local_axes and self.mesh.size(axis) > 1]
        if any(self.collectives[axis].index for axis in shared):
            kept_with(seed).clear()
        return self.from_first(seed, shared, "the random seed")
