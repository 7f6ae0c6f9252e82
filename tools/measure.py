"""Starting ranks, and measuring a step's time and memory, for the demo and the benchmarks."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.spawn import ProcessExitedException, start_processes
from torch.profiler import ProfilerActivity, profile


def device_type(ranks: int) -> str:
    return "cuda" if torch.cuda.device_count() >= ranks else "cpu"


def _rank_main(
    rank: int, ranks: int, store: str, work: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    on_gpu = device_type(ranks) == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank)
    else:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    if hasattr(os, "SCHED_BATCH"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # With no spare core, a waking thread of gloo's would otherwise push a rank off its own.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{store}", rank=rank, world_size=ranks)
    work(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def launch(ranks: int, work: Callable[..., None], *arguments: Any) -> int:
    """Run `work(*arguments)` on ranks of this machine, on GPUs if there are enough. Gives an exit status."""
    with tempfile.TemporaryDirectory() as folder:
        # A fork server's children skip Python's teardown, in which Triton prints pages of leak warnings.
        method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        try:
            start_processes(
                _rank_main, (ranks, f"{folder}/store", work, arguments), ranks, start_method=method
            )
        except ProcessExitedException as error:
            print(error, file=sys.stderr)
            return 1
    return 0


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()


def seconds_of(step: Callable[[], object]) -> float:
    """The time of `step`, from when all ranks are ready until all are done."""
    _synchronize()
    start = time.perf_counter()
    step()
    _synchronize()
    return time.perf_counter() - start


def resting_bytes(model: nn.Module) -> int:
    with torch.no_grad():
        return sum((p.to_local() if isinstance(p, DTensor) else p).nbytes for p in model.parameters())


def peak_bytes(model: nn.Module, step: Callable[[], object]) -> int:
    """The rank's parameters, and the most that `step` allocates on top."""
    model.zero_grad()
    resting = resting_bytes(model)
    if next(model.parameters()).is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return resting + torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        step()
        model.zero_grad()
    results: Any = profiler.profiler
    changes = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return resting + peak
