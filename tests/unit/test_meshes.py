"""The search for a mesh, beside simulating every mesh."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from mixtures import mixture

import shardwright as sw
from shardwright.api.explain import dry_run
from shardwright.api.meshes import MeshSearch
from shardwright.errors import MemoryLimitError
from shardwright.passes.plan.auto.meshes import sketched_jobs
from shardwright.sharding.hardware import PROFILES

H100 = PROFILES["h100"]
OPTIONS = {"outputs": "loss", "kernels": "triton"}


def batch(rows, length):
    ids = torch.zeros(rows, length, dtype=torch.long, device="meta")
    return {"input_ids": ids, "labels": ids}


def search_for(length, hardware=H100):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "vocab_size": 8192}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))
    return MeshSearch(model.bfloat16(), batch(1, length), hardware, OPTIONS)


def test_each_job_uses_all_ranks_and_all_rows():
    jobs = sketched_jobs(search_for(2048).sketch, 24, 12, 80e9)
    assert len({job.mesh for job in jobs}) == len(jobs) > 20
    for job in jobs:
        ways = torch.Size(job.mesh.size(entry.axis) for entry in job.plan if entry.local).numel()
        assert (job.mesh.ranks, ways * job.rows * job.calls) == (24, 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "rows", "memory", "node"), [(2048, 8, 80e9, 8), (16384, 1, 80e9, 8), (2048, 8, 1.1e9, 2)]
)
def test_no_mesh_is_much_better_than_the_chosen_one(length, rows, memory, node):
    search, times = search_for(length, replace(H100, network=replace(H100.network, node_ranks=node))), []
    (best, *_), _ = search.run(4, rows, memory)
    for job in sketched_jobs(search.sketch, 4, rows, memory):
        try:
            times.append(search.simulate(job).seconds)
        except MemoryLimitError:
            continue
    assert best.report.peak_bytes <= memory and best.seconds <= 1.03 * min(times)


def test_on_the_meta_device_attention_is_a_gpus():
    """The CPU spells it out for this model, whose values are narrower than its keys."""
    with torch.device("meta"):
        model = mixture("deepseek_v3", v_head_dim=4, attention_dropout=0.1)
    assert sw.explain(model, example_inputs=batch(2, 64)).ir("import").count("sw.attention ") == 2


def test_a_mixtures_graph_does_not_grow_with_its_batch():
    with torch.device("meta"):
        model = mixture("qwen3_moe", num_hidden_layers=1)
    runs = [dry_run(model, None, (), batch(rows, 512), {}, None) for rows in (2, 1 << 14)]
    small, large = (len(run.estimate.capture.trace.forward) for run in runs)
    assert large < small + 5
