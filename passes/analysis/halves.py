"""How an op of a partitioned function runs on two halves of a dimension, by its sharding rule."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ...dialects.primitive import Piece, Primitive, resized
from ...dialects.primitives import Collective, LayoutStep
from ...dialects.primitives.collectives import ACTIVATION
from ...sharding.mesh import RANK_PREFIX, Mesh
from ...sharding.placement import SUM, WHOLE, Placement, rescaled, split
from ...sharding.sizes import Size, divide, symbols_of
from ...sharding.tensor_type import TensorType

HALVES = range(2)


class Halving(NamedTuple):
    """A way to run an op twice: how each port is cut, or is a sum of two terms, and the op for each half."""

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    primitives: tuple[Primitive, ...]


def half_size(tensor: TensorType, cut: Placement, half: int) -> Size:
    return cut.local_size(tensor.shape[cut.dim], len(HALVES), half)


def half_start(tensor: TensorType, cut: Placement, half: int) -> Size:
    return half_size(tensor, cut, 0) if half else 0


def _half_type(tensor: TensorType, cut: Placement, half: int) -> TensorType:
    if not cut.is_split:
        return tensor
    return tensor._replace(shape=resized(tensor.shape, cut.dim, half_size(tensor, cut, half)))


def global_half(whole: TensorType | None, cut: Placement, half: int, mesh: Mesh) -> TensorType | None:
    """The global type whose pieces are halves of those of `whole`, if the halves form one."""
    if whole is None or not cut.is_split or not (axes := whole.axes_of(cut.dim)):
        return whole and _half_type(whole, cut, half)
    local, (part, *others) = whole.local(mesh), whole.placement(axes[0]).parts_of(whole.shape[cut.dim])
    length, size, ways = half_size(local, cut, half), local.shape[cut.dim], mesh.size(axes[0])
    if others or axes[1:]:
        return None
    if (outer := divide(part.outer * length, size)) is not None:
        part = part._replace(outer=outer)
    elif part.outer == 1 and part.size == size * ways and (rows := divide(length, part.inner)) is not None:
        # Each rank's half, one after another.
        part = part._replace(count=rows * ways)
    else:
        return None
    whole = whole._replace(shape=resized(whole.shape, cut.dim, part.size))
    return whole.placed(axes[0], split(cut.dim, [part], ways))


def _step_halving(step: LayoutStep, port: int, cut: Placement, mesh: Mesh) -> Halving | None:
    if (
        step.source[1:]
        or step.axes[1:]
        or step.moves_tokens
        or (isinstance(step, Collective) and step.purpose != ACTIVATION)
    ):
        return None
    sides = [*step.source, *step.to]
    for side in (side for side in sides if step.axes[0] in side.axes_of(cut.dim)):
        # Along its own axis, halves of the pieces are pieces of the halves only if the cut lies outside.
        outer = side.placement(step.axes[0]).parts_of(side.shape[cut.dim])[0].outer
        share = rescaled(cut, (step.source + step.to)[port].local(mesh).shape[cut.dim], outer, len(HALVES))
        if share is None or outer == 1:
            return None
    sizes = [side.local(mesh).shape[cut.dim] for side in sides]
    before, after = (rescaled(cut, sizes[port], size, len(HALVES)) for size in sizes)
    if before is None or after is None:
        return None
    steps = []
    for half in HALVES:
        source, to = global_half(sides[0], before, half, mesh), global_half(sides[1], after, half, mesh)
        if source is None or to is None:
            return None
        steps.append(replace(step, source=(source,), to=(to,)))
    return Halving((before,), (after,), tuple(steps))


def _rule_halvings(
    primitive: Primitive, ports: Sequence[TensorType], count: int, port: int, cut: Placement
) -> Iterator[Halving]:
    # Adding two terms is cheap beside a product or a reduction, but not beside a lookup's gradient.
    may_sum = primitive.is_reduction or primitive.flops(ports[:count], ports[count:]) != 0
    for cuts in primitive.rule(ports[:count], ports[count:]).spread(port, cut, len(HALVES)):
        results = [c.is_split or (may_sum and c == SUM) for c in cuts[count:]]
        if all(results) and all(c.is_contiguous and (c.is_split or c in (WHOLE, SUM)) for c in cuts):
            pieces = []
            for half in HALVES:
                types = [_half_type(tensor, c, half) for tensor, c in zip(ports, cuts)]
                starts = {(i, c.dim): half_start(ports[i], c, half) for i, c in enumerate(cuts) if c.is_split}
                pieces.append(Piece(types[:count], types[count:], starts))
            yield Halving(cuts[:count], cuts[count:], tuple(map(primitive.localized, pieces)))


@lru_cache(maxsize=1 << 12)
def halving_of(
    primitive: Primitive,
    operands: tuple[TensorType, ...],
    results: tuple[TensorType, ...],
    port: int,
    cut: Placement,
    mesh: Mesh,
) -> Halving | None:
    """How the op runs on halves when `port`, of its operands and then its results, is cut like this."""
    size = (*operands, *results)[port].shape[cut.dim]
    if any(name.startswith(RANK_PREFIX) for name in symbols_of(size)):
        return None
    if isinstance(primitive, LayoutStep):
        return _step_halving(primitive, port, cut, mesh)
    if primitive.has_effect or primitive.bound_symbols:
        return None
    return next(_rule_halvings(primitive, (*operands, *results), len(operands), port, cut), None)
