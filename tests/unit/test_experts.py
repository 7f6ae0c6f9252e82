"""Mixtures of experts: tensor parallelism splits inside them, and FSDP splits them evenly."""

import copy

import pytest
import torch
import transformers as hf
from models import decoder, text_batch
from ranks import on_ranks
from reference import assert_same_state, compiled_beside_eager

import shardwright as sw


def mixtral(**changes):
    torch.manual_seed(0)
    return decoder("mixtral", **{"num_local_experts": 3, "num_hidden_layers": 1} | changes)


@pytest.mark.parametrize("ranks", [2, 3])
def test_tensor_parallelism_splits_inside_the_experts(ranks):
    """Three ranks get shards that the vendor's kernel cannot read."""
    sw.check(mixtral(), {"tp": ranks}, sw.TensorParallel("tp"), example_inputs=text_batch())
    report = sw.explain(mixtral(), {"tp": ranks}, sw.TensorParallel("tp"), example_inputs=text_batch())
    experts = [tensor for name, tensor in report.layouts.items() if "experts" in name]
    assert len(experts) == 2 and all(tensor.placement("tp").dim > 0 for tensor in experts)


def test_no_rank_holds_much_more_than_its_share_of_mixtral():
    with torch.device("meta"):
        model, ids = (
            hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1)),
            torch.ones(1, 8, dtype=torch.long),
        )
    report = sw.explain(
        model.bfloat16(), {"dp": 64}, sw.FSDP("dp"), example_inputs={"input_ids": ids, "labels": ids}
    )
    assert report.memory["parameters"] <= 1.05 * sum(p.nbytes for p in model.parameters()) / 64
    assert report.layouts["lm_head.weight"].placement("dp").dim == 0


def test_experts_that_rest_split_on_another_dimension_train_and_resume(tmp_path):
    def train(module, optimizer):
        module(**text_batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def work(mesh):
        model, eager = compiled_beside_eager(mixtral(), mesh, batch="local")
        other = sw.compile(copy.deepcopy(eager), mesh, sw.DataParallel("dp"))
        assert model.model.layers[0].mlp.experts.down_proj.to_local().shape == (3, 32, 128)
        ours, theirs, resumed = (
            torch.optim.SGD(m.parameters(), 0.5, momentum=0.9) for m in (model, eager, other)
        )
        train(model, ours)
        sw.save_checkpoint(tmp_path / "run", model, ours)
        sw.export(model, tmp_path / "weights")
        train(eager, theirs)
        with torch.device("meta"):
            fresh = sw.shard(mixtral(), mesh, sw.FSDP("dp"))
        sw.materialize(fresh, tmp_path / "weights")
        torch.testing.assert_close([p.full_tensor() for p in fresh.parameters()], [*eager.parameters()])
        sw.load_checkpoint(tmp_path / "run", other, resumed)
        train(other, resumed)
        train(eager, theirs)
        assert_same_state(other, eager)

    on_ranks({"dp": 2}, work)
