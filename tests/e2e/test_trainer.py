"""An adapted `Trainer` logs, learns and predicts what one process does with the same global batch."""

import functools
import math

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from mixtures import counting_sends, mixture
from reference import plan_for
from torch import nn
from trainers import (
    BOTH,
    DP,
    TP,
    WORDS,
    assert_as_one_process,
    assert_same_outcome,
    outcome,
    run_on,
    small_llama,
    token_rows,
    tokenizer,
)

import shardwright as sw

slow = pytest.mark.slow
BERT = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 16, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def texts(count, seed=0):
    return [{"input_ids": row, "labels": row} for row in token_rows(count, seed)]


def language_trainer(run, model=None, train=None, kind=hf.Trainer, options=None, **changes):
    # 13 rows end in a batch of one, so a rank has none. 7 end in one of three.
    trainer = kind(
        model or small_llama(),
        run.arguments(**changes),
        hf.DataCollatorForSeq2Seq(tokenizer()),
        texts(13) if train is None else train,
        texts(7, 1),
        **options or {},
    )
    return run.adapt(trainer)


def accuracy(prediction):
    counted = prediction.label_ids != -100
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right[counted].mean(), "rows": len(counted)}


def test_logits_are_dropped_only_where_nothing_reads_them(tmp_path):
    class Reads(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            loss = loss + 0 * outputs.logits.mean()
            return (loss, outputs) if return_outputs else loss

    def script(run):
        modes = []
        for kind in (hf.Trainer, Reads):
            trainer = language_trainer(run, kind=kind, max_steps=1)
            trainer.train()
            trainer.evaluate()
            modes.append({program.capture.target.outputs for program in trainer.model.forward._programs})
        wrapped = language_trainer(run, max_steps=1)
        compiled, seen = wrapped.model.forward, []
        wrapped.model.forward = functools.wraps(compiled)(
            lambda **inputs: (seen.append(x := compiled(**inputs)), x)[1]
        )
        wrapped.train()
        assert seen[0].logits is not None
        assert trainer.predict(texts(2)).predictions.ndim == 3
        return modes

    assert run_on({"cp": 2}, script, tmp_path) == [[{"single numbers"}, {"whole"}]] * 2


def whole_run(run):
    options = {"compute_metrics": accuracy}
    trainer = language_trainer(
        run, options=options, eval_strategy="epoch", include_num_input_tokens_seen="all"
    )
    trainer.train()
    predicted = trainer.predict(texts(5, 2))
    assert run.is_plain or trainer.model.forward.compiles <= 4
    return outcome(
        trainer, logits=predicted.predictions, labels=predicted.label_ids, loss=predicted.metrics["test_loss"]
    )


@pytest.mark.parametrize(
    "axes",
    [
        BOTH,
        {"cp": 2},
        *(pytest.param(x, marks=slow) for x in (TP, {"ddp": 4}, {"pp": 2}, {"pp": 2, "dp": 2})),
    ],
    ids=str,
)
def test_training_evaluating_and_predicting(axes, tmp_path):
    assert_as_one_process(axes, whole_run, tmp_path)


def mixture_run(run):
    sends, sizes = counting_sends(), {"num_hidden_layers": 1, "vocab_size": len(WORDS), "pad_token_id": 0}
    trainer = language_trainer(run, mixture("qwen2_moe", output_router_logits=False, **sizes))
    trainer.train()
    assert run.is_plain or len(sends) >= 14
    return outcome(trainer, loss=trainer.evaluate()["eval_loss"])


@slow
def test_expert_parallelism(tmp_path):
    assert_as_one_process({"ep": 2}, mixture_run, tmp_path)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(11))


@slow
def test_a_stream_and_workers(tmp_path):
    def script(run):
        trainer = language_trainer(run, train=Stream(), max_steps=4, dataloader_num_workers=1)
        trainer.train()
        trainer.evaluate(Stream())
        return outcome(trainer)

    assert_as_one_process(DP, script, tmp_path)


@slow
def test_seq2seq_with_generation(tmp_path):
    def script(run):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
        model = hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=len(WORDS), **sizes, decoder_start_token_id=0)
        )
        pairs = [{"input_ids": a, "labels": b} for a, b in zip(token_rows(11), token_rows(11, 1))]
        arguments = run.arguments(
            hf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=4
        )
        trainer = run.adapt(
            hf.Seq2SeqTrainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer()), pairs)
        )
        trainer.train()
        predicted = trainer.predict(pairs[:7])
        return outcome(
            trainer,
            ids=predicted.predictions,
            labels=predicted.label_ids,
            loss=predicted.metrics["test_loss"],
        )

    assert_as_one_process(DP, script, tmp_path)


