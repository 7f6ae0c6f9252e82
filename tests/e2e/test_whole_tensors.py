"""In eager code a sharded parameter is the whole tensor, and its gradient follows the plan's rule."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, whole
from small import LAYOUTS, mean_over_batches, own_batch, rows, twins
from torch import nn
from torch.nn import functional as F

import shardwright as sw


class ChunkedLinear(torch.autograd.Function):
    """Adds its weight's gradient up in `zeros_like(weight)`, as fused losses do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight)
        for row, grad_row in zip(x, grad):
            total[:] += grad_row[:, None] * row
        return grad @ weight, total


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, m.qkv.weight, m.qkv.bias).float()


def written_copy(m, x):
    weight = m.qkv.weight * 2
    weight[1:4] += x
    return weight * x.sum()


def added_into_penalty(m, x):
    total = m.qkv.weight.abs().mean()
    total += m(x)
    return total


def input_penalty(m, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(F.linear(x, m.qkv.weight).tanh().sum(), x, create_graph=True)[0]


USES = {
    "linear": lambda m, x: F.linear(x, m.qkv.weight, m.qkv.bias),
    "embedding": lambda m, x: F.embedding((x > 0).long() * 7, m.qkv.weight),
    "layer norm": lambda m, x: F.layer_norm(x, (4,), m.norm.weight, m.norm.bias),
    "convolution": lambda m, x: F.conv1d(x[None].mT, m.qkv.weight.view(9, 4, 2)),
    "broadcast": lambda m, x: m.qkv.weight * x[0] + m.scale,
    "rank's own number": lambda m, x: m.qkv.weight * x.sum(),
    "slices": lambda m, x: x @ m.qkv.weight[3:11].t() + m.qkv.bias.chunk(2)[1][:8],
    "cat": lambda m, x: torch.cat([m.qkv.weight, x]) @ torch.cat([m.norm.weight[None], m.norm.bias[None]]).T,
    "cast": lambda m, x: x.double() @ m.qkv.weight.to(torch.float64).T,
    "vector product": lambda m, x: (m.qkv.bias @ m.qkv.weight) * x,
    "full tensor": lambda m, x: F.linear(x, whole(m.qkv.weight)),
    "norm": lambda m, x: m.qkv.weight.norm() * x.sum() + m.out.weight.max(),
    "penalty": lambda m, x: m(x) + sum(p.pow(2).sum() for p in m.parameters()),
    "penalty alone": lambda m, x: m.qkv.weight.pow(2).sum(),
    "added into a penalty": added_into_penalty,
    "custom function": lambda m, x: ChunkedLinear.apply(x, m.qkv.weight),
    "written copy": written_copy,
    "double backward": input_penalty,
    "vmap": lambda m, x: torch.func.vmap(lambda row: F.linear(row, m.qkv.weight, m.qkv.bias))(x),
    "func.grad": lambda m, x: torch.func.grad(lambda y: F.linear(y, m.qkv.weight).tanh().sum())(x),
    "autocast": under_autocast,
}


def check_uses(model, eager, mesh):
    for name, use in USES.items():
        model.zero_grad(), eager.zero_grad()
        result = use(model, own_batch(mesh))
        assert_close(result, use(eager, own_batch(mesh)), name)
        result.sin().sum().backward()
        mean_over_batches(mesh, lambda x: use(eager, x).sin().sum()).backward()  # noqa: B023
        try:
            assert_same_gradients(model, eager)
        except AssertionError as error:
            raise AssertionError(name) from error
        assert all(p.grad is None or p.grad.pieces == p.pieces for p in model.parameters()), name
    with torch.inference_mode():
        for name in ("linear", "convolution", "slices", "cast", "norm", "written copy"):
            assert_close(USES[name](model, own_batch(mesh)), USES[name](eager, own_batch(mesh)), name)


def check_gradient_of_gradient(model, eager, mesh):
    def loss(m, x):
        return F.linear(x, m.qkv.weight).tanh().square().sum()

    model.zero_grad(), eager.zero_grad()
    for m, value in (
        (model, loss(model, own_batch(mesh))),
        (eager, mean_over_batches(mesh, lambda x: loss(eager, x))),
    ):
        torch.autograd.grad(value, m.qkv.weight, create_graph=True)[0].square().sum().backward()
    assert_same_gradients(model, eager)


def check_nothing_gathered_is_saved(model, mesh):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        F.linear(own_batch(mesh).requires_grad_(), model.qkv.weight)
    assert all(x.numel() == 12 for x in saved if type(x) is torch.Tensor)


def check_writes(model, eager):
    for m in (model, eager):
        torch.manual_seed(1)
        weight, bias = m.qkv.weight, m.qkv.bias
        m.qkv.reset_parameters()
        nn.init.orthogonal_(m.out.weight)
        nn.init.trunc_normal_(m.norm.weight)
        weight.data[1].zero_()
        bias.data[4:].fill_(1.0)
        weight.data[2:].fill_diagonal_(4)
        weight.data.t()[2, 5:9] *= 3
        with torch.no_grad():
            weight[torch.tensor([0, 17])] = torch.ones(4)
            weight[weight > 0.4] = 0.25
            bias.view(3, 6)[:, 0].normal_()
            torch.add(bias, torch.arange(18.0), out=bias)
            m.out.weight.add_(torch.randn_like(m.out.weight), alpha=0.1)
        old, row = bias.data, weight.data[3]
        bias.data = torch.zeros(18)
        assert not bias.any()
        bias.data = old
        weight.data.mul_(0.5)
        m.norm.bias.data = row + 0.5 * m.norm.bias.data
    assert_same_state(model, eager)
    assert_close(model(rows(0)), eager(rows(0)))
    # Ranks with different seeds still hold one model.
    torch.manual_seed(dist.get_rank())
    nn.init.normal_(model.qkv.weight), nn.init.orthogonal_(model.out.weight)
    torch.manual_seed(0)
    nn.init.normal_(eager.qkv.weight), nn.init.orthogonal_(eager.out.weight)
    assert_same_state(model, eager)


def check_logged_numbers(model, eager):
    def logged(m):
        m.zero_grad()
        m(rows(0)).backward()
        grad = m.qkv.weight.grad
        numbers = [grad.norm(), grad.abs().max(), grad.min(), grad.abs().mean(), grad.std(), grad.norm(1)]
        return [*numbers, (grad > 0).sum(), nn.utils.clip_grad_norm_(m.parameters(), 0.1), m.scale.grad]

    ours, theirs = logged(model), logged(eager)
    if dist.get_rank() == 0:
        assert [x.item() for x in ours] == pytest.approx([x.item() for x in theirs], rel=1e-4)
        assert f"{ours[0]:.2f}" == f"{theirs[0]:.2f}" and ours[0].tolist() == float(ours[0].numpy())
        assert_close(torch.tensor(ours[:3]), torch.tensor(theirs[:3]))
        assert ours[-2].full_tensor() == ours[-2] and repr(model.qkv.weight) and repr(model.qkv.weight[0])


@pytest.mark.parametrize("axes", LAYOUTS, ids=str)
def test_eager_code_sees_whole_tensors(axes):
    def work(mesh):
        model, eager = twins(mesh)
        check_uses(model, eager, mesh)
        check_gradient_of_gradient(model, eager, mesh)
        check_nothing_gathered_is_saved(model, mesh)
        check_logged_numbers(model, eager)
        check_writes(model, eager)

    on_ranks(axes, work)


def test_global_batches_and_mixed_precision():
    def work(mesh):
        model, eager = twins(mesh, batch="global")
        for m in (model, eager):
            F.linear(rows(0), m.qkv.weight).square().sum().backward()
        assert_same_gradients(model, eager)
        model = sw.compile(copy.deepcopy(eager), mesh, [sw.FSDP("dp", param_dtype=torch.bfloat16)])
        model.zero_grad()
        narrow, x = copy.deepcopy(eager).bfloat16(), rows(0).bfloat16()
        for name in ("linear", "embedding", "layer norm", "broadcast"):
            assert_close(USES[name](model, x), USES[name](narrow, x), name, 0)
        USES["linear"](model, x).sum().backward()
        assert model.qkv.weight.grad.dtype == torch.float32
        assert_close(model.qkv.weight - torch.ones(4), eager.qkv.weight - torch.ones(4), "an update", 0)

    on_ranks({"dp": 2}, work)
