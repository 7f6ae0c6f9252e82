"""What a program sends: its collectives, and the ops that add to them or to its memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.attributes import Origin, origin_of
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, collective_of, primitive_of, type_of, types_of
from ...dialects.primitives import Backward, Opaque, Reshard, Softmax
from ...dialects.primitives.attention import AttentionBase
from ...dialects.primitives.boundary import Boundary
from ...passes.analysis.timing import Timeline
from ...passes.analysis.traffic import bytes_sent, held_bytes, message_bytes
from ...passes.history import Snapshot
from ...passes.propagate.relayout import underlying
from ...passes.simplify.attention import has_dense_mask
from ...passes.simplify.masks import is_square
from ...sharding.costs import CostModel, sent_bytes
from ...sharding.reshard import find_chain
from ...sharding.schedules import BACKWARD, FORWARD, WEIGHTS
from ...sharding.tensor_type import TensorType


@dataclass(frozen=True)
class CollectiveCall:
    """A collective or a send. `bytes` is what one rank sends, and `tensor_bytes` its larger side."""

    kind: str
    axes: tuple[str, ...]
    bytes: int
    tensor_bytes: int
    phase: str
    origin: Origin


class Fallback(NamedTuple):
    """An op that cannot work on shards, and the bytes that a rank sends to give it its operands."""

    op: str
    origin: Origin
    bytes: int


def _sent(kind: str, axis: str, before: TensorType, after: TensorType, costs: CostModel) -> int:
    return round(sent_bytes(kind, costs.local_bytes(before), costs.local_bytes(after), costs.mesh.size(axis)))


def collectives_of(func: FuncOp, timeline: Timeline) -> list[CollectiveCall]:
    """A call for each span of the timeline that has an axis."""
    costs, backward, calls = func.info.costs, set(func.phases()[2]), dict[Operation, CollectiveCall]()
    if func.info.has_tasks:
        tasks = func.tasks().of.items()
        backward.update(op for op, task in tasks if task.work in (BACKWARD, WEIGHTS))
    spans = [span for span in timeline.spans if span.axis]
    for op, axis in dict.fromkeys(span[:2] for span in spans):
        phase, origin = BACKWARD if op in backward else FORWARD, origin_of(op.location)
        if collective := collective_of(op):
            sizes = bytes_sent(collective, costs), held_bytes(collective, collective.source, costs)
            calls[op] = CollectiveCall(collective.kind, collective.axes, *sizes, phase, origin)
        else:
            calls[op] = CollectiveCall(
                "send", (axis,), count := message_bytes(op, costs), count, phase, origin
            )
    return [calls[span.op] for span in spans]


def _with_reshards(ops: Iterable[Op], costs: CostModel) -> list[Fallback]:
    """A reshard that several of the ops share counts for the first."""
    found, counted = [], set()
    for op in ops:
        sent = 0
        for value in set(op.operands) - counted:
            if isinstance(primitive_of(value), Reshard) and isinstance(value.owner, Op):
                (before,) = types_of(value.owner.operands)
                for step in find_chain(before, type_of(value), costs):
                    sent += _sent(step.kind, step.axes[0], before, step.result, costs)
                    before = step.result
        counted.update(op.operands)
        name = op.primitive.target if isinstance(op.primitive, Opaque) else op.name
        found.append(Fallback(name, op.origin, sent))
    return found


def fallbacks_of(propagated: Snapshot) -> list[Fallback]:
    """The ops with no sharding rule."""
    ops = [op for op in propagated.block.ops if isinstance(op, Op)]
    unruled = (op for op in ops if isinstance(op.primitive, Opaque) and not op.primitive.factors)
    return _with_reshards(unruled, propagated.info.costs)


def _joins_split(op: Op, axis: str, ways: int) -> bool:
    """Whether it has a split activation gathered, or split otherwise since its rule demands that."""
    for port, value in enumerate(op.operands):
        held, used = (type_of(x).placement(axis) for x in (underlying(value), value))
        if held.is_split and held != used and isinstance(underlying(value).owner, Op):
            rule = op.primitive.rule(types_of(op.operands), types_of(op.results))
            if not used.is_split or not (op.primitive.is_view or any(rule.spread(port, held, ways))):
                return True
    return False


def unsplit_of(propagated: Snapshot) -> list[Fallback]:
    """The ops other than attention for which a split sequence is put together."""
    info, ops = propagated.info, (op for op in propagated.block.ops if isinstance(op, Op))
    ops = (op for op in ops if not isinstance(op.primitive, Reshard | Boundary | AttentionBase))
    found = (op for op in ops if any(_joins_split(op, x, info.mesh.size(x)) for x in info.context_axes))
    return _with_reshards(found, info.costs)


class DenseMask(NamedTuple):
    """A mask or scores with an entry for each query and key, and the bytes that a rank holds of it."""

    origin: Origin
    bytes: int


def dense_masks_of(propagated: Snapshot) -> list[DenseMask]:
    """The masks that are no formula, and the scores of attention that is written out, in forward."""
    found: dict[Value, DenseMask] = {}
    for op in (op for op in propagated.block.ops if isinstance(op, Op)):
        if isinstance(op.primitive, Backward):
            break
        value = op.operands[-1] if op.operands else None
        is_masked = value and has_dense_mask(op) and is_square(value)
        if value and (is_masked or (isinstance(op.primitive, Softmax) and _has_scores(op))):
            found.setdefault(
                underlying(value), DenseMask(op.origin, propagated.info.costs.local_bytes(type_of(value)))
            )
    return list(found.values())


def _has_scores(op: Op) -> bool:
    shape = type_of(op.results[0]).shape
    return 1 not in shape[-2:] and (len(shape) > 3 or (len(shape) == 3 and shape[1] == shape[2]))
