"""Compiles several kernels at once. Triton's passes and its assembler run without Python's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from ...patches import TRITON_LOCK, restored_warnings
from ..progress import progress

# Triton's front end is Python, so more threads would only wait for each other.
MOST_THREADS = 8


def _from_launcher(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default


def share_of_node(jobs: int) -> tuple[int, int]:
    """How many threads this rank takes, and the job that it starts with.

    A node's ranks mostly have the same kernels, so each starts elsewhere and finds the rest on the disk.
    """
    ranks, cores = max(1, _from_launcher("LOCAL_WORLD_SIZE", 1)), os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    threads = max(1, min(allowed, cores // ranks, MOST_THREADS))
    return threads, _from_launcher("LOCAL_RANK", 0) % ranks * jobs // ranks


def compile_together(jobs: Sequence[Callable[[], object]], device: int) -> None:
    """Run `jobs`, which compile for this GPU. One that fails is left to its launch, which reports it."""
    threads, first = share_of_node(len(jobs))

    def run(job: Callable[[], object]) -> None:
        # A new thread has the first GPU as its current one.
        torch.cuda.set_device(device)
        job()

    is_shown = not _from_launcher("RANK", 0)
    with (
        TRITON_LOCK,
        restored_warnings(),
        progress("shardwright: compiling Triton kernels", len(jobs), is_shown, "kernel") as bar,
    ):
        pool = ThreadPoolExecutor(threads, "shardwright-triton")
        try:
            for _ in as_completed([pool.submit(run, job) for job in (*jobs[first:], *jobs[:first])]):
                bar.update(1)
        finally:
            pool.shutdown(cancel_futures=True)
