"""`.mlir` and plan files: old ones are read, however they were saved, and bad ones get a message."""

import ast
import codecs
import json
import tracemalloc

import fuzz
import pytest
import torch
from fuzz import MESH, PLAN, STAGED_PLAN, planned_model

import shardwright as sw
from shardwright.sharding import json_file
from shardwright.tools import opt

SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a byte order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16, as PowerShell redirects": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def run_opt(tmp_path, capsys):
    def run(content, *arguments, status=0):
        (path := tmp_path / "é.mlir").write_bytes(content if isinstance(content, bytes) else content.encode())
        assert opt.main([str(path), *arguments]) == status
        return capsys.readouterr()[status]

    return run


@pytest.fixture
def explain(tmp_path):
    def run(content, model=None, mesh=MESH):
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        (path := tmp_path / "plan.json").write_bytes(content)
        return sw.explain(model or planned_model(), mesh, path, example_inputs=torch.ones(4, 8))

    return run


def plan_with(**parameters):
    record = json.loads(PLAN.read_text())
    return record | {"parameters": record["parameters"] | parameters}


@pytest.mark.parametrize("stage", ["imported", "planned", "lowered"])
def test_mlir_of_version_1_is_still_read_and_lowered(stage, run_opt):
    source = run_opt(PLAN.with_name(f"v1-{stage}.mlir").read_bytes(), "-p", "sw-lower", "-t", "python")
    assert {"forward", "backward"} <= {getattr(node, "name", "") for node in ast.parse(source).body}


@pytest.mark.parametrize("name", ["staged-planned", "staged-lowered", "experts-lowered"])
def test_mlir_of_version_2_is_still_read_and_lowered(name, run_opt):
    source = run_opt(PLAN.with_name(f"v2-{name}.mlir").read_bytes(), "-p", "sw-lower", "-t", "python")
    assert ast.parse(source).body and ("StagedStep" if "staged" in name else "send_tokens") in source


