"""Fine-tunes an unedited pretrained GPT-2 on two ranks, beside one eager process and FSDP2."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from ..api.entry import compile as compile_module
from ..api.plans import FSDP, TensorParallel
from .measure import device_type, launch, peak_bytes, resting_bytes, seconds_of

RANKS, ROWS, LENGTH = 2, 4, 64
TOLERANCE = 1e-4
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


class DemoJob(NamedTuple):
    """What the demo trains. `model` names a pretrained GPT-2, or is None for a small random one."""

    model: str | None
    batches: list[list[list[int]]]


class Result(NamedTuple):
    losses: list[float]
    seconds: float
    peak: int


def _load_model(name: str | None, device: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name is not None:
        loader: Any = transformers.AutoModelForCausalLM
        return loader.from_pretrained(name, **_NO_DROPOUT).to(device).train()
    sizes: dict[str, Any] = {"vocab_size": 256, "n_embd": 128, "n_layer": 2, "n_head": 4} | _NO_DROPOUT
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    return model.to(device)


def _prepare(name: str, steps: int) -> DemoJob:
    from transformers import AutoTokenizer

    text = resources.files(__package__ or "").joinpath("demo.txt").read_text()
    try:
        _load_model(name, "cpu")
        model, tokens = name, AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    except (OSError, ValueError) as error:
        print(f"Cannot download {name} ({str(error).splitlines()[0]})\nUsing a small random GPT-2 instead.")
        model, tokens = None, list(text.encode())
    starts = torch.randint(len(tokens) - LENGTH, (steps, ROWS), generator=torch.Generator().manual_seed(0))
    return DemoJob(model, [[tokens[start : start + LENGTH] for start in rows] for rows in starts.tolist()])


def _progress(label: str, batches: Sequence[Any]) -> Iterator[Any]:
    from tqdm import tqdm

    is_silent = dist.is_initialized() and dist.get_rank() > 0
    return iter(tqdm(batches, f"{label:15}", unit="step", disable=is_silent))


def _trainer(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _train(label: str, model: Any, job: DemoJob, splits_batch: bool) -> Result:
    step, batches = _trainer(model), torch.tensor(job.batches, device=next(model.parameters()).device)
    batches = batches.chunk(RANKS, 1)[dist.get_rank()].contiguous() if splits_batch else batches
    losses: list[torch.Tensor] = []
    times = [seconds_of(lambda: losses.append(step(ids))) for ids in _progress(label, list(batches))]  # noqa: B023
    dist.all_reduce(total := torch.stack(losses))
    peak = peak_bytes(model, lambda: step(batches[0]))
    # The first step compiles, or warms FSDP2 up. AdamW keeps two more tensors for each parameter.
    return Result((total / RANKS).tolist(), statistics.median(times[1:]), peak + 2 * resting_bytes(model))


def _with_fsdp2(model: Any, mesh: DeviceMesh) -> Any:
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def _run(job: DemoJob, eager: list[float]) -> None:
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("ranks",))
    ways: dict[str, Callable[[Any], Any]] = {
        "FSDP": lambda model: compile_module(model, mesh, [FSDP("ranks")], outputs="loss"),
        "TensorParallel": lambda model: compile_module(
            model, mesh, [TensorParallel("ranks")], outputs="loss"
        ),
        "torch FSDP2": lambda model: _with_fsdp2(model, mesh),
    }
    results = {
        label: _train(label, shard(_load_model(job.model, mesh.device_type)), job, label != "TensorParallel")
        for label, shard in ways.items()
    }
    errors = [max(abs(a / b - 1) for a, b in zip(result.losses, eager)) for result in results.values()]
    if dist.get_rank() == 0:
        _print_table(eager, results, errors)
    if not all(error <= TOLERANCE for error in errors[:2]):
        raise SystemExit(f"The losses differ from one process by more than {TOLERANCE}.")


def _print_table(eager: list[float], results: dict[str, Result], errors: list[float]) -> None:
    def row(label: str, first: str, cells: Sequence[str]) -> None:
        print(f"{label:26}{first:>12}" + "".join(f"{cell:>16}" for cell in cells))

    print()
    row("", "one process", list(results))
    for step, loss in enumerate(eager):
        row(f"loss at step {step + 1}", f"{loss:.5f}", [f"{r.losses[step]:.5f}" for r in results.values()])
    row("largest relative error", "", [f"{error:.1e}" for error in errors])
    row("step time", "", [f"{r.seconds * 1e3:.0f} ms" for r in results.values()])
    row(
        "speed beside FSDP2",
        "",
        [f"{results['torch FSDP2'].seconds / r.seconds:.2f}x" for r in results.values()],
    )
    row("peak memory a rank", "", [f"{r.peak / 2**20:.0f} MiB" for r in results.values()])


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("shardwright demo", description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args(arguments)
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first step compiles")
    if not (find_spec("transformers") and find_spec("tqdm")):
        print(
            'The demo needs transformers and tqdm. Install them with the extra: pip install ".[demo]"',
            file=sys.stderr,
        )
        return 1
    job, device = _prepare(options.model, options.steps), device_type(RANKS)
    where = "GPUs, with NCCL and Triton" if device == "cuda" else "CPU ranks, with gloo"
    print(f"Fine-tuning {job.model or 'a random GPT-2'} on {RANKS} {where}: {ROWS} x {LENGTH} tokens a step.")
    step = _trainer(_load_model(job.model, device))
    eager = [float(step(torch.tensor(ids, device=device))) for ids in _progress("one process", job.batches)]
    del step
    return launch(RANKS, _run, job, eager)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
