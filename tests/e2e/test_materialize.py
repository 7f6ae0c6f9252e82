"""A model that was built on the meta device gets its values a shard at a time, and exports them again."""

import copy

import pytest
import torch
import transformers as hf
from models import MODELS, build, gpt2, llama
from ranks import on_ranks
from reference import assert_close, assert_same_state, assert_same_step, plan_for
from safetensors.torch import load_file, save_file
from torch import nn
from training import batch_at, own_loss, resident_growth

import shardwright as sw


def on_meta(make, mesh=None):
    with torch.device("meta"):
        model = make()
    if mesh is not None:
        sw.compile(model, mesh, plan_for(mesh), batch="global", example_inputs=batch_at(0))
    return model


def check_round_trip(mesh, name, eager, source, exported):
    model = on_meta(MODELS[name][0], mesh)
    parameters = list(model.parameters())
    sw.materialize(model, source)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert_same_state(model, eager, 0)
    for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
        assert_close(ours, theirs, "a buffer", 0)
    assert_same_step(model, eager, loss=own_loss, **batch_at(0))
    sw.export(model, exported)


@pytest.mark.parametrize(
    ("name", "axes"), [("nine heads", {"tp": 2}), ("nine fused heads", {"dp": 2, "tp": 2})], ids=str
)
def test_from_a_folder_and_back(name, axes, tmp_path):
    eager, _ = build(name)
    eager.save_pretrained(tmp_path / "source", max_shard_size="100KB")
    on_ranks(axes, check_round_trip, name, eager, tmp_path / "source", tmp_path / "exported")
    opened, notes = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert not any(notes.values())
    assert_same_state(opened, eager, 0)
    assert load_file(tmp_path / "exported/model.safetensors").keys() == {
        n for n, _ in eager.named_parameters()
    }


def check_initialized(mesh, make, expected):
    model = on_meta(make, mesh)
    torch.manual_seed(mesh.get_rank())
    assert_same_state(sw.materialize(model), expected, 0)


def test_initial_values_do_not_depend_on_the_plan():
    model = on_meta(gpt2)
    torch.manual_seed(0)
    expected = sw.materialize(model)
    block = expected.transformer.h[0]
    assert block.attn.c_attn.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert block.attn.c_proj.weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert expected.lm_head.weight is expected.transformer.wte.weight
    for axes in ({"dp": 3}, {"dp": 2, "tp": 2}):
        on_ranks(axes, check_initialized, gpt2, expected)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Parameter(torch.empty(6, 4)) for _ in range(3))
        self.reset_parameters()

    def reset_parameters(self):
        for half in self.first.chunk(2):
            nn.init.orthogonal_(half)
        nn.init.trunc_normal_(self.second)
        self.first.data[1].zero_()
        self.third.data = self.first * self.second
        self.register_buffer("table", torch.arange(4.0).cos(), persistent=False)


def test_initializers_give_what_the_constructor_would():
    def make():
        return nn.Sequential(nn.Embedding(9, 4, padding_idx=2), nn.Linear(4, 4), nn.BatchNorm1d(4), Unusual())

    def check(mesh):
        model = sw.shard(on_meta(make), mesh, plan_for(mesh))
        torch.manual_seed(0)
        sw.materialize(model)
        torch.manual_seed(0)
        assert_same_state(model, eager := make(), 0)
        assert torch.equal(model[3].table, eager[3].table)

    on_ranks({"dp": 2}, check)


def test_what_no_initializer_sets_is_an_error():
    class Lost(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("table", torch.arange(4.0), persistent=False)

    model = on_meta(Lost)
    with pytest.raises(sw.ShardwrightError, match="nothing gives 'table' a value"):
        sw.materialize(model)
    with pytest.raises(sw.ShardwrightError, match="nothing gives 'table' a value"):
        sw.materialize(model, lambda module: module.table[:2].zero_())
    assert model.weight.is_meta
    assert sw.materialize(model, lambda module: module.table.fill_(3)).table.tolist() == [3] * 4


def check_refusals(mesh, folder):
    model, _ = build("llama")
    eager = copy.deepcopy(model)
    sw.shard(model, mesh, plan_for(mesh))
    with pytest.raises(
        sw.ShardwrightError,
        match=r"(?s)up_proj.weight' is stored with shape \[3, 64\].*norm.weight' is missing",
    ):
        sw.materialize(model, folder / "wrong.safetensors")
    with pytest.raises(sw.ShardwrightError, match="no weights at"):
        sw.materialize(model, folder / ("absent" if mesh.get_rank() else "right.safetensors"))
    with pytest.raises(sw.ShardwrightError, match="cannot read"):
        sw.materialize(model, folder / "cut.safetensors")
    assert_same_state(model, eager, 0)
    unsettled = sw.shard(on_meta(llama), mesh, plan_for(mesh))
    with pytest.raises(sw.ShardwrightError, match="example_inputs"):
        sw.materialize(unsettled, folder / "right.safetensors")


def test_bad_files_are_refused_on_every_rank_before_anything_changes(tmp_path):
    state = llama().state_dict()
    save_file(state, tmp_path / "right.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "right.safetensors").read_bytes()[:-9])
    del state["model.norm.weight"]
    save_file(state, tmp_path / "headless.safetensors")
    save_file(
        state | {"model.layers.1.mlp.up_proj.weight": torch.zeros(3, 64)}, tmp_path / "wrong.safetensors"
    )
    on_ranks({"tp": 2}, check_refusals, tmp_path)
    model = sw.materialize(on_meta(llama), tmp_path / "headless.safetensors", strict=False)
    assert torch.equal(model.lm_head.weight, state["lm_head.weight"]) and (model.model.norm.weight == 1).all()


def test_no_rank_ever_holds_the_whole_model(tmp_path):
    def make():
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(48)))

    def measure(mesh):
        first, second = (sw.shard(on_meta(make), mesh, plan_for(mesh)) for _ in range(2))
        return (
            resident_growth(lambda: sw.materialize(first)),
            resident_growth(lambda: sw.export(first, tmp_path)),
            resident_growth(lambda: sw.materialize(second, tmp_path)),
        )

    whole = 48 * 4 << 20
    shares = [[growth / whole for growth in rank] for rank in on_ranks({"dp": 4}, measure)]
    print("initialize, export, load:", shares)
    assert max(map(max, shares)) < 0.45
