"""A schedule is tuned only where the timing model says that it pays, and within the memory."""

import re
from dataclasses import replace

import pytest
import torch
from models import llama
from planning import SLOW

import shardwright as sw
from shardwright.api import explain as explaining
from shardwright.api.explain import dry_run
from shardwright.api.ranks.learning import conclusion
from shardwright.api.reporting.report import Report
from shardwright.api.settings import Settings
from shardwright.passes.stages import Schedule
from shardwright.runtime.comm.stopwatch import PhaseTimes, Transfer, least_bandwidth
from shardwright.sharding.costs import Link, Network

MIB = 1 << 20


def machine(bandwidth):
    link = Link(1e-6, bandwidth)
    return replace(SLOW, flops_32=1e11, bandwidth=1e11, cache_bandwidth=1e11, network=Network(link, link))


def usual_and_tuned(plan, hardware, **options):
    with torch.device("meta"):
        model = llama(hidden_size=512, intermediate_size=1536, num_hidden_layers=4, use_cache=False)
        ids = torch.zeros(4, 64, dtype=torch.long)
    batch, options = {"input_ids": ids, "labels": ids}, {"outputs": "loss", **options}
    usual = Report("", *dry_run(model, {"x": 2}, plan, batch, options, None), hardware)
    return usual, sw.explain(model, {"x": 2}, plan, example_inputs=batch, hardware=hardware, **options)


@pytest.mark.parametrize(("plan", "bandwidth"), [(sw.FSDP, 3e8), (sw.TensorParallel, 1e8)])
def test_only_a_slow_link_changes_the_program(plan, bandwidth):
    usual, tuned = usual_and_tuned(plan("x"), machine(bandwidth))
    assert tuned.step_seconds < 0.95 * usual.step_seconds
    assert tuned.peak_bytes <= 1.02 * usual.peak_bytes
    usual, tuned = usual_and_tuned(plan("x"), machine(1e12))
    assert tuned.source == usual.source


def test_spare_memory_buys_time_within_the_budget():
    _, plain = usual_and_tuned(sw.FSDP("x"), machine(2e8))
    _, roomy = usual_and_tuned(sw.FSDP("x"), machine(2e8), memory=1.3 * plain.peak_bytes)
    assert roomy.step_seconds < plain.step_seconds and roomy.peak_bytes <= 1.3 * plain.peak_bytes


def test_a_learned_schedule_gives_way_to_the_budget(monkeypatch):
    plan, hardware = sw.DataParallel("x", bucket_bytes=0), machine(1e12)
    with pytest.raises(sw.ShardwrightError, match="even with recomputation") as error:
        usual_and_tuned(plan, hardware, memory=1)
    least = (float(re.search(r"needs ([\d.]+) MiB", str(error.value))[1]) + 0.1) * MIB
    learned = Schedule(late_bytes=1 << 30, reductions=1000)
    monkeypatch.setattr(explaining, "Settings", lambda *a, **k: Settings(*a, **k | {"schedule": learned}))
    assert usual_and_tuned(plan, hardware, memory=least)[0].peak_bytes <= least


def test_a_late_rank_or_a_late_wait_does_not_lower_the_bandwidth():
    late_rank, on_time = Transfer(MIB, 0, 0, 5), Transfer(MIB, 6, 6, 7)
    assert least_bandwidth([late_rank, on_time, Transfer(MIB, 8, 12, 12)]) == MIB
    # These queue behind each other.
    assert least_bandwidth([Transfer(MIB, 0, 0, 2), Transfer(3 * MIB, 0, 2, 4)]) == MIB


def test_the_rank_that_waits_least_is_the_slowest():
    def step(waited, lost=0.1, bandwidth=100.0):
        return PhaseTimes(1.0, waited, lost, {"x": 100.0}, {"x": bandwidth})

    assert conclusion([step(0.9), step(0.5, bandwidth=80)]) == (1, 1.0, 0.9, {"x": 100})
    assert conclusion([step(0.9), step(0.01)]) is None