class Tagger(nn.Module):
    """No model of transformers. Its loss is a mean over the tokens that have labels."""

    def __init__(self, reduction="mean"):
        super().__init__()
        self.table, self.head, self.reduction = nn.Embedding(len(WORDS), 8), nn.Linear(8, 3), reduction

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.head(self.table(input_ids).tanh())
        if self.reduction == "read" and logits.sum() > 1e9:
            logits = logits / 2
        if labels is None:
            return {"logits": logits}
        if self.reduction == "both":
            total = F.mse_loss(logits[:, 0], torch.ones_like(logits[:, 0]), reduction="sum")
            return {"loss": total / 100 + F.cross_entropy(logits.mT, labels), "logits": logits}
        reduction = "sum" if self.reduction == "sum" else "mean"
        return {"loss": F.cross_entropy(logits.mT, labels, reduction=reduction), "logits": logits}


def token_losses(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


def mixed(model, logits, labels):
    loss = 0.5 * F.cross_entropy(logits.mT, labels, label_smoothing=0.1)
    loss += logits[:, 0].square().mean() / 3
    return loss + F.mse_loss(model.head.weight, torch.zeros(3, 8), reduction="sum") / 100 - 1


LOSSES = {
    "class weights": lambda m, x, y: nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2]))(x.mT, y),
    "masked mean": lambda m, x, y: token_losses(x, y).sum() / (y != -100).sum().clamp(min=1),
    "selected mean": lambda m, x, y: token_losses(x, y)[y != -100].mean(),
    "mean of rows": lambda m, x, y: (token_losses(x, y).sum(1) / (y != -100).sum(1)).mean(),
    "sum of means": lambda m, x, y: x[:, 0].square().mean(0).sum(),
    "stacked": lambda m, x, y: torch.stack([F.cross_entropy(x.mT, y), x[:, 1].abs().mean()]).mean(),
    "total by a constant": lambda m, x, y: F.cross_entropy(x.mT, y, reduction="sum") / 10,
    "total by the rows": lambda m, x, y: F.cross_entropy(x.mT, y, reduction="sum") / len(y),
    "total times their inverse": lambda m, x, y: F.cross_entropy(x.mT, y, reduction="sum") * (1 / y.shape[0]),
    "equal totals": lambda m, x, y: F.cross_entropy(x[:, 0] - x[:, 0].detach(), y[:, 0], reduction="sum"),
    "expanded": lambda m, x, y: F.cross_entropy(x.mT, y).expand(len(y)).mean(),
    "one minus": lambda m, x, y: 1 - x.softmax(-1)[y != -100][:, 0].mean().nan_to_num(),
    "batch mean": lambda m, x, y: F.kl_div(z := x[y != -100], torch.ones_like(z), reduction="batchmean"),
}
# Where one rank's rows have no labels.
BLANK_LOSSES = {
    "blank mean": lambda m, x, y: F.cross_entropy(x.mT, y),
    "blank mask": lambda m, x, y: (x[..., 0] * (y != -100)).sum() / (y != -100).sum(),
    "blank clamped": LOSSES["masked mean"],
    "blank branch": lambda m, x, y: F.cross_entropy(x.mT, y) if (y != -100).any() else x.sum() * 0,
}


def tagging(run, kind, reduction="mean", blank=(), order="sequential", **options):
    rows = [{"input_ids": row, "labels": [index % 3 for index in row]} for row in token_rows(13)]
    for index in blank:
        rows[index]["labels"] = [-100] * len(rows[index]["labels"])
    collator = hf.DataCollatorForTokenClassification(tokenizer())
    arguments = run.arguments(
        num_train_epochs=1,
        eval_strategy="epoch",
        gradient_accumulation_steps=3,
        train_sampling_strategy=order,
    )
    torch.manual_seed(0)
    trainer = run.adapt(kind(Tagger(reduction), arguments, collator, rows, rows[:7], **options))
    trainer.train()
    return outcome(trainer)


def with_loss(function):
    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = function(model, outputs["logits"], inputs["labels"])
            return (loss, outputs) if return_outputs else loss

    return OwnLoss


