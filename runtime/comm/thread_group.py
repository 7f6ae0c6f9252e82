"""All the ranks of a mesh as threads of one process, for checking."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from ...sharding.mesh import Mesh
from .communicator import Communicator
from .groups import Group, Message

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05


class _Abandoned(Exception):
    """Another rank failed, so its message will never come."""


class _Mailboxes:
    def __init__(self) -> None:
        self.failed = threading.Event()
        self._boxes: dict[object, queue.SimpleQueue[torch.Tensor]] = defaultdict(queue.SimpleQueue)
        self._lock = threading.Lock()

    def box(self, key: object) -> queue.SimpleQueue[torch.Tensor]:
        with self._lock:
            return self._boxes[key]


class _ThreadGroup(Group):
    def __init__(self, mailboxes: _Mailboxes, members: Sequence[object], me: object) -> None:
        super().__init__(len(members), members.index(me))
        self._mailboxes, self._members = mailboxes, tuple(members)
        self._counts: dict[object, int] = defaultdict(int)

    def _next_box(self, sender: int, receiver: int, tag: int) -> queue.SimpleQueue[torch.Tensor]:
        self._counts[sender, receiver, tag] += 1
        return self._mailboxes.box(
            (self._members, sender, receiver, tag, self._counts[sender, receiver, tag])
        )

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message], tag: int) -> Callable[[], None]:
        for peer, tensor in sends:
            self._next_box(self.index, peer, tag).put(tensor.clone())
        expected = [(self._next_box(peer, self.index, tag), tensor) for peer, tensor in receives]

        def wait() -> None:
            for box, tensor in expected:
                while True:
                    try:
                        tensor.copy_(box.get(timeout=_POLL_SECONDS).view(tensor.shape))
                        break
                    except queue.Empty:
                        if self._mailboxes.failed.is_set():
                            raise _Abandoned from None

        return wait


def run_on_threads(
    mesh: Mesh, device: torch.device, work: Callable[[Communicator], _Result]
) -> list[_Result]:
    """What `work` returns on each rank, in the order of the mesh's coordinates."""
    mailboxes, everyone = _Mailboxes(), list(mesh.coordinates())

    def run(me: tuple[int, ...]) -> _Result:
        groups: dict[str, Group] = {
            axis: _ThreadGroup(mailboxes, [(*me[:dim], index, *me[dim + 1 :]) for index in range(size)], me)
            for dim, (axis, size) in enumerate(zip(mesh.axes, mesh.sizes))
        }
        world = _ThreadGroup(mailboxes, [("world", *other) for other in everyone], ("world", *me))
        try:
            with torch.no_grad():
                return work(Communicator(mesh, me, device, groups, world, range(mesh.ranks)))
        except BaseException:
            mailboxes.failed.set()
            raise

    with ThreadPoolExecutor(mesh.ranks) as pool:
        futures = [pool.submit(run, coordinate) for coordinate in everyone]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, _Abandoned):
            raise error
    return [future.result() for future in futures]
