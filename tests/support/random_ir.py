"""Random functions that the verifier is likely to accept, with layouts and ops that no frontend writes."""

import contextlib
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from shardwright.dialects import primitives as p
from shardwright.dialects.analysis.purposes import record_purposes
from shardwright.dialects.builder import Builder
from shardwright.dialects.func import FuncOp
from shardwright.dialects.ops import type_of
from shardwright.dialects.primitives.collectives import layout_step
from shardwright.dialects.primitives.pointwise import FUNCTIONS
from shardwright.dialects.program_info import ARGUMENT_ROLES, Argument, AxisPlan, ProgramInfo
from shardwright.dialects.sw import print_module
from shardwright.errors import ShardwrightError
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.placement import SUM, VARYING, WHOLE, Placement, split
from shardwright.sharding.reshard import step_kind
from shardwright.sharding.roles import ROLES
from shardwright.sharding.sizes import symbol
from shardwright.sharding.tensor_type import TensorType

SIZES = [0, 1, 3, 4, 4, 4, 4, 4, symbol("n")]
DTYPES = ["f32"] * 6 + ["bf16", "i64", "bool"]


def _placement(rng, tensor):
    splits = [split(dim) for dim in range(tensor.rank)]
    return rng.choice([WHOLE] * 3 + splits * 3 + [SUM, VARYING, Placement(rng.choice(["avg", "max"]))])


def _laid_out(rng, tensor, mesh):
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        tensor = tensor.placed(axis, _placement(rng, tensor))
    return tensor


def _tensor(rng, mesh):
    return _laid_out(rng, TensorType(rng.choice(DTYPES), tuple(rng.choices(SIZES, k=rng.randrange(4)))), mesh)


def _add_op(rng, b, values):
    x, y, z = (rng.choice(values[-rng.choice([2, 99]) :]) for _ in range(3))
    tensor, axis, name = type_of(x), rng.choice(b.mesh.axes), rng.choice(sorted(FUNCTIONS))
    dim, moved = rng.randrange(tensor.rank or 1), tensor.placed(axis, _placement(rng, tensor))
    kind = step_kind(tensor.placement(axis), moved.placement(axis)) or "shard"
    step = layout_step(kind, (axis,), moved)
    choices = [
        (p.Pointwise(name), *(x, y, z)[: FUNCTIONS[name].arity]),
        (p.Pointwise("add"), x, y),
        (p.Matmul(), x, y),
        (p.Cast(rng.choice(DTYPES)), x),
        (p.Reduce(rng.choice(["sum", "max"]), (dim,)), x),
        (p.Softmax("softmax", dim), x),
        (p.Transpose(tuple(rng.sample(range(tensor.rank), tensor.rank))), x),
        (p.Reshape(rng.choice([(tensor.numel,), (1, *tensor.shape)])), x),
        (p.Slice(dim, 1, 2), x),
        (p.Pad(dim, 1, 0), x),
        (p.Split(dim, (2, 2)), x),
        (p.Concat(dim), x, y),
        (p.Constant(_tensor(rng, b.mesh), 1),),
        (p.Broadcast(_tensor(rng, b.mesh)), x),
        (p.Embedding(4), x, y),
        (p.Average((axis,)), x),
        *[(p.Reshard(_laid_out(rng, tensor.whole, b.mesh)), x)] * 3,
    ]
    # One function in three has its communication written out.
    started = step if kind == "shard" else replace(step, start=True)
    written = [(step, x), (started, x)] if len(b.block.args) == 3 else []
    results = b.emit(*rng.choice(choices + written * 2))
    values += b.emit(p.Wait(), *results) if type_of(results[0]).pending else results


def random_function(rng):
    mesh = Mesh(("a", "b", "c")[: (count := rng.randint(1, 3))], tuple(rng.choices([1, 2, 2, 3], k=count)))
    b = Builder(mesh, [_tensor(rng, mesh) for _ in range(rng.randint(2, 4))])
    arguments = [
        Argument(rng.choice([*ARGUMENT_ROLES, "param", "param"]), f"x{i}") for i in range(len(b.block.args))
    ]
    values = list(b.block.args)

    def grow():
        for _ in range(rng.randrange(30)):
            with contextlib.suppress(ShardwrightError):
                _add_op(rng, b, values)

    grow()
    outputs = [b.reshard(value, type_of(value).settled()) for value in values[-2:]]
    for slot, value in enumerate(outputs):
        b.emit(p.Output(slot, rng.random() < 0.2), value)
    if rng.random() < 0.7:
        values += b.emit(p.Backward((0,)), outputs[0])
        grow()
        for value, argument in zip(b.block.args, arguments):
            with contextlib.suppress(ShardwrightError):
                like = [other for other in values if type_of(other).whole == type_of(value).whole]
                b.emit(p.Grad(argument.name), b.reshard(like[-1], type_of(value)))
    roles = list(ROLES.values())
    plan = [AxisPlan(axis, rng.choice(roles), rng.random() < 0.3) for axis in mesh.axes if rng.random() < 0.3]
    info = ProgramInfo(mesh, tuple(arguments), tuple(plan))
    record_purposes(b.block, info)
    return print_module(ModuleOp([FuncOp.of("f", info, b.block)]))
