"""`make test-gpu` and `make bench-gpu` at toy sizes, from a plain copy of the checkout, and their peers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import decoder
import gpu_steps
import gpu_timing
import pytest
import torch
import torch.nn.functional as F
from models import llama
from ranks import on_ranks

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Both run at once."""
    copy = tmp_path_factory.mktemp("gpu") / "any name-1"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = {
        target: subprocess.Popen(
            ["make", "-C", copy, target, f"PYTHON={sys.executable}", f"ARGS=--toy {parts}"], **options
        )
        for target, parts in (("test-gpu", ""), ("bench-gpu", "--parts kernels"))
    }
    return {target: (process.communicate()[0], process.returncode) for target, process in running.items()}


def test_test_gpu(outputs):
    text, status = outputs["test-gpu"]
    assert status == 0 and "All passed." in text and "on {'tp': " in text and "on {'pp': " in text, text


def test_bench_gpu(outputs):
    text, status = outputs["bench-gpu"]
    assert status == 0 and "1.00 times ours" in text, text
    assert text.count("of a copy") > 20 and "SwiGLU: ours" in text


@pytest.mark.slow
def test_bench_gpu_on_several_ranks():
    command = [sys.executable, ROOT / "bench/gpu.py", "--toy", "--parts", "plans", "pipeline"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ours, theirs = (
        float(re.search(rf"Llama, {name} +(\S+)", text)[1]) for name in ("FSDP", "FSDP2 compiled")
    )
    assert ours == pytest.approx(theirs, 0.01) and "Qwen3-MoE, expert" in text and "torch 1F1B" in text


@pytest.mark.slow
def test_bench_gpu_with_masks_and_a_mixture():
    command = [sys.executable, ROOT / "bench/gpu.py", "--toy", "--parts", "sparse"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"ours .* 1\.00 times ours", text)) == len(gpu_steps.SPARSE_STEPS)


def graphs_of(step):
    """The graphs that the benchmark's peers compile during `step`. It patches them, so call it on a rank."""
    graphs = []

    def record(module, inputs):
        graphs.append(module.graph)
        return module.forward

    gpu_steps.BACKEND = gpu_timing.BACKEND = record
    step().backward()
    return graphs


def check_results(mesh, way, dimensions):
    model, ids = llama(num_hidden_layers=1, use_cache=False), torch.zeros(2, 8, dtype=torch.long)
    (graph,) = graphs_of(lambda: gpu_steps.HUGGING_FACE_WAYS[way](model)(input_ids=ids, labels=ids))
    assert sorted(node.meta["example_value"].dim() for node in graph.output_node().args[0]) == dimensions


@pytest.mark.parametrize(
    ("way", "dimensions"), [("torch.compile", [0]), ("torch.compile, with logits", [0, 3])]
)
def test_torch_compile_returns_logits_only_where_its_row_says_so(way, dimensions):
    on_ranks({"one": 1}, check_results, way, dimensions)


def check_compiled_ops(mesh, shard, expected):
    model, ids = decoder.Llama(decoder.TOY), torch.zeros(2, 8, dtype=torch.long)
    called = {
        node.target for graph in graphs_of(lambda: shard(model, mesh)(ids, ids)) for node in graph.nodes
    }
    assert called & {F.embedding, F.silu, F.cross_entropy} == expected


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        (gpu_steps.fsdp2_compiled, {F.embedding, F.silu, F.cross_entropy}),
        (gpu_steps.fsdp2_layers_compiled, {F.silu}),
    ],
    ids=["all", "layers"],
)
def test_fsdp2_compiles_what_its_row_says(shard, expected):
    on_ranks({"dp": 2}, check_compiled_ops, shard, expected)
