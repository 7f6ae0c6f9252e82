"""`sw.check`, on random programs with random layouts and on rules that users give."""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from cases import Program
from reference import random_layouts
from torch import nn
from torch.distributed.tensor import Shard

import shardwright as sw

MESHES = [dict(zip("abc", sizes)) for sizes in [(2,), (3,), (2, 2), (3, 2), (2, 1, 3), (2, 2, 2)]]


def random_step(choose, shape, parameter):
    """A function of the module and a value of this shape."""
    dim, size = choose.choice(list(enumerate(shape)))
    width, cut, other = choose.choice([3, 4, 6]), choose.randrange(size), choose.randrange(len(shape))
    factor = next((factor for factor in (3, 2) if size % factor == 0), 1)
    weight, bias = parameter(width, shape[-1]), parameter(width)
    gain = parameter(size, *[1] * (len(shape) - dim - 1))
    index = torch.tensor([choose.randrange(size) for _ in range(width)])

    def overwritten(m, x):
        x = x * 1
        x.narrow(dim, cut, size - cut).mul_(2)
        return x

    def gated(m, x):
        first, second = torch.cat([x, x.sin()], dim).chunk(2, dim)
        return first * second.sigmoid()

    steps = [
        *[lambda m, x: F.linear(x, m.weights[weight], m.weights[bias]).tanh()] * 3,
        lambda m, x: F.linear(x, m.weights[weight]) + 1,
        lambda m, x: x * m.weights[gain] - x.mean(dim, keepdim=True),
        lambda m, x: x.transpose(dim, other),
        lambda m, x: x.unflatten(dim, (factor, -1)) if x.dim() < 4 else x.flatten(1, 2),
        lambda m, x: x.flatten(0, 1) if x.dim() > 2 else x.unsqueeze(1).expand(-1, 2, -1),
        lambda m, x: x.softmax(dim) + x.amax(other, keepdim=True),
        lambda m, x: F.layer_norm(x, x.shape[-1:], eps=0.1),
        lambda m, x: x.narrow(dim, cut, size - cut).cumsum(other),
        lambda m, x: x.index_select(dim, index),
        lambda m, x: F.dropout(x, 0.25) + torch.arange(x.shape[-1]),
        lambda m, x: x + (x @ x.transpose(-1, -2)).tanh().sum(-1, keepdim=True),
        overwritten,
        gated,
    ]
    return choose.choice(steps)


def random_program(seed):
    choose, steps = random.Random(seed), []

    def forward(m, x):
        values = [x]
        for step in steps:
            values.append(step(m, values[-1]))
        return values[len(values) // 2], values[-1], values[-1].square().sum()

    def parameter(*shape):
        module.weights.append(torch.randn(shape) / 2)
        return len(module.weights) - 1

    module = Program(forward, weights=nn.ParameterList())
    x = torch.randn(choose.choice([3, 4, 5]), choose.choice([2, 6, 7]), 6, requires_grad=True)
    for _ in range(choose.randrange(4, 10)):
        steps.append(random_step(choose, module(x)[1].shape, parameter))
    return module, x


@pytest.mark.parametrize("seed", range(72))
def test_random_program(seed):
    (module, x), mesh = random_program(seed), MESHES[seed % len(MESHES)]
    choose, plan = random.Random(f"plan {seed}"), []
    for axis in mesh:
        layouts = choose.choice([None, *[random_layouts(module, f"{seed} {axis}")] * 3])
        tensor = sw.TensorParallel(axis, layouts, sequence=choose.random() < 0.3)
        plan.append(choose.choice([sw.FSDP(axis), sw.DataParallel(axis), tensor, tensor]))
    sw.check(module, mesh, plan, example_inputs=(x,), batch=choose.choice(["global", "global", "local"]))


def custom_op(name, function):
    schema = "(Tensor x, Tensor w) -> Tensor"
    op = torch.library.custom_op(f"tests::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(function)
    return op


def module_with(op):
    weight, gain = nn.Parameter(torch.randn(8, 6), requires_grad=False), nn.Parameter(torch.randn(6))
    return Program(lambda m, x: op(x, m.weight) * m.gain, weight=weight, gain=gain), (torch.randn(2, 3, 8),)


PLAN = [sw.TensorParallel("tp", {"weight": Shard(0)})]


def test_a_rule_replaces_the_fallback():
    op = custom_op("product", lambda x, w: x @ w)
    module, inputs = module_with(op)
    (fallback,) = (report := sw.explain(module, {"tp": 2}, PLAN, example_inputs=inputs)).fallbacks
    assert (fallback.op, fallback.bytes) == ("tests.product.default", 4 * 6 * 4)
    assert fallback.op in str(report)
    sw.check(module, {"tp": 2}, PLAN, example_inputs=inputs)
    sw.register_rule(op, "b m k, k n -> b m n")
    report = sw.explain(module, {"tp": 2}, PLAN, example_inputs=inputs)
    assert not report.fallbacks and [call.kind for call in report.collectives] == ["all_reduce"]
    sw.check(module, {"tp": 2}, PLAN, example_inputs=inputs)


def test_a_wrong_rule_is_named():
    op = custom_op("squashed", lambda x, w: (x @ w).tanh())
    sw.register_rule(op, "... k, k n -> ... n")
    module, inputs = module_with(op)
    with pytest.raises(sw.ShardwrightError, match=r"(?s)differs is tests\.squashed.*test_check\.py"):
        sw.check(module, {"tp": 2}, PLAN, example_inputs=inputs)
    assert module.gain.grad is None and "forward" not in vars(module)


class Retrying(nn.Module):
    """It runs eagerly, around a child that compiles."""

    def __init__(self, child):
        super().__init__()
        self.blocks = nn.ModuleDict({"child": child, "drop": nn.Dropout()})

    def forward(self, x):
        os.urandom(1)
        return self.blocks.drop(self.blocks.child(x * 2))


@pytest.mark.fallback
def test_the_children_of_an_eager_module_are_checked():
    for name, function in [("linear", lambda x, w: x @ w), ("bent", lambda x, w: (x @ w).tanh())]:
        sw.register_rule(op := custom_op(f"{name}_child", function), "... k, k n -> ... n")
        child, inputs = module_with(op)
        plan = sw.TensorParallel("tp", {"blocks.child.weight": Shard(0)})
        wrong = pytest.raises(sw.ShardwrightError, match=r"(?s)in 'blocks.child'.*differs is tests\.bent")
        with wrong if name == "bent" else contextlib.nullcontext():
            sw.check(Retrying(child), {"tp": 2}, plan, example_inputs=inputs)
    with pytest.raises(sw.ShardwrightError, match="nothing to check"):
        sw.check(lambda x: x * os.urandom(1)[0], {"tp": 2}, (sw.TensorParallel("tp"),), example_inputs=inputs)


def test_malformed_rules_are_refused():
    op = custom_op("misfit", lambda x, w: x @ w)
    with pytest.raises(sw.ShardwrightError, match="cannot read the rule"):
        sw.register_rule(op, "m k; k n")
    with pytest.raises(sw.ShardwrightError, match="not an operator"):
        sw.register_rule(torch.matmul, "m k, k n -> m n")
    sw.register_rule(op, "m k, k n -> m n")
    module, inputs = module_with(op)
    with pytest.raises(sw.ShardwrightError, match="names 2 dimensions of a tensor of 3"):
        sw.explain(module, {"tp": 2}, PLAN, example_inputs=inputs)
