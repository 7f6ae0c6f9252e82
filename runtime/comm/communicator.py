"""One rank's view of the mesh. Generated code knows it as `rt`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...errors import CommunicationError
from ...sharding.mesh import Mesh
from ..ops.routing import counts_by_rank
from ..seeding import SEEDS, draw_seed, kept_with
from .collectives import Collectives, Finish, Incoming
from .cuts import Cut, geometry
from .gloo_collectives import GlooCollectives
from .intents import Activity, Details, Exact, short_digest
from .native_collectives import NativeCollectives
from .process_groups import apply_timeout, device_group, device_of, rendezvous_on, timeout_for
from .rendezvous import Rendezvous
from .sections import SECTIONS
from .stopwatch import Stopwatch
from .torch_transport import BatchedTransport, GlooTransport

_SEED_STEP = 0x2545F4914F6CDD1D
_EAGER_OP = Activity("run an op on a sharded tensor")
_TOKENS_TAG = 0x70CE

# The shape of one token's row in a tensor, and its element type.
TokenForm: TypeAlias = tuple[tuple[int, ...], torch.dtype]


class Handle(NamedTuple):
    """A collective that has started."""

    wait: Finish


def mesh_of(device_mesh: DeviceMesh) -> Mesh:
    names = device_mesh.mesh_dim_names or tuple(map(str, range(device_mesh.ndim)))
    return Mesh(tuple(names), tuple(device_mesh.shape))


def _collectives(group: Any, device: torch.device) -> Collectives:
    """The transport and the algorithms that suit a process group's backend."""
    if device.type == "cpu" and "gloo" in dist.get_backend_config(group):
        return GlooCollectives(GlooTransport(group, timeout_for(group, device)))
    return NativeCollectives(BatchedTransport(group, device))


