"""Long sequences: context parallelism beside one rank and torch's ring, memory, and the chunked loss.

The part "link" runs behind the slow link, where the ring's usual messages take as long as a rank's compute.
"""

import argparse
import copy
import logging
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import peers
import torch
import torch.distributed as dist
import transformers as hf
from ring_attention import ring_attention
from slow_link import in_own_network, throttle
from step import RANKS, SIZES, Contender, check_gradients, llama
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwright as sw
from shardwright.passes.lower import chunk_loss
from shardwright.tools.measure import launch, peak_bytes

MIB = 1 << 20


def masked_step(model: Any) -> peers.Step:
    return lambda ids: model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()


def say(*lines: str) -> None:
    if dist.get_rank() == 0:
        print(*lines, sep="\n", flush=True)


def compare(contenders: Mapping[str, Contender], rounds: int, before: Callable[[], None] = tuple) -> None:
    """Print each one's time, its ratio to the first one's, and its peak."""
    for _ in range(rounds):
        before()
        for contender in contenders.values():
            contender.take_turn()
    ours = next(iter(contenders.values())).times
    for name, contender in contenders.items():
        ratio = statistics.median(theirs / mine for theirs, mine in zip(contender.times, ours))
        peak = peak_bytes(contender.model, contender.step) / MIB
        say(f"  {name:24} {statistics.median(contender.times):7.2f} s {ratio:6.2f} x ours {peak:7.0f} MiB")


def two_ranks(mesh: DeviceMesh, options: argparse.Namespace, is_slow: bool) -> None:
    reference = llama("small")
    ids, plan = torch.randint(SIZES["small"][5], (1, options.length)), sw.ContextParallel("ranks")
    makers = {
        "Shardwright": lambda model: masked_step(sw.compile(model, mesh, plan, outputs="loss")),
        "torch's ring attention": lambda model: ring_attention(model, mesh),
        "one rank, compiled": lambda model: masked_step(sw.compile(model, outputs="loss")),
    }
    contenders = {
        name: Contender(m := copy.deepcopy(reference), partial(make(m), ids)) for name, make in makers.items()
    }
    peers.step_of(reference)(ids)
    for name, contender in contenders.items():
        check_gradients(name, contender, reference)
    config, alone = reference.config, contenders["one rank, compiled"]
    keys = 2 * options.length * config.num_key_value_heads * config.head_dim * 4 * config.num_hidden_layers
    # Half of the keys go round in forward and again in backward, and their gradients make the whole round.
    usual = 2 * keys + sum(parameter.nbytes for parameter in reference.parameters())

    def set_link() -> None:
        throttle(usual, statistics.median(alone.times) / RANKS)

    say(f"\n{options.length} tokens on two ranks, {'slow link' if is_slow else 'bare loopback'}")
    if is_slow:
        alone.take_turn()
        set_link()
        for _ in range(3):
            contenders["Shardwright"].step()
    compare(contenders, options.rounds, set_link if is_slow else tuple)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    report = sw.explain(contenders["Shardwright"].model, example_inputs=batch)
    say(f"  our peak is predicted at {(report.peak_bytes - report.memory['optimizer state']) / MIB:.0f} MiB")


def memory_by_length(options: argparse.Namespace) -> None:
    peaks = []
    for length in (options.length // 4, 2 * options.length):
        model = sw.compile(llama("small"), outputs="loss")
        step = partial(masked_step(model), torch.randint(SIZES["small"][5], (1, length)))
        step()
        peaks.append(peak_bytes(model, step) / MIB)
    say(f"\nWith a mask, 8 times the length takes {peaks[1]:.0f} MiB in place of {peaks[0]:.0f}")


def large_vocabulary() -> Any:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "num_hidden_layers": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=131072, use_cache=False))


def chunked_loss() -> None:
    ids, contenders = torch.randint(131072, (1, 2048)), {}
    for name, chunks in (("in chunks", chunk_loss.MOST_CHUNKS), ("whole logits", 1)):
        model = sw.compile(large_vocabulary(), outputs="loss")
        contenders[name] = Contender(model, partial(masked_step(model), ids))
        with mock.patch.object(chunk_loss, "MOST_CHUNKS", chunks):
            contenders[name].step()
    say("\n2,048 tokens, a vocabulary of 131,072 and a width of 512")
    compare(contenders, 3)
    contenders.clear()
    model = sw.compile(large_vocabulary(), outputs="loss")
    peak = peak_bytes(model, partial(masked_step(model), torch.randint(131072, (1, 16384))))
    held = peak - 2 * sum(parameter.nbytes for parameter in model.parameters())
    say(f"  At 16,384 tokens, activations take {held / (16384 * 131072 * 4):.2f} of the logits' bytes")


def a_million_tokens() -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_key_value_heads=8, use_cache=False))
        ids = torch.ones(1, 1 << 20, dtype=torch.long)
    batch = {"input_ids": ids, "attention_mask": ids.clone(), "labels": ids}
    plan = [sw.FSDP("dp", param_dtype=torch.bfloat16), sw.ContextParallel("cp")]
    options = {"outputs": "loss", "kernels": "triton", "memory": 72e9}
    report = sw.explain(model, {"dp": 1, "cp": 64}, plan, example_inputs=batch, **options)
    say(f"\n8B, 2**20 tokens, 64 H100s: {report.peak_bytes / 2**30:.1f} GiB, {report.step_seconds:.0f} s")


def on_two_ranks(options: argparse.Namespace) -> None:
    if options.verbose and dist.get_rank() == 0:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("shardwright").setLevel(logging.INFO)
    mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ranks",))
    for part in (part for part in ("ranks", "link") if part in options.parts):
        two_ranks(mesh, options, part == "link")


def on_one_rank(options: argparse.Namespace) -> None:
    parts = {"memory": partial(memory_by_length, options), "loss": chunked_loss}
    for name, part in (parts | {"million": a_million_tokens}).items():
        if name in options.parts:
            part()


def main() -> int:
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        ["ranks", "link", "memory", "loss", "million"],
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--verbose", action="store_true", help="show what the ranks learn")
    parser.add_argument("--rounds", type=int, default=7)
    return in_own_network(
        parser, lambda options: launch(RANKS, on_two_ranks, options) or launch(1, on_one_rank, options)
    )


if __name__ == "__main__":
    raise SystemExit(main())
