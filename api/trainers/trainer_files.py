"""An adapted `Trainer`'s checkpoints: the usual files, with the optimizer's state in a sharded subfolder."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ...runtime.tensors.weights import INDEX, WEIGHTS
from ..state import adapters
from ..state.checkpoint import load_checkpoint, save_checkpoint
from ..state.materialize import materialize
from .accelerator import SHARDED


class TrainerFiles(Trainer):
    """Comes last before `Trainer` among an adapted trainer's classes, so overrides reach it by `super()`."""

    lr_scheduler: Any

    def _trained(self) -> tuple[nn.Module, Any]:
        """A module of the optimizer's parameters alone, which leaves a frozen base out, and the optimizer."""
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        model: Any = self.model
        names = {parameter: name.replace(".", "/") for name, parameter in model.named_parameters()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        module = nn.Module()
        for index, parameter in enumerate(parameters):
            module.register_parameter(f"/{names.get(parameter, index)}", parameter)
        return module, optimizer

    def _save_optimizer_and_scheduler(self, output_dir: Any) -> None:
        save_checkpoint(Path(output_dir, SHARDED), *self._trained())
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
            # A trainer that is not adapted fails on this. Without the file it would start a new optimizer.
            elsewhere = {"state": {}, "param_groups": [], "note": f"See the folder {SHARDED}. Use sw.adapt."}
            torch.save(elsewhere, Path(output_dir, OPTIMIZER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if checkpoint is None or not Path(checkpoint, SHARDED).exists():
            # A trainer that was not adapted has saved whole tensors.
            return super()._load_optimizer_and_scheduler(checkpoint)
        load_checkpoint(Path(checkpoint, SHARDED), *self._trained())
        if self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_weights(self, folder: Any) -> bool:
        """Read each rank's own slices, if the folder holds all weights as safetensors."""
        model: Any = self.model
        if adapters.is_wrapper(model) or not any(Path(folder, name).is_file() for name in (WEIGHTS, INDEX)):
            return False
        materialize(model, Path(folder))
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, model: Any = None) -> None:
        if not self._load_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_rng_state(self, checkpoint: Any) -> None:
        super()._load_rng_state(checkpoint)
        # Under the plan that saved it, these ranks may have had batches of their own.
        self.accelerator.ranks.from_first_peer(None)  # pyright: ignore[reportAttributeAccessIssue]
