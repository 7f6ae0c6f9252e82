"""The class that an earlier release asked users to copy. Their copies must keep working."""

from functools import partial
from pathlib import Path
from typing import Any

from accelerate.data_loader import prepare_data_loader
from torch.distributed.device_mesh import DeviceMesh
from transformers import Trainer

import shardwright as sw


class ShardedTrainer(Trainer):
    """A `Trainer` for a model that is sharded over `mesh`.

    Ranks pass their own batches along the axis "dp", and the same one along "tp".
    """

    def __init__(self, *args: Any, mesh: DeviceMesh, **kwargs: Any) -> None:
        self.mesh = mesh
        super().__init__(*args, **kwargs)
        accelerator = self.accelerator
        # The model averages its own gradients, so it must not be wrapped in DDP.
        accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)
        accelerator.prepare_data_loader = lambda loader, **_: prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=mesh["dp"].size(),
            process_index=mesh.get_local_rank("dp"),
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=True,
            data_seed=self.args.data_seed,
        )

    def get_tp_size(self) -> int:
        return self.mesh["tp"].size()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        sw.export(self.model, output_dir or self.args.output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        sw.save_checkpoint(
            Path(output_dir, "sharded"), self.model, self.optimizer.optimizer, scheduler=self.lr_scheduler
        )

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        sw.load_checkpoint(Path(checkpoint, "sharded"), self.model)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            sw.load_checkpoint(
                Path(checkpoint, "sharded"), self.model, self.optimizer.optimizer, scheduler=self.lr_scheduler
            )
