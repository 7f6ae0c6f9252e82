"""Transports through a process group of `torch.distributed`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import CommunicationError
from .transport import PeerTensor, Pending, Transport


def as_bytes(dense: Tensor) -> Tensor:
    """A flat view of the tensor's bytes, since not every backend moves every element type."""
    return dense.view(-1).view(torch.uint8)


def waiting(works: Sequence[Any], keep_alive: object = None, timeout: timedelta | None = None) -> Pending:
    """A function that waits for all of `works`, and holds on to `keep_alive` until then.

    On CUDA, waiting only orders the current stream after the collective, so buffers may then be freed.
    """
    limit, unfinished, held = () if timeout is None else (timeout,), list(works), [keep_alive]

    def wait() -> None:
        try:
            # Waiting twice for one of gloo's messages would wait for the next.
            while unfinished:
                unfinished.pop().wait(*limit)
        except RuntimeError as error:
            raise CommunicationError.of("a collective", error) from error
        held.clear()

    return wait


class TorchTransport(Transport):
    """A transport among the ranks of the process group `group`.

    With a `timeout`, waiting blocks the host for at most that long.
    """

    def __init__(self, group: Any, timeout: timedelta | None = None) -> None:
        super().__init__(dist.get_world_size(group), dist.get_rank(group))
        self.group, self.timeout = group, timeout

    def broadcast(self, tensor: Tensor) -> Pending:
        work = dist.broadcast(as_bytes(tensor), group=self.group, group_src=0, async_op=True)
        return waiting([work], timeout=self.timeout)


class GlooTransport(TorchTransport):
    """A transport that starts each message by a call of its own, with a tag."""

    def transfer(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], tag: int) -> Pending:
        try:
            # Receives go first: gloo sends nothing until the receiver says that it is ready.
            works = [dist.irecv(t, group=self.group, tag=tag, group_src=peer) for peer, t in receives]
            works += [dist.isend(t, group=self.group, tag=tag, group_dst=peer) for peer, t in sends]
        except RuntimeError as error:
            raise CommunicationError.of("a message", error) from error
        return waiting(works, sends, self.timeout)


class BatchedTransport(TorchTransport):
    """A transport that starts all messages of a transfer in one batch and without tags, as NCCL needs."""

    def __init__(self, group: Any, device: torch.device, is_connected: bool = False) -> None:
        super().__init__(group)
        self.device, self._is_connected = device, is_connected

    def transfer(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], tag: int) -> Pending:
        if not self._is_connected:
            # NCCL needs all ranks in a group's first call, and here some may have nothing to send.
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)
            self._is_connected = True
        ops = [
            dist.P2POp(call, as_bytes(tensor), group=self.group, group_peer=peer)
            for call, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ]
        return waiting(dist.batch_isend_irecv(ops) if ops else [], ops)
