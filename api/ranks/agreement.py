"""Works out what the ranks compare before a generated forward or backward."""

import torch

from ...codegen.program import HostProgram, Sent
from ...runtime.comm.communicator import Communicator
from ...runtime.step.draining import TOKEN_CALLS
from ...runtime.step.meetings import Traffic
from ...sharding.dtypes import DTYPES
from .facts import Facts, digest

PHASES = ("forward", "backward")
_STAGES = "a pipeline's stages gather and reduce at times of their own, which no other path can follow"


def _obstacle(sent: Sent) -> str:
    """Why ranks that do not run this collective's program cannot take part in it, if they cannot."""
    if "f8" in sent.types:
        return "float8 weights are scaled by all ranks together, in one program"
    if sent.kind in TOKEN_CALLS:
        return ""
    is_plain = sent.parameters and sent.kind in ("all_gather", "reduce_scatter", "all_reduce")
    return (
        "" if is_plain else f"an {sent.kind} over {sent.axes[0]!r} carries more than parameters or gradients"
    )


def traffic_of(
    host: HostProgram, phase: str, rt: Communicator, graph: Facts, others_may_send: bool
) -> Traffic:
    """The signature has the collectives along the data axes in their order, since NCCL has no tags.

    It does not depend on a batch's size. `others_may_send` says that another path could have some.
    """
    everything = host.collectives[PHASES.index(phase)]
    data = [sent for sent in everything if not set(sent.axes).isdisjoint(rt.local_axes)]
    moves_tokens = any(sent.kind in TOKEN_CALLS for sent in data)
    obstacles = [*map(_obstacle, data), _STAGES if host.pipeline_axis and not moves_tokens else ""]
    return Traffic(
        signature=digest(data),
        graph=digest((graph, everything)),
        fetches=[sent.parameters if sent.kind == "all_gather" else () for sent in data],
        dtypes={
            name: getattr(torch, DTYPES[dtype].torch_name)
            for sent in reversed(data)
            if sent.kind != "all_gather"
            for name, dtype in zip(sent.parameters, sent.dtypes)
        },
        obstacle=min(filter(None, obstacles), key=lambda text: "float8" not in text, default=""),
        meets_everyone=rt.has_other_batches and (bool(data) or others_may_send),
        meets_peers=len(data) < len(everything),
        is_backward=phase == "backward",
        moves_tokens=moves_tokens,
    )
