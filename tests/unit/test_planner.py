"""The planner's choices, beside the hand plans and beside exhaustive search."""

import itertools
import math
import random
import re

import pytest
import torch
from cases import Program, mlp
from planning import SLOW, smallest_peak
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright.passes.plan.auto import search as auto_search
from shardwright.passes.propagate import assign
from shardwright.passes.propagate.solver import Edge, End, Problem, solve
from shardwright.sharding.placement import SUM, WHOLE, split


def explained(module, mesh, plan, x):
    return sw.explain(module, mesh, plan, example_inputs=(x,), batch="global", hardware=SLOW)


def assert_no_worse(module, mesh, x, others, limits):
    for limit in limits:
        ours = explained(module, mesh, sw.Auto(memory=limit), x)
        assert ours.peak_bytes <= limit
        assert ours.step_seconds <= min(r.step_seconds for r in others if r.peak_bytes <= limit) * (1 + 1e-9)


def residual_stack(layers):
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()

    blocks = [nn.Sequential(nn.LayerNorm(32), *mlp(32, 128, 32)) for _ in range(layers)]
    return Program(forward, layers=nn.ModuleList(blocks))


@pytest.mark.parametrize(("layers", "rows"), [(1, 256), pytest.param(6, 16, marks=pytest.mark.slow)])
def test_auto_is_no_slower_than_any_hand_plan_that_fits(layers, rows):
    """The deep model is explored on short copies."""
    module, mesh, x = residual_stack(layers), {"a": 2, "b": 2}, torch.ones(rows, 32)
    kinds = [(kind, kind) for kind in (sw.DataParallel, sw.FSDP, sw.TensorParallel)]
    plans = [[first("a"), second("b")] for first, second in [*kinds, (sw.FSDP, sw.TensorParallel)]]
    by_hand = [explained(module, mesh, plan, x) for plan in plans]
    peaks = [report.peak_bytes for report in by_hand]
    assert_no_worse(module, mesh, x, by_hand, [min(peaks), max(peaks)])


def test_on_a_small_graph_no_layout_of_the_parameters_beats_auto():
    module, mesh, x = mlp(16, 24, 8), {"a": 2}, torch.ones(6, 16)
    layouts = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)
    plans = [sw.TensorParallel("a", {"0": first, "2": second}) for first, second in layouts]
    every = [explained(module, mesh, plan, x) for plan in [*plans, sw.DataParallel("a"), sw.FSDP("a")]]
    assert_no_worse(module, mesh, x, every, sorted({report.peak_bytes for report in every})[::4])


STATES = (WHOLE, split(0), split(1), SUM)


def random_problem(rng):
    costs = [[rng.random() for _ in range(3)] for _ in range(6)]

    def end(choice):
        return End(choice, (WHOLE, *rng.choices(STATES, k=2)))

    links = []
    for choice in range(5):
        readers = rng.sample(range(choice + 1, 6), min(2, 5 - choice))
        moves = {(a, b): rng.random() * (a != b) for a in STATES for b in STATES if b != SUM or a == b}
        links.append(Edge(end(choice), tuple(map(end, readers)), moves))
    return Problem(costs, links)


def cost_of(problem, picks):
    total = sum(costs[pick] for costs, pick in zip(problem.costs, picks))
    for source, readers, moves in problem.edges:
        have = source.states[picks[source.choice]]
        total += sum(
            moves.get((have, need), math.inf) for need in {r.states[picks[r.choice]] for r in readers}
        )
    return total


def test_the_integer_program_equals_exhaustive_search():
    for seed in range(25):
        problem = random_problem(random.Random(seed))
        least = min(cost_of(problem, picks) for picks in itertools.product(range(3), repeat=6))
        assert cost_of(problem, solve(problem)) == pytest.approx(least)


def test_the_order_of_the_options_leaves_the_cost_unchanged(monkeypatch):
    monkeypatch.setattr(auto_search, "EXHAUSTIVE_OPS", 0)
    module, x, seconds = residual_stack(1), torch.ones(16, 32), []
    for seed in range(3):
        monkeypatch.setattr(
            assign, "_option_order", lambda o, seed=seed: random.Random(f"{seed}{o}").random()
        )
        seconds.append(explained(module, {"a": 4}, sw.Auto(), x).step_seconds)
    assert seconds == pytest.approx(seconds[:1] * 3)


def test_a_large_factory_is_split_for_its_memory():
    def forward(self, x):
        return (torch.arange(1 << 16) * self.scale).sin().sum() + x.sum()

    module, mesh, x = Program(forward, scale=nn.Parameter(torch.ones(()))), {"a": 2, "b": 2}, torch.ones(2)

    def made_as(memory):
        report = sw.explain(module, mesh, sw.Auto(memory=memory), example_inputs=(x,), batch="global")
        return re.search(r"sw\.iota .* : !sw.tensor<i64\[(.*?)\]", report.ir("propagate"))[1]

    assert made_as(None) == "65536", "with room, repeating the work is faster than a collective"
    assert made_as(sw.explain(module, example_inputs=(x,)).peak_bytes // 3) in (
        "65536@(a, b)",
        "65536@(b, a)",
    )


def test_when_nothing_fits_the_error_gives_a_peak_that_can_be_reached():
    module, mesh, x = mlp(64, 256, 64), {"a": 2}, torch.ones(4, 64)
    least = smallest_peak(module, mesh, (x,), batch="global", hardware=SLOW)
    assert explained(module, mesh, sw.Auto(memory=least), x).peak_bytes == least
    account = r"parameters 64.0 KiB, gradients 64.0 KiB, optimizer state 128.0 KiB.*\n  The largest tensor"
    with pytest.raises(sw.ShardwrightError, match=rf"(?s)\({least} bytes\).*{account}"):
        explained(module, mesh, sw.Auto(memory=least - 1), x)
