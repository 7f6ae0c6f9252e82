"""Times whole steps of TRL's `SFTTrainer` under FSDP on two ranks, beside FSDP2 in the same trainer.

The trainers take turns to run the same steps, on rows of varying lengths, with evaluation in between.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from typing import Any

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", SHARDWRIGHT_CACHE="off"
)

import peers
import torch
import torch.distributed as dist
import transformers as hf
from datasets import Dataset
from step import RANKS, llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from trl import SFTConfig, SFTTrainer

import shardwright as sw
from shardwright.tools.measure import device_type, launch, peak_bytes

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, SHORTEST, LONGEST, EVAL_ROWS, EVAL_EVERY = 2, 32, 96, 10, 25


class StepTimes(hf.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: dict[int, list[float]] = {}

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.last = time.perf_counter()

    on_evaluate = on_epoch_begin

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """From the end of the last step, so that loading the batch and logging count."""
        before, self.last = self.last, time.perf_counter()
        self.seconds.setdefault(state.global_step, []).append(self.last - before)


def rows(count: int, vocabulary: int) -> Dataset:
    draw = random.Random(count)
    lengths = [draw.randint(SHORTEST, LONGEST) for _ in range(count)]
    return Dataset.from_dict({"input_ids": [draw.choices(range(3, vocabulary), k=n) for n in lengths]})


def new_trainer(name: str, steps: int, folder: str) -> Any:
    is_pretrained = name == "pretrained"
    model = (
        hf.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        if is_pretrained
        else llama(name)
    )
    on_gpu, vocabulary = device_type(RANKS) != "cpu", model.config.vocab_size
    sizes = {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS, "max_steps": steps}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    arguments = SFTConfig(
        folder, eval_strategy="steps", eval_steps=EVAL_EVERY, bf16=False, use_cpu=not on_gpu, **sizes, **quiet
    )
    data = {
        "train_dataset": rows(steps * ROWS * RANKS, vocabulary),
        "eval_dataset": rows(EVAL_ROWS, vocabulary),
    }
    trainer = SFTTrainer(model, arguments, processing_class=hf.ByT5Tokenizer(), **data)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def peak_of_a_step(trainer: Any) -> int:
    """Weights, gradients and activations, for the longest rows. The optimizers' states are of one size."""
    ids = torch.ones(ROWS, LONGEST, dtype=torch.long, device=trainer.args.device)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids).tril(LONGEST - 2)}
    count = trainer.get_batch_samples(iter([batch]), 1, ids.device)[1]
    trainer.training_step(trainer.model, dict(batch), count)
    return peak_bytes(trainer.model, lambda: trainer.training_step(trainer.model, dict(batch), count))


def compare(name: str, options: argparse.Namespace, folder: str) -> None:
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("ranks",))
    trainers = {key: new_trainer(name, options.steps, folder) for key in ("Shardwright", "FSDP2")}
    ours, theirs = trainers.values()
    sw.adapt(ours, mesh, [sw.FSDP("ranks")])
    # On CPU ranks, Accelerate gives DDP when it is asked for FSDP2.
    peers.fsdp2(theirs.model, mesh)
    theirs.model._is_accelerate_prepared = True
    times = {key: StepTimes() for key in trainers}
    for key, trainer in trainers.items():
        trainer.add_callback(times[key])
    for _ in range(options.rounds):
        for trainer in trainers.values():
            trainer.train()
        losses = [
            torch.tensor([e["loss"] for e in t.state.log_history if "loss" in e]) for t in (ours, theirs)
        ]
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert isinstance(theirs.model_wrapped, FSDPModule)
    assert isinstance(theirs.model.model.layers[0].mlp.up_proj.weight, DTensor)
    compiles, peaks = ours.model.forward.compiles, [peak_of_a_step(trainer) for trainer in trainers.values()]
    mine, peer = ([min(rounds) for rounds in times[key].seconds.values()] for key in trainers)
    if dist.get_rank() == 0:
        print(
            f"{name}: Shardwright {statistics.median(mine) * 1e3:.0f} ms and {peaks[0] / 2**20:.0f} MiB, "
            f"FSDP2 {statistics.median(peer) * 1e3:.0f} ms and {peaks[1] / 2**20:.0f} MiB, speed-up "
            f"{statistics.median(b / a for a, b in zip(mine, peer)):.2f} (target 1.2), {compiles} compiles",
            flush=True,
        )


def run(options: argparse.Namespace) -> None:
    rank, ranks = str(dist.get_rank()), str(RANKS)
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, OMP_NUM_THREADS="1"
    )
    hf.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            compare(name, options, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=["small", "medium", "pretrained"], default=["small", "pretrained"]
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=2)
    raise SystemExit(launch(RANKS, run, parser.parse_args()))
