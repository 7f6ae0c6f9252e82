"""Greedy tokens a second under tensor parallelism on two ranks, beside one eager process."""

import argparse
import copy
import statistics
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwright as sw
from shardwright.tools.measure import device_type, launch, seconds_of

RANKS, TOKENS, ROUNDS = 2, 32, 3
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
PROMPT = "translate English to German: A compiler is a program that turns one language into another."


def compare(name: str, mesh: DeviceMesh) -> None:
    is_seq2seq = hf.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind: Any = hf.AutoModelForSeq2SeqLM if is_seq2seq else hf.AutoModelForCausalLM
    eager = kind.from_pretrained(name, dtype=torch.float32).to(mesh.device_type)
    ours = sw.compile(copy.deepcopy(eager), mesh, [sw.TensorParallel("tp")])
    prompt = hf.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(mesh.device_type)

    def generate(model: Any) -> torch.Tensor:
        return model.generate(**prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)

    def alone(threads: int) -> None:
        if not dist.get_rank():
            own = torch.get_num_threads()
            torch.set_num_threads(own * threads)
            generate(eager)
            torch.set_num_threads(own)

    if not torch.equal(generate(ours), generate(eager)):
        raise SystemExit(f"{name} gives other tokens than eager")
    contenders = partial(generate, ours), partial(alone, 1), partial(alone, RANKS)
    rounds = [[*map(seconds_of, contenders)] for _ in range(ROUNDS)]
    rates = " | ".join(f"{TOKENS / statistics.median(times):.1f}" for times in zip(*rounds))
    if not dist.get_rank():
        print(f"| {name} | {rates} | {sum(part.forward.compiles for part in ours.modules())} |", flush=True)


def run(names: list[str]) -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("tp",))
    if not dist.get_rank():
        print("| model | two ranks | eager, one rank's cores | eager, all cores | compiles |")
    for name in names:
        compare(name, mesh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    raise SystemExit(launch(RANKS, run, parser.parse_args().models))
