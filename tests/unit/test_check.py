"""`sw.check`, on random programs with random layouts and on rules that users give."""

import contextlib
import os

import pytest
import torch
from cases import Program
from random_programs import check_random_program
from torch import nn
from torch.distributed.tensor import Shard

import shardwright as sw


@pytest.mark.parametrize("seed", range(72))
def test_random_program(seed):
    check_random_program(seed)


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
