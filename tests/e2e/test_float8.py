"""Float8 linears compute one thing, written out here by hand, under every plan."""

import copy

import pytest
import torch
from models import gpt2, llama
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, plan_for
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import batch_at, sent_types, train

import shardwright as sw
from shardwright.runtime.ops.float8 import emulated, native

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.abs().max()
    return (tensor * scale).to(dtype).float() / scale


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.low = x, weight = rounded(x, E4M3), rounded(weight, E4M3)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.low, rounded(grad, E5M2)
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.up, self.down, self.recomputes = nn.Linear(32, 48), nn.Linear(48, 32), recomputes
        # Each shard has its own range, so scales that were taken shard by shard would show.
        with torch.no_grad():
            self.up.weight.mul_(torch.linspace(0.1, 3, 48)[:, None])

    def inner(self, x):
        return self.down(self.up(x).tanh())

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.recomputes else self.inner(x)


def check_block(mesh, recomputes):
    torch.manual_seed(0)
    model, x, grad = (
        Block(recomputes),
        torch.randn(6, 5, 32) * torch.arange(1, 7)[:, None, None],
        torch.randn(6, 5, 32),
    )
    eager, exact = copy.deepcopy(model), model(x)
    for layer in (eager.up, eager.down):
        layer.forward = lambda x, layer=layer: ByHand.apply(x, layer.weight) + layer.bias
    sw.compile(model, mesh, plan_for(mesh) if mesh else (), batch="global", float8=True)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    outputs = model(inputs[0]), eager(inputs[1])
    torch.autograd.backward(outputs, [grad, grad])
    assert_close(*outputs)
    assert_close(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(model, eager)
    assert (outputs[0] - exact).abs().max() > 1e-2


def check_blocks(mesh):
    check_block(mesh, False)
    check_block(mesh, True)


def test_on_one_device():
    check_blocks(None)


@pytest.mark.parametrize("axes", [{"dp": 2, "tp": 2}, {"dp": 3}], ids=str)
def test_scales_agree_across_shards(axes):
    on_ranks(axes, check_blocks)


def test_weights_are_gathered_as_float8_in_both_phases_and_in_buckets():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    plan = [sw.FSDP("dp", param_dtype=torch.bfloat16, keep_gathered=False)]
    report = sw.explain(model, {"dp": 2}, plan, example_inputs=torch.ones(4, 32), float8=True)
    assert sent_types(report) == {"all_reduce": {"bf16"}, "all_gather": {"f8e4m3"}, "reduce_scatter": {"f32"}}
    assert [(call.kind, call.phase) for call in report.collectives] == [
        ("all_reduce", "forward"),
        ("all_gather", "forward"),
        ("all_gather", "backward"),
        ("reduce_scatter", "backward"),
    ]


def test_patterns_and_sizes_choose_the_layers():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 7))
    for float8, count in ((True, 5), (["1.*"], 3), (False, 0)):
        report = sw.explain(model, example_inputs=torch.ones(4, 16), float8=float8)
        assert report.ir().count("sw.scaled_matmul") == count
    with pytest.raises(sw.ShardwrightError, match="list of patterns"):
        sw.compile(model, float8="1.*")
    with pytest.raises(sw.ShardwrightError, match="matches no"):
        sw.compile(model, float8=["first.*"])


def losses_of(mesh, make, float8):
    torch.manual_seed(0)
    plan = [sw.FSDP("dp", param_dtype=torch.bfloat16), sw.TensorParallel("tp")]
    model = sw.compile(make(), mesh, plan, float8=float8, example_inputs=batch_at(0))
    return train(model, torch.optim.AdamW(model.parameters(), 2e-3), [mesh.get_local_rank("dp")] * 8)


@pytest.mark.parametrize("make", [lambda: llama(num_hidden_layers=1), lambda: gpt2(n_layer=1)])
def test_training_follows_bf16(make):
    def both(mesh):
        return losses_of(mesh, make, True), losses_of(mesh, make, False)

    for low, high in on_ranks({"dp": 2, "tp": 2}, both):
        assert low == pytest.approx(high, rel=0.01) and low != high and low[-1] < 0.9 * low[0]


@pytest.mark.parametrize(("rows", "inner", "columns"), [(32, 32, 32), (5, 21, 9), (1, 16, 1)])
def test_the_native_call_equals_the_emulation(rows, inner, columns):
    left, right = torch.randn(2, rows, inner).to(E4M3), torch.randn(inner, columns).to(E4M3)
    arguments = torch.tensor(0.5), torch.tensor(3.0), torch.float32
    for operands in ((left, right), (right.t(), left[0].t())):
        assert_close(native(*operands, *arguments), emulated(*operands, *arguments))
