"""Small messages among the hosts of some ranks, apart from their collectives. They never wait for a GPU."""

import time
import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist

from ... import torch_internals as internals
from . import rank_store

# Up to this many ranks trade their blocks in one round, and n ranks in log(n) / log(_RADIX) rounds.
_RADIX = 8
# A longer message takes a second exchange.
_BLOCK_BYTES = 1024
_LENGTH_BYTES = 8
# Each block starts with a mark. That of a rank that has gone is passed on in its block's place.
_INTACT, _LOST = b"\0", 1
# To gloo, no time at all means its default.
_SHORTEST_WAIT_SECONDS = 0.001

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
        store = dist.PrefixStore(prefix, internals.default_store())
        store.set(f"came/{dist.get_rank()}", "")
        rank_store.forget_awaited()
        try:
            self._group: Any = dist.ProcessGroupGloo(store, self._index, len(ranks), timeout)  # pyright: ignore
        except RuntimeError as error:
            awaited = [rank for rank in ranks if not store.check([f"came/{rank}"])]
            raise AbsenceError(str(error), rank_store.blamed_for(awaited)) from error
        self._exchanges: dict[int, _Exchange] = {}
        self._absence: tuple[str, list[int]] | None = None

    def _exchanged(self, block: bytes, timeout: timedelta, is_kept: bool) -> bytearray:
        """All ranks' marked blocks."""
        if self._absence is not None:
            raise AbsenceError(*self._absence)
        size = len(marked := _INTACT + block)
        if (exchange := self._exchanges.get(size)) is None:
            with internals.real_tensors(), internals.without_transforms(), torch.inference_mode(False):
                exchange = _Exchange(len(self._ranks), self._index, size)
            if is_kept:
                self._exchanges[size] = exchange
        exchange.buffer[:size] = marked
        failures = self._run_rounds(exchange, size, time.monotonic() + timeout.total_seconds())
        marks = exchange.buffer[::size]
        if failures or _LOST in marks:
            in_blocks_order = self._ranks[self._index :] + self._ranks[: self._index]
            awaited = {*failures, *compress(in_blocks_order, marks)}
            reason = next(iter(failures.values()), "another rank lost its connection")
            self._absence = reason, rank_store.blamed_for(sorted(awaited))
            raise AbsenceError(*self._absence)
        return exchange.buffer

    def _run_rounds(self, exchange: _Exchange, size: int, deadline: float) -> dict[int, str]:
        """The failures of all rounds. After a rank has gone it goes on, so that none waits for this one."""
        failures = {}
        for pairs in exchange.rounds:
            failures |= self._traded(pairs, deadline)
            if not failures:
                continue
            for _, _, peer, _ in pairs:
                if self._ranks[peer] in failures:
                    exchange.buffer[(peer - self._index) % len(self._ranks) * size] = _LOST
            # At a timeout gloo closes all connections, so later rounds would blame every peer.
            if time.monotonic() >= deadline:
                break
        return failures

    def _traded(self, pairs: _Round, deadline: float) -> dict[int, str]:
        """The backend's error for each rank with which the round failed."""
        works, failures = [], {}
        # Receives go first: gloo sends nothing until the receiver says that it is ready.
        calls = [(self._group.recv, into, peer) for _, _, peer, into in pairs]
        calls += [(self._group.send, sent, peer) for peer, sent, _, _ in pairs]
        for call, tensors, peer in calls:
            try:
                works.append((peer, call(tensors, peer, 0)))
            except RuntimeError as error:
                failures.setdefault(self._ranks[peer], str(error))
        for peer, work in works:
            try:
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + _SHORTEST_WAIT_SECONDS))
            except RuntimeError as error:
                failures.setdefault(self._ranks[peer], str(error))
        return failures

    def all_equal(self, block: bytes, timeout: timedelta) -> bool:
        """Whether all ranks pass the same block. They must pass blocks of one size."""
        return self._exchanged(block, timeout, True) == (_INTACT + block) * len(self._ranks)

    def _blocks(self, block: bytes, timeout: timedelta, is_kept: bool) -> list[bytes]:
        buffer, count = self._exchanged(block, timeout, is_kept), len(self._ranks)
        size = len(buffer) // count
        starts = [(index - self._index) % count * size for index in range(count)]
        return [bytes(buffer[start + len(_INTACT) : start + size]) for start in starts]

    def all_gather(self, message: bytes, timeout: timedelta) -> list[bytes]:
        """Every rank's message, in the order of the ranks."""
        room = _BLOCK_BYTES - _LENGTH_BYTES
        heads = self._blocks(len(message).to_bytes(_LENGTH_BYTES) + message[:room].ljust(room), timeout, True)
        lengths = [int.from_bytes(head[:_LENGTH_BYTES]) for head in heads]
        rest = max(lengths) - room
        tails = self._blocks(message[room:].ljust(rest), timeout, False) if rest > 0 else [b""] * len(heads)
        return [(head[_LENGTH_BYTES:] + tail)[:length] for head, tail, length in zip(heads, tails, lengths)]
