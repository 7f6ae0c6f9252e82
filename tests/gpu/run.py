"""The end-to-end tests on CUDA, with NCCL on as many GPUs as there are. They need no install.

With fewer GPUs than ranks, the ranks share them. With --toy a few tests run, on gloo if there is no GPU.
"""

import argparse
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/support"), str(ROOT / "bench")]

import checkout  # noqa: E402, F401
import checks  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from crews import CARDS, DEVICE, PROCESSES, join_mesh  # noqa: E402


def crews(toy):
    """The mesh of each set of processes. Those with the same mesh share its tests out between them."""
    if toy:
        return [{}, {"dp": 2}, {"tp": 2}]
    ranks = max(2, CARDS)
    meshes = [{"dp": ranks}, {"tp": ranks}, {"dp": max(2, CARDS // 2), "tp": 2}]
    # Compiling takes the time, so the cores limit how many run at once.
    return meshes + [{}] * min(8, max(1, os.cpu_count() - 4 * ranks))


def failure_of(check):
    try:
        torch.manual_seed(0)
        check()
    except Exception:
        return traceback.format_exc(-12)
    return None


def run_rank(rank, axes, folder, options, taken, failed):
    """Goes on after a failure, so that one run shows them all, unless the ranks may be out of step."""
    checks.use_full_precision()
    torch.set_num_threads(1)
    if axes:
        mesh = join_mesh(rank, axes, folder)
        found = checks.on_a_mesh(DEVICE, options.toy, mesh, folder)
    else:
        found = checks.on_one_device(DEVICE, options.toy, folder)
    found = [(name + (f" on {axes}" if axes else ""), check) for name, check in found]
    for index, (name, check) in enumerate(pair for pair in found if re.search(options.only, pair[0])):
        with taken.get_lock():
            if not axes and index < taken.value:
                continue
            taken.value = index + 1
        start, failures = time.monotonic(), [failure_of(check)]
        if axes:
            failures *= mesh.size()
            dist.all_gather_object(failures, failures[0])
        failure = next(filter(None, failures), None)
        if rank == 0:
            verdict = f"{'FAILED' if failure else 'ok':8}{name} ({time.monotonic() - start:.0f} s)"
            print(f"{verdict}\n{failure or ''}", end="", flush=True)
        if rank == 0 and failure:
            failed.put(name)
        if DEVICE == "cuda":
            # After an error on the device this raises, and leaves the remaining tests to the other crews.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    if axes:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a few of each, to check that it runs")
    parser.add_argument("--only", default="", metavar="PATTERN", help="those whose names match")
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.toy:
        sys.exit("There is no CUDA device. With --toy a few of each test run on a CPU.")
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    failed, taken, running = PROCESSES.SimpleQueue(), {}, []
    with tempfile.TemporaryDirectory() as folder:
        for axes in crews(options.toy):
            shared = taken.setdefault(str(axes), PROCESSES.Value("i"))
            arguments = (axes, tempfile.mkdtemp(dir=folder), options, shared, failed)
            for rank in range(torch.Size(axes.values()).numel()):
                running.append((axes, PROCESSES.Process(target=run_rank, args=(rank, *arguments))))
                running[-1][1].start()
        names = []
        for axes, process in running:
            while process.is_alive() or not failed.empty():
                process.join(0.1) if failed.empty() else names.append(failed.get())
            names += [f"a process of {axes or 'one device'}"] if process.exitcode else []
    print(f"{len(names)} failed: {'; '.join(names)}" if names else "All passed.")
    return bool(names)


if __name__ == "__main__":
    sys.exit(main())
