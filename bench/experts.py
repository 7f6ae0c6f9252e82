"""Times a Qwen3-MoE's step on two ranks, beside FSDP and transformers' own expert parallelism.

Each time is a multiple of one rank's eager compute in the same round. With `--slow-link`, the link is set so
that the peer's tokens and FSDP2's other messages take as long as that compute. It also prints what `explain`
says of two larger mixtures.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from typing import Any

import peers
import torch
import torch.distributed as dist
import transformers as hf
from slow_link import WARM_UP_ROUNDS, in_own_network, throttle
from step import RANKS, Contender, check_gradients
from torch.distributed.device_mesh import init_device_mesh
from transformers.distributed import DistributedConfig

import shardwright as sw
from shardwright.tools.measure import device_type, launch, peak_bytes

ROWS, LENGTH, WIDTH, LAYERS, SLOTS, VOCABULARY = 2, 128, 256, 4, 2, 2048


def small_mixture() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    experts = {"num_experts": 16, "moe_intermediate_size": 256, "num_experts_per_tok": SLOTS}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **experts, **heads, use_cache=False))


def peer(reference: Any) -> Any:
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        reference.save_pretrained(folder[0])
        dist.barrier()
        plan = DistributedConfig(fsdp_size=RANKS, ep_size=RANKS)
        model = hf.AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=plan).train()
        dist.barrier()
    return model


def usual_bytes(model: Any) -> float:
    """What a rank sends in four all-to-alls a layer, and in FSDP2's collectives of the other weights."""
    others = sum(p.nbytes for p in model.parameters() if p.dim() < 3)
    return 1.5 * others + 4 * LAYERS * ROWS * LENGTH * SLOTS * WIDTH * 4 / RANKS


def run(options: argparse.Namespace) -> None:
    hf.logging.disable_progress_bar()
    mesh = init_device_mesh(device := device_type(RANKS), (RANKS,), mesh_dim_names=("ranks",))
    reference = small_mixture().to(device)
    batch = torch.randint(VOCABULARY, (RANKS * ROWS, LENGTH)).to(device)
    ids = batch.chunk(RANKS)[dist.get_rank()]
    models = {
        "ExpertParallel": sw.compile(copy.deepcopy(reference), mesh, sw.ExpertParallel("ranks")),
        "FSDP": sw.compile(copy.deepcopy(reference), mesh, sw.FSDP("ranks")),
        "transformers": peer(reference),
        "compute": copy.deepcopy(reference),
    }
    contenders = {
        name: Contender(model, partial(peers.step_of(model), ids)) for name, model in models.items()
    }
    compute = contenders.pop("compute")

    def measured_compute() -> float:
        compute.take_turn()
        if options.slow_link:
            throttle(usual_bytes(reference), compute.times[-1])
        return compute.times[-1]

    peers.step_of(reference)(batch)
    for name, contender in contenders.items():
        for _ in range(WARM_UP_ROUNDS):
            measured_compute()
            contender.step()
            contender.model.zero_grad()
        check_gradients(name, contender, reference)
    multiples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, contender in contenders.items():
            seconds = measured_compute()
            contender.take_turn()
            multiples[name].append(contender.times[-1] / seconds)
    peaks = {name: peak_bytes(contender.model, contender.step) for name, contender in contenders.items()}
    if dist.get_rank() == 0:
        link = "behind the slow link" if options.slow_link else "on the bare link"
        print(f"\n{link}: a rank computes for {statistics.median(compute.times) * 1e3:.0f} ms")
        print(f"  {'':16} {'x compute':>9} {'x ours':>7} {'peak MiB':>9}")
        for name, contender in contenders.items():
            ratio = statistics.median(
                a / b for a, b in zip(contender.times, contenders["ExpertParallel"].times)
            )
            multiple = statistics.median(multiples[name])
            print(f"  {name:16} {multiple:9.2f} {ratio:7.2f} {peaks[name] / 2**20:9.0f}")


def explained(config: Any, ranks: dict[str, int], plan: Any, tokens: int, **options: Any) -> tuple[Any, Any]:
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.ones(1, tokens, dtype=torch.long)
    return model, sw.explain(model, ranks, plan, example_inputs={"input_ids": ids, "labels": ids}, **options)


def print_plans() -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_local_experts": 32, "num_hidden_layers": 8}
    config = hf.MixtralConfig(**sizes, num_attention_heads=16, num_key_value_heads=4, use_cache=False)
    for plan in (sw.ExpertParallel("ep"), sw.FSDP("ep")):
        model, report = explained(config, {"ep": 8}, plan, 1024)
        experts = sum(p.nbytes for p in model.parameters() if p.dim() == 3)
        share = sum(call.bytes for call in report.collectives) / experts
        print(f"Mixtral on 8 ranks, {type(plan).__name__}: a rank sends {share:.2f} of the experts' bytes")
    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "num_experts": 128, "moe_intermediate_size": 1536}
    config = hf.Qwen3MoeConfig(
        **sizes, num_attention_heads=64, num_key_value_heads=4, head_dim=128, use_cache=False
    )
    start, plan = time.perf_counter(), [sw.FSDP("dp"), sw.ExpertParallel("ep")]
    report = explained(config, {"dp": 8, "ep": 32}, plan, 4096, outputs="loss", memory=70e9)[1]
    print(f"Qwen3-235B-A22B is planned in {time.perf_counter() - start:.0f} s:")
    print(*(line for line in str(report).splitlines() if line.startswith(("  Pe", "  Pr", "Mix"))), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--slow-link", action="store_true")
    parser.add_argument("--plans", action=argparse.BooleanOptionalAction, default=True)
    if "--slow-link" in sys.argv:
        return in_own_network(parser, partial(launch, RANKS, run))
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    options = parser.parse_args()
    if failed := launch(RANKS, run, options):
        return failed
    if options.plans:
        print_plans()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
