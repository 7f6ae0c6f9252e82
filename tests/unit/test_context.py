"""Context parallelism gives one process's answer in each form of attention, and shares out the work."""

import pytest
import torch
import transformers as hf
from models import bert, build, decoder, gpt2, llama, text_batch
from reference import plan_for
from schedules import use_form

import shardwright as sw

CP = sw.ContextParallel("cp")


def packed(length):
    ids = text_batch(2, length)["input_ids"]
    return {"input_ids": ids, "labels": ids, "position_ids": (torch.arange(length) % 9).expand(2, -1)}


def unmasked(length):
    ids = text_batch(1, length)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def falcon():
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    return hf.FalconForCausalLM(hf.FalconConfig(**sizes, alibi=True, multi_query=False))


ONE = {"num_hidden_layers": 1, "use_cache": False}
MODELS = {
    "padded": (lambda: llama(**ONE), lambda: text_batch(3, 25)),
    "causal": (lambda: llama(**ONE), lambda: unmasked(24)),
    "packed": (lambda: llama(**ONE), lambda: packed(24)),
    "window": (lambda: decoder("mistral", sliding_window=5, **ONE), lambda: text_batch(2, 23)),
    "encoder": (bert, lambda: unmasked(23)),
    "alibi": (falcon, lambda: text_batch(2, 19)),
}


@pytest.mark.parametrize("form", ["heads", "gathered", "ring"])
@pytest.mark.parametrize("name", MODELS)
def test_each_form_of_attention(monkeypatch, name, form):
    use_form(monkeypatch, form)
    model, batch = (make() for make in MODELS[name])
    sw.check(model, {"cp": 2 + (name == "window")}, CP, example_inputs=batch)


@pytest.mark.parametrize("name", ["t5", "vit", "nine fused heads"])
def test_other_kinds_of_model(name):
    model, batch = build(name)
    sw.check(model, {"cp": 2}, CP, example_inputs=batch)


def test_dropout_masks_are_one_devices():
    model = gpt2(n_layer=1, resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2)
    sw.check(model, {"cp": 3}, CP, example_inputs=text_batch(2, 13))


@pytest.mark.parametrize("form", ["heads", "ring"])
@pytest.mark.parametrize("batch", ["local", "global"])
def test_with_fsdp_and_tensor_parallelism(monkeypatch, form, batch):
    use_form(monkeypatch, form)
    mesh = {"dp": 2, "cp": 2, "tp": 2}
    sw.check(llama(**ONE), mesh, plan_for(mesh), example_inputs=text_batch(2, 24), batch=batch)


def report_of(length, ranks, plan=CP, memory=None, **sizes):
    with torch.device("meta"):
        model = llama(**{"hidden_size": 256, "intermediate_size": 688, "use_cache": False} | sizes)
        ids = torch.ones(1, length, dtype=torch.long)
    batch = {"input_ids": ids, "attention_mask": ids.clone(), "labels": ids}
    return sw.explain(model, {"cp": ranks}, plan, example_inputs=batch, outputs="loss", memory=memory)


@pytest.mark.parametrize(
    ("heads", "groups", "kind"), [(8, 4, "all_to_all"), (16, 1, "all_gather"), (3, 3, "all_gather")]
)
def test_the_form_that_sends_less_is_chosen(heads, groups, kind):
    report = report_of(4096, 2, num_attention_heads=heads, num_key_value_heads=groups, hidden_size=48 * heads)
    lines = [
        line for line in report.ir("partition").splitlines() if "self_attn" in line and "purpose" not in line
    ]
    assert {name for name in ("all_to_all", "all_gather") if any(f"sw.{name}" in x for x in lines)} == {kind}
    assert report.unsplit == []


@pytest.mark.parametrize(("heads", "groups"), [(16, 16), (8, 4), (4, 4)])
def test_sixteen_times_the_tokens_on_sixteen_ranks_take_little_more_memory(heads, groups):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups}
    assert report_of(16 * 4096, 16, **sizes).peak_bytes < 1.5 * report_of(4096, 1, **sizes).peak_bytes


def test_the_planner_splits_a_sequence_that_nothing_else_fits():
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    by_hand = report_of(1 << 17, 8, **sizes)
    chosen = report_of(1 << 17, 8, sw.Auto(memory=1.05 * by_hand.peak_bytes), **sizes)
    assert chosen.step_seconds <= 1.01 * by_hand.step_seconds and "context parallel" in str(chosen)


class Scans(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x).tanh().cumsum(1).sin())


def test_a_scan_is_gathered_and_listed():
    x = torch.randn(2, 64, 4)
    sw.check(Scans(), {"cp": 2}, CP, example_inputs=x)
    report = sw.explain(Scans(), {"cp": 2}, CP, example_inputs=x)
    assert "aten.cumsum.default" in [found.op for found in report.unsplit]
    assert "whole sequence" in str(report)
