"""What `run.py` runs on the meshes that have a pipeline, a context or an expert axis."""

import copy
from functools import partial

import checks
import decoder
import torch
from reference import assert_same_step, plan_for

import shardwright as sw
from shardwright.sharding.schedules import SCHEDULES


def schedule(device, mesh, name):
    """The micro-batches do not divide the rows, and the loss's gradient is not the one that was assumed."""
    with torch.device(device):
        model = decoder.Llama(decoder.TOY._replace(layers=mesh["pp"].size()))
        batch = torch.randint(decoder.TOY.vocabulary, (2, 15, 16))
    eager, others = copy.deepcopy(model), [entry for entry in plan_for(mesh) if entry.axis != "pp"]
    sw.compile(model, mesh, [*others, sw.PipelineParallel("pp", 4, name)], batch="global")
    for _ in range(2):
        assert_same_step(model, eager, *batch, loss=lambda loss: loss / 3)


def mixture(device, mesh):
    import mixtures
    from models import text_batch

    eager = mixtures.mixture("qwen2_moe").to(device)
    model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh), batch="global")
    batch = {key: x.to(device) for key, x in text_batch(8).items()}
    assert_same_step(model, eager, loss=lambda output: output.loss, **batch)


def on_a_mesh(device, toy, mesh, folder):
    axes = mesh.mesh_dim_names
    for name in list(SCHEDULES)[-1 if toy else 0 :] if "pp" in axes else ():
        yield f"the schedule {name}", partial(schedule, device, mesh, name)
    if toy:
        return
    yield "Llama in bf16", partial(checks.llama, device, mesh, torch.bfloat16)
    yield "a wide Llama", partial(checks.wide_llama, device, mesh, plan_for(mesh))
    yield "filling and exporting", partial(checks.filling, device, mesh, f"{folder}/exported")
    if "ep" not in axes:
        yield "training and resuming", partial(checks.training, device, mesh, f"{folder}/checkpoint")
    if "dp" in axes:
        yield "low precision, float8", partial(checks.low_precision, device, mesh, True)
    if checks.HAS_TRANSFORMERS:
        yield "a mixture", partial(mixture, device, mesh)
        yield "Hugging Face's t5", partial(checks.hugging_face, device, mesh, "t5")
        yield "autocast to fp16", partial(checks.autocast, device, mesh, torch.float16)
