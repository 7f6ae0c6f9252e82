"""TRL's trainers, adapted, beside the same trainers on one process."""

import peft
import pytest
import torch
import transformers as hf
from datasets import Dataset
from torch.distributed.tensor import DTensor
from trainers import (
    BOTH,
    DP,
    TP,
    assert_as_one_process,
    outcome,
    run_on,
    sentences,
    small_llama,
    token_rows,
    tokenizer,
)
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)

import shardwright as sw

slow = pytest.mark.slow
LORA = {"peft_config": peft.LoraConfig(r=2, init_lora_weights="gaussian")}


def table(count, *columns):
    return Dataset.from_dict({name: sentences(count, count + seed) for seed, name in enumerate(columns)})


def trained(run, trainer):
    run.adapt(trainer).train()
    return outcome(trainer)


def supervised(run, changes, options):
    arguments = run.arguments(SFTConfig, eval_strategy="epoch", **changes)
    data = {"train_dataset": table(13, "text"), "eval_dataset": table(7, "text")}
    trainer = SFTTrainer(small_llama(), arguments, processing_class=tokenizer(), **data, **options)
    found = trained(run, trainer)
    assert run.is_plain or changes or trainer.model.forward.compiles <= 4
    return found


@pytest.mark.parametrize(
    ("axes", "changes", "options"),
    [
        pytest.param(DP, {}, {}, id="defaults"),
        pytest.param(BOTH, {}, LORA, marks=slow, id="lora"),
        pytest.param(BOTH, {"packing": True, "max_length": 16}, {}, marks=slow, id="packing"),
        pytest.param(DP, {"padding_free": True}, {}, marks=slow, id="padding-free"),
        pytest.param(TP, {"bf16": True}, {}, marks=slow, id="bf16"),
    ],
)
def test_sft(axes, changes, options, tmp_path):
    tolerance = 3e-2 if changes.get("bf16") else 2e-4
    assert_as_one_process(axes, supervised, tmp_path, changes, options, tolerance=tolerance)


@slow
@pytest.mark.parametrize("variant", ["reference", "synced", "lora"])
def test_dpo(variant, tmp_path):
    def script(run):
        syncing = {"sync_ref_model": variant == "synced", "ref_model_sync_steps": 1}
        trainer = DPOTrainer(
            small_llama(),
            args=run.arguments(DPOConfig, eval_strategy="epoch", **syncing),
            train_dataset=table(13, "prompt", "chosen", "rejected"),
            eval_dataset=table(7, "prompt", "chosen", "rejected"),
            processing_class=tokenizer(),
            **LORA if variant == "lora" else {"ref_model": small_llama()},
        )
        found = trained(run, trainer)
        assert run.is_plain or variant == "lora" or isinstance(trainer.ref_model.lm_head.weight, DTensor)
        # Training and evaluation, with the adapters and without.
        assert run.is_plain or trainer.model.forward.compiles <= (4 if variant == "lora" else 2)
        for entry in found["logs"] if variant == "lora" else ():
            # Until the adapters have moved, this compares two zeros.
            entry.pop("rewards/accuracies", None)
        return found

    assert_as_one_process(BOTH if variant == "reference" else DP, script, tmp_path)


@slow
def test_reward(tmp_path):
    def script(run):
        trainer = RewardTrainer(
            hf.LlamaForSequenceClassification(small_llama(num_labels=1).config),
            run.arguments(RewardConfig, eval_strategy="epoch"),
            train_dataset=table(13, "chosen", "rejected"),
            eval_dataset=table(7, "chosen", "rejected"),
            processing_class=tokenizer(),
        )
        return trained(run, trainer)

    assert_as_one_process(BOTH, script, tmp_path)


def reward_for_length(completions, **_):
    return [float(len(completion) % 7) for completion in completions]


class FixedCompletions(GRPOTrainer):
    """The completions follow from each prompt and its place in its group."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        first = self.accelerator.process_index * len(prompt_ids)
        return [token_rows(1, sum(ids) + (first + i) % 4)[0] for i, ids in enumerate(prompt_ids)], None, None


def grpo(run, kind, **changes):
    model, rows = small_llama(eos_token_id=2), changes.pop("rows", 4)
    if changes.get("beta"):
        # The trainer loads its reference from where the model came from.
        model = hf.AutoModelForCausalLM.from_pretrained(run.folder.parent / "weights")
    arguments = run.arguments(GRPOConfig, rows, num_generations=4, **{"max_steps": 2} | changes)
    data = {"train_dataset": table(8, "prompt"), "processing_class": tokenizer()}
    return kind(model, reward_for_length, arguments, **data)


@slow
@pytest.mark.parametrize("changes", [{}, {"beta": 0.1, "loss_type": "grpo"}], ids=["defaults", "reference"])
def test_grpo_on_fixed_completions(changes, tmp_path):
    def script(run):
        return trained(run, grpo(run, FixedCompletions, **changes))

    small_llama(eos_token_id=2).save_pretrained(tmp_path / "weights")
    assert_as_one_process(BOTH, script, tmp_path)


@slow
def test_grpo_samples_alike_among_peers_and_ends_at_any_step(tmp_path):
    def script(run):
        trainer = grpo(run, GRPOTrainer, max_completion_length=12, max_steps=4)
        before = trainer.model.lm_head.weight.detach().clone()
        found = trained(run, trainer)
        assert not torch.equal(torch.tensor(found["weights"]["lm_head.weight"]), before)
        assert trainer.model.forward.compiles <= 4
        return found["logs"], list(trainer._logs["completion"])

    first, *others = run_on(BOTH, script, tmp_path)
    assert len(set(first[1][-8:])) == 8 and all(repr(other) == repr(first) for other in others)


def test_grpo_needs_whole_groups_among_the_batches(tmp_path):
    def script(run):
        with pytest.raises(sw.ShardwrightError, match=r"leaves 2 completions at once.*groups of 4"):
            run.adapt(grpo(run, GRPOTrainer, rows=1))

    run_on(TP, script, tmp_path)
