"""Times the compiles of a thin Llama under FSDP at three lengths, each model in a new process.

The second length compiles for all sizes. One process stands for two ranks, and the disk cache is off.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

LENGTHS = (16, 24, 30)
VARIANTS = ("plain", "cache", "checkpointing", "dynamic")


def time_steps(layers: int, variant: str) -> list[float]:
    """The seconds that a new model's first step at each length takes."""
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import shardwright as sw

    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=variant == "cache"
    )
    model = transformers.LlamaForCausalLM(config)
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    sw.compile(model, mesh, [sw.FSDP("dp")], fullgraph=True, dynamic=variant == "dynamic" or None)
    seconds = []
    for length in LENGTHS:
        ids = torch.randint(256, (2, length))
        mask = torch.ones_like(ids)
        mask[0, -3:] = 0
        start = time.perf_counter()
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
        seconds.append(time.perf_counter() - start)
    return seconds


def in_new_process(layers: int, variant: str) -> list[float]:
    command = [sys.executable, __file__, "--layers", str(layers), "--variants", variant, "--here"]
    environment = os.environ | {"SHARDWRIGHT_CACHE": "off"}
    return json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(time_steps(options.layers[0], options.variants[0])))
        return
    print("variant        layers   first  three lengths  / first   first and three, / fewest layers")
    for variant in options.variants:
        # Depths take turns, since the machine drifts.
        rounds = [[in_new_process(count, variant) for count in options.layers] for _ in range(options.rounds)]
        firsts = [statistics.median(steps[0] for steps in runs) for runs in zip(*rounds)]
        totals = [statistics.median(map(sum, runs)) for runs in zip(*rounds)]
        for count, first, total in zip(options.layers, firsts, totals):
            times = f"{first:5.2f} s {total:12.2f} s {total / first:8.2f}"
            print(
                f"{variant:14} {count:6} {times} {first / firsts[0]:10.2f} {total / totals[0]:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
