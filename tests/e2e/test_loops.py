"""Training loops as people write them, against one process."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from models import llama, text_batch
from ranks import on_ranks
from reference import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    compiled_beside_eager,
    plan_for,
    whole,
)
from torch import nn

import shardwright as sw


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.LayerNorm(8), nn.Linear(16, 8)
        self.side = nn.Linear(8, 3)
        self.gain = 1.0

    def forward(self, x):
        hidden = self.norm(x + self.down(torch.tanh(self.up(x)) * self.gain))
        return hidden.square().mul(x).mean(), hidden, self.side(hidden).sigmoid()


def batch(rows=4, length=5, seed=0):
    return torch.randn(rows, length, 8, generator=torch.Generator().manual_seed(seed))


def two_forwards_then_two_backwards(net):
    first, second = net(batch(seed=1))[0], net(batch(seed=2))[0]
    second.backward()
    first.backward()


def retained_graph(net):
    loss, hidden, side = net(batch())
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    side.sum().backward(retain_graph=True)
    (loss + hidden[0].sum()).backward()


def gradient_of_another_output(net):
    for _ in range(2):
        net(batch())[1][:, 0].exp().sum().backward()


def accumulation_over_other_sizes(net):
    for rows, length in [(4, 5), (6, 5), (3, 7), (1, 4), (2, 2), (1, 9)]:
        net(batch(rows, length))[0].backward()


def no_grad_then_training(net):
    with torch.no_grad():
        first = net(batch())
    with torch.inference_mode():
        second = net(batch())
    assert not first[0].requires_grad
    net(batch())[0].backward()
    return first[1], second[1].clone()


def freezing_and_unfreezing(net):
    net(batch())[0].backward()
    net.up.requires_grad_(False)
    net(batch(seed=1))[0].backward()
    net.requires_grad_(True).down.requires_grad_(False)
    net(batch(seed=2))[0].backward()


def attribute_changed(net):
    for net.gain in (1.0, 3.0, 1.0):
        net(batch())[0].backward()
    net.norm.eps = 0.5
    net(batch())[0].backward()


def hooks_added_and_removed(net):
    seen = []
    net(batch())[0].backward()
    handles = [
        net.up.register_forward_hook(lambda module, args, output: output * 2),
        net.norm.register_forward_hook(lambda module, args, output: seen.append(output.detach())),
        net.down.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0])),
        net.up.weight.register_hook(lambda gradient: gradient * 3),
    ]
    for seed in range(3):
        net(batch(seed=seed))[0].backward()
    for handle in handles:
        handle.remove()
    net(batch())[0].backward()
    assert len(seen) == 6
    return seen


def output_edited_in_place(net):
    loss, hidden, _ = net(batch())
    with torch.no_grad():
        net(batch())[1].add_(1)
    loss.backward()
    net(batch())[2].sum().backward()
    edited = net(batch())
    edited[0].mul_(2).backward()
    return [hidden]


def gradients_of_inputs(net):
    x = batch().requires_grad_()
    net(x * 2)[0].backward()
    return [x.grad, *torch.autograd.grad(net(x)[1].sin().sum(), [x])]


def clipping_and_foreach_adamw(net):
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-4, foreach=True)
    norms = []
    for seed in range(3):
        optimizer.zero_grad()
        net(batch(seed=seed))[0].backward()
        norms.append(whole(nn.utils.clip_grad_norm_(net.parameters(), 0.1)))
        optimizer.step()
    return norms


def weights_loaded_later(net):
    net(batch())
    torch.manual_seed(5)
    net.load_state_dict(Net().state_dict())
    net(batch())[0].backward()


def submodule_replaced(net):
    net(batch())
    torch.manual_seed(5)
    net.down = nn.Linear(16, 8)
    net(batch())[0].backward()


def submodule_called_directly(net):
    net.up(batch()).square().sum().backward()
    net(batch())[0].backward()


def deep_copy(net):
    net(batch())[0].backward()
    twin = copy.deepcopy(net)
    with torch.no_grad():
        twin.up.weight.mul_(2)
    twin.gain = 0.5
    twin(batch())[0].backward()
    return [twin(batch())[1], net(batch())[1]]


def train_and_eval_with_autocast(net):
    net.eval()(batch())[0].backward()
    with torch.autocast("cpu", torch.bfloat16):
        assert net.train()(batch())[2].dtype == torch.bfloat16
    return [net(batch())[2]]


LOOPS = [
    two_forwards_then_two_backwards,
    retained_graph,
    gradient_of_another_output,
    accumulation_over_other_sizes,
    no_grad_then_training,
    freezing_and_unfreezing,
    attribute_changed,
    hooks_added_and_removed,
    output_edited_in_place,
    gradients_of_inputs,
    clipping_and_foreach_adamw,
    weights_loaded_later,
    submodule_replaced,
    submodule_called_directly,
    deep_copy,
    train_and_eval_with_autocast,
]


def check_loop(mesh, loop, batch_mode="global"):
    torch.manual_seed(0)
    net, eager = compiled_beside_eager(Net(), mesh, batch=batch_mode)
    for ours, theirs in zip(loop(net) or (), loop(eager) or (), strict=True):
        assert_close(ours, theirs, loop.__name__)
    assert_same_gradients(net, eager)
    assert_same_state(net, eager)


def check_loops(mesh, batch_mode):
    for loop in LOOPS:
        check_loop(mesh, loop, batch_mode)


@pytest.mark.parametrize("loop", LOOPS)
def test_on_one_device(loop):
    check_loop(None, loop)


@pytest.mark.parametrize(
    ("axes", "batch_mode"),
    [
        ({"dp": 2}, "local"),
        pytest.param({"dp": 2}, "global", marks=pytest.mark.slow),
        pytest.param({"dp": 2, "tp": 2}, "local", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_on_a_mesh(axes, batch_mode):
    on_ranks(axes, check_loops, batch_mode)


def check_early_optimizer(mesh):
    torch.manual_seed(0)
    net, eager = Net(), Net()
    eager.load_state_dict(net.state_dict())
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4) for model in (net, eager)]
    for step in range(3):
        if step == 1:
            sw.compile(net, mesh, plan_for(mesh), batch="global")
        for model, optimizer in zip((net, eager), optimizers):
            model(batch(seed=9))[0].backward()
            optimizer.zero_grad()
            model(batch(seed=step))[0].backward()
            optimizer.step()
    assert_same_state(net, eager)


def test_optimizer_built_before_compile():
    on_ranks({"dp": 2, "tp": 2}, check_early_optimizer)


def check_own_batches(mesh, sizes_by_step):
    """`sizes_by_step` has a (rows, length) for each rank along the first axis."""
    torch.manual_seed(0)
    model, eager = compiled_beside_eager(llama(num_hidden_layers=1), mesh, batch="local")
    for sizes in sizes_by_step:
        batches = [text_batch(*size, seed=rank) for rank, size in enumerate(sizes)]
        losses = [eager(**other).loss for other in batches]
        torch.stack(losses).mean().backward()
        loss = model(**batches[mesh.get_coordinate()[0]]).loss
        loss.backward()
        assert_close(loss, losses[mesh.get_coordinate()[0]])
        assert_same_gradients(model, eager)
    return model.forward.compiles


@pytest.mark.parametrize(
    "axes",
    [
        pytest.param({"dp": 2}, marks=pytest.mark.slow),
        {"ddp": 2},
        pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ranks_with_batches_of_their_own(axes):
    steps = [[(4, 8), (3, 6)], [(4, 8), (2, 9)], [(4, 8), (1, 7)], [(4, 8), (5, 5)], [(4, 8), (1, 11)]]
    compiles = on_ranks(axes, check_own_batches, steps)
    assert (compiles[0], compiles[-1]) == (1, 3)


def test_hybrid_sharding():
    def work(mesh):
        torch.manual_seed(0)
        net, eager = compiled_beside_eager(Net(), mesh, batch="local")
        net(batch(2 + dist.get_rank()))[0].backward()
        torch.stack([eager(batch(2 + rank))[0] for rank in range(4)]).mean().backward()
        assert_same_gradients(net, eager)
        assert net.up.weight.to_local().shape == (8, 8)

    on_ranks({"ddp": 2, "dp": 2}, work)


@pytest.mark.parametrize("axes", [{"dp": 2}, {"ddp": 2}, {"dp": 2, "tp": 2}], ids=str)
def test_no_sync_accumulates_without_sending(axes):
    def work(mesh):
        torch.manual_seed(0)
        net, eager = compiled_beside_eager(Net(), mesh, batch="local")
        me = mesh.get_coordinate()[0]
        with sw.no_sync(net):
            for seed in range(2):
                net(batch(3 + seed, seed=seed + 10 * me))[0].backward()
        assert not any(p.grad is not None and p.grad.full_tensor().any() for p in net.parameters())
        net(batch(5, seed=2 + 10 * me))[0].backward()
        (
            sum(eager(batch(3 + s, seed=s + 10 * rank))[0] for s in range(3) for rank in range(2)) / 2
        ).backward()
        assert_same_gradients(net, eager)

    on_ranks(axes, work)


def test_zero_grad_clears_what_no_sync_holds():
    def work(mesh):
        torch.manual_seed(0)
        net, eager = compiled_beside_eager(Net(), mesh, batch="local")
        for to_none in (True, False, None):
            for model, holding in ((net, sw.no_sync(net)), (eager, contextlib.nullcontext())):
                with holding:
                    model(batch(seed=1))[0].backward()
                # The bias is zero, so this adds zeros to its gradient, which is not the same as clearing it.
                model.norm.bias.square().sum().backward()
                if to_none is not None:
                    model.zero_grad(to_none)
                model(batch(seed=2))[0].backward()
            assert_same_gradients(net, eager)
        with sw.no_sync(net):
            net(batch())[0].backward()
        net.up.weight.grad.mul_(0.5)
        with pytest.raises(sw.ShardwrightError, match=r"'up\.weight' was edited while no_sync"):
            net(batch())[0].backward()

    on_ranks({"dp": 2}, work)


@pytest.mark.parametrize("axes", [pytest.param({"dp": 2}, marks=pytest.mark.slow), {"tp": 2}], ids=str)
def test_varying_lengths_compile_at_most_twice_more(axes):
    def work(mesh):
        torch.manual_seed(0)
        model, eager = compiled_beside_eager(llama(num_hidden_layers=1), mesh)
        for rows, length in [(4, 8), (2, 8), (3, 11), (1, 6), (6, 5), (1, 9)]:
            assert_same_step(model, eager, loss=lambda output: output.loss, **text_batch(rows, length))
        assert model.forward.compiles == 3

    on_ranks(axes, work)


def test_pickled_module_compiles_again():
    net, eager = compiled_beside_eager(Net())
    net(batch())
    assert_same_step(pickle.loads(pickle.dumps(net)), eager, batch())
