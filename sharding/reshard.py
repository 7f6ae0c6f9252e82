"""The cheapest chain of collectives from one layout to another."""

import heapq
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..errors import IRError
from .costs import CostModel
from .mesh import MICROBATCH, Mesh
from .placement import SUM, VARYING, WHOLE, Placement, split
from .tensor_type import TensorType

# Breaks ties toward fewer local copies.
_SHARD_SECONDS = 1e-9
# Joining micro-batches stalls a pipeline, so a chain does that only where it must.
_MICROBATCH_SECONDS = 100.0
# The layouts grow exponentially with the axes. Past this many, a chain without detours will do.
_MAX_LAYOUTS = 500


class Step(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    result: TensorType


def step_kind(before: Placement, after: Placement) -> str | None:
    """The one step that changes the placement along an axis, if there is one."""
    if before == WHOLE:
        return "shard" if after.is_split or after in (VARYING, SUM) else None
    if before.is_split:
        return "all_gather" if after == WHOLE else "all_to_all" if after.is_split else None
    if before.is_partial:
        return "all_reduce" if after == WHOLE else "reduce_scatter" if after.is_split else None
    return None


def swapped(tensor: TensorType, first: str, second: str) -> TensorType:
    """The type after ranks trade their coordinates along two axes of one size."""
    names = {first: second, second: first}
    result = tensor.whole
    for axis, placement in tensor.layout:
        result = result.placed(names.get(axis, axis), placement)
    return result


def can_swap(tensor: TensorType, first: str, second: str, mesh: Mesh) -> bool:
    # Parts of a nested split are stated in terms of the outer axis's coordinate.
    nested_parts = any(p.parts and tensor.axes_of(p.dim)[0] != axis for axis, p in tensor.layout)
    both_split = tensor.placement(first).is_split and tensor.placement(second).is_split
    return both_split and not nested_parts and first != second and mesh.size(first) == mesh.size(second)


def check_reachable(source: TensorType, target: TensorType) -> None:
    if source.whole != target.whole:
        raise IRError(f"cannot reshard {source} to {target}: only the layout may differ.")
    for axis, _ in (*source.layout, *target.layout):
        before, after = source.placement(axis), target.placement(axis)
        if before != after and (before == VARYING or (after.is_partial and after != SUM)):
            why = "its ranks hold unrelated values" if before == VARYING else "a reduction cannot be undone"
            raise IRError(f"cannot reshard {source} to {target} along {axis!r}: {why}.")


def _placements_toward(
    tensor: TensorType, axis: str, target: TensorType, detours: bool
) -> Iterator[Placement]:
    """Where `axis` may go next: to its target, or out of the way."""
    yield WHOLE
    goal, rest = target.placement(axis), tensor.without([axis])
    if goal.is_split:
        # Parts describe what the outer splits leave, so those must be in place already.
        nest = [entry for entry in target.layout if entry[1].dim == goal.dim]
        if [entry for entry in rest.layout if entry[1].dim == goal.dim] == nest[: nest.index((axis, goal))]:
            yield goal
    elif goal == VARYING or not any(p.is_partial and p.kind not in ("sum", "avg") for _, p in rest.layout):
        yield goal
    yield from (split(dim) for dim, size in enumerate(tensor.shape) if size != 1 and detours)


def _moves(
    tensor: TensorType, target: TensorType, axes: list[str], mesh: Mesh, detours: bool
) -> Iterator[Step]:
    for axis in axes:
        before = tensor.placement(axis)
        if not tensor.is_innermost(axis):
            continue
        for after in dict.fromkeys(_placements_toward(tensor, axis, target, detours)):
            is_direct = axis != MICROBATCH or WHOLE in (before, after)
            if after != before and is_direct and (kind := step_kind(before, after)):
                yield Step(kind, (axis,), tensor.placed(axis, after))
    for first, second in itertools.combinations((axis for axis in axes if axis != MICROBATCH), 2):
        if detours and can_swap(tensor, first, second, mesh):
            yield Step("permute", (first, second), swapped(tensor, first, second))


def find_chain(source: TensorType, target: TensorType, costs: CostModel) -> tuple[Step, ...]:
    return _search(source, target, costs)[1]


def chain_seconds(source: TensorType, target: TensorType, costs: CostModel) -> float:
    """What the cheapest chain takes, or infinity if there is none."""
    try:
        return _search(source, target, costs)[0]
    except IRError:
        return math.inf


def _plain_chain(source: TensorType, target: TensorType) -> Iterator[Step]:
    """Makes the tensor whole, and then splits it."""
    undone = [(axis, WHOLE) for axis, p in source.layout[::-1] if p.is_split or p != target.placement(axis)]
    for axis, placement in (*undone, *target.layout):
        if source.placement(axis) != placement and (kind := step_kind(source.placement(axis), placement)):
            source = source.placed(axis, placement)
            yield Step(kind, (axis,), source)


def _seconds(tensor: TensorType, step: Step, costs: CostModel) -> float:
    if step.axes == (MICROBATCH,):
        return _MICROBATCH_SECONDS
    before, after = costs.local_bytes(tensor), costs.local_bytes(step.result)
    times = 1 if tensor.placement(MICROBATCH) == WHOLE else costs.mesh.size(MICROBATCH)
    return times * max(costs.seconds(step.kind, axis, before, after) for axis in step.axes) + _SHARD_SECONDS


def _cheapest(
    source: TensorType, target: TensorType, costs: CostModel, detours: bool
) -> tuple[float, tuple[Step, ...]] | None:
    """Dijkstra's search over layouts. Axes along which both types are whole stay out of it."""
    mesh = costs.mesh
    used = {axis for axis, _ in (*source.layout, *target.layout)}
    axes = [axis for axis in mesh.axes if axis in used]
    order = itertools.count()
    queue: list[tuple[float, int, TensorType, tuple[Step, ...]]] = [(0.0, 0, source, ())]
    seen = set()
    while queue and len(seen) < _MAX_LAYOUTS:
        seconds, _, tensor, chain = heapq.heappop(queue)
        if tensor == target:
            return seconds, chain
        if tensor in seen:
            continue
        seen.add(tensor)
        for step in _moves(tensor, target, axes, mesh, detours):
            if step.result not in seen:
                total = seconds + _seconds(tensor, step, costs)
                heapq.heappush(queue, (total, next(order), step.result, (*chain, step)))
    return None


@lru_cache(maxsize=8192)
def _search(source: TensorType, target: TensorType, costs: CostModel) -> tuple[float, tuple[Step, ...]]:
    check_reachable(source, target)
    if found := _cheapest(source, target, costs, True) or _cheapest(source, target, costs, False):
        return found
    chain = tuple(_plain_chain(source, target))
    befores = (source, *(step.result for step in chain))
    return sum(_seconds(before, step, costs) for before, step in zip(befores, chain)), chain
