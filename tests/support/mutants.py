"""Functions with one collective deleted or altered, and every later type inferred again to hide it."""

import contextlib
import random
from dataclasses import replace

from shardwright.dialects.attributes import PrimitiveAttr, piece_attr
from shardwright.dialects.kernel import KernelOp
from shardwright.dialects.ops import (
    Op,
    global_type_of,
    global_types_of,
    op_class,
    set_type,
    type_of,
    types_of,
)
from shardwright.dialects.primitive import infer_types
from shardwright.dialects.primitives import Collective, LayoutStep, Reshard, Wait
from shardwright.errors import ShardwrightError
from shardwright.sharding.placement import WHOLE, Part, Placement, split
from shardwright.sharding.reshard import step_kind


def _rebuild(op, primitive, ports):
    """Put `primitive` in the place of `op`, for the tensors at `ports`. The others go past it."""
    new = op_class(primitive.name).create(
        operands=[op.operands[port] for port in ports],
        result_types=[op.results[port].type for port in ports],
        properties={"primitive": PrimitiveAttr(primitive)},
    )
    block = op.parent_block()
    if ports:
        block.insert_op_before(new, op)
    for port, result in enumerate(op.results):
        result.replace_all_uses_with(new.results[ports.index(port)] if port in ports else op.operands[port])
    block.erase_op(op)


def _delete(op, port):
    primitive, others = op.primitive, [index for index in range(len(op.results)) if index != port]
    if type_of(op.results[port]).pending:
        _rebuild(op.results[port].first_use.operation, Wait(), others)
    if isinstance(primitive, LayoutStep):
        lists = [name for name in ("to", "source", "of") if getattr(primitive, name, ())]
        primitive = replace(primitive, **{n: tuple(getattr(primitive, n)[i] for i in others) for n in lists})
    _rebuild(op, primitive, others)


def _other_placements(tensor, axis, mesh):
    """Among them are cuts that leave a rank as many elements as before, but other ones."""
    ways = mesh.size(axis)
    found = [WHOLE, Placement("sum"), Placement("avg"), Placement("max")]
    for dim, size in enumerate(tensor.without([axis]).local(mesh).shape):
        if size != 1:
            found.append(split(dim))
        if isinstance(size, int) and size % (2 * ways) == 0:
            found.append(split(dim, [Part(2, size // 2, 1)], ways))
    return [placement for placement in dict.fromkeys(found) if placement != tensor.placement(axis)]


def _with(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def _alterations(op, port, mesh):
    """Primitives that do something else with one tensor, and are valid when looked at alone."""
    primitive, found = op.primitive, []
    if isinstance(primitive, Reshard):
        before = type_of(op.operands[0])
        for axis in (a for a in mesh.axes if before.placement(a) != primitive.to.placement(a)):
            others = _other_placements(primitive.to, axis, mesh)
            found += [Reshard(primitive.to.placed(axis, placement)) for placement in others]
        return found
    axis, target = primitive.axes[0], primitive.to[port]
    source = primitive.source[port] if primitive.source else type_of(op.operands[port])
    found += [replace(primitive, axes=(other,)) for other in mesh.axes if other != axis]
    for placement in _other_placements(target, axis, mesh):
        kind = step_kind(source.placement(axis), placement)
        to = _with(primitive.to, port, target.placed(axis, placement))
        if kind == primitive.name:
            found.append(replace(primitive, to=to))
        elif isinstance(primitive, Collective) and kind in Collective.names:
            found.append(replace(primitive, to=to, kind=kind))
    for placement in _other_placements(source, axis, mesh) if primitive.source else ():
        if step_kind(placement, target.placement(axis)) == primitive.name:
            found.append(
                replace(primitive, source=_with(primitive.source, port, source.placed(axis, placement)))
            )
    return found


def _global_results(op, mesh):
    """The global types as they follow now, or else as they were."""
    primitive, operands = op.primitive, global_types_of(op.operands)
    if (results := primitive.global_results(operands)) is not None:
        return [new or old for new, old in zip(results, global_types_of(op.results))]
    with contextlib.suppress(ShardwrightError):
        if None not in operands and primitive.declared is None:
            results = infer_types(primitive, operands, mesh)
            if tuple(tensor.local(mesh) for tensor in results) == types_of(op.results):
                return results
    return global_types_of(op.results)


def _infer_again(ops, func):
    for op in ops:
        if isinstance(op, KernelOp):
            for argument, operand in zip(op.body.args, op.operands):
                set_type(argument, operand.type)
            _infer_again(op.ops(), func)
            for result, yielded in zip(op.results, op.yielded):
                set_type(result, yielded.type)
            continue
        for result, tensor in zip(op.results, infer_types(op.primitive, types_of(op.operands), func.mesh)):
            set_type(result, piece_attr(tensor, global_type_of(result)))
        wholes = _global_results(op, func.mesh) if func.info.partitioned else types_of(op.results)
        for result, whole in zip(op.results, wholes):
            set_type(result, piece_attr(type_of(result), whole) if whole else result.type)


def mutants(func, count=None):
    """For each change to one tensor of a collective: that op, the change, and a changed copy of `func`.

    Each tensor is deleted once, and altered in `count` ways, or with None in all.
    """
    choose = random.Random(0)
    for position, op in enumerate(func.block.ops):
        if not isinstance(op, Op) or not isinstance(op.primitive, LayoutStep | Reshard):
            continue
        for port in range(len(op.results)):
            alterations = _alterations(op, port, func.mesh)
            for altered in (None, *choose.sample(alterations, len(alterations))[:count]):
                mutant = func.clone()
                ops = list(mutant.block.ops)
                if altered is None:
                    _delete(ops[position], port)
                else:
                    _rebuild(ops[position], altered, list(range(len(op.results))))
                # An op that can no longer be typed is left for the verifier to find.
                with contextlib.suppress(ShardwrightError):
                    _infer_again(list(mutant.block.ops)[position:], mutant)
                yield op, f"tensor {port} of {op.name}, op {position}: {altered or 'deleted'}", mutant
