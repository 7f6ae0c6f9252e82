"""Predictions beside real steps on two ranks, after calibrating: peak memory and time."""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh

import shardwright as sw
from shardwright.tools.calibrate import measure
from shardwright.tools.measure import device_type, launch, peak_bytes, seconds_of

RANKS, ROWS = 2, 4
PEAK_BAR, TIME_BAR = 0.1, 0.3
# Hidden size, layers, heads, key heads, feed-forward size, vocabulary, sequence, and steps to time.
SIZES = {"small": (256, 4, 8, 4, 688, 4096, 64, 15), "larger": (512, 4, 8, 4, 1376, 8192, 128, 3)}
PLANS: dict[str, Callable[[Any], Any]] = {
    "DP": lambda hardware: sw.DataParallel("x"),
    "FSDP": lambda hardware: sw.FSDP("x"),
    "TP": lambda hardware: sw.TensorParallel("x"),
    "Auto": lambda hardware: sw.Auto("x", hardware=hardware),
}


def llama(size: str) -> Any:
    names = (
        "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
    )
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**dict(zip(names.split(), SIZES[size]))))


def compare(size: str, name: str, mesh: Any, hardware: Any) -> bool:
    model, plan = llama(size).to(mesh.device_type), PLANS[name](hardware)
    ids = torch.randint(SIZES[size][5], (ROWS, SIZES[size][6]), device=mesh.device_type)
    batch = {"input_ids": ids, "labels": ids}
    sw.compile(model, mesh, plan, example_inputs=batch, outputs="loss")
    report = sw.explain(model, example_inputs=batch, hardware=hardware)

    def step() -> None:
        model.zero_grad()
        model(**batch).loss.backward()

    for _ in range(2):
        step()
    seconds = statistics.median(seconds_of(step) for _ in range(SIZES[size][7]))
    # No optimizer runs here, so its state is left out of the prediction.
    predicted, peak = report.peak_bytes - report.memory["optimizer state"], peak_bytes(model, step)
    ratios = predicted / peak, report.step_seconds / seconds
    if dist.get_rank() == 0:
        memory = f"{predicted / 2**20:.1f} | {peak / 2**20:.1f} | {ratios[0]:.2f}"
        time = f"{report.step_seconds * 1e3:.0f} | {seconds * 1e3:.0f} | {ratios[1]:.2f}"
        print(f"| {size} | {name} | {memory} | {time} |", flush=True)
    return abs(ratios[0] - 1) <= PEAK_BAR and abs(ratios[1] - 1) <= TIME_BAR


def work(sizes: list[str], plans: list[str]) -> None:
    hardware, mesh = measure(RANKS), init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("x",))
    if dist.get_rank() == 0:
        print(hardware, file=sys.stderr)
        print(
            "| model | plan | peak predicted, MiB | measured | ratio | step predicted, ms | measured "
            "| ratio |"
        )
        print("| --- " * 8 + "|")
    held = [compare(size, name, mesh, hardware) for size in sizes for name in plans]
    if dist.get_rank() == 0:
        print(
            f"{sum(held)} of {len(held)} are within {PEAK_BAR:.0%} on the peak and {TIME_BAR:.0%} on "
            "the time."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    options = parser.parse_args()
    launch(RANKS, work, options.sizes, options.plans)
