"""LoRA through `peft`: only the adapters are trained, and they follow eager."""

import copy

import peft
import pytest
import torch
from models import MODELS, build
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, plan_for
from training import ADAM, batch_at, train

import shardwright as sw


def with_adapters(model):
    torch.manual_seed(1)
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", fan_in_fan_out=is_gpt2)
    return peft.get_peft_model(model, config)


def optimizer_of(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **ADAM)


def check_training(mesh, name, eager, expected, folder, from_meta):
    with torch.device("meta" if from_meta else "cpu"):
        base = MODELS[name][0]() if from_meta else build(name)[0]
    model = sw.compile(with_adapters(base), mesh, plan_for(mesh), batch="global", example_inputs=batch_at(0))
    if from_meta:
        sw.materialize(model, folder / "base")
        assert_close(model(**batch_at(0)).loss, build(name)[0](**batch_at(0)).loss)
        first = {
            key: value for key, value in with_adapters(build(name)[0]).state_dict().items() if "_A" in key
        }
        assert all(model.get_parameter(key).full_tensor().std() > 0.01 for key in first)
        model.load_state_dict(first, strict=False)
    frozen = [p for key, p in model.named_parameters() if "base_layer.weight" in key]
    assert all(p.to_local().numel() < 1.4 * p.numel() / mesh.size() for p in frozen)
    assert train(model, optimizer_of(model), range(3)) == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(model, eager, 1e-4)
    assert_same_state(model, eager, 1e-4)
    with torch.no_grad(), model.disable_adapter(), eager.disable_adapter():
        assert_close(model(**batch_at(0)).logits, eager(**batch_at(0)).logits)
    sw.export(model, folder / "adapter")


@pytest.mark.parametrize(
    ("name", "axes", "from_meta"),
    [
        ("llama", {"dp": 2}, False),
        ("gpt2", {"tp": 2}, False),
        pytest.param("llama", {"dp": 2, "tp": 2}, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_lora(name, axes, from_meta, tmp_path):
    base = build(name)[0]
    base.save_pretrained(tmp_path / "base")
    eager = with_adapters(copy.deepcopy(base))
    expected = train(eager, optimizer_of(eager), range(3))
    on_ranks(axes, check_training, name, eager, expected, tmp_path, from_meta)
    assert_same_state(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), eager, 1e-4)


@pytest.mark.parametrize(
    "axes", [{"tp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_adapters_that_are_added_after_the_layouts_have_settled(axes, tmp_path):
    eager = with_adapters(build("llama")[0])
    expected = train(eager, optimizer_of(eager), range(2))

    def work(mesh):
        base = sw.compile(build("llama")[0], mesh, plan_for(mesh), batch="global", example_inputs=batch_at(0))
        model = with_adapters(base)
        assert train(model, optimizer_of(model), range(2)) == pytest.approx(expected, rel=1e-5)
        assert_same_state(model, eager, 1e-4)
        sw.export(model, tmp_path)
        with torch.no_grad():
            assert_close(
                model.merge_and_unload()(**batch_at(0)).loss, eager(**batch_at(0)).loss, tolerance=1e-4
            )

    on_ranks(axes, work)
    assert_same_state(peft.PeftModel.from_pretrained(build("llama")[0], tmp_path), eager, 1e-4)
