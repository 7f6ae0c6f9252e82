"""The end-to-end tests on CUDA, with NCCL on as many GPUs as there are. They need no install.

With --toy a few of each run, on two gloo ranks if there is no GPU.
"""

import argparse
import datetime
import os
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "bench")]

import checkout  # noqa: E402, F401
import checks  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def meshes(ranks):
    both = [{"dp": ranks // 2, "tp": 2}] if ranks > 2 and ranks % 2 == 0 else []
    return [{"dp": ranks}, {"tp": ranks}, *both]


def run_alone(toy):
    """Goes on after a failure, so that one run shows them all."""
    failed = []
    for name, check in checks.on_one_device(DEVICE, toy):
        try:
            torch.manual_seed(0)
            check()
            print(f"ok      {name}", flush=True)
        except Exception:
            failed.append(name)
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
    return failed


def run_rank(rank, ranks, folder, toy):
    """Stops at a failure, after which the ranks may no longer be in step."""
    checks.use_full_precision()
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend, limit = "nccl" if DEVICE == "cuda" else "gloo", datetime.timedelta(minutes=5)
    dist.init_process_group(backend, f"file://{folder}/store", limit, world_size=ranks, rank=rank)
    for axes in meshes(ranks):
        mesh = init_device_mesh(DEVICE, tuple(axes.values()), mesh_dim_names=tuple(axes))
        for name, check in checks.on_a_mesh(DEVICE, toy, mesh, f"{folder}/checkpoint"):
            torch.manual_seed(0)
            check()
            if rank == 0:
                print(f"ok      {name} on {axes}", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a few of each, to check that it runs")
    toy = parser.parse_args().toy
    if DEVICE == "cpu" and not toy:
        sys.exit("There is no CUDA device. With --toy a few of each test run on a CPU.")
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    # A thread pool does not survive a fork.
    torch.set_num_threads(1)
    checks.use_full_precision()
    failed, ranks = [], torch.cuda.device_count() or 2
    with tempfile.TemporaryDirectory() as folder:
        try:
            # Neither CUDA nor autograd's threads survive a fork, which is why this comes first.
            method = "spawn" if DEVICE == "cuda" else "fork"
            arguments = (ranks, folder, toy)
            torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method=method)
        except Exception as error:
            failed.append("the meshes")
            print(f"FAILED  on a mesh of {ranks}\n{error}")
    failed += run_alone(toy)
    print(f"{len(failed)} failed: {', '.join(failed)}" if failed else "All passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
