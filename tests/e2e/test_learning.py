"""Ranks that learn a slow link change their schedule together, and the answer stays eager's."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import llama, text_batch
from ranks import on_ranks
from reference import assert_same_gradients, compiled_beside_eager
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.api.entry import owner_of
from shardwright.runtime.comm.stopwatch import Stopwatch
from shardwright.runtime.step import meetings

MEASURED = Stopwatch.times


def behind_a_slow_link(stopwatch):
    """Times in which sending takes as long as computing, and differs between ranks."""
    times, rank = MEASURED(stopwatch), dist.get_rank()
    speeds = {axis: sent / (1 + rank / 10) for axis, sent in times.sent.items()}
    return times._replace(computed=1.0, waited=1.0 - rank / 10, lost=0.0, bandwidths=speeds)


def learned(mesh, plan, context=contextlib.nullcontext):
    torch.manual_seed(0)
    model = llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=3, use_cache=False)
    model, eager = compiled_beside_eager(model, mesh, [plan], batch="local", outputs="loss")
    is_data = not isinstance(plan, sw.TensorParallel)
    batches = [text_batch(4, 16 + 4 * rank) for rank in range(1 + is_data)]
    (sum(eager(**batch).loss for batch in batches) / len(batches)).backward()
    with (
        mock.patch.object(Stopwatch, "times", behind_a_slow_link),
        mock.patch.object(meetings, "_StepwiseCommunicator", side_effect=AssertionError("they differ")),
        context(),
    ):
        for _ in range(3):
            model.zero_grad()
            model(**batches[dist.get_rank() * is_data]).loss.backward()
            assert_same_gradients(model, eager)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    twin(**batches[dist.get_rank() * is_data]).loss.backward()
    assert_same_gradients(twin, eager)
    return owner_of(model).schedule


@pytest.mark.parametrize("plan", [sw.FSDP, sw.TensorParallel])
def test_ranks_reach_one_schedule_whatever_their_batches(plan):
    first, second = on_ranks({"x": 2}, learned, plan("x"))
    assert first is not None and first == second
    assert bool(first.halved_bytes) == (plan is sw.TensorParallel)


def test_deterministic_algorithms_keep_the_usual_schedule():
    @contextlib.contextmanager
    def deterministic():
        torch.use_deterministic_algorithms(dist.get_rank() == 1)
        yield

    assert on_ranks({"x": 2}, learned, sw.FSDP("x"), deterministic) == [None, None]


class Skips(torch.nn.Sequential):
    def forward(self, x, skip=False):
        return self[2](self[0](x) if skip else self[1](self[0](x)).tanh()).sum()


def test_a_checkpoint_finds_its_program_again_after_ranks_took_different_paths():
    def work(mesh):
        torch.manual_seed(0)
        layers = (torch.nn.Linear(512, 512) for _ in range(3))
        model, eager = compiled_beside_eager(Skips(*layers), mesh, batch="local")
        x = torch.ones(2, 512, requires_grad=True)

        def loss(module, rank):
            return checkpoint(module, x, rank == 1, use_reentrant=False) + module(x)

        with mock.patch.object(Stopwatch, "times", behind_a_slow_link):
            model(x).backward()
            model.zero_grad()
            loss(model, dist.get_rank()).backward()
        ((loss(eager, 0) + loss(eager, 1)) / 2).backward()
        assert_same_gradients(model, eager)
        return owner_of(model).learner.must_stay

    assert all(on_ranks({"dp": 2}, work))
