"""Times forward and backward of an fp32 Llama on two ranks, beside PyTorch's own sharding.

The contenders take turns, the weights change between steps, and every gradient is checked first.
"""

import argparse
import copy
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import peers
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw
from shardwright.tools.measure import device_type, launch, peak_bytes, seconds_of

RANKS = 2
# hidden, layers, heads, key heads, FFN, vocabulary, rows, length, rounds
SIZES = {
    "small": (256, 4, 8, 4, 688, 4096, 4, 64, 40),
    "medium": (768, 6, 12, 4, 2048, 16384, 4, 256, 7),
    "slow link": (384, 8, 6, 2, 1024, 4096, 4, 128, 13),
}
PLANS = {"fsdp": sw.FSDP("ranks"), "tp": sw.TensorParallel("ranks"), "dp": sw.DataParallel("ranks")}
PEERS = {
    "fsdp": {"FSDP2": peers.fsdp2, "FSDP2 compiled": peers.fsdp2_compiled, "FSDP2 tuned": peers.fsdp2_tuned},
    "tp": {
        "DTensor": peers.dtensor,
        "DTensor compiled": peers.dtensor_compiled,
        "DTensor tuned": peers.dtensor_tuned,
    },
    "dp": {"DDP": peers.ddp},
}


@dataclass
class Contender:
    model: torch.nn.Module
    step: Callable[[], None]
    times: list[float] = field(default_factory=list)

    def take_turn(self) -> None:
        self.model.zero_grad()
        self.times.append(seconds_of(self.step))
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.add_(parameter.grad, alpha=-1e-3)


def llama(size: str, ways: int = 1) -> Any:
    """The Llama of a size in `SIZES`, or with `ways`, the part that one tensor-parallel rank computes."""
    hidden, layers, heads, key_heads, ffn, vocabulary = SIZES[size][:6]
    torch.manual_seed(0)
    config = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "head_dim": hidden // heads,
        "use_cache": False,
    }
    split = {
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
    }
    return LlamaForCausalLM(LlamaConfig(**config, **{name: value // ways for name, value in split.items()}))


def check_gradients(name: str, contender: Contender, reference: torch.nn.Module) -> None:
    contender.step()
    for (key, ours), theirs in zip(contender.model.named_parameters(), reference.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        if (gradient - theirs.grad).abs().max() > 1e-3 * theirs.grad.abs().max():
            raise SystemExit(f"{name} has a wrong gradient for {key}")


def bare_messages(sizes: list[int], device: str) -> Callable[[], None]:
    """A function that sends as many bytes as the plan does, between buffers that exist already."""
    sent, received = (torch.ones(max(sizes), dtype=torch.uint8, device=device) for _ in range(2))
    peer = 1 - dist.get_rank()

    def send() -> None:
        for size in sizes:
            ops = [dist.P2POp(dist.irecv, received[:size], peer), dist.P2POp(dist.isend, sent[:size], peer)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()

    return send


def compare(size: str, kind: str, mesh: DeviceMesh, options: argparse.Namespace) -> None:
    device, (vocabulary, rows, length, rounds) = mesh.device_type, SIZES[size][5:]
    reference = llama(size).to(device)
    batch = torch.randint(vocabulary, (rows, length)).to(device)
    ids = batch if kind == "tp" else batch.chunk(RANKS)[dist.get_rank()]

    def ours(model: Any, mesh: DeviceMesh) -> peers.Step:
        return peers.step_of(sw.compile(model, mesh, [PLANS[kind]], outputs=options.outputs))

    makers = {name: make for name, make in PEERS[kind].items() if options.compiled or "compiled" not in name}
    contenders = {}
    for name, make in {"Shardwright": ours, **makers}.items():
        contenders[name] = Contender(model := copy.deepcopy(reference), partial(make(model, mesh), ids))
    peers.step_of(reference)(batch)
    for name, contender in contenders.items():
        check_gradients(name, contender, reference)
    calls = sw.explain(
        contenders["Shardwright"].model, example_inputs={"input_ids": ids, "labels": ids}
    ).collectives
    share = llama(size, RANKS if kind == "tp" else 1).to(device)
    compute = Contender(share, partial(peers.step_of(share), ids % share.config.vocab_size))
    messages = Contender(torch.nn.Module(), bare_messages([call.bytes for call in calls], device))
    for _ in range(1 + (options.rounds or rounds)):
        for contender in (*contenders.values(), compute, messages):
            contender.take_turn()
    peaks = {name: peak_bytes(contender.model, contender.step) for name, contender in contenders.items()}
    if dist.get_rank() == 0:
        print(
            f"\n{size} {kind}: {len(calls)} collectives, {sum(c.bytes for c in calls) / 2**20:.1f} "
            "MiB sent a rank"
        )
        report(contenders, peaks, compute.times[1:], messages.times[1:])


def report(
    contenders: dict[str, Contender], peaks: dict[str, int], compute: list[float], messages: list[float]
) -> None:
    """Prints each contender's time, its ratio to ours and its peak.

    Each ratio is the median over the rounds, which keeps slow spells of the machine out of it.
    """
    ours = contenders["Shardwright"].times[1:]
    rows = {name: contender.times[1:] for name, contender in contenders.items()}
    rows |= {"eager compute alone": compute, "limit: + messages": [a + b for a, b in zip(compute, messages)]}
    print(f"  {'':20} {'ms':>8} {'x ours':>7} {'peak MiB':>9}")
    for name, times in rows.items():
        ratio = statistics.median(theirs / mine for theirs, mine in zip(times, ours))
        peak = f"{peaks[name] / 2**20:9.0f}" if name in peaks else ""
        print(f"  {name:20} {statistics.median(times) * 1e3:8.1f} {ratio:7.2f} {peak}", flush=True)


def run(options: argparse.Namespace) -> None:
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("ranks",))
    for size in options.sizes:
        for kind in options.plans:
            torch.compiler.reset()
            compare(size, kind, mesh, options)


if __name__ == "__main__":
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "medium"])
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--outputs", choices=("whole", "loss"), default="whole")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True, help="peers too")
    raise SystemExit(launch(RANKS, run, parser.parse_args()))