def test_a_plan_with_stages_is_still_read_and_written_back(explain, tmp_path):
    explain(STAGED_PLAN.read_bytes()).save_plan(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == STAGED_PLAN.read_text()


def test_a_plan_of_version_1_is_still_read_and_written_back(explain, tmp_path):
    report = explain(PLAN.read_bytes())
    assert str(report.layouts["1.2.weight"]) == "f32[8@dp, 16@tp]"
    report.save_plan(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) | {"version": 1} == plan_with()


def test_a_newer_version_is_refused(run_opt, explain):
    message = "has format version {}, and this release reads {}.\n  A newer Shardwright wrote it"
    assert message.format(3, 2) in run_opt("sw.func @f {version = 3, novelty = 1} () {}", status=1)
    with pytest.raises(sw.ShardwrightError, match=message.format(2, 1)):
        explain(plan_with() | {"version": 2, "novelty": 1})


def test_how_a_file_was_saved_changes_nothing(run_opt, explain):
    text = (fuzz.TESTS / "filecheck/inputs/mlp.mlir").read_text()
    text = text.replace("> param,", '> param "naïve",').replace('"up"', '"naïve"')
    text = text.replace("sw.output %y", 'sw.output %y loc("层"("é.py":1:0))')
    ir, summary = run_opt(text), str(explain(PLAN.read_bytes()))
    assert run_opt(ir) == ir
    for name, save in SAVED_AS.items():
        assert run_opt(save(text)) == ir, name
        assert str(explain(save(PLAN.read_text()))) == summary, name


def test_an_edited_layout_is_used(explain):
    layouts = explain(plan_with(**{"1.0.weight": "f32[16, 8@tp]"})).layouts
    assert [str(layouts[f"{layer}.0.weight"]) for layer in (0, 1)] == [
        "f32[16@(tp, dp), 8]",
        "f32[16@dp, 8@tp]",
    ]


def test_a_plan_for_another_model_or_mesh_is_refused_with_the_first_difference(explain):
    wider, longer = planned_model(), planned_model().append(torch.nn.Linear(8, 8))
    wider[1], wider[2] = fuzz.mlp(hidden=32, bias=True), fuzz.mlp(hidden=64, bias=True)
    for model, mesh, message in [
        (wider, MESH, r"another model: '1.0.weight' is f32\[16, 8\] there, and f32\[32, 8\] here"),
        (longer, MESH, "another model: it lacks the parameter '3.weight'"),
        (planned_model()[:2], MESH, "another model: it has a parameter '2.0.weight', which this model lacks"),
        (None, {"dp": 2, "tp": 4}, "another mesh: axis 1 is tp=2 there, and tp=4 here"),
        (None, {"dp": 2}, "another mesh: axis 1 is tp=2 there, and missing here"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            explain(PLAN.read_bytes(), model, mesh)


def taking(tensor, mesh=""):
    body = "%y = sw.reshape %x {shape = [1]} : !sw.tensor<f32[1]>"
    return f"sw.func @f mesh({mesh}) (%x: !sw.tensor<{tensor}>) {{ {body} }}"


BEYOND_LIMITS = {
    "at most 64 dimensions": taking(f"f32[{'1, ' * 64}1]"),
    "more elements than": taking(f"f32[{1 << 32}, {1 << 32}]"),
    "at most 8 axes": taking("f32[]", ", ".join(f"a{index} = 1" for index in range(9))),
    "16,777,216 ranks": taking("f32[]", "a = 4097, b = 4096"),
    "brackets nest more than 64": taking(f"f32[{'min(1, ' * 5000}1]"),
    "more than 1024 terms": taking(f"f32[{', '.join(f'a{i} + b{i}' for i in range(60))}]"),
    "ops nest more than 4": "builtin.module { " * 5000,
    "nests too deeply": "builtin.module attributes {a = " + "[" * 5000,
    "an alias stands for at most": "#a0 = [1]\n"
    + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(40)),
    "no op takes a dense": "builtin.module attributes {a = dense<1> : tensor<9000000000xi32>} {}",
    "at most 128 bits": "builtin.module attributes {a = 1 : i16000000000} {}",
    "closing string literal": 'sw.func @f () {} loc("' + "a" * 5000,
}


@pytest.mark.parametrize("message", BEYOND_LIMITS)
def test_beyond_a_limit_the_message_is_short_and_has_a_place(message, run_opt):
    error = run_opt(BEYOND_LIMITS[message], status=1)
    assert message in error and "é.mlir:" in error and len(error) < 700


def test_files_beyond_their_limits_are_refused(run_opt, explain, monkeypatch):
    with pytest.raises(sw.ShardwrightError, match="more than 1000000 parameters"):
        explain(plan_with(**{"x.{0..999999999}": "f32[1]"}))
    with pytest.raises(sw.ShardwrightError, match="cannot read"):
        explain(b"[" * 100_000)
    monkeypatch.setattr(opt, "MAX_MLIR_BYTES", 1 << 20)
    monkeypatch.setattr(json_file, "MAX_JSON_BYTES", 1 << 20)
    assert "larger than 1 MiB" in run_opt(b" " * (2 << 20), status=1)
    with pytest.raises(sw.ShardwrightError, match="larger than 1 MiB"):
        explain(b" " * (2 << 20))


def test_the_order_of_a_plans_keys_changes_nothing(explain):
    def backwards(pairs):
        return dict(reversed(pairs))

    assert str(explain(json.loads(PLAN.read_text(), object_pairs_hook=backwards))) == str(
        explain(PLAN.read_bytes())
    )


def test_ranges_that_overlap_are_refused(explain):
    with pytest.raises(sw.ShardwrightError, match=r"two ranges cover '0\.0\.weight'"):
        explain(plan_with(**{"0.{0..0}.weight": "f32[16, 8]"}))


def test_files_take_memory_in_proportion_to_their_size(run_opt, explain):
    explain(PLAN.read_bytes())
    comments = "// c\n" * 100_000
    tracemalloc.start()
    try:
        with pytest.raises(sw.ShardwrightError, match="which this model lacks"):
            explain(plan_with(**{"x" * 1000 + ".{0..900000}": "f32[4]"}))
        run_opt(f"#a = [1]\n{comments}sw.func @f (%x: !sw.tensor<f32[{comments}4]>) {{}}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 << 20


def test_a_reshard_with_too_many_ways_to_search_is_still_lowered(run_opt):
    mesh = ", ".join(f"{axis} = 2" for axis in "abcde")
    source, target = "f32[8@(a, b), 8@(c, d), 8] partial[e]", "<f32[8@e, 8@(b, a), 8@(d, c)]>"
    body = f"%y = sw.reshard %x {{to = {target}}} : !sw.tensor{target}\n sw.output %y"
    ir = run_opt(
        f"sw.func @f mesh({mesh}) (%x: !sw.tensor<{source}>) {{ {body} }}", "-p", "sw-decompose-reshards"
    )
    assert "sw.all_reduce" not in ir and f": !sw.tensor{target}\n    sw.output" in ir


@pytest.mark.parametrize(("kind", "count"), [("mlir", 80), ("plan", 40)])
def test_mutants_are_accepted_or_get_a_message(kind, count):
    outcomes, failures = fuzz.sweep(kind, range(count))
    assert not failures
    assert outcomes["accepted"] and outcomes["refused"]
