"""Hugging Face's `Trainer` for a model that Shardwright has sharded. Copy the class into your project.

torchrun --nproc-per-node 2 examples/trainer.py --folder run
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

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


def main() -> None:
    import finetune

    options, on_gpu = finetune.parse_arguments(), torch.cuda.is_available()
    shape = int(os.environ["WORLD_SIZE"]) // options.tp, options.tp
    mesh = init_device_mesh("cuda" if on_gpu else "cpu", shape, mesh_dim_names=("dp", "tp"))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    sw.compile(model, mesh, [sw.FSDP("dp"), sw.TensorParallel("tp")], outputs="loss")
    rows = finetune.batches(AutoTokenizer.from_pretrained(options.model), options.steps).flatten(0, 1)
    arguments = TrainingArguments(
        str(options.folder),
        per_device_train_batch_size=finetune.ROWS // shape[0],
        max_steps=options.steps,
        save_steps=options.save_every,
        logging_steps=1,
        use_cpu=not on_gpu,
    )
    dataset = [{"input_ids": ids, "labels": ids} for ids in rows]
    trainer = ShardedTrainer(model, arguments, train_dataset=dataset, mesh=mesh)
    trainer.train(resume_from_checkpoint=any(options.folder.glob("checkpoint-*")))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
