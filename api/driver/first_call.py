"""What the ranks compare in a module's first call, or with `debug` in each."""

from typing import Any

from torch import nn

from ...frontend.python.guards import Match
from ...runtime.comm.rank_group import RankGroup
from ..ranks.facts import argument_facts, checksum_facts, mode_facts, require_same, value_facts
from .owner import Owner
from .program import Program

_UNSPLIT = ("input", "buffer", "constant")
_SAME_MODE = "Call train, eval, no_grad, autocast and requires_grad_ alike on all ranks."
_SAME_PATH = "Use the same parameters on all ranks, with the same values."
_SAME_CODE = "Take the same path through forward on all ranks."
_SAME_BATCH = (
    'These ranks must run the same code on the same batch. Only along a data axis with batch="local" may '
    "they differ."
)


def require_same_modes(rank_group: RankGroup, module: nn.Module | None, path: str) -> None:
    require_same(rank_group, mode_facts(module, path), _SAME_MODE)


def require_same_call(
    owner: Owner,
    name: str,
    found: tuple[Program, Match] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Raise on all ranks unless their programs fit together. `found` is None for a call that runs eagerly."""
    rank_group, rt, local_axes = owner.rank_group, owner.communicator(), owner.settings.info.local_axes
    require_same(rank_group, {name: "compiled" if found else "run eagerly"}, _SAME_CODE)
    shares, origins = len(rt.ranks_beside(local_axes)) > 1, {}
    if found is None:
        inputs = checksum_facts(args, kwargs) if shares else {}
    else:
        program, (tensors, sizes, _) = found
        plain = value_facts(program.capture, tensors, ("param",))
        require_same(rank_group, plain | program.traffic, _SAME_PATH)
        inputs = value_facts(program.capture, tensors, _UNSPLIT) | program.graph if shares else {}
        inputs["the sizes"], origins = str(sizes if shares else ()), program.origins
    # Ranks with the same place along the data axes share a batch.
    place = dict(zip(rt.mesh.axes, rt.coordinate))
    batch, causes = tuple(place[axis] for axis in local_axes), argument_facts(args, kwargs)
    require_same(rank_group, inputs, _SAME_BATCH, among=batch, causes=causes, origins=origins)
