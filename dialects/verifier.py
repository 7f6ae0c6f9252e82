"""What must hold across the ops of a function. Each op checks its own result types."""

from itertools import product
from typing import cast

from xdsl.ir import Block

from ..errors import IRError, ShardwrightError
from ..sharding.mesh import MICROBATCH
from ..sharding.placement import VARYING
from ..sharding.schedules import SCHEDULES
from ..sharding.sizes import may_be_equal
from .analysis.bindings import verify_bindings
from .analysis.steps import Playback
from .analysis.tasks import Tasks
from .attributes import TensorAttr
from .kernel import KernelOp
from .nodes import ops_in
from .ops import (
    InferTypesInterface,
    LocatedOp,
    Op,
    Value,
    VerifyError,
    distinct,
    global_type_of,
    type_ids,
    type_of,
    types_of,
)
from .pieces import PieceVerifier, is_piece
from .primitives import (
    AssumedGradient,
    Average,
    Backward,
    Collective,
    Grad,
    JoinMicrobatches,
    LayoutStep,
    LoopBegin,
    LoopEdge,
    LoopEnd,
    Output,
    Receive,
    Reshard,
    Send,
    Task,
    Wait,
)
from .primitives.boundary import Boundary
from .program_info import EQUAL, NEAR, ProgramInfo


def verify_header(func: LocatedOp, block: Block, info: ProgramInfo) -> None:
    names = [argument.name for argument in info.arguments]
    if len(set(names)) != len(names) or len(names) != len(block.args):
        func.fail("each argument needs a name of its own")
    try:
        for entry in info.plan:
            info.mesh.index(entry.axis)
        seen = set()
        for value, argument in zip(block.args, info.arguments):
            if id(value.type) in seen:
                continue
            seen.add(id(value.type))
            if not isinstance(value.type, TensorAttr):
                func.fail(f"the argument {argument.name!r} must be of type !sw.tensor")
            tensor = type_of(value)
            if tensor.pending or tensor.canonical(info.mesh) != tensor:
                func.fail(f"the argument {argument.name!r} cannot be of type {tensor}")
    except VerifyError:
        raise
    except ShardwrightError as error:
        func.fail(str(error))


def verify_ops(block: Block) -> None:
    """Let each op check itself. Of those that have the same class, primitive and types, the first does."""
    seen = set()
    for op in ops_in(block):
        if isinstance(op, Op) and not op.regions and not op._successors:
            key = type(op), id(op.properties.get("primitive")), len(op.results)
            key += (*type_ids(op.operands), *type_ids(op.results))
            if key in seen:
                continue
            seen.add(key)
        op.verify()


def verify_body(func: LocatedOp, block: Block, info: ProgramInfo) -> None:
    defined: set[Value] = set(block.args)
    everything = ops_in(block)
    for op in everything:
        if not isinstance(op, InferTypesInterface) or op.name == "sw.yield":
            func.fail(f"it cannot hold {op.name}")
        if not defined.issuperset(op.operands):
            op.fail("it uses a value that is not defined above it")
        defined.update(op.results)
    ops = [op for op in everything if isinstance(op, Op)]
    kernels = [op for op in everything if isinstance(op, KernelOp)]
    _verify_boundaries([op for op in ops if isinstance(op.primitive, Boundary)], block, info)
    _verify_waits(ops)
    _verify_loops(func, [op for op in ops if isinstance(op.primitive, LoopEdge)], info)
    verify_bindings(func, block, info)
    ops = list(distinct(ops))
    _verify_pipeline(func, ops, block, info)
    if info.partitioned:
        _verify_all_local(func, ops, block, info)
    else:
        _verify_all_global(func, [*ops, *kernels], block, info)
    _verify_sizes([*ops, *distinct(inner for kernel in kernels for inner in kernel.ops())], info)


