"""How long `explain` takes on large models, beside `make_fx` tracing the same step.

Each figure comes from a process of its own, so that no cache is warm.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import transformers as hf
from torch._subclasses import FakeTensorMode
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

import shardwright as sw
import shardwright.api.explain

LENGTH = 8192
COMMON = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": LENGTH}
LLAMAS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}
MESHES = {"8B": {"dp": 32, "tp": 8}, "70B": {"replica": 4, "dp": 32, "tp": 8}}
LAYERS = {"8B": 32, "70B": 80}


def llama(name: str, layers: int) -> Any:
    return hf.LlamaForCausalLM(hf.LlamaConfig(**COMMON, **LLAMAS[name], num_hidden_layers=layers)).bfloat16()


def batch() -> dict[str, torch.Tensor]:
    ids = torch.zeros(1, LENGTH, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def tracing(name: str, layers: int) -> Callable[[], object]:
    with torch.device("meta"):
        model = llama(name, layers)
    with FakeTensorMode(allow_non_fake_inputs=True):
        parameters, buffers = (
            {key: torch.empty_like(t, device="cpu", requires_grad=t.requires_grad) for key, t in named}
            for named in (model.named_parameters(), model.named_buffers())
        )
        inputs = batch()

    def step(parameters: Any, buffers: Any, inputs: Any) -> object:
        loss = functional_call(model, (parameters, buffers), (), inputs).loss
        return loss, torch.autograd.grad(loss, list(parameters.values()))

    return lambda: make_fx(step, tracing_mode="fake")(parameters, buffers, inputs)


def explaining(name: str, layers: int, auto: bool) -> Callable[[], object]:
    with torch.device("meta"):
        model, inputs, mesh = llama(name, layers), batch(), MESHES[name]
    data = [axis for axis in mesh if axis != "tp"]
    by_hand = [*map(sw.DataParallel, data[:-1]), sw.FSDP("dp"), sw.TensorParallel("tp")]
    plan = sw.Auto(data=data) if auto else by_hand
    return lambda: sw.explain(model, mesh, plan, example_inputs=inputs, outputs="loss")


def _timed(prepare: Callable[..., Callable[[], object]], *arguments: object) -> tuple[float, float]:
    work = prepare(*arguments)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(prepare: Callable[..., Callable[[], object]], *arguments: object) -> tuple[float, float]:
    """The seconds and the peak GiB of a new process that runs the work which `prepare` returns."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_timed, (prepare, *arguments))


def row(what: str, seconds: float, figure: str = "", bar: str = "") -> None:
    print(f"| {what} | {seconds:.1f} | {figure} | {bar} |", flush=True)


def beside_make_fx() -> None:
    traced, _ = measure(tracing, "8B", LAYERS["8B"])
    row("Llama-3-8B, `make_fx`", traced)
    for label, auto, bar in (("FSDP and TP", False, 5), ("`Auto`", True, 10)):
        seconds, _ = measure(explaining, "8B", LAYERS["8B"], auto)
        row(f"Llama-3-8B, 32 x 8, {label}", seconds, f"{seconds / traced:.1f} x `make_fx`", f"{bar} x")


def with_depth() -> None:
    for label, auto in (("FSDP and TP", False), ("`Auto`", True)):
        (short, _), (long, _) = (measure(explaining, "8B", layers, auto) for layers in (8, 80))
        row(f"Llama-3-8B with 80 layers, {label}", long, f"{long / short:.1f} x 8 layers", "12 x")


def at_scale() -> None:
    seconds, memory = measure(explaining, "70B", LAYERS["70B"], True)
    row("Llama-3-70B, 4 x 32 x 8, `Auto`", seconds, f"{memory:.1f} GiB", "120 s, 4 GiB")


PARTS = {"8B": beside_make_fx, "depth": with_depth, "70B": at_scale}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Loads the model's code, which is not what is timed.
    assert hf.LlamaForCausalLM
    print("| run | seconds | measured | goal |\n| --- | --- | --- | --- |")
    for part in options.parts:
        PARTS[part]()
