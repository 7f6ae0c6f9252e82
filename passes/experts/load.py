"""How many tokens are expected to travel, and the cheaper way to send them."""

import math
from typing import NamedTuple

from ...sharding.costs import CostModel
from ...sharding.hardware import PROFILES
from ...sharding.sizes import chunk

# Predictions take the fullest rank to get this many times what even routing would give it.
ASSUMED_IMBALANCE = 1.25
# Packing reads and writes each token that is sent, and its return is read once more.
_PACKING_PASSES = 3


class Load(NamedTuple):
    """The tokens that a rank sends, those that the fullest gets, and their pairs there."""

    sent: int
    arriving: int
    rows: int


def _chances(experts: int, slots: int, ranks: int) -> list[float]:
    """For each rank, the chance that a token chooses one of its experts."""
    slots = min(slots, experts)
    others = (experts - chunk(experts, ranks, rank) for rank in range(ranks))
    return [1 - math.comb(count, slots) / math.comb(experts, slots) for count in others]


def expected_load(tokens: int, experts: int, slots: int, ranks: int, to_all: bool) -> Load:
    own, chances = chunk(experts, ranks, 0), _chances(experts, slots, ranks)
    everyones = tokens * ranks
    rows = min(everyones * min(slots, own), math.ceil(ASSUMED_IMBALANCE * everyones * slots * own / experts))
    if to_all:
        return Load(everyones, everyones, rows)
    arriving = min(everyones, math.ceil(ASSUMED_IMBALANCE * everyones * chances[0]))
    return Load(round(tokens * sum(chances)), arriving, rows)


def sends_to_all(experts: int, slots: int, axis: str, costs: CostModel) -> bool:
    """Whether it is faster to send each token to all ranks than to pack those that each needs.

    It is a cost for each token, since ranks with different batches must choose alike.
    """
    ranks, memory = costs.mesh.size(axis), PROFILES["h100"].bandwidth
    gather, exchange = (
        costs.network.link(costs.mesh, axis, k).bandwidth for k in ("all_gather", "all_to_all")
    )
    share = sum(_chances(experts, slots, ranks)) / ranks
    whole = (ranks - 1) * (1 / gather + 1 / exchange) / 2 + ranks / memory
    return whole <= share * ((ranks - 1) / exchange + _PACKING_PASSES * ranks / memory)
