"""Each file of a dump begins with a command, and that command gives the rest of the file."""

import shlex

import pytest
import torch
from cases import Program, mlp
from models import gpt2, llama, text_batch
from planning import SLOW
from torch import nn
from torch.distributed.tensor import Shard

import shardwright as sw
from shardwright.tools import opt

MESH = {"dp": 2, "tp": 2}


def assert_replays(folder, capsys, stages):
    (dump,) = folder.iterdir()
    paths = sorted(dump.iterdir())
    assert [path.stem.lstrip("0123456789-") for path in paths] == [*stages, "program", "traced"]
    for path in paths:
        first, _, rest = path.read_text().partition("\n")
        comment, program, *arguments = shlex.split(first)
        assert (comment, program) == ("#" if path.suffix == ".py" else "//", "shardwright-opt")
        assert opt.main(arguments) == 0, capsys.readouterr().err
        assert capsys.readouterr().out.removeprefix("# 'step'\n").strip() == rest.strip(), path.name


@pytest.fixture
def replay(tmp_path, monkeypatch, capsys):
    def run(*arguments, **options):
        monkeypatch.setenv("SHARDWRIGHT_DUMP", str(folder := tmp_path / "a dump's folder"))
        report = sw.explain(*arguments, **options)
        assert_replays(folder, capsys, report.stages)
        return report

    return run


def test_with_every_stage(replay):
    model, inputs = llama(num_hidden_layers=1), text_batch()
    fsdp = sw.FSDP("dp", param_dtype=torch.bfloat16, reduce_dtype=torch.float16, bucket_bytes=9000)
    plan = [
        fsdp,
        sw.TensorParallel("tp", {"*.up_proj": "colwise", "lm_head.weight": Shard(1)}, sequence=True),
    ]
    options = {"example_inputs": inputs, "float8": ["*.mlp.*"]}
    peak = sw.explain(model, MESH, plan, **options).peak_bytes
    report = replay(model, MESH, plan, memory=peak * 0.95, kernels="triton", **options)
    assert {"float8", "precision", "recompute", "fuse"} <= set(report.stages)


def test_with_the_planners_answer(replay):
    model = gpt2(n_layer=1, n_embd=72, n_head=9)
    report = replay(model, MESH, sw.Auto(data="dp", hardware=SLOW), example_inputs=text_batch())
    assert any("tp" in dict(tensor.layout) for tensor in report.layouts.values())


def test_with_a_plan_file_and_names_that_need_quoting(replay, tmp_path):
    names, axis = ['a"b\\', "{0} [x]", "0", "1"], 't\'p "é"\n'

    def forward(self, x):
        for name in names:
            x = self.parts[name](x)
        return x

    model = Program(forward, parts=nn.ModuleDict({name: mlp() for name in names}))
    inputs, path = torch.ones(4, 8), tmp_path / "plan.json"
    sw.explain(model, {axis: 2}, sw.TensorParallel(axis), example_inputs=inputs).save_plan(path)
    path.write_text(path.read_text().replace('"tensor"', '"auto", "memory_price": 1e-07'))
    replay(model, {axis: 2}, path, example_inputs=inputs)