def _verify_pipeline(func: LocatedOp, ops: list[Op], block: Block, info: ProgramInfo) -> None:
    """Require that sends and receives pair up, and that the ranks' orders cannot hang."""
    pipelining, mesh = info.pipelining, info.mesh
    if (pipelining is None) != (mesh.real_axes == mesh.axes):
        func.fail(f"it needs both `pipelining` and a last axis {MICROBATCH}, or neither")
    if pipelining is not None:
        if pipelining.axis != info.pipeline_axis:
            func.fail(f"its stages lie along {pipelining.axis!r}, which its plan gives no such role")
        ranks = range(mesh.size(pipelining.axis))
        if [stage.rank for stage in pipelining.stages] != SCHEDULES[pipelining.schedule].homes(len(ranks)):
            func.fail(f"its stages do not lie on the ranks as the schedule {pipelining.schedule!r} has them")
        homes = [a.home for a in info.arguments] + [
            x.primitive.home for x in ops if isinstance(x.primitive, Output)
        ]
        if not set(homes) <= {None, *ranks}:
            func.fail(f"each home must be one of the {len(ranks)} ranks along {pipelining.axis!r}")
    for op in ops:
        primitive = op.primitive
        if not info.has_tasks and isinstance(
            primitive, Task | Send | Receive | JoinMicrobatches | AssumedGradient
        ):
            op.fail("its function has no orders for tasks.\n  Leave that to sw-cut-stages.")
        if info.has_tasks and isinstance(primitive, Collective) and MICROBATCH in primitive.axes:
            op.fail("micro-batches are no ranks.\n  Use sw.join_microbatches.")
        if isinstance(primitive, AssumedGradient) and not (
            pipelining and pipelining.assumes in (NEAR, EQUAL)
        ):
            op.fail("its pipeline assumes no gradient that it would check")
    if pipelining is not None and info.has_tasks:
        if not info.partitioned:
            func.fail("it has tasks, and so must be partitioned")
        tasks = Tasks(block, info, pipelining)
        try:
            Playback(tasks, pipelining.orders)
        except IRError as error:
            func.fail(str(error))


def _verify_all_global(func: LocatedOp, ops: list[LocatedOp], block: Block, info: ProgramInfo) -> None:
    remedy = "Give its function {partitioned = true}."
    for op in ops:
        is_local = not isinstance(op, Op) or (isinstance(op.primitive, LayoutStep) and op.primitive.source)
        if is_local or any(global_type_of(value) != type_of(value) for value in (*op.operands, *op.results)):
            op.fail(f"it works on a rank's own tensors.\n  {remedy}")
    for value, argument in zip(block.args, info.arguments):
        if global_type_of(value) != type_of(value):
            func.fail(f"the argument {argument.name!r} is a rank's own tensor.\n  {remedy}")
    data_axes = (*info.resting_axes, *info.local_axes)
    for (value, argument), axis in product(zip(block.args, info.arguments), data_axes):
        if argument.is_trained and type_of(value).placement(axis) == VARYING:
            func.fail(
                f"the parameter {argument.name!r} varies along the data axis {axis!r}.\n"
                "  Make it whole or split, or an input."
            )


def _verify_all_local(func: LocatedOp, ops: list[Op], block: Block, info: ProgramInfo) -> None:
    for value, argument in zip(block.args, info.arguments):
        if any(placement != VARYING for _, placement in type_of(value).layout):
            func.fail(f"it is partitioned, so {argument.name!r} must be whole or varying")
    for op in ops:
        primitive, layout = op.primitive, op.primitive.declared.layout if op.primitive.declared else ()
        is_global = isinstance(primitive, LayoutStep) and not primitive.source
        is_global |= isinstance(primitive, Reshard) or (
            isinstance(primitive, Average) and bool(primitive.axes)
        )
        if is_global or any(placement != VARYING for _, placement in layout):
            op.fail("it has global types, but its function is partitioned.\n  Leave that to sw-partition.")