class OwnStep(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs)["loss"] / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class OwnBackward(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        loss = loss + outputs["logits"][inputs["labels"] == 1].square().mean()
        loss.backward()
        return loss.detach()


class Distilling(hf.Trainer):
    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = nn.Embedding(len(WORDS), 3).requires_grad_(False)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + F.mse_loss(outputs["logits"][:, 0], self.teacher(inputs["input_ids"])[:, 0])
        return (loss, outputs) if return_outputs else loss


class CountingItself(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, labels = model(**inputs), inputs["labels"]
        count = self.accelerator.gather((labels != -100).sum()).sum()
        loss = token_losses(outputs["logits"], labels).sum() / count * self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss


@pytest.mark.fallback
@pytest.mark.parametrize("ways", ["a few", pytest.param("the rest", marks=slow)])
def test_the_loss_is_that_of_the_global_batch_however_it_is_made(ways, tmp_path):
    def by_count(outputs, labels, num_items_in_batch):
        return token_losses(outputs["logits"], labels).sum() / num_items_in_batch

    def script(run):
        if ways == "a few":
            found = {name: tagging(run, hf.Trainer, name) for name in ("both", "read")}
            return found | {"mixed": tagging(run, with_loss(mixed)), "step": tagging(run, OwnBackward)}
        found = {name: tagging(run, with_loss(function)) for name, function in LOSSES.items()}
        found |= {name: tagging(run, with_loss(loss), blank=(2, 3)) for name, loss in BLANK_LOSSES.items()}
        found |= {kind.__name__: tagging(run, kind) for kind in (OwnStep, Distilling, CountingItself)}
        found["sum"] = tagging(run, hf.Trainer, "sum")
        found["by length"] = tagging(run, hf.Trainer, order="group_by_length")
        return found | {"compute_loss_func": tagging(run, hf.Trainer, compute_loss_func=by_count)}

    (expected,), (actual, _) = (run_on(axes, script, tmp_path) for axes in ({"one": 1}, DP))
    for name in expected:
        print(name)
        assert_same_outcome(actual[name], expected[name])


@slow
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_the_losses_of_berts_heads(head, tmp_path):
    def script(run):
        labels = {
            "SequenceClassification": lambda row: {"label": row[0] % 2},
            "TokenClassification": lambda row: {"labels": [index % 2 for index in row]},
            "QuestionAnswering": lambda row: {"start_positions": row[0] % 3, "end_positions": row[1] % 3},
        }[head]
        rows = [{"input_ids": row, **labels(row)} for row in token_rows(11)]
        collator = hf.DataCollatorForTokenClassification if "Token" in head else hf.DataCollatorWithPadding
        # The softmax over positions includes the padding.
        model, collator = (
            getattr(hf, f"BertFor{head}")(hf.BertConfig(**BERT)),
            collator(tokenizer(), pad_to_multiple_of=12),
        )
        trainer = run.adapt(hf.Trainer(model, run.arguments(eval_strategy="epoch"), collator, rows, rows[:7]))
        trainer.train()
        return outcome(trainer)

    assert_as_one_process(DP, script, tmp_path)


def with_scaler(trainer):
    """Accelerate makes none on a CPU."""
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2**-12)
    return trainer


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_with_gradient_checkpointing(precision, tmp_path):
    def script(run):
        arguments = run.arguments(**{precision: True}, gradient_checkpointing=True, num_train_epochs=4)
        trainer = hf.Trainer(small_llama(), arguments, hf.DataCollatorForSeq2Seq(tokenizer()), texts(16))
        seen = []
        trainer.model.lm_head.register_forward_hook(lambda module, args, logits: seen.append(logits.dtype))
        run.adapt(with_scaler(trainer) if precision == "fp16" else trainer).train()
        assert set(seen) == {torch.float16 if precision == "fp16" else torch.bfloat16}
        found = outcome(trainer)
        if precision == "fp16":
            assert trainer.accelerator.scaler.get_scale() == 2.0**12
            assert not math.isfinite(found["logs"][0].pop("grad_norm"))
        return found

    assert_as_one_process(BOTH, script, tmp_path, tolerance=3e-2)


def lora():
    return peft.get_peft_model(small_llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def saving_run(run, make, resume=None):
    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    # The worst model counts as the best, so that it is an early one.
    saving |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = language_trainer(run, make(), texts(16), **saving)
    trainer.eval_dataset = texts(4)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    trainer.save_model(run.folder / "final")
    found = outcome(trainer)
    # The last entry has the mean loss since the start or the resumption.
    return found | {"logs": found["logs"][:-1]}


@pytest.mark.parametrize("make", [small_llama, pytest.param(lora, marks=slow)])
def test_saving_and_resuming_under_another_plan(make, tmp_path):
    def stored(name):
        kind = peft.PeftModel if make is lora else hf.LlamaForCausalLM
        torch.manual_seed(0)
        return kind.from_pretrained(*[small_llama()] * (make is lora), tmp_path / name).state_dict()

    (expected,) = run_on({"one": 1}, saving_run, tmp_path / "plain", make)
    assert_same_outcome(run_on(DP, saving_run, tmp_path / "first", make)[0], expected)
    resumed = run_on(TP, saving_run, tmp_path / "second", make, str(tmp_path / "first/checkpoint-3"))
    assert_same_outcome(resumed[1], expected)
    for name in ("final", "checkpoint-4"):
        torch.testing.assert_close(stored(f"second/{name}"), stored(f"plain/{name}"), rtol=1e-3, atol=1e-5)


@slow
def test_resuming_from_a_trainer_that_was_not_adapted(tmp_path):
    (expected,) = run_on({"one": 1}, saving_run, tmp_path / "plain", small_llama)
    resumed = run_on(DP, saving_run, tmp_path / "ours", small_llama, str(tmp_path / "plain/checkpoint-2"))
    assert_same_outcome(resumed[0], expected)
    with pytest.raises(AssertionError, match="different number of parameter groups"):
        run_on({"one": 1}, saving_run, tmp_path / "back", small_llama, str(tmp_path / "ours/checkpoint-3"))


@slow
@pytest.mark.parametrize("bf16", [False, True])
def test_from_the_meta_device(bf16, tmp_path):
    small_llama().save_pretrained(tmp_path / "weights")

    def script(run):
        if run.is_plain:
            model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "weights")
        else:
            with torch.device("meta"):
                model = small_llama()
            sw.materialize(sw.compile(model, run.mesh, plan_for(run.mesh)), tmp_path / "weights")
        trainer = language_trainer(run, model, texts(8), bf16=bf16)
        trainer.train()
        return outcome(trainer)

    assert_as_one_process(DP, script, tmp_path, tolerance=3e-2 if bf16 else 2e-4)


@slow
def test_peers_get_one_batch_from_a_random_collator(tmp_path):
    def script(run):
        def collate(rows):
            ids = torch.randint(3, 60, (len(rows), 5), generator=own)
            return {"input_ids": ids, "labels": ids}

        own = torch.Generator().manual_seed(run.mesh.get_rank())
        trainer = run.adapt(hf.Trainer(small_llama(), run.arguments(), collate, texts(8)))
        trainer.train()
        return outcome(trainer)

    assert_as_one_process(TP, script, tmp_path)


def test_what_only_some_ranks_can_do_is_an_error_on_all(tmp_path):
    def gathering(model, logits, labels):
        dist.all_gather([torch.empty_like(logits[:, 0]) for _ in range(2)], logits[:, 0].contiguous())
        return logits.mean()

    class Sampling(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.is_world_process_zero:
                model(torch.ones(1, 2, dtype=torch.long), None)

    def script(run):
        with pytest.raises(sw.ShardwrightError, match=r"(?s)test_trainer.py.*\(2, 3\), \(1, 3\).*drop_last"):
            tagging(run, with_loss(gathering))
        with pytest.raises(sw.ShardwrightError, match="rank 1 is to log the loss"):
            tagging(run, hf.Trainer, callbacks=[Sampling()])

    run_on(DP, script, tmp_path)


def test_what_conflicts_is_refused_and_the_trainer_stays_usable(tmp_path, monkeypatch):
    def script(run):
        trainer = hf.Trainer(small_llama(), run.arguments(), hf.DataCollatorForSeq2Seq(tokenizer()), texts(4))

        def refused(message, subject=trainer, plan=None, **options):
            with pytest.raises(sw.ShardwrightError, match=message):
                sw.adapt(subject, run.mesh, plan or plan_for(run.mesh), **options)

        settings = {"fsdp": True, "deepspeed": "zero.json", "torch_compile": True, "optim": "adamw_8bit"}
        for name, value in (settings | {"auto_find_batch_size": True}).items():
            with monkeypatch.context() as patch:
                patch.setattr(trainer.args, name, value)
                refused(f"cannot be used with {name}=")
        with monkeypatch.context() as patch:
            patch.delattr(hf.Trainer, "_track_num_input_tokens")
            refused(r"relies on _track_num_input_tokens\(inputs\) in Trainer, which transformers \d")
        with monkeypatch.context() as patch:
            patch.setattr(hf.Trainer, "_save_checkpoint", lambda self, model, trial: None)
            patch.setattr(hf.Trainer, "_tune_save_checkpoint", lambda self, folder: None)
            refused("relies on _save_optimizer_and_scheduler in Trainer")
        with monkeypatch.context() as patch:
            patch.setattr(trainer.accelerator.state, "num_processes", 1)
            refused("use_cpu=True")
        refused("cannot adapt a LlamaForCausalLM", trainer.model)
        refused("'speed' is not an option", speed=1)
        refused("no axis 'x'|axis 'x'", plan=[sw.FSDP("x")])
        assert type(trainer) is hf.Trainer and type(trainer.model.lm_head.weight) is nn.Parameter
        assert isinstance(run.adapt(trainer), hf.Trainer) and type(trainer).__name__ == "Trainer"

    run_on(DP, script, tmp_path)
