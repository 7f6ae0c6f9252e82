"""The `shardwright` command, as a user types it."""

import json
import re
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import models
import pytest
import torch

import shardwright as sw
from shardwright.sharding.hardware import find_hardware
from shardwright.tools.cli import main

FACTORIES = """
import torch
from torch import nn

def bare():
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))

def with_inputs():
    return bare(), (torch.ones(64, 512),)

def normed():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)), (torch.ones(4, 8),)

class Scaled(torch.nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale

def square():
    return Scaled(8, 8), (torch.ones(8, 8), torch.ones(8))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "nets.py").write_text(FACTORIES)

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        captured = capsys.readouterr()
        assert found == status, captured.err
        return captured.err if status else captured.out

    return run


def test_a_config_is_explained_and_its_plan_is_read_back(run, tmp_path):
    models.llama(num_hidden_layers=1).config.save_pretrained(tmp_path / "llama")
    common = "--mesh dp=16,tp=2 --length 16 --kernels aten"
    text = run(f"explain llama {common} --plan dp=fsdp,tp=tensor --save-plan plan.json --html report.html")
    assert text.startswith("LlamaForCausalLM on 32 x h100")
    assert re.search(r"down_proj\.weight +f32\[64@dp, 128@tp\] +f32\[64, 128@tp\]", text)
    assert run(f"explain llama/config.json {common} --plan plan.json") == text
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_a_factory_is_planned_within_the_memory_given(run):
    text = run("explain nets:with_inputs --mesh dp=2,tp=2 --memory 18MiB --hardware a100")
    assert 8 < float(re.search(r"Peak memory a rank +([\d.]+) MiB", text)[1]) <= 18
    assert re.search(r"dp +2 +.* each rank's own", text)
    assert run("explain nets.py:bare --input f32[64,512]") == run("explain nets:with_inputs")


def test_the_lines_for_a_chosen_mesh_give_its_report(run):
    text = run("explain nets:with_inputs --ranks 4 --global-rows 65536 --kernels aten")
    *lines, rows = (line.strip() for line in text.partition("To use it\n")[2].splitlines())
    inputs = torch.ones(
        int(re.match(r"# Pass (\d+) rows in each call, as the first dimension\.$", rows)[1]), 512
    )
    names = {
        "sw": SimpleNamespace(**{x: getattr(sw, x) for x in sw.__all__}),
        "model": import_module("nets").bare(),
    }
    names["init_device_mesh"] = lambda device, sizes, mesh_dim_names: dict(zip(mesh_dim_names, sizes))
    names["sw"].compile = partial(sw.explain, example_inputs=inputs)
    exec("\n".join(lines), names)
    assert text.splitlines()[:3] == str(names["model"]).splitlines()[:3] and len(inputs) == 65536 // 4
    assert text.count("  simulation") + text.count("  sketch") > 2


def test_a_mesh_whose_rows_the_model_cannot_take_is_passed_over(run):
    assert re.search(r"# Pass [24] rows", run("explain nets:normed --ranks 4 --global-rows 4"))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("explain nets:with_inputs --mesh tp=2 --memory 1MB", 1, "no plan fits in 976.6 KiB"),
        ("explain nets:with_inputs --mesh tp=2 --plan dp=fsdp", 1, "has no axis 'dp'"),
        ("explain nets:with_inputs --hardware local", 1, "Run shardwright calibrate"),
        ("explain nets:with_inputs --html nowhere/page.html", 1, "cannot write nowhere/page.html"),
        ("explain nets:bare", 1, "Pass them with --input"),
        ("explain nets:bare --input f32[64,8]", 1, "(?s)Linear|shape|dim"),
        ("explain nets:other", 1, "has no function 'other'"),
        ("explain missing.json", 1, "there is no such file"),
        ("explain nets:bare --mesh dp=two", 2, "not a positive integer"),
        ("explain nets:bare --plan dp=zero3", 2, "The roles are"),
        ("explain nets:bare --memory lots", 2, "40GiB"),
        ("explain nets:with_inputs --ranks 4", 1, "--ranks and --global-rows go together"),
        ("explain nets:with_inputs --ranks 4 --global-rows 8 --mesh dp=4", 1, "what --mesh says is chosen"),
        ("explain nets:with_inputs --ranks 7 --global-rows 8", 1, "Make --global-rows a multiple of 7"),
        ("explain nets:with_inputs --ranks 2 --global-rows 8 --memory 1MB", 1, "no mesh of 2 ranks fits"),
        (
            "explain nets:square --ranks 2 --global-rows 6",
            1,
            r"shapes \[\[8, 8\], \[8\]\] get a first dimension",
        ),
        ("explain nets:with_inputs --ranks 99999999 --global-rows 8", 2, "more than the limit"),
        ("calibrate -o .", 1, "cannot write"),
    ],
)
def test_mistakes_get_a_message(run, line, status, message):
    assert re.search(message, run(line, status))


@pytest.mark.slow
def test_a_calibrated_machine_is_the_hardware_named_local(run, tmp_path):
    run("calibrate")
    hardware = find_hardware("local")
    assert hardware.flops_32 > 0 and hardware.network.node_ranks == 2
    path = tmp_path / "shardwright" / "hardware.json"
    assert f"on 2 x {hardware.name}" in run(
        "explain nets:with_inputs --mesh dp=2 --plan dp=fsdp --hardware local"
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bandwidth": 0}))
    assert "'bandwidth' is 0" in run(f"explain nets:with_inputs --hardware {path}", 1)