def _verify_boundaries(ops: list[Op], block: Block, info: ProgramInfo) -> None:
    types = {argument.name: type_of(value) for value, argument in zip(block.args, info.arguments)}
    seen: set[object] = set()
    outputs: dict[int, Value] = {}
    for op in ops:
        match op.primitive:
            case Backward(slots):
                key, what = "backward", "an sw.backward"
                if [outputs.get(slot) for slot in slots] != list(op.operands):
                    op.fail("each operand must be what an sw.output above it returns in that slot")
            case Output(slot):
                key, what = slot, f"an output in slot {slot}"
                outputs[slot] = op.operands[0]
            case Grad(name):
                key, what = ("grad", name), f"a gradient of {name!r}"
                if name not in types or "backward" not in seen:
                    op.fail(f"it must follow sw.backward, and {name!r} must be an argument")
                if types[name] != (found := type_of(op.operands[0])):
                    op.fail(f"{name!r} is {types[name]}, but its gradient is {found}.\n  Reshard it.")
            case _:
                continue
        if key in seen:
            op.fail(f"the function has {what} already")
        seen.add(key)


def _verify_loops(func: LocatedOp, edges: list[Op], info: ProgramInfo) -> None:
    """Require that each loop ends before the next begins, and that a turn hands on the types that it gets."""
    for begin, end in zip(edges[::2], [*edges[1::2], None]):
        number = cast(LoopEdge, begin.primitive).loop
        if not 0 <= number < len(info.loops):
            begin.fail(f"its function has no loop {number}")
        if end is None or (begin.primitive, end.primitive) != (LoopBegin(number), LoopEnd(number)):
            begin.fail("each sw.loop_begin needs its sw.loop_end, before any other")
        if [value.type for value in begin.results] != [value.type for value in end.operands]:
            end.fail("what a turn hands on must have the types that it gets")
    names = {argument.name for argument in info.arguments}
    for loop in info.loops:
        for name in sorted({turn.module + name for turn in loop.turns for name in loop.arguments} - names):
            func.fail(f"a loop needs the argument {name!r}")


def _verify_waits(ops: list[Op]) -> None:
    """Require one wait for each start, in its own phase or task. The types rule out a use in between."""
    in_flight: dict[tuple[Value, ...], Op] = {}
    for op in (*ops, None):
        if op is None or op.primitive.is_fence:
            for start in in_flight.values():
                start.fail("it is started and never waited for.\n  Add sw.wait before the phase ends.")
        elif op.results and type_of(op.results[0]).pending:
            in_flight[tuple(op.results)] = op
        elif isinstance(op.primitive, Wait) and in_flight.pop(tuple(op.operands), None) is None:
            op.fail("its operands must be the results of one start that has no other wait")


def _verify_sizes(ops: list[Op], info: ProgramInfo) -> None:
    known = dict(info.sizes) | info.mesh.rank_values((0,) * len(info.mesh.axes))
    checked = set()
    for op in ops:
        for pair in op.primitive.equal_sizes(types_of(op.operands)):
            if pair[0] != pair[1] and pair not in checked and not may_be_equal(*pair, known):
                op.fail(
                    f"it cannot make {type_of(op.results[0])} of {type_of(op.operands[0])}: "
                    f"{pair[0]} is not {pair[1]}.\n  Write sizes that are equal whatever the symbols are."
                )
            checked.add(pair)


def verify_global_types(func: LocatedOp, block: Block, info: ProgramInfo) -> None:
    """Require the layouts that the caller was promised and, once partitioned, that the pieces fit."""
    verifier, arguments = PieceVerifier(info.mesh), dict(zip((a.name for a in info.arguments), block.args))
    if info.partitioned:
        for name, value in arguments.items():
            if not is_piece(value.type, info.mesh):
                func.fail(f"the argument {name!r} is not a rank's piece of {global_type_of(value)}")
        verifier.verify(ops_in(block))
    for op in (op for op in ops_in(block) if isinstance(op, Op)):
        if isinstance(op.primitive, Grad):
            verifier.require(op, op.operands[0], global_type_of(arguments[op.primitive.of]))
        elif isinstance(op.primitive, Output):
            verifier.require(op, op.operands[0], op.primitive.returns)
