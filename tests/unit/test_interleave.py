"""Work in two halves gives eager's answer, and leaves no collective with nothing beside it."""

import itertools

import pytest
import torch
from models import build, gpt2, llama, text_batch
from random_programs import check_random_program
from reference import plan_for
from schedules import BUSY, HALVED, use_schedule

import shardwright as sw


@pytest.mark.parametrize(
    ("name", "mesh", "sequence", "batch"),
    [
        ("llama", {"dp": 2, "tp": 2}, True, "global"),
        ("nine fused heads", {"tp": 2}, False, "local"),
        ("t5", {"ddp": 2, "dp": 2, "tp": 2}, False, "local"),
        ("vit", {"tp": 2}, True, "local"),
    ],
)
def test_models_give_eagers_answer(monkeypatch, name, mesh, sequence, batch):
    use_schedule(monkeypatch, BUSY)
    model, inputs = build(name)
    sw.check(model, mesh, plan_for(mesh, sequence=sequence), example_inputs=inputs, batch=batch, debug=True)


@pytest.mark.parametrize("rows", [1, 3])
def test_dropout_masks_stay_those_of_one_device(monkeypatch, rows):
    model, inputs = gpt2(n_layer=1, resid_pdrop=0.3, attn_pdrop=0.3, embd_pdrop=0.3), text_batch(rows)
    use_schedule(monkeypatch, HALVED)
    sw.check(model, {"tp": 2}, sw.TensorParallel("tp"), example_inputs=inputs)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_programs_with_random_layouts(monkeypatch, seed):
    use_schedule(monkeypatch, HALVED)
    check_random_program(seed)


def _uncovered(report):
    """The collectives that have no product or attention between their start and their wait."""
    lines, found = report.ir("schedule").splitlines(), []
    for index, line in enumerate(lines):
        if "start = true" in line:
            wait = f"sw.wait {line.split()[0].rstrip(',')}"
            between = itertools.takewhile(lambda other, wait=wait: wait not in other, lines[index + 1 :])
            if not any("sw.matmul" in other or "sw.attention" in other for other in between):
                found.append(line)
    return found


@pytest.mark.parametrize(("rows", "sequence"), [(4, False), (3, False), (2, True)])
def test_deeper_models_wait_no_more_often(monkeypatch, rows, sequence):
    def report(layers):
        model, plan = (
            llama(num_hidden_layers=layers, use_cache=False),
            sw.TensorParallel("tp", None, sequence),
        )
        return sw.explain(model, {"tp": 2}, plan, example_inputs=text_batch(rows), outputs="loss")

    plain = report(2)
    use_schedule(monkeypatch, HALVED)
    one, two = report(1), report(2)
    assert sum(call.bytes for call in two.collectives) == sum(call.bytes for call in plain.collectives)
    assert len(_uncovered(one)) == len(_uncovered(two))


def test_a_16_bit_sum_over_the_halves_is_rounded_once(monkeypatch):
    use_schedule(monkeypatch, HALVED)
    model = llama(num_hidden_layers=1).to(torch.bfloat16)
    report = sw.explain(model, {"tp": 2}, sw.TensorParallel("tp"), example_inputs=text_batch())
    sums = [line for line in report.ir().splitlines() if "sw.sum" in line and "dims = [0, 1]" in line]
    assert sums and all("tensor<f32" in line for line in sums)
