"""The end-to-end tests on CUDA, with NCCL on as many GPUs as there are. They need no install.

With fewer GPUs than ranks, the ranks share them. The parts run one after another, and each ends within ten
minutes. With --toy a few tests run, on gloo if there is no GPU.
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
import role_checks  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from crews import CARDS, DEVICE, PROCESSES, join_mesh  # noqa: E402

RANKS, HALF = max(2, CARDS), max(2, CARDS // 2)
# Compiling takes the time, so the cores limit how many run at once.
ALONE = [{}] * min(max(8, CARDS), max(1, os.cpu_count() // 2))
# The mesh of each set of processes. Those that have none share their part's tests out between them.
PARTS = {
    "device": ALONE,
    "operators": ALONE,
    "data": [{"dp": RANKS}],
    "tensor": [{"tp": RANKS}, {"dp": HALF, "tp": 2}],
    "pipeline": [{"pp": RANKS}, {"pp": 2, "dp": HALF}, {"pp": HALF, "tp": 2}],
    "context": [{"cp": RANKS}, {"ep": HALF, "cp": 2}, {"pp": 2, "ep": HALF}],
}
TOY_PARTS = {"device": [{}], "data": [{"dp": 2}], "tensor": [{"tp": 2}], "pipeline": [{"pp": 2}]}
# No test starts after the first of these, and what still runs at the second is stopped.
LAST_START_SECONDS, PART_SECONDS = 480, 580


def failure_of(check):
    try:
        torch.manual_seed(0)
        check()
    except Exception:
        return traceback.format_exc(-12)
    return None


def checks_of(part, rank, axes, folder, toy):
    if not axes:
        if CARDS:
            torch.cuda.set_device(rank % CARDS)
        return (
            checks.operator_samples(DEVICE)
            if part == "operators"
            else checks.on_one_device(DEVICE, toy, folder)
        )
    on_mesh = checks.on_a_mesh if set(axes) <= {"dp", "tp"} else role_checks.on_a_mesh
    return on_mesh(DEVICE, toy, join_mesh(rank, axes, folder), folder)


def run_rank(rank, part, axes, folder, options, taken, failed):
    """Goes on after a failure, so that one run shows them all, unless the ranks may be out of step."""
    checks.use_full_precision()
    torch.set_num_threads(1)
    last_start, found = (
        time.monotonic() + LAST_START_SECONDS,
        checks_of(part, rank, axes, folder, options.toy),
    )
    found = [(name + (f" on {axes}" if axes else ""), check) for name, check in found]
    speaks, is_late = rank == 0 or not axes, False
    for index, (name, check) in enumerate(pair for pair in found if re.search(options.only, pair[0])):
        with taken.get_lock():
            if not axes and index < taken.value:
                continue
            taken.value = index + 1
        start, failure = time.monotonic(), "Its part ran out of time. Run it with --only.\n"
        outcomes = [(failure if is_late else failure_of(check), time.monotonic() > last_start)]
        if axes:
            outcomes *= dist.get_world_size()
            dist.all_gather_object(outcomes, outcomes[0])
        failure, is_late = next((text for text, _ in outcomes if text), None), outcomes[0][1]
        if speaks:
            verdict = f"{'FAILED' if failure else 'ok':8}{name} ({time.monotonic() - start:.0f} s)"
            print(f"{verdict}\n{failure or ''}", end="", flush=True)
        if speaks and failure:
            failed.put(name)
        if DEVICE == "cuda":
            # After an error on the device this raises, and leaves the remaining tests to the other crews.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    if axes:
        dist.destroy_process_group()


def run_part(part, crews, options):
    """The names of what failed."""
    failed, shared, running, names = PROCESSES.SimpleQueue(), PROCESSES.Value("i"), [], []
    end = time.monotonic() + PART_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        for number, axes in enumerate(crews):
            arguments = (part, axes, tempfile.mkdtemp(dir=folder), options, shared, failed)
            for rank in range(torch.Size(axes.values()).numel()) if axes else [number]:
                running.append((axes, PROCESSES.Process(target=run_rank, args=(rank, *arguments))))
                running[-1][1].start()
        for axes, process in running:
            while process.is_alive() or not failed.empty():
                process.join(0.1) if failed.empty() else names.append(failed.get())
                if time.monotonic() > end:
                    process.kill()
            names += [f"a process of {axes or 'one device'}"] if process.exitcode else []
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a few of each, to check that it runs")
    parser.add_argument("--only", default="", metavar="PATTERN", help="those whose names match")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.toy:
        sys.exit("There is no CUDA device. With --toy a few of each test run on a CPU.")
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    print(
        f"{CARDS} x {torch.cuda.get_device_name()}" if CARDS else "CPU",
        f"torch {torch.__version__}",
        flush=True,
    )
    parts = {
        name: crews for name, crews in (TOY_PARTS if options.toy else PARTS).items() if name in options.parts
    }
    names = [name for part, crews in parts.items() for name in run_part(part, crews, options)]
    print(f"{len(names)} failed: {'; '.join(names)}" if names else "All passed.")
    return bool(names)


if __name__ == "__main__":
    sys.exit(main())
