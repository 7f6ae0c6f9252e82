"""Seeded programs of views, products and reductions, checked under random plans and layouts."""

import random

import torch
import torch.nn.functional as F
from cases import Program
from reference import random_layouts
from torch import nn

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


def check_random_program(seed):
    (module, x), mesh = random_program(seed), MESHES[seed % len(MESHES)]
    choose, plan = random.Random(f"plan {seed}"), []
    for axis in mesh:
        layouts = choose.choice([None, *[random_layouts(module, f"{seed} {axis}")] * 3])
        tensor = sw.TensorParallel(axis, layouts, sequence=choose.random() < 0.3)
        plan.append(choose.choice([sw.FSDP(axis), sw.DataParallel(axis), tensor, tensor]))
    sw.check(module, mesh, plan, example_inputs=(x,), batch=choose.choice(["global", "global", "local"]))
