"""Works out, once, which collectives fetch a parameter and which deliver a gradient.

The answer is recorded on the ops, so it survives the passes that hide the way there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from xdsl.ir import Block, BlockArgument, Operation, Use

from ..nodes import ops_in
from ..ops import Op, Value, primitive_of, producer
from ..primitives import Average, Cast, Collective, Grad, LayoutStep, Pointwise
from ..primitives.collectives import GRADIENT, PARAMETER
from ..program_info import ProgramInfo


def relayed(value: Value) -> Value:
    """The operand that `value`, the result of an op that relays, stands for."""
    op = producer(value)
    return op.operands[op.results.index(value)]


def fetched_parameter(value: Value, info: ProgramInfo) -> str | None:
    """The parameter that `value` is, after nothing but casts and the gathers that fetch it for use."""
    while (primitive := primitive_of(value)) is not None and primitive.relays:
        if isinstance(primitive, LayoutStep) and primitive.axes[0] not in info.fetching_axes:
            return None
        value = relayed(value)
        is_quantized = isinstance(primitive, Cast) and primitive.dtype.startswith("f8")
        if is_quantized and primitive_of(value) == Pointwise("mul"):
            # A weight is scaled on its way to float8.
            value = producer(value).operands[0]
    argument = info.arguments[value.index] if isinstance(value, BlockArgument) else None
    return argument.name if argument and argument.role == "param" else None


def follows_relay(value: Value) -> bool:
    """Whether `value` comes from an average or a step of a reshard, after nothing but casts."""
    primitive = primitive_of(_before_casts(value))
    return primitive is not None and primitive.relays


def _before_casts(value: Value) -> Value:
    while (primitive := primitive_of(value)) is not None and primitive.is_cast:
        value = relayed(value)
    return value


def is_cast_in_transit(op: Op, info: ProgramInfo) -> bool:
    """Whether it casts a parameter on its way to a collective, or a value between two steps of its way."""
    if not op.primitive.is_cast:
        return False
    source, ahead = _before_casts(op.operands[0]), op.results[0]
    is_parameter = isinstance(source, BlockArgument) and info.arguments[source.index].role == "param"
    while isinstance(user := ahead.get_user_of_unique_use(), Op) and user.primitive.is_cast:
        ahead = user.results[0]
    following = [use.operation.primitive for use in ahead.uses if isinstance(use.operation, Op)]
    is_sent_on = any(isinstance(primitive, LayoutStep | Average | Grad) for primitive in following)
    return is_sent_on and (is_parameter or follows_relay(source))


def delivered_gradients(ops: Sequence[Operation]) -> dict[Value, str]:
    """The results that are only relayed from here on, each with the argument whose gradient it becomes."""
    found: dict[Value, str] = {}

    def owner_through(use: Use) -> str | None:
        primitive = use.operation.primitive if isinstance(use.operation, Op) else None
        if isinstance(primitive, Grad):
            return primitive.of
        return found.get(use.operation.results[use.index]) if primitive and primitive.relays else None

    for op in reversed(ops):
        for value in op.results if isinstance(op, Op) and op.primitive.relays else ():
            owners = [owner_through(use) for use in value.uses]
            if owners and None not in owners:
                found[value] = min(owner for owner in owners if owner is not None)
    return found


def gradient_tail(sink: Op) -> list[Op]:
    """The ops that do nothing but bring one gradient to its layout, in order, ending in its `sw.grad`."""
    tail = [sink]
    while (value := tail[0].operands[0]).has_one_use() and (primitive := primitive_of(value)) is not None:
        if not primitive.relays or primitive.has_effect or len(producer(value).operands) != 1:
            break
        tail.insert(0, producer(value))
    return tail


def with_purposes(block: Block, info: ProgramInfo) -> Iterator[tuple[Op, Average | Collective]]:
    """Each op that the graph shows to carry parameters or gradients, with a primitive that says so."""
    ops = ops_in(block)
    gradients = delivered_gradients(ops)
    for op in (op for op in ops if isinstance(op, Op)):
        if isinstance(op.primitive, Average) and op.results[0] in gradients:
            yield op, replace(op.primitive, of=gradients[op.results[0]])
        elif isinstance(op.primitive, Collective):
            parameters = tuple(fetched_parameter(value, info) for value in op.results)
            for purpose, owners in (
                (PARAMETER, parameters),
                (GRADIENT, tuple(map(gradients.get, op.results))),
            ):
                if None not in owners:
                    yield op, replace(op.primitive, purpose=purpose, of=owners)
                    break


def record_purposes(block: Block, info: ProgramInfo) -> None:
    """Write the purposes into the ops, in place."""
    for op, primitive in with_purposes(block, info):
        op.set_primitive(primitive)


def verify_purposes(block: Block, info: ProgramInfo, are_required: bool) -> None:
    """Fail if an op names another owner than the graph shows, or one that is no argument.

    If they `are_required`, it must name the one that the graph shows.
    """
    names, shown = {argument.name for argument in info.arguments}, dict(with_purposes(block, info))
    for op in ops_in(block):
        if not isinstance(op, Op) or not isinstance(primitive := op.primitive, Average | Collective):
            continue
        owners = [primitive.of] if isinstance(primitive, Average) else primitive.of
        if primitive.of and not names.issuperset(owners):
            op.fail(f"it belongs to {primitive.of!r}, but the function has no such argument")
        if (primitive.of or are_required) and shown.get(op, primitive) != primitive:
            op.fail(f"it records another purpose or owner than it has: it carries {shown[op].of!r}")
