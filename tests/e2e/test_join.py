"""`sw.join`: ranks with different numbers of batches train one model."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import assert_close, assert_same_state, plan_for
from small import Attention, place_among_batches, rows
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import shardwright as sw

slow = pytest.mark.slow


class Usual:
    """AdamW with clipping and a schedule."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)

    def step(self, loss):
        loss().backward()
        clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()


class ZeroedFirst(Usual):
    def step(self, loss):
        self.optimizer.zero_grad(set_to_none=False)
        loss().backward()
        clip_grad_value_(self.model.parameters(), 0.1)
        self.optimizer.step()


class ByHand(Usual):
    def step(self, loss):
        self.model.zero_grad()
        loss().backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.01 * parameter.grad / (1 + parameter.grad.norm())


class NewOptimizer(Usual):
    def step(self, loss):
        loss().backward()
        torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9).step()
        self.model.zero_grad()


class Scaled(Usual):
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
        self.scaler = torch.GradScaler("cpu", init_scale=4.0, growth_interval=1)

    def step(self, loss):
        self.scaler.scale(loss()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class Factored(Usual):
    """Its step communicates."""

    def __init__(self, model):
        self.model, self.optimizer = (
            model,
            torch.optim.Adafactor(model.parameters(), lr=0.01, eps=(1e-3, 1e-3)),
        )
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)


def mean_loss(model, batches, count):
    return sum(map(model, batches)) / count


def check_epochs(mesh, loop, epochs):
    """`epochs` has each rank's number of batches. A rank that has none left counts as a gradient of zero."""
    eager = Attention()
    model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh))
    (index, count), ours = place_among_batches(mesh), loop(model)
    for batches in epochs:
        with sw.join(model):
            for step in range(batches[index]):
                ours.step(partial(model, rows(10 * step + index)))
    theirs = loop(eager)
    for batches in epochs:
        for step in range(max(batches[:count])):
            present = [other for other in range(count) if step < batches[other]]
            theirs.step(partial(mean_loss, eager, [rows(10 * step + other) for other in present], count))
    assert_same_state(model, eager, 1e-4)


@pytest.mark.parametrize(
    "axes",
    [
        {"dp": 3},
        {"ddp": 2},
        pytest.param({"dp": 2, "tp": 2}, marks=slow),
        pytest.param({"ddp": 2, "dp": 2}, marks=slow),
    ],
    ids=str,
)
def test_ranks_run_out_of_batches_in_any_order(axes):
    on_ranks(axes, check_epochs, Usual, [(0, 3, 1, 2), (3, 1, 2, 0), (2, 2, 2, 2)])


@pytest.mark.parametrize("axis", ["dp", pytest.param("ddp", marks=slow)])
def test_other_ways_to_update(axis):
    def work(mesh):
        for loop in (ZeroedFirst, ByHand, NewOptimizer, Scaled, Factored):
            check_epochs(mesh, loop, [(1, 3), (2, 1)])

    on_ranks({axis: 2}, work)


@pytest.mark.parametrize("axis", ["dp", "ddp"])
def test_a_rank_runs_out_while_no_sync_holds_its_gradients(axis):
    def train(loop, owners, batches):
        model = loop.model
        for step in range(max(batches[owner] for owner in owners)):
            present = [rows(10 * step + owner) for owner in owners if step < batches[owner]]
            loss = partial(mean_loss, model, present, len(owners))
            if step % 3 == 2:
                loop.step(loss)
            else:
                with sw.no_sync(model) if len(owners) == 1 else contextlib.nullcontext():
                    loss().backward()

    def work(mesh):
        for batches in [(1, 6), (6, 5), (4, 6)]:
            eager = Attention()
            model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh))
            ours = Usual(model)
            with sw.join(model):
                train(ours, [dist.get_rank()], batches)
            train(Usual(eager), [0, 1], batches)
            assert_same_state(model, eager, 1e-4)

    on_ranks({axis: 2}, work, timeout=30)


def test_uneven_validation_and_what_a_joined_rank_cannot_repeat(tmp_path):
    def work(mesh):
        eager = Attention()
        model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh))
        with sw.join(model), torch.no_grad():
            for step in range(1 + 2 * dist.get_rank()):
                assert_close(model(rows(step)), eager(rows(step)))
        mistakes = {
            "rank 0 joined, and cannot repeat aten.zero_.* on a view": lambda: model.qkv.weight.data[
                0
            ].zero_(),
            "an assignment to 'scale'": lambda: setattr(model.scale, "grad", model.scale.grad * 2),
            "rank 0 joined, and all ranks must take part": lambda: sw.save_checkpoint(tmp_path, model),
            "this rank's own": lambda: int("this rank's own"),
        }
        for message, mistake in mistakes.items():
            model.zero_grad()
            with pytest.raises(Exception, match=message), sw.join(model):
                for _ in range(2 * dist.get_rank()):
                    model(rows(0)).backward()
                    mistake()
        assert_same_state(model, eager)

    on_ranks({"dp": 2}, work, timeout=30)


def test_it_changes_nothing_on_one_device():
    model = sw.compile(Attention())
    with sw.join(model):
        assert_close(model(rows(0)), Attention()(rows(0)))
    with (
        pytest.raises(sw.ShardwrightError, match="join needs the module that was compiled"),
        sw.join(Attention()),
    ):
        pass
