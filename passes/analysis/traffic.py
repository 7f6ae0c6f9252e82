"""Which collectives fetch parameters and which deliver gradients."""

from xdsl.ir import BlockArgument, Operation

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer
from ...dialects.primitives import Average, Cast, Collective, Grad, Pointwise
from ...sharding.costs import CostModel, sent_bytes
from ...sharding.dtypes import is_float
from ...sharding.tensor_type import TensorType


def collective_of(op: Operation) -> Collective | None:
    """The op's primitive if it communicates."""
    primitive = op.primitive if isinstance(op, Op) else None
    return primitive if isinstance(primitive, Collective) and primitive.kind != "shard" else None


def fetched_parameter(func: FuncOp, value: Value) -> BlockArgument | None:
    """The parameter that `value` is, after nothing but FSDP's gathers and casts."""
    while isinstance(primitive := primitive_of(value), Collective | Cast):
        # What the planner gathers may depend on the batch, and so must stay out of local batches' buckets.
        roles = ("fsdp",) if func.info.local_axes else ("fsdp", "auto")
        if isinstance(primitive, Collective) and primitive.axes[0] not in func.info.axes(*roles):
            return None
        op = producer(value)
        value = op.operands[op.results.index(value)]
        if (
            isinstance(primitive, Cast)
            and "f8" in primitive.dtype
            and primitive_of(value) == Pointwise("mul")
        ):
            # A weight is scaled on its way to float8.
            value = producer(value).operands[0]
    if isinstance(value, BlockArgument) and func.info.arguments[value.index].role == "param":
        return value
    return None


def is_parameter_gather(func: FuncOp, op: Operation) -> bool:
    collective = collective_of(op)
    is_gather = collective is not None and collective.kind == "all_gather"
    return is_gather and all(fetched_parameter(func, result) for result in op.results)


def gradient_tail(sink: Op) -> list[Op]:
    """The ops that do nothing but bring one gradient to its layout, in order, ending in its `sw.grad`."""
    tail = [sink]
    while (value := tail[0].operands[0]).has_one_use():
        primitive = primitive_of(value)
        is_step = isinstance(primitive, Collective) and len(primitive.to) == 1 and not primitive.start
        if not (is_step or isinstance(primitive, Average | Cast)):
            break
        tail.insert(0, producer(value))
    return tail


def gradient_sinks(func: FuncOp) -> list[Op]:
    """The `sw.grad` ops of the parameters, last argument first: about the order in which they are made."""
    sinks = {op.primitive.of: op for op in func.ops() if isinstance(op.primitive, Grad)}
    return [sinks[a.name] for a in reversed(func.info.arguments) if a.role == "param" and a.name in sinks]


def held_bytes(collective: Collective, operands: tuple[TensorType, ...], costs: CostModel) -> int:
    """What a rank holds of the collective's tensors, on the side where they are larger."""
    return max(sum(map(costs.local_bytes, side)) for side in (operands, collective.to))


def bytes_sent(collective: Collective, costs: CostModel) -> int:
    """By the first rank, in a partitioned function."""
    axis, kind, ways = collective.axes[0], collective.kind, costs.mesh.size(collective.axes[0])
    sizes = [tuple(map(costs.local_bytes, pair)) for pair in zip(collective.source, collective.to)]
    extremes = (t for t in collective.source if t.placement(axis).kind in ("max", "min"))
    if kind == "all_reduce" and any(is_float(tensor.dtype) for tensor in extremes):
        # Every rank gets every term, since the backends' own maximum would drop a NaN.
        return sum(before * (ways - 1) for before, _ in sizes)
    return sum(round(sent_bytes(kind, before, after, ways)) for before, after in sizes)
