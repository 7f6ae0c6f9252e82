"""Runs a function on real gloo ranks, forked after the imports so that they start at once."""

import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback

import torch
import torch.distributed as dist
from strict import use_strict_transport
from torch.distributed.device_mesh import init_device_mesh

TIMEOUT_SECONDS = 240
# `make test-strict` sets it.
IS_STRICT = "SHARDWRIGHT_TEST_STRICT" in os.environ


def _main(rank, axes, store, work, arguments, pipe, timeout):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # gloo's threads spin when they preempt a rank that holds their lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Scanning the parent's objects would copy all of its pages.
    gc.freeze()
    try:
        dist.init_process_group(
            "gloo",
            init_method=f"file://{store}",
            rank=rank,
            world_size=torch.Size(axes.values()).numel(),
            timeout=datetime.timedelta(seconds=timeout or TIMEOUT_SECONDS),
        )
        if IS_STRICT:
            use_strict_transport()
        mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
        result = work(mesh, *arguments)
        pipe.send((True, result))
        # Its peers may still be reading from it. The parent ends it.
        time.sleep(TIMEOUT_SECONDS)
    except BaseException:
        pipe.send((False, f"rank {rank}:\n{traceback.format_exc()}"))
    os._exit(0)


def on_ranks(axes, work, *arguments, timeout=None, dying=()):
    """What `work(mesh, *arguments)` returns on each rank of a mesh such as `{"dp": 2}`.

    `timeout` is the process group's, in seconds. The ranks in `dying` give None.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(torch.Size(axes.values()).numel()):
            receiver, sender = context.Pipe(duplex=False)
            processes.append(
                context.Process(
                    target=_main, args=(rank, axes, f"{folder}/store", work, arguments, sender, timeout)
                )
            )
            processes[-1].start()
            sender.close()
            pipes.append(receiver)
        try:
            results = iter(_results([pipe for rank, pipe in enumerate(pipes) if rank not in dying]))
            return [None if rank in dying else next(results) for rank in range(len(pipes))]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _results(pipes):
    results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
    while len(results) < len(pipes):
        ready = multiprocessing.connection.wait(
            [p for p in pipes if p not in results], deadline - time.monotonic()
        )
        assert ready, "the ranks hang"
        for pipe in ready:
            succeeded, results[pipe] = pipe.recv()
            assert succeeded, results[pipe]
    return [results[pipe] for pipe in pipes]
