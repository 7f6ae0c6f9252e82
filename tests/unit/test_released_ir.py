"""The IR and the plans that the first release wrote still open, and give eager's answer."""

from pathlib import Path

import pytest
import torch
from reference import assert_close
from released import MESH, Decoder, batch

import shardwright as sw
from shardwright.api.simulation import Simulation
from shardwright.codegen.host import write_host_program
from shardwright.dialects.ops import type_of
from shardwright.dialects.sw import functions, parse_module
from shardwright.sharding.tensor_type import TensorType
from shardwright.tools import opt

SAMPLES = Path(__file__).parents[1] / "samples" / "ae0cb87"
STAGES = sorted(path.stem for path in SAMPLES.glob("*.mlir"))
# These two come from a step in bf16 and float8, whose gradients have two bits of mantissa.
LOW_PRECISION = ("float8", "precision")


def function_in(text):
    module = parse_module(text)
    module.verify()
    return functions(module)[0]


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_is_lowered_and_runs(stage, capsys):
    planning = "sw-fsdp{axis=dp},sw-tensor-parallel{axis=tp sequence=true}," if stage == "import" else ""
    assert opt.main([str(SAMPLES / f"{stage}.mlir"), "-p", planning + "sw-lower{fuse=false}"]) == 0
    func = function_in(capsys.readouterr().out)
    host, model = write_host_program(func), Decoder()
    (loss := model(batch())).backward()

    tensors = dict(model.named_parameters()) | {"args[0]": batch()}
    planned = function_in((SAMPLES / f"{'float8' if stage in LOW_PRECISION else 'plan'}.mlir").read_text())
    dtypes = [type_of(value).dtype for value in func.block.args]
    types = [type_of(value)._replace(dtype=dtype) for value, dtype in zip(planned.block.args, dtypes)]
    given = [tensors[argument.name].detach() for argument in func.info.arguments]
    given = [x.bfloat16() if dtype == "bf16" else x for x, dtype in zip(given, dtypes)]
    simulation, scalar = Simulation(host, func.mesh, torch.device("cpu")), TensorType("f32", ())
    losses = simulation.forward(given, types, [scalar])
    ranks = simulation.backward([torch.ones_like(losses[0][0])], [scalar], [types[i] for i in host.gradients])

    tolerance = 0.25 if stage in LOW_PRECISION else None
    names = [func.info.arguments[index].name for index in host.gradients]
    assert sorted(names) == sorted(dict(model.named_parameters()))
    for (ours,), gradients in zip(losses, ranks, strict=True):
        assert_close(ours.float(), loss.detach(), "the loss", tolerance)
        for name, gradient in zip(names, gradients):
            assert_close(gradient.float(), tensors[name].grad, name, tolerance)


@pytest.mark.parametrize("stage", ["decompose-reshards", "schedule", "final"])
def test_old_collectives_get_their_purposes(stage):
    func = function_in((SAMPLES / f"{stage}.mlir").read_text())
    carried = {"all_gather": set(), "reduce_scatter": set(), "average": set()}
    for primitive in (op.primitive for op in func.ops()):
        if primitive.name == "average":
            carried["average"].add(primitive.of)
        elif primitive.communicates and primitive.axes == ("dp",):
            assert primitive.purpose == ("parameter" if primitive.name == "all_gather" else "gradient")
            carried[primitive.name].update(primitive.of)
    assert carried == {kind: set(dict(Decoder().named_parameters())) for kind in carried}


def test_the_samples_cover_every_stage_of_that_release():
    assert len(STAGES) == 12


@pytest.mark.parametrize("name", ["plan.json", "auto-plan.json"])
def test_its_plans_give_eagers_answer_and_are_written_back(name, tmp_path):
    sw.check(Decoder(), MESH, SAMPLES / name, example_inputs=batch())
    report = sw.explain(Decoder(), MESH, SAMPLES / name, example_inputs=batch())
    assert str(report.layouts["qkv.weight"]) == "f32[(3, 3@tp, 16)@dp, 48]"
    report.save_plan(tmp_path / name)
    assert (tmp_path / name).read_text() == (SAMPLES / name).read_text()


@pytest.mark.parametrize(
    "passes",
    [
        "sw-simplify,sw-recover-causal,sw-data-parallel{axis=dp batch=global},sw-lower",
        "sw-auto{axes=dp,tp data=dp batch=local memory=1000000 hardware=a100}",
        "sw-fsdp{axis=dp batch=local},sw-tensor-parallel{axis=tp sequence=false},sw-propagate,"
        'sw-float8{weights="qkv.*"},sw-decompose-reshards,sw-partition,sw-recover-groups,sw-narrow-gathers,'
        "sw-master-weights{dtypes=f64,i64,f64,f64,f64,f64,f64 reduce=f32},sw-recompute{group=1 layers=2},"
        "sw-regather{keep_bytes=0},sw-bucket{bucket_bytes=4096},sw-schedule{prefetch=2},sw-fuse",
        "sw-fsdp{axis=dp},sw-lower{bucket_bytes=0 keep_bytes=0 fuse=false}",
    ],
)
def test_its_pass_names_and_options_work(passes, capsys):
    assert opt.main([str(SAMPLES / "import.mlir"), "-p", passes, "-t", "python"]) == 0
    assert "def backward" in capsys.readouterr().out
