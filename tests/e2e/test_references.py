"""References from before sharding keep working or raise, and the model may change afterwards."""

import copy
import io

import pytest
import torch
from models import build
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, plan_for
from small import Attention, mean_over_batches, own_batch, rows, twins
from torch import nn

import shardwright as sw


def check_lists_and_handles(mesh):
    def script(prepare):
        model, calls = Attention(), []
        parameters = list(model.parameters())
        removed = model.qkv.weight.register_hook(lambda grad: grad * 100)
        model.out.weight.register_hook(lambda grad: grad * 2)
        after = model.out.bias.register_post_accumulate_grad_hook(calls.append)
        prepare(model).to("cpu")
        removed.remove()
        parameters[1].requires_grad = False
        (model(rows(0)) + sum(p.square().sum() for p in parameters)).backward()
        after.remove()
        model(rows(1)).backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        torch.optim.SGD(parameters, 0.5).step()
        parameters[3].data = parameters[3].data * 2
        assert len(calls) == 1
        return model

    model, eager = script(lambda m: sw.compile(m, mesh, plan_for(mesh))), script(lambda m: m)
    assert_same_gradients(model, eager)
    assert_same_state(model, eager)


def check_attributes_and_copies(mesh):
    model = Attention()
    old = model.qkv.weight
    old.note, old.gone = 1, 1
    sw.compile(model, mesh, plan_for(mesh))
    model.qkv.weight.note, old.added = 2, 3
    del old.gone
    assert (old.note, model.qkv.weight.added, hasattr(model.qkv.weight, "gone")) == (2, 3, False)
    torch.save([old, model.qkv.weight], file := io.BytesIO())
    for first, second in (copy.deepcopy([old, model.qkv.weight]), torch.load(io.BytesIO(file.getvalue()))):
        assert first is second and torch.equal(first, model.qkv.weight)


def check_ties(mesh):
    def script(prepare):
        first, second, third = Attention(), Attention(), Attention()
        third.qkv.weight = second.qkv.weight = first.qkv.weight
        prepare(first), prepare(second)
        for _ in range(2):
            (first(rows(0)) + second(rows(1)) + third(rows(2))).backward()
            torch.optim.SGD(first.parameters(), 0.1).step()
        assert second.qkv.weight is first.qkv.weight
        return first

    assert_same_state(script(lambda m: sw.compile(m, mesh, plan_for(mesh))), script(lambda m: m))
    tied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied[1].weight = nn.Parameter(tied[0].weight.t())
    with pytest.raises(sw.ShardwrightError, match="same memory"):
        sw.compile(tied, mesh, plan_for(mesh))
    tied[0].weight, tied[1].weight = map(nn.Parameter, torch.randn(4, 8).chunk(2, 1))
    sw.compile(tied, mesh, plan_for(mesh))


def check_changes(mesh):
    model, eager = twins(mesh)
    teachers = copy.deepcopy(model).requires_grad_(False), copy.deepcopy(eager).requires_grad_(False)

    def grow(m):
        m.out.weight.data = torch.cat([m.out.weight.data, torch.ones(2, 6)])
        m.out.bias.data = torch.cat([m.out.bias, m.out.bias[:2]]).detach()

    def adapt(m):
        torch.manual_seed(0)
        m.out = nn.Sequential(m.out, nn.Linear(7, 3))

    def derived_input(m, x):
        return m(x) + m.norm(m.qkv.weight[2:5]).mul(x).sum() + m.norm(m.qkv.weight * 2).sum() * x.sum()

    changes = [lambda m: m.qkv.requires_grad_(False), lambda m: m.requires_grad_(), grow, adapt]
    for change in (*changes, lambda m: m.double().float()):
        for m in (model, eager):
            m.zero_grad()
            change(m)
        loss = derived_input if change is grow else lambda m, x: m(x)
        loss(model, own_batch(mesh)).backward()
        mean_over_batches(mesh, lambda x, loss=loss: loss(eager, x)).backward()
        assert_same_gradients(model, eager)
    for teacher, student in zip(teachers, (model, eager)):
        teacher.qkv.weight.data = 0.5 * teacher.qkv.weight.data + student.qkv.weight.data
    assert_close(teachers[0](rows(0)), teachers[1](rows(0)))


def check_to_empty(mesh):
    with torch.device("meta"):
        model = Attention()
    sw.compile(model, mesh, plan_for(mesh)).to_empty(device="cpu")
    eager = Attention()
    for m in (model, eager):
        torch.manual_seed(3)
        nn.init.constant_(m.scale, 2)
        for layer in m.children():
            layer.reset_parameters()
    assert_same_state(model, eager, 0)
    (own_batch(mesh) @ model.qkv.weight.T).sin().sum().backward()
    mean_over_batches(mesh, lambda x: (x @ eager.qkv.weight.T).sin().sum()).backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("axes", [{"dp": 2}, pytest.param({"tp": 2}, marks=pytest.mark.slow)], ids=str)
def test_references_and_changes(axes):
    def work(mesh):
        for check in (
            check_lists_and_handles,
            check_attributes_and_copies,
            check_ties,
            check_changes,
            check_to_empty,
        ):
            check(mesh)

    on_ranks(axes, work)


def test_resized_token_embeddings():
    eager, batch = build("gpt2")

    def work(mesh):
        model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh))
        for m in (model, eager):
            torch.manual_seed(0)
            m.resize_token_embeddings(m.config.vocab_size + 3)
            m(**batch, use_cache=False).loss.backward()
        assert_same_state(model, eager)
        assert_same_gradients(model, eager)

    on_ranks({"dp": 2}, work)
