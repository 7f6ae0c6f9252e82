"""A rank dies or stalls under NCCL. The other names it, with the collective that it was to take part in."""

import os
import re
import signal
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
from crews import DEVICE, PROCESSES, join_mesh
from torch import nn
from torch.distributed.distributed_c10d import _set_pg_timeout

import shardwright as sw

TIMEOUT_SECONDS = 6
NAMED = r"(all_gather|reduce_scatter) over 'dp' in the \w+ward of the module '\d'"


def run_rank(rank, folder, fault):
    os.dup2(os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    model, batch = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(2, 8)
    mesh = join_mesh(rank, {"dp": 2}, folder)
    sw.compile(model.to(DEVICE), mesh, [sw.FSDP("dp")], kernels="aten")
    for step in range(2):
        if step and rank:
            os.kill(os.getpid(), fault)
        model(batch.to(DEVICE)).sum().backward()
        torch.get_device_module(DEVICE).synchronize()
        # Only now, so that it does not count the time to start and to compile.
        _set_pg_timeout(timedelta(seconds=TIMEOUT_SECONDS), mesh.get_group())
        print("step done", file=sys.stderr, flush=True)
    time.sleep(10 * TIMEOUT_SECONDS)


def _wait_until(logs, pattern, seconds):
    deadline = time.monotonic() + seconds
    while not all(re.search(pattern, log.read_text()) for log in logs):
        assert time.monotonic() < deadline, "\n".join(log.read_text()[:4000] for log in logs)
        time.sleep(0.2)


def the_other_names_the_collective(parent):
    ranks, logs = [], []
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        folder = tempfile.mkdtemp(dir=parent)
        logs.append(Path(folder, "log0"))
        logs[-1].touch()
        ranks += [PROCESSES.Process(target=run_rank, args=(rank, folder, fault)) for rank in range(2)]
    for process in ranks:
        process.start()
    try:
        _wait_until(logs, "step done", 120)
        _wait_until(logs, NAMED, 4 * TIMEOUT_SECONDS)
        _wait_until(logs, "Rank 1 did not come", 1)
        for log in logs:
            print("       ", re.search(f".*{NAMED}.*", log.read_text())[0])
    finally:
        for process in ranks:
            process.kill()
            process.join()
