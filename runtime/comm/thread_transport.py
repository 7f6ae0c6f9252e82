"""Runs all the ranks of a mesh as threads of one process, for checking."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from ...sharding.mesh import Mesh
from .collectives import Collectives
from .communicator import Communicator
from .transport import PeerTensor, Pending, Transport

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05
# The tags of collectives are never negative.
_BROADCAST_TAG = -1


class _PeerFailed(Exception):
    """Another rank failed, so its message will never come."""


class _Queues:
    """A queue for each message, which all threads share."""

    def __init__(self) -> None:
        self.failed = threading.Event()
        self._by_key: dict[object, queue.SimpleQueue[torch.Tensor]] = defaultdict(queue.SimpleQueue)
        self._lock = threading.Lock()

    def at(self, key: object) -> queue.SimpleQueue[torch.Tensor]:
        with self._lock:
            return self._by_key[key]


class _ThreadTransport(Transport):
    """A transport among the threads that `members` names, of which this is `me`."""

    def __init__(self, queues: _Queues, members: Sequence[object], me: object) -> None:
        super().__init__(len(members), members.index(me))
        self._queues, self._members = queues, tuple(members)
        self._counts: dict[object, int] = defaultdict(int)

    def _next_queue(self, sender: int, receiver: int, tag: int) -> queue.SimpleQueue[torch.Tensor]:
        self._counts[sender, receiver, tag] += 1
        return self._queues.at((self._members, sender, receiver, tag, self._counts[sender, receiver, tag]))

    def transfer(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], tag: int) -> Pending:
        for peer, tensor in sends:
            self._next_queue(self.index, peer, tag).put(tensor.clone())
        expected = [(self._next_queue(peer, self.index, tag), tensor) for peer, tensor in receives]

        def wait() -> None:
            for source, tensor in expected:
                while True:
                    try:
                        tensor.copy_(source.get(timeout=_POLL_SECONDS).view(tensor.shape))
                        break
                    except queue.Empty:
                        if self._queues.failed.is_set():
                            raise _PeerFailed from None

        return wait

    def broadcast(self, tensor: torch.Tensor) -> Pending:
        if self.index:
            return self.transfer([], [(0, tensor)], _BROADCAST_TAG)
        return self.transfer([(peer, tensor) for peer in range(1, self.size)], [], _BROADCAST_TAG)


def run_on_threads(
    mesh: Mesh, device: torch.device, work: Callable[[Communicator], _Result]
) -> list[_Result]:
    """What `work` returns on each rank, in the order of the mesh's coordinates."""
    queues, everyone = _Queues(), list(mesh.coordinates())

    def run(me: tuple[int, ...]) -> _Result:
        along = {}
        for dim, (axis, size) in enumerate(zip(mesh.axes, mesh.sizes)):
            members = [(*me[:dim], index, *me[dim + 1 :]) for index in range(size)]
            along[axis] = Collectives(_ThreadTransport(queues, members, me))
        world = Collectives(
            _ThreadTransport(queues, [("world", *other) for other in everyone], ("world", *me))
        )
        try:
            with torch.no_grad():
                return work(Communicator(mesh, me, device, along, world, range(mesh.ranks)))
        except BaseException:
            queues.failed.set()
            raise

    with ThreadPoolExecutor(mesh.ranks) as pool:
        futures = [pool.submit(run, coordinate) for coordinate in everyone]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, _PeerFailed):
            raise error
    return [future.result() for future in futures]
