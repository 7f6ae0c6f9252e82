"""Starts the ranks of a mesh on whatever cards there are."""

import datetime
import multiprocessing
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

CARDS = torch.cuda.device_count()
DEVICE = "cuda" if CARDS else "cpu"
# CUDA does not survive a fork.
PROCESSES = multiprocessing.get_context("spawn" if CARDS else "fork")


def join_mesh(rank, axes, folder):
    ranks = torch.Size(axes.values()).numel()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if CARDS:
        torch.cuda.set_device(rank % CARDS)
    if ranks > CARDS:
        # NCCL refuses two ranks on one card, unless it takes them for two machines.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
    limit = datetime.timedelta(minutes=2)
    backend = "nccl" if CARDS else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", limit, world_size=ranks, rank=rank)
    return init_device_mesh(DEVICE, tuple(axes.values()), mesh_dim_names=tuple(axes))
