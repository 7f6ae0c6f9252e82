"""The IR of real models: it round-trips, and the verifier refuses any stale type in it."""

import random
import re
import subprocess
import sys

import pytest
import torch
from models import build
from torch import nn

import shardwright as sw
from shardwright.dialects.sw import parse_module, print_module
from shardwright.tools.opt import main

PLAN = [sw.FSDP("dp"), sw.TensorParallel("tp")]
RESULT = re.compile(r"= (sw\.\w+) .* : !sw\.tensor<(\w+)\[([^>]*)>")


@pytest.fixture(scope="module")
def report():
    model, batch = build("gpt2")
    del model.transformer.h[1]
    return sw.explain(model, {"dp": 2, "tp": 2}, PLAN, example_inputs=batch, batch="global")


def test_every_stage_round_trips(report):
    assert (report.stages[0], report.stages[-1]) == ("import", "final")
    for stage in report.stages:
        module = parse_module(report.ir(stage))
        module.verify()
        assert print_module(module) == report.ir(stage)


def test_ops_carry_the_users_line_and_module(report):
    matmuls = [line for line in report.ir("final").splitlines() if "sw.matmul" in line]
    assert all(re.search(r'loc\("[\w.]+"\("[^"]+\.py":\d+', line) for line in matmuls)
    assert sum('"transformer.h.0.mlp.c_fc"' in line for line in matmuls) == 3


def test_the_driver_runs_the_same_passes(report, tmp_path, capsys):
    (path := tmp_path / "step.mlir").write_text(report.ir("import"))
    passes = "sw-fsdp{axis=dp batch=global},sw-tensor-parallel{axis=tp},sw-lower{fuse=false}"
    assert main([str(path), "-p", passes]) == 0

    def op_names(text):
        return re.findall(r"(?<!!)sw\.\w+", text)

    assert op_names(capsys.readouterr().out) == op_names(report.ir("final"))


def mutations(dtype, rest):
    """Another dtype, another size and another layout."""
    yield f"{'f64' if dtype == 'f32' else 'f32'}[{rest}"
    yield f"{dtype}[1{rest}" if re.match(r"\d+[,\]@]", rest) and " then " not in rest else None
    yield f"{dtype}[{re.sub(r' varying.*', '', rest)}" if "varying" in rest else None
    yield (
        f"{dtype}[{rest} partial[tp]"
        if "tp" not in rest and rest.endswith("]") and "partial" not in rest
        else None
    )


@pytest.mark.parametrize("stage", ["import", "propagate", "final"])
def test_a_changed_result_type_is_refused(report, stage):
    lines = report.ir(stage).splitlines()
    results = [(index, found) for index, line in enumerate(lines) if (found := RESULT.search(line))]
    one_of_each = {
        found[1]: (index, found) for index, found in random.Random(0).sample(results, len(results))
    }
    assert len(one_of_each) > 15
    for index, found in one_of_each.values():
        name, dtype, rest = found.groups()
        changed = random.Random(index).choice([*filter(None, mutations(dtype, rest))])
        line = lines[index][: found.start(2)] + changed + lines[index][found.end(3) :]
        with pytest.raises(sw.ShardwrightError) as caught:
            parse_module("\n".join([*lines[:index], line, *lines[index + 1 :]])).verify()
        written, _, inferred = str(caught.value).partition("inferred as")
        assert f":{index + 1}: {name}:" in written and f"<{dtype}[{rest}>" in inferred
        assert f"<{changed.partition(' partial[tp]')[0].partition(' varying')[0]}" in written


@pytest.mark.parametrize("stage", ["decompose-reshards", "partition"])
def test_a_deleted_all_gather_is_refused(stage):
    mlp = nn.Sequential(nn.Linear(12, 12), nn.GELU(), nn.Linear(12, 8))
    text = sw.explain(mlp, {"dp": 2}, PLAN[:1], example_inputs=(torch.ones(4, 12),)).ir(stage)
    gathers = list(re.finditer(r"(%\d+) = sw\.all_gather (%\d+) .*\n", text))
    assert len(gathers) == 4
    for gather in gathers:
        without = re.sub(rf"{gather[1]}\b", gather[2], text.replace(gather[0], "\n"))
        with pytest.raises(sw.ShardwrightError):
            parse_module(without).verify()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("sw.func @f (%x: !sw.tensor<f32[4,]>) {}", [], "(?s)bad.mlir:1:.*expected a size"),
        ("sw.func @f (%x: !sw.tensor<float[4]>) {}", [], "expected an element type: f64, f32"),
        ("sw.func @f mesh() {version = 9} () {}", [], "format version 9"),
        ("sw.func @f () {}", ["-p", "sw-shard"], "The passes are: .*sw-fsdp"),
        ("sw.func @f () {}", ["-p", "sw-fsdp"], "axis"),
    ],
)
def test_malformed_input_gets_a_short_message(text, arguments, message, tmp_path, capsys):
    (path := tmp_path / "bad.mlir").write_text(text)
    assert main([str(path), *arguments]) == 1
    error = capsys.readouterr().err
    assert re.search(message, error) and len(error) < 700


def test_the_driver_starts_without_torch(report, tmp_path):
    (path := tmp_path / "step.mlir").write_text(report.ir("plan"))
    arguments = [str(path), "-p", "sw-lower", "-t", "python"]
    code = (
        f"import sys, shardwright.tools.opt as opt; sys.exit(opt.main({arguments}) or 'torch' in sys.modules)"
    )
    assert (
        "def backward"
        in subprocess.run(
            [sys.executable, "-c", code], check=True, capture_output=True, text=True, cwd=tmp_path
        ).stdout
    )
