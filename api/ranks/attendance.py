"""Makes sure that all ranks are in a call which scripts are used to making on the first rank alone.

They meet in the store, since a collective would pair with whatever the absent ranks do next.
"""

import time
import zlib

import torch.distributed as dist

from ... import torch_internals as internals
from ...errors import CommunicationError, RankError
from ...runtime.comm.rank_group import RankGroup
from ...runtime.comm.rendezvous import Rendezvous

# The others wait longer for the first rank, which often has work of its own.
FIRST_RANK_SECONDS = 60.0
_PAUSE_SECONDS = 0.01


def _patience(rendezvous: Rendezvous) -> float:
    """Half the timeout at most, so that this error comes before that of ranks in a barrier."""
    seconds = rendezvous.timeout().total_seconds() / 2
    return seconds if rendezvous.rank != rendezvous.ranks[0] else min(seconds, FIRST_RANK_SECONDS)


def _all_came(ranks: list[int], call: str, seconds: float) -> bool:
    store, deadline = internals.default_store(), time.monotonic() + seconds
    prefix = f"shardwright/{zlib.crc32(repr(ranks).encode()):x}/{call}"
    turn = int(store.compare_set(prefix, "", "0"))
    verdict = f"{prefix}/{turn}/verdict"
    is_last = store.add(f"{prefix}/{turn}/count", 1) == len(ranks)
    while not is_last and time.monotonic() < deadline and not store.check([verdict]):
        time.sleep(_PAUSE_SECONDS)
    # The first verdict stands, so that no rank goes on while another gives up.
    came = store.compare_set(verdict, "", "all" if is_last else "some") == b"all"
    store.compare_set(prefix, str(turn), str(turn + 1))
    return came


def require_all_ranks(group: RankGroup, call: str, remedy: str) -> None:
    if group.rendezvous is None:
        return
    seconds = _patience(group.rendezvous)
    try:
        came = _all_came(list(group.rendezvous.ranks), call, seconds)
    except RuntimeError as error:
        raise CommunicationError.of(f"waiting for the other ranks in {call}", error) from error
    if not came:
        raise RankError(
            f"rank {dist.get_rank()} called {call} on a sharded module, and not all ranks did in time.\n"
            f"  {remedy} If some are late, put dist.barrier() before it."
        )
