"""Times a Llama's step on two ranks behind a throttled loopback, where messages cost time but little CPU.

Before each step the link is set so that the plan's usual messages take as long as one rank's compute. Hiding
all of them then gives 1, and hiding none 2. The script moves into a network namespace of its own first.
"""

import argparse
import copy
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
import torch
import torch.distributed as dist
from step import PEERS, PLANS, RANKS, SIZES, Contender, check_gradients, llama
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwright as sw
from shardwright.tools.calibrate import measure
from shardwright.tools.measure import launch, peak_bytes, seconds_of

SIZE = "slow link"
# The steps in which Shardwright learns the link.
WARM_UP_ROUNDS = 4


def usual_bytes(kind: str, model: Any) -> float:
    """What a rank sends: FSDP2's two gathers and reduce-scatter, four all-reduces a layer, or DDP's."""
    hidden, layers, *_, rows, length, _ = SIZES[SIZE]
    parameters = sum(parameter.nbytes for parameter in model.parameters())
    return {"fsdp": 1.5 * parameters, "tp": 4 * layers * rows * length * hidden * 4, "dp": parameters}[kind]


def throttle(sent_bytes: float, seconds: float) -> None:
    """Make a rank's `sent_bytes` take `seconds`. Both ranks' bytes cross the one loopback."""
    if dist.get_rank() == 0:
        rate = f"{round(8 * RANKS * sent_bytes / seconds)}bit"
        queue = ["tbf", "rate", rate, "burst", "128kb", "latency", "500ms"]
        subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *queue], check=True)
    dist.barrier()


def prediction(model: Any, ids: torch.Tensor, step: Callable[[], None]) -> tuple[float, float]:
    """The step's seconds by a calibration behind the link as it is now, and as measured around that."""
    times = [seconds_of(step) for _ in range(3)]
    hardware = measure(RANKS)
    times += [seconds_of(step) for _ in range(3)]
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        hardware.save(file.name)
        report = sw.explain(model, example_inputs={"input_ids": ids, "labels": ids}, hardware=file.name)
    return report.step_seconds, statistics.median(times)


def compare(kind: str, mesh: DeviceMesh, options: argparse.Namespace) -> None:
    vocabulary, rows, length, rounds = SIZES[SIZE][5:]
    reference, share = llama(SIZE), llama(SIZE, RANKS if kind == "tp" else 1)
    batch = torch.randint(vocabulary, (rows, length))
    ids = batch if kind == "tp" else batch.chunk(RANKS)[dist.get_rank()]
    compute = Contender(share, partial(peers.step_of(share), ids % share.config.vocab_size))

    def set_link() -> float:
        compute.take_turn()
        throttle(usual_bytes(kind, reference), compute.times[-1])
        return compute.times[-1]

    def ours(model: Any, mesh: DeviceMesh) -> peers.Step:
        return peers.step_of(sw.compile(model, mesh, [PLANS[kind]], outputs="loss"))

    makers = {name: make for name, make in PEERS[kind].items() if options.peers and "compiled" not in name}
    contenders = {}
    for name, make in {"Shardwright": ours, **makers}.items():
        contenders[name] = Contender(model := copy.deepcopy(reference), partial(make(model, mesh), ids))
    peers.step_of(reference)(batch)
    compute.take_turn()
    set_link()
    for name, contender in contenders.items():
        for _ in range(WARM_UP_ROUNDS if name == "Shardwright" else 0):
            contender.step()
            contender.model.zero_grad()
        check_gradients(name, contender, reference)
    multiples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds or rounds):
        for name, contender in contenders.items():
            seconds = set_link()
            contender.take_turn()
            multiples[name].append(contender.times[-1] / seconds)
    peaks = {name: peak_bytes(contender.model, contender.step) for name, contender in contenders.items()}
    lines = [f"\n{kind}: a rank computes for {statistics.median(compute.times) * 1e3:.0f} ms"]
    lines.append(f"  {'':16} {'x compute':>9} {'peak MiB':>9}")
    for name, values in multiples.items():
        lines.append(f"  {name:16} {statistics.median(values):9.2f} {peaks[name] / 2**20:9.0f}")
    if options.predict:
        predicted, measured = prediction(contenders["Shardwright"].model, ids, contenders["Shardwright"].step)
        lines.append(f"  predicted {predicted * 1e3:.0f} ms, measured {measured * 1e3:.0f}")
    if dist.get_rank() == 0:
        print(*lines, sep="\n", flush=True)


def run(options: argparse.Namespace) -> None:
    if options.verbose and dist.get_rank() == 0:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("shardwright").setLevel(logging.DEBUG)
    mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ranks",))
    for kind in options.plans:
        compare(kind, mesh, options)


def in_own_network(parser: argparse.ArgumentParser, work: Callable[[argparse.Namespace], int]) -> int:
    """Start this script again in a new network namespace, and there call `work` with its options."""
    # The namespace that the first process was in. The machine's own loopback must never be throttled.
    parser.add_argument("--outside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not all(map(shutil.which, ("unshare", "ip", "tc"))):
        raise SystemExit("This needs Linux, with unshare from util-linux, and ip and tc from iproute2.")
    namespace = os.readlink("/proc/self/ns/net")
    if options.outside in (None, namespace):
        command = [sys.executable, *sys.argv, "--outside", namespace]
        return subprocess.run(["unshare", "--map-root-user", "--net", *command], check=False).returncode
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(SHARDWRIGHT_CACHE="off", CUDA_VISIBLE_DEVICES="")
    return work(options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--predict", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--verbose", action="store_true", help="show what the ranks learn")
    return in_own_network(parser, partial(launch, RANKS, run))


if __name__ == "__main__":
    raise SystemExit(main())
