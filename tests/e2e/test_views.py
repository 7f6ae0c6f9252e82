"""Aliasing, mutation and strides behave as in eager."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cases import Program, randomized
from ranks import on_ranks
from reference import (
    assert_close,
    assert_same_gradients,
    assert_same_step,
    compiled_beside_eager,
    plan_for,
    random_layouts,
)
from torch import nn

import shardwright as sw

DTYPES = [torch.float32, torch.float8_e4m3fn]


def through_views(x, y):
    x.t()[1:3].copy_(y[:2].t()[:2].t().expand(2, 2).repeat(1, 2))
    x.view(-1)[::5].copy_(y.view(-1)[:5])
    x.diagonal().copy_(y[0, :4])
    x.unfold(1, 2, 3)[0].zero_()
    x.split(2)[1][:, 0].copy_(y[1, :2])
    return x[1:], x.reshape(-1), y.t().reshape(-1), y


def shares_memory(left, right):
    return left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()


def check_writes(mesh, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(4, 6).to(dtype) for _ in range(2)]
    ours, theirs = ([tensor.clone() for tensor in inputs] for _ in range(2))
    compiled = sw.compile(through_views, mesh, plan_for(mesh) if mesh else (), batch="global")
    for _ in range(2):
        actual, expected = [*compiled(*ours), *ours], [*through_views(*theirs), *theirs]
        for index, (left, right) in enumerate(zip(actual, expected)):
            assert torch.equal(left.float(), right.float()) and left.stride() == right.stride(), index
            assert [shares_memory(left, x) for x in actual] == [shares_memory(right, x) for x in expected]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_writes_through_views_reach_the_inputs(dtype):
    check_writes(None, dtype)
    on_ranks({"dp": 2}, check_writes, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_view_fails_where_eager_does(dtype):
    compiled = sw.compile(lambda x: x.view(-1))
    x = torch.randn(4, 6).to(dtype)
    assert shares_memory(compiled(x), x)
    with pytest.raises(RuntimeError, match=r"(?s)view.*test_views\.py"):
        compiled(x.t())


def test_outputs_that_alias_each_other_still_do():
    def forward(m, x):
        y = m.proj(x)
        return y, y.t()[1], y.clone(), x.clone()

    module, eager = compiled_beside_eager(Program(forward, proj=nn.Linear(4, 4)))
    x = torch.randn(3, 4)
    results = []
    for model in (module, eager):
        y, column, copy, same = model(x)
        column.mul_(3)
        same.zero_()
        (y.square().sum() + copy.sum()).backward()
        results.append([y, copy, x.clone()])
    for ours, theirs in zip(*results):
        assert_close(ours, theirs)
    assert_same_gradients(module, eager)


def test_outputs_have_eagers_strides():
    def function(x):
        return (x.permute(2, 0, 1) * 2).sin(), (x + 1).transpose(0, 1).contiguous()

    x = torch.randn(2, 3, 4)
    assert [y.stride() for y in sw.compile(function)(x)] == [y.stride() for y in function(x)]


def test_write_to_an_input_is_differentiated():
    def forward(m, x):
        x[:, 1:].mul_(m.gain)
        return x.sum(0)

    module, eager = compiled_beside_eager(Program(forward, gain=nn.Parameter(torch.randn(3))))
    source, gradients = torch.randn(2, 4, requires_grad=True), []
    for model in (module, eager):
        x = source * 2
        (model(x).square().sum() + x.exp().sum()).backward()
        gradients.append(source.grad)
        source.grad = None
    assert_close(*gradients)
    assert_same_gradients(module, eager)


def test_inputs_that_overlap_and_are_written_are_refused():
    compiled = sw.compile(lambda x, y: x.add_(1) * y)
    memory = torch.zeros(8)
    assert torch.equal(compiled(memory[:4], memory[4:]), torch.zeros(4))
    with pytest.raises(sw.ShardwrightError, match="share memory"):
        compiled(memory[:4], memory[2:6])
    assert memory.tolist() == [1] * 4 + [0] * 4


def check_strided(mesh):
    def forward(m, x):
        m.seen[1:].add_(x.detach().sum((0, 1))[1:])
        with torch.no_grad():
            m.weight.clamp_(-1, 1)
        return m.norm(x @ m.weight)

    torch.manual_seed(0)
    module = Program(forward, norm=randomized(nn.LayerNorm(6)), weight=nn.Parameter(torch.randn(6, 8).t()))
    module.register_buffer("seen", torch.zeros(8))
    module, eager = compiled_beside_eager(module, mesh)
    for x in (
        torch.randn(8, 5, 4).permute(2, 1, 0),
        torch.randn(4, 10, 8)[:, ::2],
        torch.randn(8).expand(4, 5, 8),
    ):
        incoming = torch.randn(6, 5, 4).permute(2, 1, 0)
        for model in (module, eager):
            model(x).backward(incoming)
            model(x).sum().backward()
        assert_same_gradients(module, eager)
        assert_close(module.seen, eager.seen)
        assert_close(module.weight, eager.weight)


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
def test_strided_inputs_weights_and_gradients(axes):
    on_ranks(axes, check_strided)


def test_float8_parameters_are_gathered():
    def forward(m, x):
        return F.linear(x, m.weight.t().reshape(6, 8).float()) * m.gain, m.weight.view(torch.uint8)[1:]

    def work(mesh):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(6, 8).to(torch.float8_e4m3fn), requires_grad=False)
        module = Program(forward, weight=weight, gain=nn.Parameter(torch.randn(6)))
        module, eager = compiled_beside_eager(module, mesh, plan_for(mesh, random_layouts(module, 1)))
        x = torch.randn(4, 8)
        for ours, theirs in zip(module(x), eager(x)):
            assert_close(ours, theirs)

    on_ranks({"dp": 2, "tp": 2}, work)


def test_autocast_gives_no_warning():
    module, eager = compiled_beside_eager(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)))
    for dtype in (torch.bfloat16, torch.float16):
        with warnings.catch_warnings(action="error"), torch.autocast("cpu", dtype):
            assert_same_step(module, eager, torch.randn(4, 8), tolerance=3e-2)


@pytest.mark.parametrize("uses_onednn", [False, True])
def test_wide_linears_take_any_strides(uses_onednn):
    def forward(m, x):
        return m.plain(m.biased(x.t())), F.linear(x.t(), m.plain.weight[:1024].t())

    layers = {"biased": torch.nn.Linear(1024, 512), "plain": torch.nn.Linear(512, 4200, bias=False)}
    module, eager = compiled_beside_eager(Program(forward, **layers))
    x = torch.randn(1024, 500)
    assert "ops.wide_linear" in sw.explain(module, example_inputs=(x,)).source
    with mock.patch("shardwright.runtime.ops.cpu_linear._is_amd", lambda: uses_onednn):
        assert_same_step(module, eager, x)
