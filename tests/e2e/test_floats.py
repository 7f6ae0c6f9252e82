"""Python floats that change on each call: eager's values and types, from a bounded number of programs."""

import copy
import dataclasses
import json
import logging
import math
import numbers
from math import exp

import numpy
import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_step, compiled_beside_eager, plan_for
from torch import nn

import shardwright as sw

VALUES = (0.9, 0.7, 0.61, 0.3, 0.123456789)


def compiles_for(function, x, values=VALUES):
    """How many programs the calls took. Each must give eager's result and gradient."""
    compiled = sw.compile(function)
    for value in values:
        ours, theirs = (x.clone().requires_grad_(x.is_floating_point()) for _ in range(2))
        actual, expected = compiled(ours, value), function(theirs, value)
        assert_close(actual, expected, f"at {value}")
        if expected.requires_grad:
            assert_close(
                *(torch.autograd.grad(y.sum(), x)[0] for y, x in ((actual, ours), (expected, theirs)))
            )
    return compiled.compiles


def operators(x, t):
    return torch.stack([x * t, t * x, x / t, t / x, x + t, t + x, x - t, t - x, x**t, t**x])


def comparisons(x, t):
    return torch.stack([x > t, t > x, x == t, x.le(t)])


def selections(x, t):
    return torch.stack(
        [x.clamp(t / 2, 2), x.clamp(max=t), torch.where(x > 1, x, t), torch.where(x > 1, t, -t)]
    )


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        torch.int64,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.float32, torch.float64)),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(), (5,)], ids=str)
@pytest.mark.parametrize("function", [operators, comparisons, selections])
def test_a_float_promotes_as_in_eager(function, shape, dtype):
    def each(x, t):
        return torch.stack([(row * 1).double() for row in function(x, t)]).to(function(x, t).dtype)

    assert compiles_for(each, (torch.rand(shape) * 3 + 1).to(dtype), VALUES[:3]) == 2


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.weight * grad, None


SYMBOLIC = {
    "arithmetic": lambda x, t: x * ((1 - t) ** 2 / (3 + abs(-t)) + 2**t + t % 0.25 + t // 0.01),
    "a bound": lambda x, t: x / max(t, 0.01),
    "a branch": lambda x, t: x * t if t > 0 and t else x,
    "in place": lambda x, t: x.clone().mul_(t).add_(x, alpha=1 - t).masked_fill_(x > 0.5, t),
    "lerp": lambda x, t: torch.lerp(x, x * x, t),
    "factories": lambda x, t: (
        x * torch.tensor(t) + torch.full((5,), t) * torch.full_like(x, t) + x.new_full((1,), t)
    ),
    "in torch's Python": lambda x, t: F.normalize(x, dim=0, eps=t * 3),
    "in backward": lambda x, t: Reversal.apply(x, t).sin(),
    "classes": lambda x, t: x * t * (isinstance(t, float) + isinstance(t, numbers.Real) + (type(t) is float)),
    "math": lambda x, t: x * math.cos(math.pi * t) * exp(-t) / math.sqrt(t),
    "with a size": lambda x, t: x * (t / x.shape[0]) * (len(x) * t),
    "a copy": lambda x, t: x * copy.deepcopy([t])[0],
}
FIXED = {
    "an option": lambda x, t: F.leaky_relu(x - 0.5, t),
    "text": lambda x, t: x * len(f"{t}") * len(str(t)) * len("%s" % t),  # noqa: UP031
    "an integer": lambda x, t: x[: int(t * 5) + 1] * round(t * 10),
    "a key": lambda x, t: x * {0.7: 2, 0.3: 3}.get(t, 1),
    "numpy": lambda x, t: x * float(numpy.exp(t)) * numpy.array([t, 1]).sum(),
    "native code that wants a float": lambda x, t: x * len(json.dumps(t)),
    "a method": lambda x, t: x * t.as_integer_ratio()[0].bit_count(),
    "a list": lambda x, t: x[:2] * torch.tensor([t, 1 - t]),
    "an error that is caught": lambda x, t: x * _inverse(t - 0.61),
}


def _inverse(value):
    try:
        return 1 / value
    except ZeroDivisionError:
        return 7.0


@pytest.mark.parametrize("name", SYMBOLIC)
def test_uses_that_compile_nothing_new(name):
    assert compiles_for(SYMBOLIC[name], torch.rand(5)) == 2


@pytest.mark.parametrize("name", FIXED)
def test_uses_that_need_the_value(name):
    assert compiles_for(FIXED[name], torch.rand(5)) <= len(VALUES)


def test_special_values_and_other_types():
    values = (
        1.0,
        2.0,
        -0.0,
        0.0,
        math.inf,
        math.nan,
        1e300,
        3,
        True,
        numpy.float64(0.5),
        numpy.float64(0.25),
    )
    assert compiles_for(lambda x, t: 1 / (x * t), torch.rand(3), values) == 5


def test_each_outcome_of_a_comparison_has_one_program():
    assert compiles_for(lambda x, t: x * t if t > 0.5 else x + t, torch.rand(3), (*VALUES, 0.8, 0.1)) == 3


def test_a_default_of_a_new_function_is_guarded():
    compiled, x = sw.compile(lambda x, scale: scale(x)), torch.ones(2)
    for step in range(2, 7):
        assert_close(compiled(x, lambda x, a=step, b=step / 8: x * a + b), x * step + step / 8)


@dataclasses.dataclass
class Schedule:
    weight: float = 1.0


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 4)
        self.temperature, self.schedule, self.seen = 2.0, Schedule(), []

    def forward(self, x, margin):
        self.temperature *= 0.9
        self.seen.append(margin / 2)
        logits = self.second(self.first(x).tanh() - margin) / self.temperature
        penalty = (self.first.weight * margin).square().mean()
        return logits.logsumexp(-1).mean() + self.schedule.weight * penalty, {"margin": margin + 1}


