"""A rank dies or stalls under NCCL, where it is torch's watchdog that finds out and reports it."""

import os
import re
import signal
import tempfile
import time
from pathlib import Path

import torch
from crews import PROCESSES, join_mesh
from torch import nn

import shardwright as sw

TIMEOUT_SECONDS = 6
NAMED = r"(all_gather|reduce_scatter) over 'dp' in the \w+ward of the module '\d'"


def run_rank(rank, folder, fault, ready):
    os.dup2(os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    model, batch = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(2, 8)
    # The short timeout must not count the time that the other rank takes to start.
    ready.wait()
    mesh = join_mesh(rank, {"dp": 2}, folder, TIMEOUT_SECONDS)
    sw.compile(model.cuda(), mesh, [sw.FSDP("dp")], kernels="aten")
    for step in range(2):
        if step and rank:
            os.kill(os.getpid(), fault)
        model(batch.cuda()).sum().backward()
        torch.cuda.synchronize()
    time.sleep(10 * TIMEOUT_SECONDS)


def the_other_names_the_collective(parent):
    ranks, logs, barriers = [], [], [PROCESSES.Barrier(2) for _ in range(2)]
    for fault, ready in zip((signal.SIGKILL, signal.SIGSTOP), barriers):
        folder = tempfile.mkdtemp(dir=parent)
        logs.append(Path(folder, "log0"))
        logs[-1].touch()
        ranks += [PROCESSES.Process(target=run_rank, args=(rank, folder, fault, ready)) for rank in range(2)]
    for process in ranks:
        process.start()
    try:
        deadline = time.monotonic() + 60
        while not all(re.search(NAMED, log.read_text()) for log in logs):
            assert time.monotonic() < deadline, "\n".join(log.read_text()[:4000] for log in logs)
            time.sleep(0.2)
    finally:
        for process in ranks:
            process.kill()
            process.join()
