"""`explain`'s predictions beside runs that others have published. It needs no GPU.

The Llama runs are from torchtitan's benchmarks of December 2024, and the MPT runs from the tables of
MosaicML's llm-foundry. Nothing in the profile is fitted to them: it has their cards' data sheets.
"""

import argparse
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers as hf

import shardwright as sw
from shardwright.sharding.hardware import PROFILES

H100 = PROFILES["h100"]
# Torchtitan's cards have 96 GB of slower memory.
HBM2E = replace(H100, memory_bytes=96e9, bandwidth=0.85 * 2.4e12, cache_bandwidth=0.85 * 2.4e12)
# Hidden size, feed-forward size, heads and layers.
LLAMAS = {
    "Llama-3.1-8B": (4096, 14336, 32, 32),
    "Llama-3.1-70B": (8192, 28672, 64, 80),
    "Llama-3.1-405B": (16384, 53248, 128, 126),
}


class Run(NamedTuple):
    """A published run. A rank along the data axis has `rows` of `length` tokens."""

    model: str
    data: int
    rows: int
    length: int
    float8: bool
    tokens_per_second: int


# The runs of a series differ only in the number of GPUs.
SERIES = {
    "8B": [Run("Llama-3.1-8B", n, 2, 8192, False, rate) for n, rate in ((8, 6667), (128, 6514))],
    "8B-float8": [Run("Llama-3.1-8B", n, 2, 8192, True, rate) for n, rate in ((8, 8532), (128, 8380))],
    "13B": [
        Run("MPT-13B", n, 2, 2048, False, rate) for n, rate in ((8, 4792), (16, 4767), (32, 4811), (64, 4800))
    ],
}


def llama(name: str) -> Any:
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    sizes: dict[str, Any] = dict(zip(names, LLAMAS[name]))
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**sizes, vocab_size=128256, num_key_value_heads=8, use_cache=False)
    )


def model_of(run: Run) -> Any:
    if run.model not in LLAMAS:
        # It has MPT's blocks and tied table, with the learned positions and fused attention of those runs.
        sizes = {"n_embd": 5120, "n_head": 40, "n_layer": 40, "n_positions": run.length, "vocab_size": 50368}
        quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | quiet))
    return llama(run.model)


def predicted(run: Run) -> float:
    """Tokens a second for each GPU."""
    with torch.device("meta"):
        model, ids = model_of(run), torch.zeros(run.rows, run.length, dtype=torch.long)
    is_llama = run.model in LLAMAS
    # Torchtitan sums gradients in fp32.
    reduce = torch.float32 if is_llama else torch.bfloat16
    plan = [sw.FSDP("dp", param_dtype=torch.bfloat16, reduce_dtype=reduce)]
    options = {"outputs": "loss", "kernels": "triton", "float8": run.float8}
    report = sw.explain(
        model,
        {"dp": run.data},
        plan,
        example_inputs={"input_ids": ids, "labels": ids},
        hardware=HBM2E if is_llama else H100,
        **options,
    )
    return run.rows * run.length / report.step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", nargs="+", choices=SERIES, default=list(SERIES))
    print(
        "| model | GPUs | published | predicted | published scaling | predicted scaling |\n"
        + "| --- " * 6
        + "|"
    )
    for name in parser.parse_args().series:
        runs = SERIES[name]
        rates = [*map(predicted, runs)]
        for run, rate in zip(runs, rates):
            scaling = f"{run.tokens_per_second / runs[0].tokens_per_second:.3f} | {rate / rates[0]:.3f}"
            title = run.model + ", float8" * run.float8
            print(
                f"| {title} | {run.data} | {run.tokens_per_second:,} | {rate:,.0f} | {scaling} |", flush=True
            )


if __name__ == "__main__":
    main()
