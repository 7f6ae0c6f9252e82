"""Times kernel families and whole steps on one GPU, and each plan on all GPUs, beside their peers.

Each part is sized for eight minutes. With --toy it runs the same code at tiny sizes, on a CPU if there is no
GPU. Those times mean nothing.
"""

import argparse
import contextlib
import gc
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import checkout  # noqa: F401
import decoder
import gpu_steps
import torch
from families import families
from gpu_timing import DEVICE, require_close, seconds, torch_compiled
from torch import Tensor

import shardwright as sw
from shardwright.runtime.kernels.launch import KernelLauncher

# Kernels that move this much should reach this share of a copy's bandwidth.
LARGE_BYTES, TARGET_SHARE = 64 << 20, 0.85
# After this long `torch.compile` is left out of the families, so that the whole run stays under 8 minutes.
PEER_DEADLINE_SECONDS = 330
STARTED = time.monotonic()


def copy_bandwidth(count: int) -> float:
    source = torch.zeros(count // 4, device=DEVICE)
    return 2 * count / seconds(partial(torch.empty_like(source).copy_, source), 20)


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[tuple[KernelLauncher, tuple[Any, ...]]]]:
    launches, launch = [], KernelLauncher.__call__

    def record(kernel: KernelLauncher, *arguments: Any) -> None:
        launches.append((kernel, arguments))
        launch(kernel, *arguments)

    with mock.patch.object(KernelLauncher, "__call__", record):
        yield launches


def family_step(function: Any, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    outputs = function(*inputs)
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], grads)]


def time_family(name: str, function: Any, inputs: Sequence[Tensor], bandwidth: float) -> list[float]:
    """Prints a family's times, and returns each large kernel's share of a copy's `bandwidth`."""
    grads = [torch.randn_like(output) for output in function(*inputs)]
    ours = partial(family_step, sw.compile(function, kernels="triton"), inputs, grads)
    # Only the ATen path draws the same masks.
    reference = sw.compile(function, kernels="aten") if "dropout" in name else function
    torch.manual_seed(0)
    expected = family_step(reference, inputs, grads)
    torch.manual_seed(0)
    with recorded_launches() as launches:
        require_close(name, ours(), expected)
    del expected
    times = {"ours": seconds(ours, 20), "eager": seconds(partial(family_step, function, inputs, grads), 10)}
    if time.monotonic() - STARTED < PEER_DEADLINE_SECONDS:
        times["torch.compile"] = seconds(partial(family_step, torch_compiled(function), inputs, grads), 20)
    print(f"{name}: " + ", ".join(f"{who} {taken * 1e6:.0f} us" for who, taken in times.items()), flush=True)
    shares = []
    for kernel, arguments in launches:
        # A kernel that only looks a few elements up walks a space smaller than its operand.
        walked = sum(rows * columns for rows, columns in arguments[1])
        moved = sum(min(x.numel(), walked) * x.element_size() for x in arguments[0])
        taken = seconds(partial(kernel, *arguments), 20)
        share = moved / taken / bandwidth
        if moved >= LARGE_BYTES:
            shares.append(share)
        label = f"{kernel.function.__name__} ({kernel.schedule})"
        print(f"    {label:<48}{moved / 2**20:9.1f} MiB {taken * 1e6:9.1f} us {share:6.0%} of a copy")
    return shares


def time_families(toy: bool) -> None:
    sizes, batch, length = (decoder.TOY, 2, 8) if toy else (decoder.Sizes(), 2, 4096)
    bandwidth = copy_bandwidth(1 << 20 if toy else 1 << 30)
    print(f"\nForward and backward of each family, and our kernels. A copy moves {bandwidth / 1e9:.0f} GB/s.")
    shares = [
        share
        for name, (function, make_inputs) in families(sizes, batch, length, DEVICE).items()
        for share in time_family(name, function, make_inputs(), bandwidth)
    ]
    reached = sum(share >= TARGET_SHARE for share in shares)
    print(f"\n{reached} of {len(shares)} large kernels reach {TARGET_SHARE:.0%} of a copy's bandwidth.")


def _on_all_cards(script: str, toy: bool) -> None:
    if torch.cuda.device_count() < 2 and not toy:
        print(f"\n{script} is left out: it needs two GPUs or more.")
    elif subprocess.call([sys.executable, Path(__file__).with_name(script), *(["--toy"] if toy else [])]):
        sys.exit(f"{script} failed.")


def _kernels(toy: bool) -> None:
    name, contenders = next(iter(gpu_steps.STEPS.items()))
    gpu_steps.report(name, contenders(toy))
    time_families(toy)


def _steps(steps: Iterable[tuple[str, Any]], toy: bool) -> None:
    for name, contenders in steps:
        gpu_steps.report(name, contenders(toy))


PARTS = {
    "kernels": _kernels,
    "plans": partial(_on_all_cards, "gpu_plans.py"),
    "pipeline": partial(_on_all_cards, "pipeline.py"),
    "steps": partial(_steps, list(gpu_steps.STEPS.items())[1:]),
    "sparse": partial(_steps, gpu_steps.SPARSE_STEPS.items()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["kernels", "plans", "pipeline"])
    parser.add_argument("--all-steps", action="store_true", help="also the parts `steps` and `sparse`")
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.toy:
        sys.exit("There is no CUDA device. With --toy this runs at tiny sizes on a CPU.")
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if DEVICE == "cuda" else "CPU"
    print(f"{cards}, torch {torch.__version__}", flush=True)
    chosen = [*options.parts, *(("steps", "sparse") if options.all_steps else ())]
    for name in (name for name in PARTS if name in chosen):
        start = time.monotonic()
        PARTS[name](options.toy)
        print(f"The part {name} took {time.monotonic() - start:.0f} s.", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
