"""Context parallelism on real ranks: new lengths, other plans beside it, and a run's files."""

import copy

import pytest
import torch
from models import llama, text_batch
from ranks import on_ranks
from reference import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    compiled_beside_eager,
)
from schedules import use_form
from torch import nn

import shardwright as sw
from shardwright.runtime.ops import masks, sdpa

CP = sw.ContextParallel("cp")


def small(**changes):
    torch.manual_seed(0)
    return llama(**{"num_hidden_layers": 1, "use_cache": False} | changes)


@pytest.mark.parametrize("form", ["heads", "ring"])
def test_one_program_serves_lengths_that_the_ranks_do_not_divide(monkeypatch, form):
    use_form(monkeypatch, form)

    def work(mesh):
        model, eager = compiled_beside_eager(small(), mesh, dynamic=True)
        for rows, length in ((2, 31), (3, 40), (2, 4), (2, 9)):
            assert_same_step(model, eager, **text_batch(rows, length))
        return model.forward.compiles

    assert on_ranks({"cp": 3}, work) == [1] * 3


@pytest.mark.parametrize("form", ["heads", "gathered"])
def test_neither_of_two_ranks_does_much_more_than_half_of_the_attention(monkeypatch, form):
    use_form(monkeypatch, form)
    monkeypatch.setattr(masks, "CPU_BLOCK", 8)
    usual, pairs = sdpa.CPU.forward, []

    def counting(p):
        pairs.append(p.q.shape[:3].numel() * p.k.shape[2] / (1 + p.causal))
        return usual(p)

    def work(mesh):
        ids = text_batch(1, 256)["input_ids"]
        sw.compile(small(), mesh, CP)(input_ids=ids, attention_mask=torch.ones_like(ids))
        return sum(pairs)

    monkeypatch.setattr(sdpa.CPU, "forward", counting)
    assert all(0.45 < share / (4 * 256 * 256 / 2) < 0.55 for share in on_ranks({"cp": 2}, work))


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, skips):
        x = self.first(x).tanh()
        return (x if skips else self.second(x)).square().mean()


def test_beside_fsdp_with_own_batches_paths_and_accumulation():
    def work(mesh):
        torch.manual_seed(0)
        model, eager = compiled_beside_eager(Skips(), mesh, batch="local")
        batches, own = [torch.randn(2, 9, 6), torch.randn(3, 5, 6)], mesh.get_coordinate()[0]
        with sw.no_sync(model):
            model(batches[own], False).backward()
        model(batches[own], False).backward()
        model(batches[own], own == 1).backward()
        sum(eager(x, False) + eager(x, rank == 1) / 2 for rank, x in enumerate(batches)).backward()
        assert_same_gradients(model, eager)

    on_ranks({"dp": 2, "cp": 2}, work)


def test_a_run_resumes_under_another_plan_and_exports(tmp_path):
    def train(model, optimizer):
        model(**text_batch()).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    def work(mesh):
        eager = small()
        sw.explain(eager, {"cp": 2}, CP, example_inputs=text_batch()).save_plan(
            path := tmp_path / f"{mesh.get_rank()}.json"
        )
        first = sw.compile(copy.deepcopy(eager), mesh, path)
        second = sw.compile(copy.deepcopy(eager), mesh, sw.TensorParallel("cp"), example_inputs=text_batch())
        optimizers = [torch.optim.SGD(m.parameters(), 0.5, momentum=0.9) for m in (eager, first, second)]
        train(first, optimizers[1])
        sw.save_checkpoint(tmp_path / "run", first, optimizers[1])
        sw.export(first, tmp_path / "weights")
        train(eager, optimizers[0])
        with torch.device("meta"):
            third = sw.shard(small(), mesh, CP)
        sw.materialize(third, tmp_path / "weights")
        assert_close(third(**text_batch()).logits, eager(**text_batch()).logits)
        sw.load_checkpoint(tmp_path / "run", second, optimizers[2])
        train(second, optimizers[2])
        train(eager, optimizers[0])
        assert_same_state(second, eager)

    on_ranks({"cp": 2}, work)


def test_mixed_precision_with_recomputation(monkeypatch):
    use_form(monkeypatch, "ring")

    def work(mesh):
        plan, batch = [sw.FSDP("dp", param_dtype=torch.bfloat16), CP], text_batch(4, 96)
        peak = sw.explain(
            small(num_hidden_layers=2), mesh, plan, example_inputs=batch, outputs="loss"
        ).peak_bytes
        model, eager = compiled_beside_eager(
            small(num_hidden_layers=2), mesh, plan, outputs="loss", memory=0.85 * peak
        )
        for module in (model, eager):
            module(**batch).loss.backward()
        assert_same_gradients(model, eager, tolerance=5e-2)

    on_ranks({"dp": 1, "cp": 2}, work)
