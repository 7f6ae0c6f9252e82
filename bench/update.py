"""Clipping and AdamW on a GPT-2's sharded parameters, beside plain tensors of the shards' sizes."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from ranks import on_ranks

ROUNDS, STEPS = 21, 5


def update_of(parameters: Sequence[Tensor], kind: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(parameters, foreach=kind == "foreach", fused=kind == "fused")

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return update


def seconds(update: Callable[[], None], clock: Callable[[], float]) -> float:
    dist.barrier()
    start = clock()
    for _ in range(STEPS):
        update()
    return (clock() - start) / STEPS


def measure(mesh: DeviceMesh, role: type, clock: Callable[[], float]) -> list[str]:
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=24, n_embd=64, n_head=4, vocab_size=512, n_positions=64)
    ids = torch.randint(512, (2, 16))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    model = transformers.GPT2LMHeadModel(config).eval()
    sw.compile(model, mesh, [role("ranks")])(**batch).loss.backward()
    sharded, plain, lines = list(model.parameters()), [], []
    for parameter in sharded:
        plain.append(nn.Parameter(parameter.detach().to_local().clone()))
        plain[-1].grad = parameter.grad.to_local().clone()
    for kind in ("foreach", "fused"):
        updates = update_of(sharded, kind), update_of(plain, kind)
        rounds = [[seconds(update, clock) for update in updates] for _ in range(ROUNDS)][1:]
        ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds))
        ratio = statistics.median(first / second for first, second in rounds)
        lines.append(
            f"{role.__name__}, {kind}: {ours:.1f} ms, plain {theirs:.1f} ms: {ratio:.2f} times as long"
        )
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: leave out all waiting")
    timer = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    os.environ.setdefault("SHARDWRIGHT_CACHE", "off")
    transformers.logging.set_verbosity_error()
    for entry in (sw.FSDP, sw.TensorParallel):
        print("\n".join(on_ranks({"ranks": 2}, measure, entry, timer)[0]), flush=True)
