"""What a program sends: its collectives, and what ops with no sharding rule add to them."""

from dataclasses import dataclass
from typing import NamedTuple

from ...dialects.attributes import Origin
from ...dialects.func import FuncOp
from ...dialects.ops import Op, collective_of, primitive_of, type_of, types_of
from ...dialects.primitives import Backward, Collective, Opaque, Reshard
from ...passes.analysis.traffic import bytes_sent, held_bytes
from ...passes.history import Snapshot
from ...sharding.costs import CostModel, sent_bytes
from ...sharding.reshard import find_chain
from ...sharding.tensor_type import TensorType


@dataclass(frozen=True)
class CollectiveCall:
    """A collective. `bytes` is what one rank sends, and `tensor_bytes` what it holds on the larger side."""

    kind: str
    axes: tuple[str, ...]
    bytes: int
    tensor_bytes: int
    phase: str
    origin: Origin


class Fallback(NamedTuple):
    """An op with no sharding rule, and the bytes that a rank sends to give it whole operands."""

    op: str
    origin: Origin
    bytes: int


def _sent(kind: str, axis: str, before: TensorType, after: TensorType, costs: CostModel) -> int:
    return round(sent_bytes(kind, costs.local_bytes(before), costs.local_bytes(after), costs.mesh.size(axis)))


def _call(op: Op, collective: Collective, phase: str, costs: CostModel) -> CollectiveCall:
    held = held_bytes(collective, collective.source, costs)
    return CollectiveCall(
        collective.kind, collective.axes, bytes_sent(collective, costs), held, phase, op.origin
    )


def collectives_of(func: FuncOp) -> list[CollectiveCall]:
    calls, phase = [], "forward"
    for op in func.ops():
        if isinstance(op.primitive, Backward):
            phase = "backward"
        elif collective := collective_of(op):
            calls.append(_call(op, collective, phase, func.info.costs))
    return calls


def fallbacks_of(propagated: Snapshot) -> list[Fallback]:
    """The ops with no sharding rule. A reshard that several of them share counts for the first."""
    found, counted, costs = [], set(), propagated.info.costs
    for op in propagated.block.ops:
        if isinstance(op, Op) and isinstance(op.primitive, Opaque) and not op.primitive.factors:
            sent = 0
            for value in set(op.operands) - counted:
                if isinstance(primitive_of(value), Reshard) and isinstance(value.owner, Op):
                    (before,) = types_of(value.owner.operands)
                    for step in find_chain(before, type_of(value), costs):
                        sent, before = (
                            sent + _sent(step.kind, step.axes[0], before, step.result, costs),
                            step.result,
                        )
            counted.update(op.operands)
            found.append(Fallback(op.primitive.target, op.origin, sent))
    return found
