"""What became of a program's mixtures of experts."""

from typing import NamedTuple

from ...dialects.attributes import Origin
from ...dialects.func import FuncOp
from ...dialects.ops import Op
from ...dialects.primitives import GroupedMatmul, SortPairs, TokenCollective
from ...passes.experts.load import ASSUMED_IMBALANCE
from ...passes.history import Snapshot

UNRECOGNISED = "stay: the routing is not recognised"


class Routing(NamedTuple):
    """A mixture, and what its tokens do."""

    origin: Origin
    tokens: str


def _way(sort: Op) -> str:
    """How the choices that it sorts came to it."""
    maker = sort.operands[0].owner
    while isinstance(maker, Op) and maker.primitive.relays:
        maker = maker.operands[0].owner
    if not isinstance(maker, Op) or not isinstance(send := maker.primitive, TokenCollective):
        return "stay"
    return "go to all ranks" if send.to_all else "go to their experts' ranks"


def routings_of(planned: Snapshot, lowered: FuncOp) -> list[Routing]:
    found = {
        op.origin.module: Routing(op.origin, _way(op))
        for op in lowered.ops()
        if isinstance(op.primitive, SortPairs)
    }
    for op in planned.block.ops:
        if isinstance(op, Op) and isinstance(op.primitive, GroupedMatmul):
            found.setdefault(op.origin.module, Routing(op.origin, UNRECOGNISED))
    return list(found.values())


def experts_note(routings: list[Routing], axis: str) -> str:
    """What the figures assume of an expert axis."""
    if any(routing.tokens.startswith("go") for routing in routings):
        return f"the fullest rank is taken to get {ASSUMED_IMBALANCE} times an even share of the tokens"
    is_known = any(routing.tokens != UNRECOGNISED for routing in routings)
    cause = "no experts rest whole on their ranks" if is_known else "no routing was recognised"
    return f"{cause}, so {axis!r} gathers all parameters, as FSDP does"
