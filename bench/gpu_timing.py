"""The timer, the compiled peer and the comparison of results that the GPU benchmarks share."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Inductor on a CPU would take a C++ compiler and minutes.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


def seconds(work: Callable[[], object], repeats: int, device_only: bool = True) -> float:
    """The median time of `work`.

    `device_only` empties the L2 cache first, for long enough that the host runs ahead.
    """
    work()
    if DEVICE == "cpu":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    flush, pairs = torch.empty(1 << 30 if device_only else 0, dtype=torch.uint8, device=DEVICE), []
    for _ in range(repeats):
        pairs.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        if device_only:
            for _ in range(6):
                flush.zero_()
        pairs[-1][0].record()
        work()
        pairs[-1][1].record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3


def torch_compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=False, backend=BACKEND)


def require_close(name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    for actual, expected in zip(ours, theirs, strict=True):
        error, size = (
            torch.linalg.vector_norm(x.detach(), dtype=torch.float32) for x in (actual - expected, expected)
        )
        if not error <= 0.05 * size:
            sys.exit(f"{name} differs from its reference by {error / size:.1%}")
