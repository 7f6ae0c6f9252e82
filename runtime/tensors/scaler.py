"""Makes `torch.amp.GradScaler` skip a step on all ranks or on none.

DTensor's own rule shares an overflow only along the axes that split the first gradient in the list. If
that one is replicated, as a norm's is under tensor parallelism, the ranks would disagree.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .dtensors import own_part
from .forms import contents_of

UNSCALE: Any = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def unscale(op: Any, args: Any, kwargs: Any) -> None:
    gradients, found, inverse_scale = args
    op([*map(own_part, gradients)], own_part(found), own_part(inverse_scale))
    ours = [contents.home for contents in map(contents_of, gradients) if contents is not None]
    for rt, axis in dict.fromkeys((form.rt, axis) for form in ours for axis in form.split_axes):
        (anywhere,) = rt.all_reduce(axis, [own_part(found).to(rt.device)], ["max"], 0).wait()
        own_part(found).copy_(anywhere)
    axes = {
        (gradient.device_mesh, dim): None
        for gradient in gradients
        if isinstance(gradient, DTensor) and contents_of(gradient) is None
        for dim, placement in enumerate(gradient.placements)
        if not placement.is_replicate()
    }
    for mesh, dim in axes:
        dist.all_reduce(own_part(found), dist.ReduceOp.MAX, mesh.get_group(dim))
