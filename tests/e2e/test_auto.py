"""`sw.Auto` on real ranks: it gives eager's answers, and all ranks use one rank's plan."""

import copy
import sys

import models
import pytest
import torch
import torch.distributed as dist
from cases import CASES, mlp
from planning import SLOW, smallest_peak
from ranks import on_ranks
from reference import TOLERANCE, assert_close, assert_same_gradients, assert_same_step
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright.api.plans import PlannedAxis
from shardwright.passes import pipeline
from shardwright.passes.plan.auto import search as auto_search
from shardwright.passes.plan.choice import AxisChoice
from shardwright.sharding.roles import AUTO


def check_cases(mesh, plan, stride=1):
    for name, case in list(CASES.items())[::stride]:
        torch.manual_seed(0)
        module, args = case()
        reference = copy.deepcopy(module)
        if "dropout" in name:
            sw.compile(reference, kernels="aten")
        try:
            sw.compile(module, mesh, plan, batch="global")
            tolerance = TOLERANCE[torch.bfloat16] if "autocast" in name else None
            assert_same_step(module, reference, *args, tolerance=tolerance)
        except Exception as error:
            error.add_note(f"in {name}")
            raise


@pytest.mark.parametrize(
    "axes", [{"tp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_the_hard_cases_match_eager(axes, monkeypatch):
    monkeypatch.setattr(auto_search, "EXHAUSTIVE_OPS", 0)
    on_ranks(axes, check_cases, sw.Auto(hardware=SLOW), 1 if len(axes) == 1 else 4)


@pytest.mark.slow
def test_the_hard_cases_match_eager_when_every_value_is_split_for_its_memory():
    axes = {"dp": 2, "tp": 2}
    plan = [PlannedAxis(AxisChoice(axis, AUTO, price=1e-3, hardware=SLOW)) for axis in axes]
    on_ranks(axes, check_cases, plan)


def _count_searches():
    searches, search = [], pipeline.search
    pipeline.search = lambda *args: searches.append(1) or search(*args)
    return searches


def _mean_gradients(model, eager, batches):
    """Each rank runs its own of `batches`, and eager runs all."""
    model.zero_grad()
    eager.zero_grad()
    losses = [eager(**batch).loss for batch in batches]
    (sum(losses) / len(losses)).backward()
    index = dist.get_rank() * len(batches) // dist.get_world_size()
    loss = model(**batches[index]).loss
    loss.backward()
    assert_close(loss, losses[index])
    assert_same_gradients(model, eager)


def train_on_uneven_batches(mesh, plan):
    searches = _count_searches()
    torch.manual_seed(0)
    model = models.llama(num_hidden_layers=1)
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, plan, outputs="loss")
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (model, eager)]
    layouts = []
    # In the second step the first rank compiles alone, and in the third the other.
    for step, rows in enumerate([(2, 6), (9, 6), (9, 3)]):
        _mean_gradients(model, eager, [models.text_batch(count, seed=step) for count in rows])
        layouts.append([parameter.placements for parameter in model.parameters()])
        for optimizer in optimizers:
            optimizer.step()
    assert layouts[0] == layouts[1] == layouts[2]
    return len(searches), model.forward.owner.decisions.made, layouts[0]


@pytest.mark.slow
def test_the_rank_with_the_largest_batch_solves_once_for_all():
    plan = [sw.FSDP("dp"), sw.Auto("tp", hardware=SLOW, memory=550_000)]
    results = on_ranks({"dp": 2, "tp": 2}, train_on_uneven_batches, plan)
    assert [searches for searches, *_ in results] == [0, 0, 1, 0]
    assert all(result[1][pipeline.RECIPE] == results[0][1][pipeline.RECIPE] for result in results)
    assert results[0][1][pipeline.RECIPE].peak_bytes <= 550_000
    assert Replicate() not in results[0][2][0], "the embedding rests split along both axes"


@pytest.mark.slow
def test_fsdp_keeps_the_same_bytes_on_ranks_whose_batches_differ():
    model = models.llama(num_hidden_layers=1)

    def peak(rows, keep):
        plan = sw.FSDP("dp", keep_gathered=keep, bucket_bytes=0)
        batch = models.text_batch(rows)
        return sw.explain(model, {"dp": 2}, plan, example_inputs=batch, outputs="loss").peak_bytes

    memory = (peak(6, False) + peak(6, True)) // 2
    assert peak(2, True) < memory, "on its own, the rank with the small batch would keep everything"
    results = on_ranks({"dp": 2}, train_on_uneven_batches, sw.FSDP("dp", memory=memory, bucket_bytes=0))
    first, second = (made[pipeline.KEEP_BYTES] for _, made, _ in results)
    assert 0 < first == second < sys.maxsize


def refuse_and_recover(mesh, least):
    module, x = mlp(), torch.randn(8, 8)
    eager = copy.deepcopy(module)
    sw.compile(module, mesh, sw.Auto(memory=least), batch="global")
    with pytest.raises(sw.ShardwrightError, match="no plan fits"):
        module(torch.randn(4096, 8))
    assert_same_step(module, eager, x)


def test_every_rank_hears_that_nothing_fits_and_the_module_stays_usable():
    least = smallest_peak(mlp(), {"tp": 2}, (torch.randn(8, 8),), batch="global")
    on_ranks({"tp": 2}, refuse_and_recover, least)


def keep_pins(mesh):
    module, x = mlp(bias=True), torch.randn(8, 8)
    eager = copy.deepcopy(module)
    pins = sw.TensorParallel("tp", {"0.weight": Shard(1), "2.weight": Replicate()})
    sw.compile(module, mesh, [pins, sw.Auto("tp", hardware=SLOW)], example_inputs=(x,))
    for rows in (8, 5):
        assert [module[index].weight.placements for index in (0, 2)] == [(Shard(1),), (Replicate(),)]
        assert_same_step(module, eager, x[:rows])


def test_pinned_layouts_stand():
    on_ranks({"tp": 2}, keep_pins)


def replicate_then_reuse(mesh, path):
    """With room to spare, the planner replicates what rested split until it had run."""
    module, x = mlp(), torch.randn(8, 8)
    module.unused = torch.nn.Parameter(torch.randn(4))
    eager, twin = copy.deepcopy(module), copy.deepcopy(module)
    sw.compile(module, mesh, sw.Auto(data="dp"))
    assert module.unused.placements == (Shard(0),)
    assert_same_step(module, eager, x)
    assert {parameter.placements for parameter in module.parameters()} == {(Replicate(),)}
    searches = _count_searches()
    report = sw.explain(sw.compile(module, mesh, sw.Auto(data="dp")), example_inputs=(x,))
    assert_same_step(module, eager, x)
    assert not searches
    report.save_plan(path := f"{path}{dist.get_rank()}")
    assert_same_step(sw.compile(twin, mesh, path), eager, x)
    assert sw.explain(twin, example_inputs=(x,)).layouts == report.layouts


def test_the_answer_outlives_a_second_compile_and_goes_into_a_file(tmp_path):
    on_ranks({"dp": 2}, replicate_then_reuse, tmp_path / "plan")


def run_model(mesh, name, plan):
    model, batch = models.build(name)
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, plan, batch="global")
    assert_same_step(model, eager, loss=lambda output: output.loss, **batch)


@pytest.mark.parametrize("name", ["nine fused heads", "resnet"])
def test_models_match_eager_with_a_layout_for_each_op(name):
    on_ranks({"tp": 2}, run_model, name, [PlannedAxis(AxisChoice("tp", AUTO, price=1e-7, hardware=SLOW))])
