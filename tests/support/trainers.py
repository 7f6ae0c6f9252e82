"""Small runs of Hugging Face's trainers, on one process and adapted on ranks."""

import math
import os
import random

import pytest
import torch
import transformers as hf
from models import llama
from ranks import on_ranks
from reference import assert_close, plan_for, whole
from tokenizers import Tokenizer, models, pre_tokenizers

import shardwright as sw

WORDS = ["<pad>", "<unk>", "<eos>", *(f"w{index}" for index in range(61))]
GLOBAL_ROWS = 4
DP, TP, BOTH = {"dp": 2}, {"tp": 2}, {"dp": 2, "tp": 2}
TIMINGS = ("runtime", "_per_second", "_time", "total_flos")


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def small_llama(**changes):
    return llama(**{"num_hidden_layers": 1, "vocab_size": len(WORDS), "pad_token_id": 0} | changes)


def token_rows(count, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, len(WORDS)) for _ in range(draw.randint(3, 11))] for _ in range(count)]


def sentences(count, seed=0):
    return [" ".join(WORDS[index] for index in row) + " " for row in token_rows(count, seed)]


def as_launched(mesh):
    """Set what torchrun would, for Accelerate to find."""
    rank, ranks = str(mesh.get_rank()), str(mesh.size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def batches_of(mesh):
    return math.prod(mesh[axis].size() for axis in mesh.mesh_dim_names if axis in ("dp", "ddp", "ep"))


class Run:
    """Builds a trainer's arguments for a mesh, and adapts the trainer unless the mesh is of one process."""

    def __init__(self, mesh, folder):
        self.mesh, self.folder, self.is_plain = mesh, folder, mesh.mesh_dim_names == ("one",)
        if not self.is_plain:
            as_launched(mesh)
        torch.manual_seed(0)

    def arguments(self, kind=hf.TrainingArguments, rows=GLOBAL_ROWS, **changes):
        own = rows // batches_of(self.mesh)
        usual = {"per_device_train_batch_size": own, "per_device_eval_batch_size": own, "bf16": False}
        usual |= {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "logging_steps": 1}
        usual |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "save_strategy": "no", "disable_tqdm": True}
        return kind(str(self.folder), use_cpu=True, **usual | changes)

    def adapt(self, trainer, **options):
        trainer.remove_callback(hf.PrinterCallback)
        if not self.is_plain:
            assert sw.adapt(trainer, self.mesh, plan_for(self.mesh), **options) is trainer
        return trainer


def outcome(trainer, **more):
    """What a run has logged and learned, as values that can leave a rank."""
    logs = [
        {name: value for name, value in entry.items() if not name.endswith(TIMINGS)}
        for entry in trainer.state.log_history
    ]
    weights = {name: whole(p).detach().float().numpy() for name, p in trainer.model.named_parameters()}
    return {"logs": logs, "weights": weights, **more}


def run_on(axes, script, folder, *arguments):
    """Each rank's outcome of `script(run, *arguments)`. One is forked too: Accelerate has globals."""
    return on_ranks(axes, lambda mesh: script(Run(mesh, folder), *arguments))


def assert_same_outcome(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys() and len(actual["logs"]) == len(expected["logs"]) > 0
    for ours, theirs in zip(actual["logs"], expected["logs"]):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10), f"{ours} beside {theirs}"
    for name, theirs in expected["weights"].items():
        assert_close(torch.tensor(actual["weights"][name]), torch.tensor(theirs), name, tolerance, 0.1)
    for name in expected.keys() - {"logs", "weights"}:
        assert_close(torch.tensor(actual[name]), torch.tensor(expected[name]), name, tolerance)


def assert_as_one_process(axes, script, folder, *arguments, tolerance=2e-4):
    (expected,) = run_on({"one": 1}, script, folder / "plain", *arguments)
    for actual in run_on(axes, script, folder / "adapted", *arguments):
        assert_same_outcome(actual, expected, tolerance)
