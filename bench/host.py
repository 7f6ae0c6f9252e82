"""What the host costs: a step of a tiny MLP beside eager, and a Llama's first, repeated and new shapes."""

import copy
import os
import statistics
import time
from collections.abc import Callable

import torch
from step import llama
from torch import nn

import shardwright as sw


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def tiny_mlp() -> None:
    eager = nn.Sequential(nn.Linear(12, 12), nn.GELU(), nn.Linear(12, 8))
    ours, x = sw.compile(copy.deepcopy(eager)), torch.randn(4, 12)
    rounds = [[seconds(lambda: m(x).sum().backward(), 200) for m in (ours, eager)] for _ in range(41)][1:]  # noqa: B023
    mine, theirs = (statistics.median(times) * 1e6 for times in zip(*rounds))
    speed = statistics.median(second / first for first, second in rounds)
    print(f"tiny MLP step: {mine:.0f} us, eager {theirs:.0f} us: {speed:.2f} of eager's speed")


def latencies() -> None:
    """Prints the times of a Llama's calls on two rows of a few tokens, where the host's share is large."""
    eager = llama("small")
    ours = sw.compile(copy.deepcopy(eager))

    def step(model: nn.Module, length: int) -> float:
        ids = torch.zeros(2, length, dtype=torch.long)
        model.zero_grad()
        return seconds(lambda: model(input_ids=ids, labels=ids).loss.backward())

    print(f"small Llama, first call (compiles): {step(ours, 2):.2f} s")
    print(f"second shape (compiles for all sizes): {step(ours, 3):.2f} s")
    for label, lengths in (("a repeated shape", [2] * 30), ("a new shape", range(4, 20))):
        pairs = [(step(ours, length), step(eager, length)) for length in lengths]
        mine, theirs = (statistics.median(times) * 1e3 for times in zip(*pairs))
        print(f"{label}: {mine:.1f} ms, eager {theirs:.1f} ms")


if __name__ == "__main__":
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    torch.set_num_threads(1)
    tiny_mlp()
    latencies()
