"""Schedules as data, and what `explain`, `check` and the planner make of a pipeline."""

import itertools
import json
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from mixtures import mixture
from models import llama, text_batch
from planning import SLOW
from reference import plan_for
from torch import nn

import shardwright as sw
from shardwright.dialects.analysis.steps import Playback
from shardwright.dialects.sw import functions, parse_module
from shardwright.sharding.costs import Link, Network
from shardwright.sharding.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHTS, finish_times, in_flight


class Stack(nn.Module):
    def __init__(self, layers=8, width=32):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(layers)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def explained(plan, ranks=4, shape=(16, 64, 32), hardware=SLOW, **options):
    inputs = torch.ones(shape)
    return sw.explain(Stack(), {"pp": ranks}, plan, example_inputs=inputs, hardware=hardware, **options)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=list(SCHEDULES))
def test_a_schedule_does_all_work_once_and_ends(schedule):
    kinds = (FORWARD, BACKWARD, WEIGHTS)[: 2 + schedule.splits_backward]
    for ranks, count in itertools.product(range(1, 7), range(1, 15)):
        homes, actions = schedule.homes(ranks), schedule.actions(ranks, count)
        for rank, own in enumerate(actions):
            stages = [stage for stage, home in enumerate(homes) if home == rank]
            assert sorted(own) == sorted(itertools.product(kinds, stages, range(count)))
        ends = finish_times(actions, defaultdict(lambda: 1.0), [0.0] * (len(homes) - 1))
        assert len(ends) == sum(map(len, actions))


def test_what_the_first_rank_holds():
    assert [in_flight(name, 4, 16)[0].held for name in ("gpipe", "1f1b")] == [16, 4]


def test_the_schedules_trade_bubbles_and_memory_as_is_known():
    reports = {name: explained(sw.PipelineParallel("pp", 8, name)) for name in (*SCHEDULES, "auto")}
    seconds = {name: report.step_seconds for name, report in reports.items()}
    assert seconds["auto"] == seconds["zero-bubble"] < seconds["interleaved"] < seconds["1f1b"]
    assert reports["1f1b"].peak_bytes < reports["gpipe"].peak_bytes
    assert explained((), 1).step_seconds > 3.2 * seconds["auto"]


def test_auto_takes_a_schedule_that_fits():
    limit = int(explained(sw.PipelineParallel("pp", 8, "zero-bubble")).peak_bytes * 0.6)
    assert explained(sw.PipelineParallel("pp", 8), memory=limit).peak_bytes <= limit


def test_an_order_that_the_verifier_accepts_pairs_its_messages():
    """Two steps of a rank trade places. The judge is the list of messages between each two ranks."""
    (func,) = functions(parse_module(explained(sw.PipelineParallel("pp", 3, "interleaved"), 2).ir()))
    tasks, draw, verdicts = func.tasks(), random.Random(0), []

    def messages(order):
        steps = " ".join(order).split()
        return [n for x in steps for n in (tasks.bodies[int(x)].sends if x.isdigit() else [int(x[1:])])]

    for _ in range(200):
        orders, rank = [list(order) for order in func.info.pipelining.orders], draw.randrange(2)
        steps = orders[rank][0].split()
        at = draw.randrange(len(steps) - 1)
        steps[at : at + 2] = steps[at + 1], steps[at]
        orders[rank][0] = " ".join(steps)
        try:
            Playback(tasks, orders)
        except sw.ShardwrightError:
            verdicts.append(False)
        else:
            verdicts.append(True)
            assert messages(orders[0]) == messages(orders[1])
    assert 20 < sum(verdicts) < 180


def test_an_output_whose_size_depends_on_a_stage_is_refused_with_its_line():
    class Picking(Stack):
        def forward(self, x):
            y = self.layers[1](self.layers[0](x))
            return y[y > 0]

    with pytest.raises(sw.ShardwrightError, match=r"(?s)depends on values.*with a mask.*test_pipelines\.py:"):
        sw.explain(Picking(2), {"pp": 2}, sw.PipelineParallel("pp", 2), example_inputs=torch.ones(4, 32))


