"""Times a training step under each plan on all GPUs of this machine, beside FSDP2 and `explain`'s prediction.

All plans get the same global batch. With fewer than two GPUs it runs two ranks on the CPU, for --toy.
"""

import argparse
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import checkout  # noqa: F401
import decoder
import torch
import torch.distributed as dist
from gpu_steps import fsdp2_compiled
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwright as sw
from shardwright.api.driver.options import hardware_at_hand
from shardwright.tools.measure import device_type, launch, peak_bytes, seconds_of

RANKS = max(2, torch.cuda.device_count())
# No plan starts later than this, so that the run ends within ten minutes.
DEADLINE_SECONDS = 480
# The ranks first learn their links.
WARM_UP_STEPS, TIMED_STEPS = 9, 7
PLANS = {
    "FSDP": sw.FSDP("ranks"),
    "tensor and sequence": sw.TensorParallel("ranks", sequence=True),
    "context": sw.ContextParallel("ranks"),
    "pipeline": sw.PipelineParallel("ranks"),
    "data": sw.DataParallel("ranks"),
}


def _llama(toy: bool) -> nn.Module:
    return decoder.Llama(decoder.TOY if toy else decoder.Sizes(2048, 8192, 32, 8, 32000, 16)).bfloat16()


def _mixture(toy: bool) -> nn.Module:
    import transformers as hf

    width, layers = (32, 1) if toy else (2048, 4)
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 2, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4} if toy else {}
    config = hf.Qwen3MoeConfig(**sizes, **heads, num_experts=32, vocab_size=32000, use_cache=False)
    return hf.Qwen3MoeForCausalLM(config).bfloat16()


def _runs(toy: bool) -> Iterator[tuple[str, Callable[[bool], nn.Module], Any]]:
    """Each title, model and plan. The peer has no plan."""
    yield from ((f"Llama, {name}", _llama, plan) for name, plan in list(PLANS.items())[: 1 if toy else None])
    yield "Llama, FSDP2 compiled", _llama, None
    if importlib.util.find_spec("transformers"):
        yield "Qwen3-MoE, expert", _mixture, sw.ExpertParallel("ranks")
        yield from [] if toy else [("Qwen3-MoE, FSDP", _mixture, sw.FSDP("ranks"))]


def _loss(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    output = model(**inputs)
    return output if isinstance(output, Tensor) else output.loss


def _measured(build: Callable[[], nn.Module], plan: Any, mesh: DeviceMesh, batch: Tensor, steps: int) -> str:
    torch.manual_seed(0)
    with torch.device(mesh.device_type):
        model = build()
    ids = batch.chunk(RANKS)[dist.get_rank()] if plan is None or plan.role.splits_batch else batch
    inputs = {"ids" if isinstance(model, decoder.Llama) else "input_ids": ids, "labels": ids}
    if plan is None:
        assert isinstance(model, decoder.Llama)
        fsdp2_compiled(model, mesh, torch.bfloat16)
    else:
        sw.compile(model, mesh, plan, outputs="loss")

    def step() -> None:
        model.zero_grad()
        _loss(model, inputs).backward()

    seconds = statistics.median([seconds_of(step) for _ in range(steps)][-TIMED_STEPS:])
    loss, peak = _loss(model, inputs).detach().float(), peak_bytes(model, step)
    dist.all_reduce(loss)
    text = f"{float(loss) / RANKS:7.3f} {batch.numel() / seconds:12,.0f}"
    text += f" {seconds * 1e3:9.1f} {peak / 2**30:9.1f}"
    if plan is None:
        return text
    predicted = sw.explain(model, example_inputs=inputs, hardware=hardware_at_hand()).step_seconds
    return f"{text} {predicted * 1e3:13.1f}"


def run(toy: bool) -> None:
    mesh = init_device_mesh(device := device_type(RANKS), (RANKS,), mesh_dim_names=("ranks",))
    torch.manual_seed(0)
    batch, start = (
        torch.randint(decoder.TOY.vocabulary, (2 * RANKS, 8 if toy else 4096)).to(device),
        time.monotonic(),
    )
    show = partial(print, flush=True) if dist.get_rank() == 0 else lambda text: None
    show(f"\nForward and backward in bf16 on {RANKS} ranks. A model's losses must agree.")
    show(f"  {'':28} {'loss':>7} {'tokens a s':>12} {'ms':>9} {'peak GiB':>9} {'predicted ms':>13}")
    for title, build, plan in _runs(toy):
        dist.broadcast(
            is_late := torch.tensor(int(time.monotonic() - start > DEADLINE_SECONDS), device=device), 0
        )
        steps = 1 if toy else WARM_UP_STEPS + TIMED_STEPS
        text = (
            "left out for lack of time"
            if is_late
            else _measured(partial(build, toy), plan, mesh, batch, steps)
        )
        show(f"  {title:28} {text}")


if __name__ == "__main__":
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it runs")
    raise SystemExit(launch(RANKS, run, parser.parse_args().toy))
