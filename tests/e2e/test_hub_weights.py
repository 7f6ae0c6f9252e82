"""Weights as the hub has them: renamed, merged, quantized, or given by name."""

import copy
import json
import os

import pytest
import torch
from catalogue import build
from model_sweep import assert_round_trip
from models import llama
from ranks import on_ranks
from reference import assert_same_state, plan_for, random_layouts
from safetensors.torch import load_file, save_file

import shardwright as sw
from shardwright.runtime import progress
from shardwright.runtime.tensors import weights

RENAMED = ["mixtral", "qwen3_moe", "olmoe", "gemma3", "gpt_neox"]


def blank(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


@pytest.mark.parametrize(
    "axes", [{"dp": 3}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_the_round_trip_through_transformers_names(axes, tmp_path):
    def work(mesh, models):
        for name, model in models.items():
            assert_round_trip(mesh, model, tmp_path / name, plan_for(mesh, random_layouts(model, 0)))

    on_ranks(axes, work, {name: build(name)[0] for name in RENAMED})


def test_each_rank_reads_only_its_slices_of_merged_experts(tmp_path, monkeypatch):
    model, read, counts = build("mixtral")[0], weights._read, []
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(weights, "_read", lambda *where: counts.append((x := read(*where)).numel()) or x)

    def work(mesh):
        filled = sw.materialize(
            sw.compile(blank(model), mesh, plan_for(mesh, random_layouts(model, 1))), tmp_path
        )
        assert sum(counts) == sum(p.to_local().numel() for p in filled.parameters()) < model.num_parameters()
        assert_same_state(filled, model, 0)

    on_ranks({"tp": 2}, work)


def test_an_expert_that_is_missing_is_an_error(tmp_path):
    model = build("mixtral")[0]
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    save_file({k: v for k, v in stored.items() if ".experts.0." not in k}, tmp_path / "less.safetensors")
    with pytest.raises(sw.ShardwrightError, match=r"experts.gate_up_proj' is stored with shape"):
        sw.materialize(blank(model), tmp_path / "less.safetensors")


def test_blockwise_float8_is_dequantized(tmp_path):
    model = build("mixtral")[0]
    model.save_pretrained(tmp_path / "plain"), model.save_pretrained(tmp_path / "float8")
    plain = load_file(tmp_path / "plain/model.safetensors")
    coded = dict(plain)
    for name, weight in [
        (name, weight) for name, weight in plain.items() if "layers" in name and weight.dim() == 2
    ]:
        rows, columns = weight.shape
        scales = coded[f"{name}_scale_inv"] = torch.rand(-(-rows // 5), -(-columns // 7)) / 100
        coded[name] = (weight * 100).to(torch.float8_e4m3fn)
        plain[name] = coded[name].float() * torch.kron(scales, torch.ones(5, 7))[:rows, :columns]
    (
        save_file(plain, tmp_path / "plain/model.safetensors"),
        save_file(coded, tmp_path / "float8/model.safetensors"),
    )
    with pytest.raises(sw.ShardwrightError, match=r"is quantized: .*weight_scale_inv' holds scales"):
        sw.materialize(blank(model), tmp_path / "float8")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [5, 7]}}
    (tmp_path / "float8/config.json").write_text(json.dumps(config))
    expected = type(model).from_pretrained(tmp_path / "plain")

    def work(mesh):
        sharded = sw.compile(blank(model), mesh, plan_for(mesh, random_layouts(model, 2)))
        sharded.config.quantization_config = config["quantization_config"]
        assert_same_state(sw.materialize(sharded, tmp_path / "float8"), expected, 0)
        sw.export(sharded, tmp_path / "export")
        assert "quantization" not in (tmp_path / "export/config.json").read_text()

    on_ranks({"tp": 2}, work)


@pytest.mark.parametrize(
    ("dtype", "others"),
    [
        (torch.float8_e4m3fn, ["weight_scale"]),
        (torch.float8_e4m3fn, ["scale"]),
        (torch.int8, ["SCB"]),
        (torch.int8, []),
        (None, ["qweight", "scales"]),
    ],
)
def test_other_quantized_files_are_refused(dtype, others, tmp_path):
    stored = {f"0.{name}": torch.ones(4, 1) for name in others}
    save_file(
        stored | ({"0.weight": torch.ones(4, 4).to(dtype)} if dtype else {}), tmp_path / "w.safetensors"
    )
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False, device="meta"))
    with pytest.raises(sw.ShardwrightError, match="is quantized"):
        sw.materialize(model, tmp_path / "w.safetensors", strict=False)
    assert model[0].weight.is_meta


def test_a_hub_name(tmp_path, monkeypatch):
    from huggingface_hub import constants

    model, cached, commit = llama(), tmp_path / "models--someone--small", "0" * 40
    model.save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.fspath(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_state(sw.materialize(blank(model), "someone/small"), model, 0)
    with pytest.raises(sw.ShardwrightError, match="no weights at someone/other, and the hub gives none"):
        sw.materialize(blank(model), "someone/other")


@pytest.mark.parametrize("delay", [0, 60])
def test_only_long_loads_and_saves_show_progress(delay, tmp_path, monkeypatch, capsys):
    model = torch.nn.Linear(4, 4)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    for label, action in [
        ("Exporting", lambda: sw.export(model, tmp_path)),
        ("Loading", lambda: sw.materialize(model, tmp_path)),
        ("Saving", lambda: sw.save_checkpoint(tmp_path, model)),
        ("Loading", lambda: sw.load_checkpoint(tmp_path, model)),
    ]:
        action()
        shown = capsys.readouterr().err
        assert shown == "" if delay else f"{label}: 100%" in shown