class Communicator:
    """One rank's `collectives` along each axis of a mesh.

    `world` holds every rank of the mesh, whose numbers in it are `ranks`, in row-major order.
    Outside a section, each collective first meets the other ranks, and then runs to its end.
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
        # For those of which it holds only its share of the experts: the axis, and the number of all.
        self._shares: dict[str, tuple[str, int]] = {}
        self.watches: dict[str, Any] = {}
        # The axes over which they are averaged, and the gradients that the running backward sends at once.
        self.local_axes: tuple[str, ...] = ()
        self.direct: Collection[str] = ()
        # Where all ranks meet, and where those that share this rank's batch do. Either may have no others.
        self.everyone: Rendezvous | None = None
        self.peers: Rendezvous | None = None
        # It times the running phase, in a model's first steps.
        self.stopwatch: Stopwatch | None = None

    @staticmethod
    def alone(device: torch.device) -> "Communicator":
        return Communicator(Mesh(), (), device, {})

    @staticmethod
    def on(device_mesh: DeviceMesh, local_axes: tuple[str, ...] = ()) -> "Communicator":
        mesh, device = mesh_of(device_mesh), device_of(device_mesh)
        groups = {axis: device_mesh.get_group(dim) for dim, axis in enumerate(mesh.axes)}
        along = {axis: _collectives(group, device) for axis, group in groups.items()}
        coordinate, ranks = tuple(device_mesh.get_coordinate() or ()), device_mesh.mesh.flatten().tolist()
        rt = Communicator(mesh, coordinate, device, along, _collectives(dist.group.WORLD, device), ranks)
        rt.local_axes, rt.everyone = local_axes, rendezvous_on(device_mesh, ranks)
        if rt.everyone is not None:
            rt.peers = rendezvous_on(device_mesh, rt.ranks_beside(local_axes))
            for group in groups.values():
                apply_timeout(group, device)
        return rt

    @property
    def has_other_batches(self) -> bool:
        """Whether there are ranks with batches of their own, which may take other paths."""
        return self.everyone is not self.peers

    @cached_property
    def _any_to_any(self) -> tuple[Collectives | None, Sequence[int]]:
        """A group for messages between any two ranks of the mesh, and their numbers in it."""
        if not isinstance(self._world, NativeCollectives):
            return self._world, self._ranks
        group = device_group(tuple(sorted(self._ranks)), self.device)
        transport = BatchedTransport(group, self.device, is_connected=group.size() > len(self._ranks))
        return NativeCollectives(transport), [dist.get_group_rank(group, rank) for rank in self._ranks]

    def recent_failure(self) -> str:
        """A line for an error about what another rank has reported, if one has."""
        return self.everyone.store.recent_failure() if self.everyone else ""

    @contextmanager
    def agreed(self, axes: Iterable[str], what: str, key: object = None) -> Iterator[None]:
        """A section for collectives along `axes`, once their ranks have come to `what` with this `key`."""
        is_first = not SECTIONS.depth
        with SECTIONS:
            wide = [axis for axis in axes if self.mesh.size(axis) > 1] if is_first else []
            if wide and self.everyone is not None:
                needs_all = self.peers is None or not set(wide).isdisjoint(self.local_axes)
                ranks: Any = self.everyone if needs_all else self.peers
                request = Exact(short_digest((what, key)))
                intent = ranks.intent(_EAGER_OP, request, details=lambda: Details(what))
                intent = intent._replace(what=lambda: what)
                ranks.meet(intent, self.peers) if needs_all else ranks.agree(intent, self.everyone)
            yield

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
        held = self.take_held(parameter) if parameter in self.held else None
        self._shares.pop(parameter, None)
        return self._added(parameter, held, gradient)

    def _added(self, parameter: str, held: Tensor | None, gradient: Tensor) -> Tensor | None:
        if held is not None:
            gradient = held.add_(gradient)
        if self.syncing:
            return gradient
        self.held[parameter] = gradient.clone() if held is None else gradient
        return None

    def take_held(self, parameter: str) -> Tensor:
        """Give up what is held for a parameter, as this rank's term of the mean."""
        held, share = self.held.pop(parameter), self._shares.pop(parameter, None)
        return held if share is None else self._among_all_experts(held, *share)

    def _among_all_experts(self, own: Tensor, axis: str, experts: int) -> Tensor:
        along, whole = self.collectives[axis], own.new_zeros((experts, *own.shape[1:]))
        geometry((0, 1, experts, 1), along.size).put(whole, along.index, own * along.size)
        return whole

    def of_own_experts(self, parameter: str, gradient: Tensor, axis: str, experts: int) -> Tensor | None:
        """`accumulated` for this rank's share of the experts, which is a mean along `axis` already."""
        if parameter in self.direct or self.local_axes == (axis,):
            return gradient
        if parameter in self.held and parameter not in self._shares:
            # An earlier backward gathered the experts. What it has left is sent when the last one ends.
            if self.syncing:
                return gradient
            return self.accumulated(parameter, self._among_all_experts(gradient, axis, experts))
        self._shares.pop(parameter, None)
        self._shares.update({} if self.syncing else {parameter: (axis, experts)})
        return self._added(parameter, self.held.pop(parameter, None), gradient)

    def _start(
        self, kind: str, axis: str, tensors: list[Any], details: list[Any], tag: int, *more: Any
    ) -> Handle:
        if not SECTIONS.depth and self.everyone is not None:
            # Shapes may differ along other axes, and pieces that are gathered along any.
            has_sizes = len(self.mesh.axes) == 1
            shapes = [x.shape for x in tensors if kind in ("all_reduce", "reduce_scatter")]
            key = [x.dtype for x in tensors], has_sizes and (details, shapes)
            with self.agreed([axis], f"the {kind} over {axis!r}", key):
                results = self._start(kind, axis, tensors, details, tag, *more).wait()
            return Handle(lambda: results)
        if self.syncing or all(tensor is not None for tensor in tensors):
            along, stopwatch = self.collectives[axis], self.stopwatch
            if stopwatch is None:
                return Handle(getattr(along, kind)(tensors, details, tag, *more))
            start, finish = stopwatch.now(), getattr(along, kind)(tensors, details, tag, *more)
            return Handle(stopwatch.timed(finish, start, kind, axis, along.size, tensors))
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

    def _exchange_rows(
        self, axis: str, tensors: list[Tensor], sent: list[int] | None, arriving: list[int]
    ) -> Handle:
        along, stopwatch = self.collectives[axis], self.stopwatch
        if stopwatch is None:
            return Handle(along.exchange_rows(tensors, sent, arriving, _TOKENS_TAG))
        start, finish = stopwatch.now(), along.exchange_rows(tensors, sent, arriving, _TOKENS_TAG)
        return Handle(stopwatch.timed(finish, start, "all_to_all", axis, along.size, tensors))

    # In these, a rank that has failed passes None for what it could not compute.

    def count_tokens(self, axis: str, choices: list[Tensor | None], experts: int, to_all: bool) -> Handle:
        ranks, (own,) = self.mesh.size(axis), choices
        own = torch.zeros((0, 1), dtype=torch.int64, device=self.device) if own is None else own
        counts = counts_by_rank(own, experts, ranks, to_all)
        wait = self._exchange_rows(axis, [counts], [1] * ranks, [1] * ranks).wait
        return Handle(lambda: [torch.stack([counts, *wait()])])

    def _rows(self, tensors: list[Any], forms: list[TokenForm], count: int, filler: float) -> list[Tensor]:
        return [
            torch.full(
                (count, *shape), filler if dtype.is_floating_point else 0, dtype=dtype, device=self.device
            )
            if tensor is None or len(tensor) != count
            else tensor
            for tensor, (shape, dtype) in zip(tensors, forms)
        ]

    def send_tokens(
        self, axis: str, tensors: list[Any], forms: list[TokenForm], route: Tensor, to_all: bool
    ) -> Handle:
        sent, arriving = route[:, :, 0].tolist()
        tensors = self._rows(tensors, forms, sent[0] if to_all else sum(sent), 0)
        return self._exchange_rows(axis, tensors, None if to_all else sent, arriving)

    def return_tokens(
        self, axis: str, tensors: list[Any], forms: list[TokenForm], route: Tensor, to_all: bool
    ) -> Handle:
        """What a failed rank's experts could not compute is NaN, so that it passes for no answer."""
        sent, arrived = route[:, :, 0].tolist()
        return self._exchange_rows(axis, self._rows(tensors, forms, sum(arrived), torch.nan), arrived, sent)

    def permute(
        self, axes: tuple[str, str], tensors: list[Any], shapes: list[tuple[int, ...]], tag: int
    ) -> Handle:
        """Trade tensors with the rank whose coordinates along the two axes are this one's, swapped."""
        if tensors[0] is None:
            return Handle(lambda: tensors)
        first, second = map(self.mesh.index, axes)
        other = list(self.coordinate)
        other[first], other[second] = other[second], other[first]
        group, numbers = self._any_to_any
        if tuple(other) == self.coordinate or group is None:
            if group is not None:
                group.exchange({}, {}, tag)()
            copies = [tensor.clone() for tensor in tensors]
            return Handle(lambda: copies)
        position = 0
        for index, size in zip(other, self.mesh.sizes):
            position = position * size + index
        peer = numbers[position]
        receive = group.exchange({peer: tensors}, {peer: [*map(Incoming, shapes, tensors)]}, tag)
        return Handle(lambda: receive()[peer])

    def from_first(self, tensor: Tensor, axes: Sequence[str], what: str) -> Tensor:
        """Overwrite a dense tensor with the first rank's along each of `axes`."""
        with self.agreed(axes, f"the broadcast of {what}", (tensor.shape, tensor.dtype)):
            for axis in axes:
                transport = self.collectives[axis].transport
                try:
                    if transport.size > 1 and tensor.numel():
                        transport.broadcast(tensor)()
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
