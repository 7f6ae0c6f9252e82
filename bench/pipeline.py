"""Times a Llama's step as a pipeline, beside one rank and `torch.distributed.pipelining`.

The peer gets the model cut by hand into even stages. The contenders take turns, and every gradient is checked
first. It uses all GPUs if there are several, and otherwise two ranks on the CPU.
"""

import argparse
import copy
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import checkout  # noqa: F401
import decoder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

import shardwright as sw
from shardwright.sharding.schedules import SCHEDULES
from shardwright.tools.measure import device_type, launch, peak_bytes, seconds_of

RANKS = max(2, torch.cuda.device_count())
MICROBATCHES = 4 * RANKS
# Each of the peer's schedules, with ours that places its stages alike.
PEERS = {
    "GPipe": "gpipe",
    "1F1B": "1f1b",
    "Interleaved1F1B": "interleaved",
    "InterleavedZeroBubble": "interleaved",
    "ZBVZeroBubble": "zero-bubble",
    "DualPipeV": "zero-bubble",
}


class Contender(NamedTuple):
    model: nn.Module
    step: Callable[[], object]


class _Stage(nn.Module):
    def __init__(self, model: decoder.Llama, index: int, count: int, ids: Tensor) -> None:
        super().__init__()
        start, stop = (len(model.layers) * bound // count for bound in (index, index + 1))
        self.embedding = model.embedding if index == 0 else nn.Identity()
        self.layers = model.layers[start:stop]
        self.head = nn.Sequential(model.norm, model.head) if index == count - 1 else nn.Identity()
        self.angles = model.embed(ids)[1:]

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x, *self.angles)
        return self.head(x)


def _peer(model: decoder.Llama, name: str, ids: Tensor) -> Contender:
    homes, rank = SCHEDULES[PEERS[name]].homes(RANKS), dist.get_rank()
    own = {index: _Stage(model, index, len(homes), ids) for index, home in enumerate(homes) if home == rank}
    stages: Any = [pipelining.PipelineStage(x, index, len(homes), ids.device) for index, x in own.items()]

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    schedule = getattr(pipelining, f"Schedule{name}")(stages if stages[1:] else stages[0], MICROBATCHES, loss)
    inputs, target = [ids] if 0 in own else [], ids if len(homes) - 1 in own else None
    return Contender(
        nn.ModuleList(own.values()), lambda: schedule.step(*inputs, target=target, return_outputs=False)
    )


def _check(name: str, contender: Contender, model: nn.Module, reference: nn.Module) -> None:
    contender.step()
    own = set(contender.model.parameters())
    for (key, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        tolerance = 1e-3 if ours.dtype == torch.float32 else 0.1
        if ours in own and (ours.grad - theirs.grad).abs().max() > tolerance * theirs.grad.abs().max():
            raise SystemExit(f"{name} has a wrong gradient for {key}")


def _model(device: str, toy: bool) -> tuple[decoder.Llama, Tensor]:
    sizes, length = decoder.Sizes(512, 1408, 8, 4, 1024, 8), 128
    if toy or device == "cuda":
        sizes, length = (decoder.TOY, 8) if toy else (decoder.Sizes(2048, 8192, 32, 8, 32000), 2048)
        sizes = sizes._replace(layers=(2 if toy else 4) * RANKS)
    torch.manual_seed(0)
    model, ids = decoder.Llama(sizes), torch.randint(sizes.vocabulary, (2 * MICROBATCHES, length))
    return model.to(device, torch.bfloat16 if device == "cuda" else torch.float32), ids.to(device)


def _peak(contender: Contender) -> float:
    peaks: list[Any] = [None] * RANKS
    dist.all_gather_object(peaks, peak_bytes(*contender))
    contender.model.zero_grad()
    return max(peaks)


def run(options: argparse.Namespace) -> None:
    mesh = init_device_mesh(device := device_type(RANKS), (RANKS,), mesh_dim_names=("pp",))
    reference, ids = _model(device, options.toy)
    alone, contenders = copy.deepcopy(reference), {}

    def accumulate(model: nn.Module) -> None:
        # On a CPU this is faster than the whole batch, whose activations a GPU could not hold.
        for part in ids.chunk(MICROBATCHES):
            (model(part, part) / MICROBATCHES).backward()

    accumulate(reference)
    for name in ("auto",) if options.toy else ("auto", *SCHEDULES):
        model = sw.compile(copy.deepcopy(alone), mesh, sw.PipelineParallel("pp", MICROBATCHES, name))
        contenders[name] = Contender(model, lambda model=model: model(ids, ids).backward())
        _check(name, contenders[name], model, reference)
    for name in ("1F1B",) if options.toy else PEERS:
        contenders[f"torch {name}"] = _peer(model := copy.deepcopy(alone), name, ids)
        _check(name, contenders[f"torch {name}"], model, reference)
    for name, model in ("eager", alone), ("compiled", sw.compile(copy.deepcopy(alone))):
        contenders[f"one rank, {name}"] = Contender(model, lambda x=model: dist.get_rank() or accumulate(x))
        contenders[f"one rank, {name}"].step()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 if options.toy else options.rounds):
        for name, contender in contenders.items():
            times[name].append(seconds_of(contender.step))
            contender.model.zero_grad()
    peaks = {name: _peak(contender) for name, contender in contenders.items()}
    if dist.get_rank() == 0:
        print(f"\nA pipeline of {RANKS} ranks and {MICROBATCHES} micro-batches, on {device}")
        print(f"  {'':28} {'ms':>8} {'x auto':>7} {'peak MiB':>9}")
        for name, own in times.items():
            ratio = statistics.median(theirs / ours for theirs, ours in zip(own, times["auto"]))
            print(f"  {name:28} {statistics.median(own) * 1e3:8.1f} {ratio:7.2f} {peaks[name] / 2**20:9.0f}")


def explained_speedup() -> float:
    """Of four stages over one, for 16 layers of Llama-3-8B's and 16 rows, on H100s."""
    with torch.device("meta"):
        model, ids = decoder.Llama(decoder.Sizes(layers=16)).bfloat16(), torch.zeros(16, 2048).long()
    options: dict[str, Any] = {"example_inputs": (ids, ids), "kernels": "triton"}
    staged = sw.explain(model, {"pp": 4}, sw.PipelineParallel("pp"), **options)
    return sw.explain(model, **options).step_seconds / staged.step_seconds


if __name__ == "__main__":
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it runs")
    arguments = parser.parse_args()
    if not (failed := launch(RANKS, run, arguments)) and not arguments.toy:
        print(
            f"By explain, four stages of a 16-layer Llama are {explained_speedup():.2f} times as fast as one."
        )
    raise SystemExit(failed)
