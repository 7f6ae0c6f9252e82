"""The interface through which bytes move between ranks. The algorithms on top are in `collectives`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

# The index of a peer, and the dense tensor that goes to it or that its data arrives in.
PeerTensor: TypeAlias = tuple[int, Tensor]
# A transfer that has started. Calling it waits until it is done.
Pending: TypeAlias = Callable[[], None]


class Transport(ABC):
    """Moves dense tensors among `size` ranks, of which this is number `index`."""

    def __init__(self, size: int, index: int) -> None:
        self.size, self.index = size, index

    @abstractmethod
    def transfer(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor], tag: int) -> Pending:
        """Start sending and receiving. Messages between two ranks with one tag keep their order."""

    @abstractmethod
    def broadcast(self, tensor: Tensor) -> Pending:
        """Start overwriting `tensor` with the first rank's. All ranks must call it."""
