"""No rewrite overflows where eager does not, and sums that eager keeps in fp32 cross the ranks in it."""

import copy

import pytest
import torch
from ranks import on_ranks
from reference import TOLERANCE, assert_close, assert_same_gradients
from torch import nn
from training import sent_types

import shardwright as sw

HALF, BF16 = torch.float16, torch.bfloat16


class Through(nn.Module):
    """A linear layer whose weight is given, and then `after`."""

    def __init__(self, weight, after):
        super().__init__()
        self.lin, self.after = nn.Linear(*weight.shape[::-1], bias=False), after
        self.lin.weight = nn.Parameter(weight)

    def forward(self, x):
        return self.after(self.lin(x))


@pytest.mark.parametrize(
    ("row", "x", "scale"), [(torch.finfo().min, 0.1, 2.0), (1e-38, 1e38, 2.0**-30), (3e38, 0.0, -4.0)]
)
def test_a_scale_is_not_moved_out_of_range(row, x, scale):
    def function(row, x):
        return row * (x * scale), (row / 1.5) * (x * scale)

    inputs = torch.full((3, 1), row), torch.full((3, 4), x)
    for ours, theirs in zip(sw.compile(function)(*inputs), function(*inputs)):
        assert torch.equal(ours, theirs)


def test_a_mean_squares_gradient_scales_the_row():
    x = torch.ones(4, 8, requires_grad=True)
    ir = sw.explain(lambda x: x.pow(2).mean(-1, keepdim=True), example_inputs=x).ir("import")
    assert (
        sum("sw.mul" in line and "f32[4, 8]" in line for line in ir.partition("sw.backward")[2].splitlines())
        == 1
    )


def check_split_sums(mesh):
    terms = torch.tensor([4e4] * 64 + [-4e4] * 64, dtype=HALF)[:, None]
    uneven = torch.tensor([256.0] + [1.0] + [0.0] * 62 + [-256.0] + [0.0] * 63, dtype=BF16)[:, None]
    for weight, after in [
        (terms, lambda y: y.sum(1)),
        (terms, lambda y: y.mean(1)),
        (terms, lambda y: (y.sum(1, keepdim=True) / 2).expand(-1, 3).T.float() + y.sum()),
        (uneven, lambda y: y.sum(1) * 0.5 - y.sum(1)),
    ]:
        eager, x = Through(weight, after), torch.ones(3, 1, dtype=weight.dtype)
        model = sw.compile(copy.deepcopy(eager), mesh, [sw.TensorParallel("x", {"lin": "colwise"})])
        assert torch.equal(model(x), eager(x))


def check_scaled_parts(mesh):
    """The ranks' parts of a product cancel. Scaling first would send less, or merge two reductions."""
    for dtype, part, scale in [(HALF, 3e4, 100.0), (torch.float32, 1e30, 1e10)]:
        weight = torch.tensor([[part, -part]] * 64, dtype=dtype)
        for after in [
            lambda y, scale=scale: (y * scale).sum(),
            lambda y, scale=scale: (y / (1 / scale))[:, 0],
            lambda y, scale=scale: y @ torch.full((64, 1), scale, dtype=y.dtype),
            lambda y: y.sum(),
        ]:
            eager, x = Through(weight, after), torch.ones(64, 2, dtype=dtype)
            model = sw.compile(copy.deepcopy(eager), mesh, [sw.TensorParallel("x", {"lin": "rowwise"})])
            assert torch.equal(model(x), eager(x))


def check_gradients_of_a_split_batch(mesh):
    signs = torch.tensor([4e4] * 32 + [-4e4] * 32, dtype=HALF)[:, None]
    for norm in (nn.LayerNorm(8), nn.GroupNorm(2, 8)):
        torch.manual_seed(0)
        eager, x = nn.Sequential(norm, nn.Linear(8, 8)).to(BF16), torch.randn(64, 8, dtype=BF16)
        model = sw.compile(copy.deepcopy(eager), mesh, [sw.FSDP("x")], batch="global")
        for module in (model, eager):
            module(x).float().square().mean().backward()
        assert_same_gradients(model, eager, TOLERANCE[BF16])
    eager = nn.Linear(512, 8).half()
    model = sw.compile(copy.deepcopy(eager), mesh, [sw.DataParallel("x")], batch="global")
    for module in (model, eager):
        module(torch.zeros(64, 512, dtype=HALF)).backward(signs.expand(64, 8))
    assert_same_gradients(model, eager, 0)


def check_averages(mesh):
    for dtype in (HALF, torch.float32):
        for role in (sw.DataParallel, sw.FSDP):
            model = sw.compile(nn.Linear(1, 6, bias=False).to(dtype), mesh, [role("x")])
            large = 2.0 ** (15 if dtype == HALF else 127)
            model(torch.full((1, 1), large, dtype=dtype)).backward(torch.ones(1, 6, dtype=dtype))
            assert_close(model.weight.grad, torch.full((6, 1), large, dtype=dtype), tolerance=0)


def check_bias_average(mesh):
    for role in (sw.DataParallel, sw.FSDP):
        model = sw.compile(nn.Linear(1, 6).to(BF16), mesh, [role("x")])
        gradient = torch.full((1, 6), (768.0, 3.0, -768.0)[mesh.get_rank()], dtype=BF16)
        with sw.no_sync(model):
            model(torch.ones(1, 1, dtype=BF16)).backward(gradient * 0)
        # A rank with one row has no sum in its graph, and must send the same type as the others.
        rows = 1 + mesh.get_rank() % 2
        model(torch.ones(rows, 1, dtype=BF16)).backward(gradient.expand(rows, 6) / rows)
        assert_close(model.bias.grad, torch.ones(6, dtype=BF16), tolerance=0)


def test_sums_on_two_ranks():
    checks = check_split_sums, check_scaled_parts, check_gradients_of_a_split_batch, check_averages
    on_ranks({"x": 2}, lambda mesh: [check(mesh) for check in checks])


def test_averages_on_three_ranks():
    on_ranks({"x": 3}, lambda mesh: [check_averages(mesh), check_bias_average(mesh)])


@pytest.mark.parametrize("norm", [nn.LayerNorm(64), nn.GroupNorm(2, 64)], ids=["layer", "group"])
@pytest.mark.parametrize(("reduce", "name"), [(None, "f32"), (BF16, "bf16")])
def test_the_type_in_which_a_norms_gradients_travel(norm, reduce, name):
    x, plan = torch.ones(1 << 16, 64, dtype=BF16), [sw.FSDP("dp", reduce_dtype=reduce)]
    report = sw.explain(norm.to(BF16), {"dp": 2}, plan, example_inputs=x, batch="global", outputs="sharded")
    assert sent_types(report)["reduce_scatter"] == {name}
