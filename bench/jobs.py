"""The mesh that `shardwright explain --ranks` chooses for published jobs, beside the published one.

Both rates are predictions, by the same model, with bf16 parameters. It needs no GPU.
"""

import argparse
import multiprocessing
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers as hf
from published import H100, HBM2E, llama

from shardwright.api.meshes import MeshSearch, Simulated
from shardwright.api.reporting.advice import sizes_of
from shardwright.passes.plan.auto.meshes import sketched_job

_NVLINK = H100.network.within_node
# An H100 whose NVLink has 200 GB/s each way.
H800 = replace(H100, network=replace(H100.network, within_node=_NVLINK._replace(bandwidth=0.8 * 200e9)))


class Published(NamedTuple):
    model: str
    ranks: int
    rows: int
    length: int
    mesh: dict[str, int]


JOBS = {
    "8B": Published("Llama-3.1-8B", 8, 16, 8192, {"dp": 8}),
    "8B-128": Published("Llama-3.1-8B", 128, 256, 8192, {"dp": 128}),
    "8B-32k": Published("Llama-3.1-8B", 8, 8, 32768, {"dp": 8}),
    "8B-128k": Published("Llama-3.1-8B", 8, 2, 131072, {"dp": 2, "cp": 4}),
    "70B": Published("Llama-3.1-70B", 256, 512, 8192, {"dp": 32, "tp": 8}),
    "405B": Published("Llama-3.1-405B", 512, 256, 8192, {"pp": 8, "dp": 8, "tp": 8}),
    "V3": Published("DeepSeek-V3", 2048, 15360, 4096, {"pp": 16, "dp": 2, "ep": 64}),
}


def _model(name: str) -> Any:
    is_llama = name.startswith("Llama")
    return llama(name) if is_llama else hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(use_cache=False))


def _row(job: Published) -> str:
    start, hardware = time.perf_counter(), HBM2E if job.model.startswith("Llama") else H800
    with torch.device("meta"):
        model, ids = _model(job.model).bfloat16(), torch.zeros(1, job.length, dtype=torch.long)
    options = {"outputs": "loss", "kernels": "triton"}
    search = MeshSearch(model, {"input_ids": ids, "labels": ids}, hardware, options)
    simulated, _ = search.run(job.ranks, job.rows, hardware.memory_bytes)
    seconds = time.perf_counter() - start
    theirs = sketched_job(search.sketch, job.mesh, job.rows, hardware.memory_bytes)
    published = next((x for x in simulated if x.job == theirs), None) or search.simulate(theirs)

    def cells(found: Simulated) -> str:
        calls = f", {found.job.calls} calls" if found.job.calls > 1 else ""
        return f"`{sizes_of(found.job)}`{calls} | {job.rows * job.length / job.ranks / found.seconds:,.0f}"

    title = f"{job.model} | {job.ranks:,} | {job.rows:,} x {job.length:,}"
    return f"| {title} | {cells(published)} | {cells(simulated[0])} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    names = parser.parse_args().jobs
    print("| model | GPUs | batch | published mesh | rate | chosen mesh | rate | seconds to plan |")
    print("| --- " * 8 + "|", flush=True)
    for name in names:
        # A process of its own, so that no cache is warm.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(_row, (JOBS[name],)), flush=True)


if __name__ == "__main__":
    main()
