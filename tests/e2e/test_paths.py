"""Ranks along a data axis take their own paths. The gradient is the mean, with zeros for what one skips."""

import copy
import itertools
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, plan_for, random_layouts, whole
from small import place_among_batches
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import shardwright as sw

slow = pytest.mark.slow
MESHES = [
    {"dp": 2},
    {"ddp": 3},
    {"dp": 2, "tp": 2},
    pytest.param({"ddp": 2, "dp": 2}, marks=slow),
    pytest.param({"ddp": 2, "tp": 2}, marks=slow),
    pytest.param({"dp": 3}, marks=slow),
]


def mlp():
    return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 5))


class Routed(nn.Module):
    """`route` names the parts to run, in order. With `is_eager` the module itself falls back."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = mlp(), mlp(), mlp()
        self.w, self.v = nn.Parameter(torch.randn(5, 5)), nn.Parameter(torch.randn(5, 5))

    def forward(self, x, route, is_eager=False):
        scale = float(x.detach().numpy().max()) if is_eager else 2.0
        for name in route:
            part = getattr(self, name.lower())
            if name in "wv":
                x = x @ (part * scale).tanh() / part.norm()
            else:
                x = x + (checkpoint(part, x, use_reentrant=True) if name.isupper() else part(x))
        return x.square().mean()


def rows(index, step):
    generator = torch.Generator().manual_seed(10 * step + index)
    return torch.randn(3, 5, generator=generator).requires_grad_()


def twins(mesh, plan=None, **options):
    eager = Routed()
    return sw.compile(copy.deepcopy(eager), mesh, plan or plan_for(mesh), **options), eager


def backward(mesh, model, eager, loss, step):
    """`loss` takes a module, a batch and the place of the rank that has that batch."""
    index, count = place_among_batches(mesh)
    ours = loss(model, rows(index, step), index)
    ours.backward()
    losses = [loss(eager, rows(other, step), other) for other in range(count)]
    (sum(losses) / count).backward()
    return ours, losses[index]


def train(mesh, model, eager, steps, **options):
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for net in (model, eager)]
    for step, routes in enumerate(steps):
        routes = routes.split("|") * 2
        assert_close(
            *backward(mesh, model, eager, lambda net, x, i, routes=routes: net(x, routes[i], **options), step)
        )
        assert_same_gradients(model, eager)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, eager)


@pytest.mark.parametrize("axes", MESHES, ids=str)
def test_each_rank_runs_another_whole_program(axes):
    """From the first call on, so that each rank settles layouts and compiles alone."""

    def work(mesh):
        train(mesh, *twins(mesh), ["a|b|a", "a|a|a", "b|b|a", "b||b"])

    on_ranks(axes, work)


@pytest.mark.fallback
@pytest.mark.parametrize("axes", MESHES, ids=str)
def test_ranks_take_other_paths_through_eager_code(axes):
    def work(mesh):
        steps = ["ab|b|a", "abc|cba|ac", "w|v|wv", "aa||a", "Ab|bA|A", "aw|aw|aw"]
        train(mesh, *twins(mesh), steps, is_eager=True)

    on_ranks(axes, work)


@slow
@pytest.mark.fallback
@pytest.mark.parametrize("seed", range(8))
def test_random_paths_under_random_plans(seed):
    choose = random.Random(seed)
    axes = choose.choice([{"dp": 2, "tp": 2}, {"tp": 2, "dp": 2}, {"dp": 2, "fsdp": 2}, {"dp": 2, "ddp": 2}])
    roles = {
        "dp": sw.FSDP("dp", bucket_bytes=choose.choice([0, 300]), keep_gathered=choose.random() < 0.5),
        "fsdp": sw.FSDP("fsdp"),
        "ddp": sw.DataParallel("ddp"),
        "tp": sw.TensorParallel("tp", random_layouts(Routed(), seed), choose.random() < 0.5),
    }
    steps = ["|".join("".join(choose.choices("abcwv", k=choose.randrange(4))) for _ in "abcd") for _ in "abc"]

    def work(mesh):
        train(mesh, *twins(mesh, [roles[axis] for axis in axes]), steps, is_eager=seed % 2 == 1)

    on_ranks(axes, work)


@pytest.mark.fallback
def test_one_rank_falls_back_and_the_other_compiles_whole():
    def work(mesh):
        model, eager = twins(mesh)
        backward(mesh, model, eager, lambda net, x, index: net(x, "ab", is_eager=index == 1), 0)
        assert_same_gradients(model, eager)

    on_ranks({"dp": 2}, work)


@pytest.mark.parametrize("axis", ["dp", "ddp"])
def test_the_loop_takes_the_paths(axis):
    """It calls submodules, or uses parameters itself."""

    def loss(net, x, index):
        hidden = net.b(net.a(x) if index else x)
        return F.linear(hidden, net.w if index else net.v).square().mean()

    def work(mesh):
        model, eager = twins(mesh)
        for step in range(2):
            backward(mesh, model, eager, loss, step)
            assert_same_gradients(model, eager)

    on_ranks({axis: 2}, work)


PENALTIES = [
    lambda w, x, index: w.norm(),
    lambda w, x, index: w.pow(2).sum(),
    lambda w, x, index: (x @ (w * 2).tanh()).sum(),
    lambda w, x, index: F.linear(x, F.normalize(w)).sum(),
    lambda w, x, index: (w * (1 + index)).abs().mean(),
]


@pytest.mark.parametrize(
    "axes", [{"dp": 2}, {"ddp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=slow)], ids=str
)
def test_the_loop_computes_on_other_parameters_of_one_shape(axes):
    def loss(penalty, names, beside_forward, net, x, index):
        value = penalty(getattr(net, names[index]), x, index)
        return net(x, names[index]) + value if beside_forward else value

    def work(mesh):
        model, eager = twins(mesh)
        for step, case in enumerate(itertools.product(PENALTIES, ["wv", "ww"], [True, False])):
            assert_close(*backward(mesh, model, eager, partial(loss, *case), step))
            assert_same_gradients(model, eager)

    on_ranks(axes, work, timeout=30)


def test_shards_of_other_gradients_and_optimizer_state_are_never_combined():
    def work(mesh):
        model, eager = twins(mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        backward(mesh, model, eager, lambda net, x, index: net(x, "wv"), 0)
        optimizer.step()
        own = (model.w, model.v)[dist.get_rank()]
        for mistake in [
            lambda: own.grad.norm(),
            lambda: (own.grad * 2).full_tensor(),
            lambda: nn.utils.clip_grad_norm_([own], 1.0),
            lambda: optimizer.state[own]["exp_avg"].sum(),
            torch.no_grad()(lambda: own.abs().max()),
        ]:
            with pytest.raises(
                sw.ShardwrightError, match=r"goes with 'w' in model 1.*goes with 'v' in model 1"
            ):
                mistake()
        assert_same_gradients(model, eager)

    on_ranks({"dp": 2}, work, timeout=30)


@pytest.mark.parametrize("axis", ["dp", "ddp"])
def test_accumulation_over_other_paths(axis):
    def work(mesh):
        model, eager = twins(mesh)
        with sw.no_sync(model):
            backward(mesh, model, eager, lambda net, x, index: net(x, "ab"[index]), 0)
        backward(mesh, model, eager, lambda net, x, index: net(x, "c"), 1)
        assert_same_gradients(model, eager)
        backward(mesh, model, eager, lambda net, x, index: net(x, "cb"[index]), 2)
        assert_same_gradients(model, eager)

    on_ranks({axis: 2}, work)


def test_hooks_see_the_whole_gradient_once_and_replicas_stay_equal():
    def work(mesh):
        model, eager = twins(mesh, [sw.DataParallel("ddp")])
        seen = []
        model.a[0].weight.register_hook(seen.append)
        model.b[0].weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad))
        backward(mesh, model, eager, lambda net, x, index: net(x, ["abc", "c", "ca"][index]), 0)
        assert len(seen) == 2
        assert any(torch.allclose(whole(gradient), eager.a[0].weight.grad, atol=1e-6) for gradient in seen)
        backward(mesh, model, eager, lambda net, x, index: net(x, ["c", "ca", "abc"][index]), 1)
        assert_same_gradients(model, eager)
        return [parameter.grad.to_local().tolist() for parameter in model.a.parameters()]

    first, *others = on_ranks({"ddp": 3}, work)
    assert others == [first, first]


def test_small_buckets_in_mixed_precision():
    def work(mesh):
        model, eager = twins(mesh, [sw.FSDP("dp", param_dtype=torch.bfloat16, bucket_bytes=0)])
        backward(mesh, model, eager, lambda net, x, index: net(x, ["abc", "cb"][index]), 0)
        assert_same_gradients(model, eager, 5e-2)

    on_ranks({"dp": 2}, work)


@slow
@pytest.mark.parametrize("plan", [[sw.Auto("dp", data=["dp"])], [sw.FSDP("dp")]], ids=["auto", "budget"])
def test_a_rank_adopts_what_another_has_decided(plan):
    def work(mesh):
        train(mesh, *twins(mesh, plan, memory=1e6), ["ab|", "a|bc"])

    on_ranks({"dp": 2}, work)


def test_gradients_of_the_inputs_alone_and_of_parameters():
    def work(mesh):
        model, eager = twins(mesh)
        x, route = rows(dist.get_rank(), 0), "ab"[dist.get_rank()]
        assert_close(*(torch.autograd.grad(net(x, route), x)[0] for net in (model, eager)))
        assert all(parameter.grad is None for parameter in model.parameters())
        with pytest.raises(sw.ShardwrightError, match=r"autograd\.grad and create_graph need"):
            torch.autograd.grad(model(x, route), [*model.parameters()], allow_unused=True)
        train(mesh, model, eager, ["a|b"])

    on_ranks({"dp": 2}, work)


def test_generate_ends_at_another_step_on_each_rank():
    def work(mesh):
        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        eager = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, **sizes)).eval()
        model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh))
        prompts, options = torch.randint(3, 64, (2, 1, 5)), dict(max_new_tokens=3, pad_token_id=0)
        options["eos_token_id"] = eager.generate(prompts[0], **options)[0, 5].item()
        expected = [eager.generate(prompt, **options) for prompt in prompts]
        assert expected[0].shape[1] < expected[1].shape[1]
        assert torch.equal(model.generate(prompts[dist.get_rank()], **options), expected[dist.get_rank()])
        dist.barrier()

    on_ranks({"dp": 2}, work)


@pytest.mark.fallback
def test_one_rank_alone_may_validate_a_replicated_module_that_falls_back():
    def work(mesh):
        model, eager = twins(mesh)
        for step in range(2):
            if dist.get_rank():
                with torch.set_grad_enabled(bool(step)):
                    assert_close(model.eval()(rows(0, 0), "abw", True), eager(rows(0, 0), "abw", True))
            dist.barrier()
            train(mesh, model.train(), eager, ["a|a"], is_eager=True)

    on_ranks({"ddp": 2}, work)
