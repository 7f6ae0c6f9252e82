"""`torch.cond` and `flex_attention` beside eager, compiled whole and in a module that runs eagerly."""

import copy

import pytest
import torch
from ranks import on_ranks
from reference import (
    assert_same_gradients,
    assert_same_outputs,
    assert_same_step,
    compiled_beside_eager,
    plan_for,
)
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import shardwright as sw

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
MESHES = [{"dp": 2}, {"ddp": 2}, {"tp": 2}]


class Branching(nn.Module):
    """The branch that is not taken has NaN for its values and its gradients."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.scale = nn.Parameter(torch.rand(8) + 1)

    def forward(self, x):
        hidden = self.first(x).square() * x.sum().sign()
        y, z = torch.cond(
            x.sum() > 0,
            lambda h: (self.left((h + 1e-3).sqrt()), (h * self.scale).log1p()),
            lambda h: (self.right((1e-3 - h).sqrt()), h.cos()),
            (hidden,),
        )
        return y + z


class Guarding(Branching):
    """The branch that is not taken would index out of range."""

    def forward(self, x):
        index = (x.sum() < 0).long()[None] * 100
        return torch.cond(
            x.sum() > 0, lambda h: self.left(h) * self.scale[index], lambda h: self.right(h), (self.first(x),)
        )


def take_both_branches(mesh, kind):
    torch.manual_seed(0)
    model, eager = compiled_beside_eager(kind(), mesh)
    for sign in (1, -1):
        assert_same_step(model, eager, torch.rand(4, 8) * sign)
    return model.forward.compiles


def test_cond_compiles_whole():
    assert take_both_branches(None, Branching) == 1


def take_own_branches(mesh):
    torch.manual_seed(0)
    model, batches = Branching(), [torch.rand(4, 8), -torch.rand(4, 8)]
    eager = copy.deepcopy(model)
    (sum(eager(x).sum() for x in batches) / 2).backward()
    sw.compile(model, mesh, plan_for(mesh))(batches[mesh.get_rank()]).sum().backward()
    assert_same_gradients(model, eager)


def test_ranks_take_their_own_branches():
    on_ranks({"dp": 2}, take_own_branches)


def test_a_branch_that_could_fail_is_refused():
    with pytest.raises(sw.ShardwrightError, match="must not run unless the branch is taken"):
        sw.compile(Guarding())(torch.rand(4, 8))


@pytest.mark.slow
@pytest.mark.fallback
@pytest.mark.parametrize("axes", MESHES, ids=str)
@pytest.mark.parametrize("kind", [Branching, Guarding])
def test_cond_under_each_plan(kind, axes):
    on_ranks(axes, take_both_branches, kind)


@pytest.mark.fallback
def test_cond_in_a_module_that_runs_eagerly():
    on_ranks({"dp": 2}, take_both_branches, Guarding)


def causal(batch, head, query, key):
    return query >= key


class Flexible(nn.Module):
    """On a CPU, eager's flex_attention takes no operand that needs a gradient."""

    def __init__(self, reads_a_value=False):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 64).requires_grad_(False), nn.Linear(32, 8)
        self.slopes, self.reads_a_value = nn.Parameter(torch.rand(4), requires_grad=False), reads_a_value

    def forward(self, x, documents, given_mask=None):
        query, key, value = self.qkv(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)

        def same_document(batch, head, query, key):
            return (documents[batch, query] == documents[batch, key]) & (query > key)

        def alibi(score, batch, head, query, key):
            return score.tanh() + self.slopes[head] * (key - query)

        mask = given_mask or create_block_mask(same_document, len(x), None, 8, 8, device=x.device)
        mixed, extra = flex_attention(
            query, key, value, alibi, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        scale = float(x.numpy().max()) if self.reads_a_value else 1.0
        return self.out(mixed.transpose(1, 2).flatten(2)) * scale, extra.lse


def attend(mesh, reads_a_value):
    torch.manual_seed(0)
    model, eager = compiled_beside_eager(Flexible(reads_a_value), mesh)
    for given_mask in (None, None, create_block_mask(causal, None, None, 8, 8, device="cpu")):
        assert_same_step(model, eager, torch.randn(2, 8, 8), torch.rand(2, 8).cumsum(1).long(), given_mask)


def test_flex_attention_compiles_whole():
    attend(None, False)


@pytest.mark.slow
@pytest.mark.parametrize("axes", MESHES, ids=str)
def test_flex_attention_under_each_plan(axes):
    on_ranks(axes, attend, False)


@pytest.mark.slow
@pytest.mark.fallback
@pytest.mark.parametrize("axes", MESHES, ids=str)
def test_flex_attention_in_a_module_that_runs_eagerly(axes):
    on_ranks(axes, attend, True)


class Biased(nn.Module):
    def __init__(self, is_flexible):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.bias, self.is_flexible = nn.Linear(8, 48), nn.Parameter(torch.randn(2, 8)), is_flexible

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (6, 8)).transpose(1, 2).chunk(3, 1)
        if not self.is_flexible:
            return nn.functional.scaled_dot_product_attention(query, key, value, self.bias[:, None])
        return flex_attention(query, key, value, lambda score, b, h, q, k: score + self.bias[h, k])


def train_through_attention(mesh):
    model, eager, x = (
        sw.compile(Biased(True), mesh, plan_for(mesh), batch="global"),
        Biased(False),
        torch.randn(2, 8, 8),
    )
    outputs = [module(x) for module in (model, eager)]
    for output in outputs:
        output.square().sum().backward()
    assert_same_outputs(*outputs)
    assert_same_gradients(model, eager)


@pytest.mark.slow
@pytest.mark.parametrize("axes", MESHES, ids=str)
def test_gradients_through_flex_attention(axes, monkeypatch):
    # Torch allows them only on a GPU.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    on_ranks(axes, train_through_attention)