def train_annealed(mesh):
    torch.manual_seed(0)
    model, eager = compiled_beside_eager(Annealed(), mesh)
    for value in VALUES:
        model.schedule.weight = eager.schedule.weight = 1 - value
        assert_same_step(model, eager, torch.ones(4, 8).cumsum(0), value)
    assert (model.temperature, model.seen) == (eager.temperature, eager.seen)
    returned = model(torch.ones(4, 8), 0.5)[1]["margin"]
    assert returned == 1.5
    assert {type(x) for x in (returned, model.temperature, model.schedule.weight, *model.seen)} == {float}
    assert model.forward.compiles == 2


def test_attributes_are_read_written_and_returned_as_floats():
    train_annealed(None)


def test_on_a_mesh():
    on_ranks({"dp": 2, "tp": 2}, train_annealed)


def train_with_own_floats(mesh):
    torch.manual_seed(0)
    model = Annealed()
    replicas = [copy.deepcopy(model) for _ in range(2)]
    sw.compile(model, mesh, plan_for(mesh))
    for step, value in enumerate(VALUES):
        margins, x = (value, value * (1 + step)), torch.ones(4, 8)
        for module, margin in zip((model, *replicas), (margins[mesh.get_rank()], *margins)):
            module.zero_grad()
            module(x, margin)[0].backward()
        for first, second in zip(*(replica.parameters() for replica in replicas)):
            first.grad = (first.grad + second.grad) / 2
        assert_same_gradients(model, replicas[0])


def test_ranks_with_their_own_batches_have_their_own_floats():
    on_ranks({"dp": 2}, train_with_own_floats)


def test_double_backward_uses_the_value_of_its_call():
    def penalty(function, x, t):
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(function(x, t).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    def function(x, t):
        return (x * (t + 1)).sin() / t

    compiled, x = sw.compile(function), torch.rand(3)
    for value in VALUES[:3]:
        assert_close(penalty(compiled, x, value), penalty(function, x, value))


class Warmed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 4), 0

    def forward(self, x):
        self.step += 1
        self.weight = min(1.0, self.step / 100) * 0.99**self.step
        return self.linear(x) * self.weight * math.exp(-self.step) * (x.shape[0] * self.weight)


def test_a_float_that_is_computed_from_a_counter():
    model, eager = compiled_beside_eager(Warmed())
    for step in range(8):
        assert_same_step(model, eager, torch.rand(2 + step, 4))
        assert type(model.weight) is float and model.weight == eager.weight
    assert model.forward.compiles <= 3


def test_a_conversion_to_float():
    converting, naming = {}, {}
    exec("def scale(x, t): return x * float(t) + float('0.5')", converting)
    exec("def scale(x, t): return x * float(t) * widen(x).element_size()", naming)
    exec("def widen(x): return x.to(float)", naming)
    assert compiles_for(converting["scale"], torch.rand(3)) == 2
    assert compiles_for(naming["scale"], torch.rand(3)) <= len(VALUES)
    assert "float" not in converting and "float" not in naming


class Leaky(nn.Module):
    def forward(self, x, slope):
        return F.leaky_relu(x, slope)


@pytest.mark.fallback
def test_a_value_that_is_needed_on_each_call_falls_back(caplog):
    model, x = sw.compile(Leaky()), torch.randn(4)
    with caplog.at_level(logging.WARNING, "shardwright"):
        for step in range(20):
            assert_close(model(x, step / 20), F.leaky_relu(x, step / 20))
    assert model.forward.compiles < 10
    assert "'args[1]' keeps changing" in caplog.text and "F.leaky_relu(x, slope)" in caplog.text


def test_a_value_that_is_needed_and_lasts_is_compiled():
    model, x = sw.compile(Leaky()), torch.randn(4)
    for step in range(12 * 20):
        assert_close(model(x, step // 20 / 12), F.leaky_relu(x, step // 20 / 12))
    assert model.forward.compiles == 12