def test_a_plan_file_keeps_the_stages(tmp_path):
    report, path = explained(sw.PipelineParallel("pp")), tmp_path / "plan.json"
    report.save_plan(path)
    record = json.loads(path.read_text())
    assert record["axes"]["pp"]["schedule"] in SCHEDULES and record["axes"]["pp"]["microbatches"] > 1
    again = explained(path)
    assert (again.layouts, again.step_seconds) == (report.layouts, report.step_seconds)
    record["axes"]["pp"]["schedule"] = "1F2B"
    path.write_text(json.dumps(record))
    with pytest.raises(sw.ShardwrightError, match=r"plan\.json: there is no schedule '1F2B'"):
        explained(path)


def test_the_report_shows_stages_bubbles_and_traffic(tmp_path):
    report = explained(sw.PipelineParallel("pp", 4, "1f1b"))
    assert "Pipeline: 1f1b, 4 micro-batches" in str(report) and "layers.7.2" in str(report)
    sent = [call.bytes for call in report.collectives if call.kind == "send"]
    assert 4 * 64 * 32 * 4 in sent
    report.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count('class="forward task') == page.count('class="backward task') == 16


def test_auto_chooses_a_pipeline_where_links_are_slow():
    link = Link(1e-7, 2e5)
    report = explained(sw.Auto(), hardware=replace(SLOW, network=Network(link, link)), shape=(16, 2, 32))
    assert "pipeline parallel" in str(report)


def test_auto_recomputes_if_nothing_else_fits(tmp_path):
    options = {"example_inputs": torch.ones(256, 32), "hardware": SLOW}
    limit = sw.explain(Stack(), {"dp": 2}, sw.FSDP("dp", keep_gathered=False), **options).peak_bytes * 0.6
    report = sw.explain(Stack(), {"dp": 2}, sw.Auto(data="dp", memory=limit), **options)
    report.save_plan(path := tmp_path / "plan.json")
    assert json.loads(path.read_text())["recompute"]["layers"] > 0
    assert sw.explain(Stack(), {"dp": 2}, path, **options).peak_bytes == report.peak_bytes <= limit


def test_micro_batches_of_one_row_stay_apart_under_sequence_parallelism():
    def activations(rows):
        plan = [sw.PipelineParallel("pp", rows, "1f1b"), sw.TensorParallel("tp", sequence=True)]
        options = {"example_inputs": text_batch(rows, 64), "outputs": "loss"}
        return sw.explain(llama(use_cache=False), {"pp": 2, "tp": 2}, plan, **options).memory["activations"]

    assert activations(16) < 1.5 * activations(4)


@pytest.mark.parametrize(
    "axes",
    [
        {"dp": 2, "ep": 2, "cp": 2},
        pytest.param({"pp": 2, "dp": 2, "ep": 2, "cp": 2, "tp": 2}, marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_many_roles_on_one_mesh(axes):
    plan = [sw.PipelineParallel("pp", 2) if entry.axis == "pp" else entry for entry in plan_for(axes)]
    sw.check(mixture("qwen2_moe"), axes, plan, example_inputs=text_batch(8, 8), batch="global")


def test_on_five_axes_gradients_are_scattered_before_replicas_sum_them():
    axes = {"pp": 2, "ddp": 2, "dp": 2, "ep": 2, "cp": 2}
    plan = [sw.PipelineParallel("pp", 2) if entry.axis == "pp" else entry for entry in plan_for(axes)]
    report = sw.explain(mixture("mixtral"), axes, plan, example_inputs=text_batch(4, 8))
    sums = [call for call in report.collectives if call.kind == "all_reduce" and call.phase == "backward"]
    assert {call.axes for call in sums} == {("ddp",)}
