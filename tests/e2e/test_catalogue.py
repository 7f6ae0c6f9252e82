"""A few architectures of each kind from `make test-models`, and the sweep's own verdicts."""

import json
import time

import model_sweep
import pytest
import torch
from catalogue import ARCHITECTURES, VISION_LANGUAGE, build
from model_sweep import MESHES, examine_in_isolation, train_beside_eager
from ranks import on_ranks


@pytest.mark.parametrize("name", ["deepseek_v3", "llava", "gemma3", "beit"])
def test_compiles_whole(name):
    train_beside_eager(None, *build(name))


@pytest.mark.parametrize(("name", "plan"), [("falcon", "fsdp"), ("distilbert", "tensor")])
def test_compiles_whole_on_ranks(name, plan):
    on_ranks(MESHES[plan], train_beside_eager, *build(name))


@pytest.mark.slow
@pytest.mark.fallback
@pytest.mark.parametrize("plan", ["fsdp", "data", "tensor"])
@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "wav2vec2", "whisper", "switch_transformers"])
def test_is_right(name, plan):
    on_ranks(MESHES[plan], train_beside_eager, *build(name))


def test_the_two_steps_differ_in_values_and_padding():
    assert ARCHITECTURES["llava"][0] == VISION_LANGUAGE
    make_batch = build("llava")[1]
    first, second = make_batch(0), make_batch(1)
    assert not any(
        torch.equal(first[key], second[key]) for key in ("input_ids", "attention_mask", "pixel_values")
    )


class Counting(torch.nn.Linear):
    """Each copy of it gives another answer, so the reference does too."""

    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x) * Counting.calls


class Clocked(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * (time.time() > 0)


def building(monkeypatch, kind):
    monkeypatch.setattr(model_sweep, "build", lambda name: (kind(2, 2), lambda seed: {"x": torch.ones(2)}))


@pytest.mark.fallback
def test_a_fallback_is_reported_with_its_line(monkeypatch):
    building(monkeypatch, Clocked)
    outcome, (reason,) = examine_in_isolation("llama", "single", 60, 64)
    assert outcome == "fallback" and "test_catalogue.py" in reason and "time.time" in reason


def test_a_wrong_answer_fails_the_sweep_and_is_kept(monkeypatch, tmp_path, capsys):
    building(monkeypatch, Counting)
    monkeypatch.setattr(model_sweep, "warm_up", lambda: None)
    results = tmp_path / "results"
    monkeypatch.setattr("sys.argv", ["", "llama", "--plans", "single", "--results", str(results)])
    assert [model_sweep.main(), model_sweep.main()] == [1, 1]
    assert json.loads(results.read_text())["outcome"] == "wrong"
    assert "1 wrong" in capsys.readouterr().out
