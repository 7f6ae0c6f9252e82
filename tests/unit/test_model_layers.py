"""A model's layers are found by what they do, whatever they are called and whatever holds them."""

import pytest
import torch
from cases import Program, mlp
from models import build
from torch import nn

import shardwright as sw
from shardwright.dialects.loops import unroll
from shardwright.dialects.sw import functions, parse_module
from shardwright.passes.analysis.layers import Layers, shortened

NAMES = "first second third fourth fifth sixth".split()


def block():
    return nn.Sequential(nn.LayerNorm(8), *mlp(8, 64, 8))


def in_a_row(blocks):
    def forward(self, x):
        for layer in blocks(self):
            x = x + layer(x)
        return x.square().mean()

    return forward


HOLDERS = {
    "a list": lambda: Program(in_a_row(lambda m: m.stack), stack=nn.ModuleList(block() for _ in NAMES)),
    "a dict": lambda: Program(
        in_a_row(lambda m: m.stack.values()), stack=nn.ModuleDict({name: block() for name in NAMES})
    ),
    "attributes": lambda: Program(in_a_row(lambda m: m.children()), **{name: block() for name in NAMES}),
    "two lists in a list": lambda: Program(
        in_a_row(lambda m: [*m.stacks[0], *m.stacks[1]]),
        stacks=nn.ModuleList(nn.ModuleList(block() for _ in range(3)) for _ in range(2)),
    ),
}


def imported(model, inputs):
    (func,) = functions(parse_module(sw.explain(model, example_inputs=inputs).ir("import")))
    unroll(func)
    return func


def layers_in(func):
    layers = Layers(func)
    return list(dict.fromkeys(filter(None, (layers.of(op.origin.module).layer for op in func.ops()))))


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_block_is_a_layer(holder):
    model = HOLDERS[holder]()
    func = imported(model, torch.ones(4, 8))
    assert layers_in(func) == [name for name, part in model.named_modules() if type(part) is nn.Sequential]
    if holder != "two lists in a list":
        assert len(shortened(func, 2).block.ops) < 0.6 * len(func.block.ops)


def test_what_holds_the_layers_does_not_change_what_is_recomputed():
    x = torch.ones(512, 8)
    budget = 0.5 * sw.explain(HOLDERS["a list"](), example_inputs=x).peak_bytes
    reports = [sw.explain(make(), example_inputs=x, memory=budget) for make in HOLDERS.values()]
    assert len({(report.peak_bytes, report.ir().count("sw.matmul")) for report in reports}) == 1


def test_experts_side_by_side_are_no_layers():
    def mixture():
        return Program(
            lambda self, x: sum(expert(x) for expert in self.experts),
            experts=nn.ModuleList(mlp() for _ in range(4)),
        )

    assert layers_in(imported(nn.Sequential(mixture(), mixture()), torch.ones(4, 8))) == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", ["model.layers.0", "model.layers.1"]),
        ("t5", ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"]),
    ],
)
def test_in_real_models(name, expected):
    assert layers_in(imported(*build(name))) == expected
