"""How many bytes a collective holds and sends."""

from xdsl.ir import Operation

from ...dialects.ops import collective_of, types_of
from ...dialects.primitives import Collective
from ...sharding.costs import CostModel, sent_bytes
from ...sharding.dtypes import is_float
from ...sharding.tensor_type import TensorType


def is_parameter_gather(op: Operation) -> bool:
    collective = collective_of(op)
    return collective is not None and collective.gathers_parameters


def held_bytes(collective: Collective, operands: tuple[TensorType, ...], costs: CostModel) -> int:
    """What a rank holds of the collective's tensors, on the side where they are larger."""
    return max(sum(map(costs.local_bytes, side)) for side in (operands, collective.to))


def bytes_sent(collective: Collective, costs: CostModel) -> int:
    """What the first rank sends, in a partitioned function."""
    axis, kind, ways = collective.axes[0], collective.kind, costs.mesh.size(collective.axes[0])
    sizes = [tuple(map(costs.local_bytes, pair)) for pair in zip(collective.source, collective.to)]
    if collective.moves_tokens:
        # One side is padded for the fullest rank.
        before, after = (sum(side) for side in zip(*sizes))
        return round(min(before, after) * (ways - 1) / (1 if collective.algorithm == "all_gather" else ways))
    extremes = (t for t in collective.source if t.placement(axis).kind in ("max", "min"))
    if kind == "all_reduce" and any(is_float(tensor.dtype) for tensor in extremes):
        # Every rank gets every term, since the backends' own maximum would drop a NaN.
        return sum(before * (ways - 1) for before, _ in sizes)
    return sum(round(sent_bytes(kind, before, after, ways)) for before, after in sizes)


def message_bytes(send: Operation, costs: CostModel) -> int:
    """What one stage of a pipeline sends to another, for the largest micro-batch."""
    return sum(map(costs.local_bytes, types_of(send.operands)))
