"""What `adapt` puts around a `Trainer`'s class, so that its steps add up to those of one process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import accelerate.utils
from torch import nn
from transformers import Trainer, default_data_collator
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..driver import loss_terms
from ..state.pretrained import whole_for_writers
from . import gathering
from .accelerator import adapt_accelerator
from .batch_ranks import BatchRanks, Rows
from .conflicts import generation_batch_size
from .models import ModelCompiler, require_shardable
from .trainer_files import TrainerFiles
from .unread_logits import UnreadLogits
from .weighting import LossWeigher


class ShardedSteps:
    """Comes first among an adapted trainer's classes, so it sees what the user's overrides return."""

    accelerator: Any
    args: Any
    control: Any
    model: Any
    compute_metrics: Any
    _total_train_tokens: int
    _train_batch_size: int
    # By id, the rows of each batch of the current optimizer step.
    _rows_of_batches: dict[int, Rows | None] | None = None
    _rows_of_step: Rows | None = None
    # That of the running training step.
    _weigher: LossWeigher | None = None
    _is_saving = False

    @property
    def _ranks(self) -> BatchRanks:
        return self.accelerator.ranks

    @property
    def _unadapted(self) -> Any:
        return super()

    def get_tp_size(self) -> int:
        """The accelerator counts the ranks that share a batch as one process."""
        return 1

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self._ranks.count

    def create_accelerator_and_postprocess(self) -> None:
        compiler = self.accelerator.compiler
        self._unadapted.create_accelerator_and_postprocess()
        _connect(self, compiler)

    # Batches

    @contextmanager
    def _padding_alike(self, is_needed: bool) -> Iterator[None]:
        """Predictions at padded positions depend on the padding, so those that are kept get one process's."""
        self.accelerator.pads_alike = is_needed
        try:
            yield
        finally:
            self.accelerator.pads_alike = False

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._padding_alike(self.compute_metrics is not None):
            return self._unadapted.get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._padding_alike(True):
            return self._unadapted.get_test_dataloader(*args, **kwargs)

    def _grouping_global_batches(self, sampler: Any) -> Any:
        if type(sampler) is LengthGroupedSampler and not self.accelerator.split_batches:
            sampler.batch_size *= self._ranks.count
        return sampler

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._grouping_global_batches(self._unadapted._get_train_sampler(*args, **kwargs))

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._grouping_global_batches(self._unadapted._get_eval_sampler(*args, **kwargs))

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        resumed = self._unadapted.get_resumed_dataloader(dataloader, *args, **kwargs)
        return self.accelerator.loader_like(dataloader, resumed)

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        ranks, rows = self._ranks, list[Rows | None]()

        def noted(batch: Any) -> Any:
            rows.append(ranks.rows)
            rows_of_batches[id(batch)], ranks.rows = ranks.rows, None
            return batch

        rows_of_batches = self._rows_of_batches = {}
        batches, count = self._unadapted.get_batch_samples(map(noted, epoch_iterator), *args, **kwargs)
        if len(batches) == len(rows):
            # An override may have replaced them.
            self._rows_of_batches = dict(zip(map(id, batches), rows))
        return batches, count

    def _rows_of(self, batch: Any) -> Rows | None:
        return self._ranks.rows or (self._rows_of_batches or {}).get(id(batch))

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> Any:
        """This rank's share of the global count, so that no loss needs to know the number of ranks."""
        ranks = self._ranks
        count = self._unadapted._get_num_items_in_batch(batch_samples, device)
        if count is None or ranks.count == 1:
            return count
        for batch in batch_samples:
            if (rows := self._rows_of(batch)) and not rows[ranks.index]:
                count = count - self._unadapted._get_num_items_in_batch([batch], device)
        return self._share_of(ranks.gather(count).sum() / ranks.count)

    def _share_of(self, even_share: Any) -> Any:
        ranks = self._ranks
        return even_share if ranks.is_filler else even_share * (ranks.shares[ranks.index] * ranks.count)

    # Steps

    @contextmanager
    def _gathering_by_batch(self) -> Iterator[None]:
        """Point the trainer's modules at our gathers, where they have imported Accelerate's own."""
        with ExitStack() as undo:
            for kind in type(self).__mro__ if self._ranks.peer_count > 1 or self._ranks.rows else ():
                names = vars(sys.modules.get(kind.__module__, sys))
                for name in ("gather", "gather_object"):
                    if names.get(name) is getattr(accelerate.utils, name):
                        undo.callback(names.__setitem__, name, names[name])
                        names[name] = partial(getattr(gathering, name), ranks=self._ranks)
            yield

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        # An override may call it again, on other inputs.
        weigher, self._weigher = self._weigher, None
        try:
            result = self._unadapted.compute_loss(*args, **kwargs)
        finally:
            self._weigher = weigher
        if weigher is None:
            return result
        return (
            (weigher.computed(result[0]), *result[1:])
            if isinstance(result, tuple)
            else weigher.computed(result)
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        ranks, self._rows_of_step = self._ranks, self._rows_of(inputs)
        step = partial(self._unadapted.training_step, model, inputs)
        with ranks.working_on(self._rows_of_step), self._gathering_by_batch():
            if ranks.count == 1:
                return step(num_items_in_batch)
            if self._has_packed_rows(inputs):
                # TRL counts their padding among the tokens, since they have no mask.
                shapes = ranks.gather_items(tuple(inputs["position_ids"].shape), "count their tokens")
                longest = max(length for _, length in shapes)
                self._total_train_tokens += sum(rows * (longest - length) for rows, length in shapes)
            count = None if num_items_in_batch is None else self._share_of(num_items_in_batch)
            with loss_terms.following() as terms:
                self._weigher = weigher = LossWeigher(terms, ranks, self.args.per_device_train_batch_size)
                try:
                    return weigher.final(step(count))
                finally:
                    self._weigher = None

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        ranks, step = self._ranks, partial(self._unadapted.prediction_step, *args, **kwargs)
        with (
            self._gathering_by_batch(),
            loss_terms.following() if ranks.count > 1 else nullcontext() as terms,
        ):
            weigher = terms and LossWeigher(terms, ranks, self.args.per_device_eval_batch_size)
            loss, *others = step()
        if loss is None or loss.dim():
            return loss, *others
        loss = weigher.of_global_batch(loss) if weigher else loss
        return loss.as_subclass(gathering.GlobalLoss), *others

    # Counts. The trainer gathers them by collectives of its own, in which a rank cannot answer another.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self.control.should_log:
            self._ranks.everyone.gather(None, "log the loss")
        return self._unadapted._maybe_log_save_evaluate(*args, **kwargs)

    def store_flos(self) -> None:
        self._ranks.everyone.gather(None, "count their operations")
        self._unadapted.store_flos()

    def floating_point_ops(self, inputs: Any) -> Any:
        """The trainer adds up all ranks' counts."""
        with self._ranks.working_on(self._rows_of_step):
            return (
                0
                if self._ranks.is_filler
                else self._unadapted.floating_point_ops(inputs) / self._ranks.peer_count
            )

    def _has_packed_rows(self, inputs: Any) -> bool:
        is_padded = hasattr(self, "_total_train_tokens") and not getattr(self, "padding_free", True)
        return is_padded and "position_ids" in inputs and "attention_mask" not in inputs

    def _track_num_input_tokens(self, inputs: Any) -> None:
        name = getattr(self.model, "main_input_name", "input_ids")
        counts_padding = self.args.include_num_input_tokens_seen == "all" and name in inputs
        if counts_padding and ("attention_mask" in inputs or self._has_packed_rows(inputs)):
            # One process would pad all rows alike, and count that.
            inputs = {**inputs, name: self.accelerator.pad_across_processes(inputs[name], dim=1)}
        with self._ranks.working_on(self._rows_of_step):
            self._unadapted._track_num_input_tokens(inputs)

    # Files

    def _with_whole_weights(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_saving:
            return save(*args, **kwargs)
        self._is_saving = True
        try:
            with whole_for_writers(self.model, self.args.should_save, "save_model"):
                return save(*args, **kwargs)
        finally:
            self._is_saving = False

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_whole_weights(self._unadapted.save_model, *args, **kwargs)

    def _save(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_whole_weights(self._unadapted._save, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # No rank goes on, perhaps to read it, before the first has finished.
        with self._ranks.everyone.sharing_errors("save a checkpoint"):
            self._unadapted._save_checkpoint(*args, **kwargs)


def _connect(trainer: Any, compiler: ModelCompiler) -> None:
    accelerator = trainer.accelerator
    adapt_accelerator(accelerator, compiler)
    # A trainer that generates groups of completions finds its own among all by their equal numbers.
    accelerator.splits_rows = not hasattr(trainer, "num_generations")
    trainer.gather_function = partial(
        accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )


def _other_models(trainer: Any) -> list[nn.Module]:
    """The reference, reward and teacher models: all modules that the trainer holds beside its own."""
    values = [x for value in vars(trainer).values() for x in (value if isinstance(value, list) else [value])]
    found = [*dict.fromkeys(x for x in values if isinstance(x, nn.Module) and [*x.parameters()])]
    inner = {part for module in found for part in module.modules() if part is not module}
    return [x for x in found if x not in inner and trainer.model not in set(x.modules())]


def adapt_trainer(trainer: Any, compiler: ModelCompiler) -> None:
    others, completions = _other_models(trainer), generation_batch_size(trainer, compiler.ranks)
    for model in (trainer.model, *others):
        require_shardable(model)
    compiler.weighs_losses = True
    if trainer.data_collator is not default_data_collator:
        # It pads, so a program for the first batch's sizes alone would be of no use.
        compiler.options.setdefault("dynamic", True)
    _connect(trainer, compiler)
    if not isinstance(trainer, ShardedSteps):
        kind = type(trainer)
        bases = (ShardedSteps, *([] if kind is Trainer else [kind]), UnreadLogits, TrainerFiles)
        trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    # The count of items that a loss gets is this rank's share already.
    trainer.args.average_tokens_across_devices = False
    if completions is not None:
        trainer.args.generation_batch_size = completions
    trainer.accelerator.prepare_model(trainer.model)
    for model in others:
        trainer.accelerator.prepare_model(model, evaluation_mode=True)
