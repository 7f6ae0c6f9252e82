"""Small messages among the hosts of some ranks, apart from their collectives. They never wait for a GPU."""

import contextlib
import json
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import torch_internals as internals

# Up to this many ranks trade their blocks in one round, and n ranks in log(n) / log(_RADIX) rounds.
_RADIX = 8
# A longer message takes a second exchange.
_BLOCK_BYTES = 1024
_LENGTH_BYTES = 8
# For ranks that time out together, to say whom they waited for.
_GRACE_SECONDS = 0.5

# Each entry is a rank to send to, what it gets, a rank to receive from, and where that goes.
_Round = list[tuple[int, list[torch.Tensor], int, list[torch.Tensor]]]

# How many channels these ranks have had, since the store may outlive a process group.
_generations: Counter[tuple[int, ...]] = Counter()


class AbsenceError(RuntimeError):
    """The backend's error when `ranks` did not send what they were to send."""

    def __init__(self, reason: str, ranks: Sequence[int]) -> None:
        super().__init__(reason)
        self.ranks = ranks


class _Exchange:
    """Bruck's all-gather of blocks of one size. Block i of `buffer` is from the rank i places further on."""

    def __init__(self, count: int, index: int, size: int) -> None:
        self.buffer = bytearray(count * size)
        blocks = torch.frombuffer(self.buffer, dtype=torch.uint8).view(count, size)
        self.rounds: list[_Round] = []
        known = 1
        while known < count:
            self.rounds.append([])
            for offset in range(known, min(known * _RADIX, count), known):
                sent, arriving = blocks[: min(known, count - offset)], blocks[offset : offset + known]
                self.rounds[-1].append(
                    ((index - offset) % count, [sent], (index + offset) % count, [arriving])
                )
            known *= _RADIX


class HostChannel:
    """A gloo group of its own among `ranks`, which only they take part in making."""

    def __init__(self, ranks: tuple[int, ...], timeout: timedelta) -> None:
        self._ranks, self._index = ranks, ranks.index(dist.get_rank())
        _generations[ranks] += 1
        prefix = f"shardwright/{zlib.crc32(repr(ranks).encode()):x}/channel{_generations[ranks]}"
        self._store = store = dist.PrefixStore(prefix, internals.default_store())
        store.set(f"came/{dist.get_rank()}", "")
        try:
            self._group: Any = dist.ProcessGroupGloo(store, self._index, len(ranks), timeout)  # pyright: ignore
        except RuntimeError as error:
            raise AbsenceError(str(error), [r for r in ranks if not store.check([f"came/{r}"])]) from error
        self._exchanges: dict[int, _Exchange] = {}
        self._absence: tuple[str, list[int]] | None = None

    def _exchanged(self, block: bytes, timeout: timedelta, is_kept: bool) -> bytearray:
        if (exchange := self._exchanges.get(len(block))) is None:
            with internals.real_tensors(), internals.without_transforms(), torch.inference_mode(False):
                exchange = _Exchange(len(self._ranks), self._index, len(block))
            if is_kept:
                self._exchanges[len(block)] = exchange
        exchange.buffer[: len(block)] = block
        for pairs in exchange.rounds:
            if self._absence is None and (failures := self._traded(pairs, timeout)):
                self._absence = next(iter(failures.values())), self._give_up(sorted(failures))
            if self._absence is not None:
                raise AbsenceError(*self._absence)
        return exchange.buffer

    def _traded(self, pairs: _Round, timeout: timedelta) -> dict[int, str]:
        """The backend's error for each rank with which the round failed."""
        works, failures, start = [], {}, time.monotonic()
        # Receives go first: gloo sends nothing until the receiver says that it is ready.
        calls = [(self._group.recv, into, peer) for _, _, peer, into in pairs]
        calls += [(self._group.send, sent, peer) for peer, sent, _, _ in pairs]
        for call, tensors, peer in calls:
            try:
                works.append((peer, call(tensors, peer, 0)))
            except RuntimeError as error:
                return {self._ranks[peer]: str(error)}
        for peer, work in works:
            try:
                work.wait(timeout)
            except RuntimeError as error:
                failures.setdefault(self._ranks[peer], str(error))
                # A rank that has gone is the cause, whoever else is still on its way.
                if time.monotonic() - start < timeout.total_seconds():
                    break
        return failures

    def _give_up(self, awaited: list[int]) -> list[int]:
        """The ranks to blame. One of `awaited` that came, and gave up too, passes the blame on."""
        seen, blamed, pending = {dist.get_rank()}, [], list(awaited)
        # The store may have gone with the rank that held it.
        with contextlib.suppress(RuntimeError):
            self._store.set(f"awaited/{dist.get_rank()}", json.dumps(awaited))
        # This closes its connections, which wakes the ranks that wait for this one.
        self._group = None
        time.sleep(_GRACE_SECONDS)
        with contextlib.suppress(RuntimeError):
            while pending:
                if (rank := pending.pop()) in seen:
                    continue
                seen.add(rank)
                if self._store.check([key := f"awaited/{rank}"]):
                    pending += json.loads(self._store.get(key))
                else:
                    blamed.append(rank)
        return sorted(blamed) or awaited

    def all_equal(self, block: bytes, timeout: timedelta) -> bool:
        """Whether all ranks pass the same block. They must pass blocks of one size."""
        return self._exchanged(block, timeout, True) == block * len(self._ranks)

    def _blocks(self, block: bytes, timeout: timedelta, is_kept: bool) -> list[bytes]:
        buffer, size, count = self._exchanged(block, timeout, is_kept), len(block), len(self._ranks)
        starts = [(index - self._index) % count * size for index in range(count)]
        return [bytes(buffer[start : start + size]) for start in starts]

    def all_gather(self, message: bytes, timeout: timedelta) -> list[bytes]:
        """Every rank's message, in the order of the ranks."""
        room = _BLOCK_BYTES - _LENGTH_BYTES
        heads = self._blocks(len(message).to_bytes(_LENGTH_BYTES) + message[:room].ljust(room), timeout, True)
        lengths = [int.from_bytes(head[:_LENGTH_BYTES]) for head in heads]
        rest = max(lengths) - room
        tails = self._blocks(message[room:].ljust(rest), timeout, False) if rest > 0 else [b""] * len(heads)
        return [(head[_LENGTH_BYTES:] + tail)[:length] for head, tail, length in zip(heads, tails, lengths)]
