"""Recomputation, asked for in the model or chosen for a budget, lowers the measured peak and no result."""

import copy

import pytest
import torch
from models import gpt2, llama, text_batch
from ranks import on_ranks
from reference import assert_same_gradients, assert_same_step, plan_for
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import own_loss

import shardwright as sw
from shardwright.tools.measure import peak_bytes

LONG = text_batch(rows=8, length=64) | {"use_cache": False}


def peak_of(model, *args, **kwargs):
    def step():
        result = model(*args, **kwargs)
        getattr(result, "loss", result).backward()

    step()
    return peak_bytes(model, step)


class Stack(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 16)) for _ in range(8)
        ]
        self.blocks, self.reentrant = nn.ModuleList(blocks), reentrant

    def forward(self, x):
        for block in self.blocks:
            x = x + (
                block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return x.square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_checkpoint_lowers_the_peak_and_repeats_its_dropout(reentrant):
    plain, x = Stack(None), torch.randn(1024, 16, requires_grad=True)
    model = copy.deepcopy(plain)
    model.reentrant = reentrant
    assert peak_of(sw.compile(model), x) < 0.5 * peak_of(sw.compile(plain), x)
    assert_same_step(model, plain, x)


def check_hugging_face(mesh):
    eager = llama(num_hidden_layers=4)
    model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh), batch="global", outputs="loss")
    before = peak_of(model, **LONG)
    model.gradient_checkpointing_enable()
    assert peak_of(model, **LONG) < 0.6 * before
    model.zero_grad()
    (model(**LONG).loss + eager(**LONG).loss).backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("axes", [{"dp": 2}, pytest.param({"tp": 2}, marks=pytest.mark.slow)], ids=str)
def test_hugging_faces_gradient_checkpointing_lowers_the_peak(axes):
    on_ranks(axes, check_hugging_face)


def adam_bytes(model):
    return 2 * sum(parameter.nbytes for parameter in model.parameters())


def test_a_tighter_budget_recomputes_more_and_is_kept():
    reference = sw.compile(gpt2(n_layer=4, resid_pdrop=0.1))
    unbounded = peak_of(reference, **LONG) + adam_bytes(reference)
    matmuls = []
    for share in (2, 0.85, 0.55):
        model = sw.compile(copy.deepcopy(reference), memory=share * unbounded)
        assert peak_of(model, **LONG) + adam_bytes(model) <= share * unbounded
        assert_same_step(model, reference, loss=own_loss, **LONG)
        matmuls.append(sw.explain(model, example_inputs=LONG).ir().count("sw.matmul"))
    assert matmuls[0] == matmuls[1] < matmuls[2]
    with pytest.raises(sw.ShardwrightError, match="even with recomputation"):
        sw.compile(reference, memory=0.1 * unbounded)(**LONG)


def test_a_function_without_modules_is_recomputed_in_groups():
    def chain(x, weight):
        for _ in range(32):
            x = (x @ weight).tanh()
        return x.sum()

    inputs = torch.randn(512, 8), torch.randn(8, 8, requires_grad=True)
    budget = 0.5 * sw.explain(chain, example_inputs=inputs).peak_bytes
    assert sw.explain(chain, example_inputs=inputs, memory=budget).peak_bytes <= budget
    gradients = [
        torch.autograd.grad(f(*inputs), inputs[1]) for f in (sw.compile(chain, memory=budget), chain)
    ]
    torch.testing.assert_close(*gradients)


def check_uneven_batches(mesh, budget):
    """The first rank needs no recomputation, yet it must gather what the second does."""
    eager = llama(num_hidden_layers=3)
    plan = [sw.FSDP("dp", bucket_bytes=0), sw.TensorParallel("tp", sequence=True)]
    model = sw.compile(copy.deepcopy(eager), mesh, plan, outputs="loss", memory=budget)
    for lengths in ((8, 64), (10, 64)):
        batches = [text_batch(8, length) | {"use_cache": False} for length in lengths]
        model.zero_grad(), eager.zero_grad()
        model(**batches[mesh.get_local_rank("dp")]).loss.backward()
        sum(eager(**batch).loss / 2 for batch in batches).backward()
        assert_same_gradients(model, eager)


@pytest.mark.slow
def test_ranks_with_different_batches_recompute_alike():
    axes, plan = {"dp": 2, "tp": 2}, [sw.FSDP("dp", bucket_bytes=0), sw.TensorParallel("tp", sequence=True)]
    report = sw.explain(llama(num_hidden_layers=3), axes, plan, example_inputs=LONG, outputs="loss")
    on_ranks(axes, check_uneven_batches, 0.65 * report.peak_bytes)
