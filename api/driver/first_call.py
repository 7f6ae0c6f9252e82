"""What the ranks compare in a module's first call, or with `debug` in each."""

from typing import Any

import torch
from torch import nn

from ... import torch_internals as internals
from ...frontend.python.guards import Match
from ...runtime.comm.rank_group import RankGroup
from ..ranks.facts import argument_facts, checksum_facts, mode_facts, require_same, value_facts
from .owner import Owner
from .program import Program

_UNSPLIT = ("input", "buffer", "constant")
_SAME_MODE = "Call train, eval, no_grad, autocast and requires_grad_ alike on all ranks."
_SAME_PATH = "Use the same parameters on all ranks, with the same values."
_SAME_BATCH = (
    'These ranks must run the same code on the same batch. Only along a data axis with batch="local" may '
    "they differ."
)


def comparing_ranks(owner: Owner, path: str, is_from_outside: bool) -> RankGroup:
    """The ranks that make this call now, if it will need them all, and else those that share the batch."""
    group = owner.rank_group._replace(needs_all=False)
    will_train = not path and torch.is_grad_enabled()
    if (
        is_from_outside
        and not internals.is_in_backward()
        and (owner.rests_split or will_train or owner.settings.debug)
    ):
        return group
    return group._replace(rendezvous=group.peers)


def require_same_modes(group: RankGroup, about: str, module: nn.Module | None, path: str) -> None:
    require_same(group, mode_facts(module, path), _SAME_MODE, about=f"compare the modes of {about}")


def require_same_call(
    owner: Owner,
    group: RankGroup,
    about: str,
    found: tuple[Program, Match] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Raise on all ranks unless their programs fit together. `found` is None for a call that runs eagerly."""
    rt, origins, plain = owner.communicator(), {}, {}
    inputs = {"the call": "compiled" if found else "run eagerly"} if rt.peers else {}
    if found is None:
        inputs |= checksum_facts(args, kwargs) if rt.peers else {}
    else:
        program, (tensors, sizes, _) = found
        plain, origins = value_facts(program.capture, tensors, ("param",)), program.origins
        if rt.peers:
            inputs |= (
                value_facts(program.capture, tensors, _UNSPLIT) | program.graph | {"the sizes": str(sizes)}
            )
    require_same(group, plain, _SAME_PATH, about=f"compare the parameters of {about}")
    # Ranks with the same place along the data axes share a batch.
    place = dict(zip(rt.mesh.axes, rt.coordinate))
    batch, causes = tuple(place[axis] for axis in rt.local_axes), argument_facts(args, kwargs)
    about = f"compare the inputs of {about}"
    require_same(group, inputs, _SAME_BATCH, about=about, among=batch, causes=causes, origins=origins)
