"""The recipes for Lightning's Trainer and Fabric, beside a plain loop on one process."""

import os

import lightning as L
import pytest
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from ranks import on_ranks
from reference import assert_same_state
from torch import nn
from torch.utils.data import DataLoader
from trainers import as_launched

import shardwright as sw

ROWS = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
PLAN = [sw.FSDP("data_parallel"), sw.TensorParallel("tensor_parallel")]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def plain_run(epochs):
    optimizer = optimizer_for(model := network())
    for x in ROWS.split(8) * epochs:
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
    return model


def launched(mesh):
    as_launched(mesh)
    os.environ.update(MASTER_PORT="0", GROUP_RANK="0")
    return {"accelerator": "cpu", "devices": mesh.size(), "plugins": [TorchElasticEnvironment()]}


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def configure_model(self):
        sw.compile(self.model, self.device_mesh, PLAN)

    def training_step(self, x):
        return self.model(x).square().mean()

    def configure_optimizers(self):
        return optimizer_for(self)


def test_the_trainer_resumes_on_another_mesh(tmp_path):
    def fit(mesh, epochs, resume):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = L.Trainer(
            strategy=L.pytorch.strategies.ModelParallelStrategy(*mesh.shape),
            max_epochs=epochs,
            gradient_clip_val=0.1,
            accumulate_grad_batches=2,
            use_distributed_sampler=True,
            **quiet | launched(mesh),
        )
        rank, count = mesh.get_local_rank("dp"), mesh["dp"].size()
        in_order = torch.utils.data.DistributedSampler(ROWS, count, rank, shuffle=False)
        trainer.fit(task := Task(), DataLoader(ROWS, 4 // count, sampler=in_order), ckpt_path=resume)
        assert task.model.forward.compiles == 1
        assert_same_state(task.model, plain_run(epochs), 1e-4)
        trainer.save_checkpoint(tmp_path / str(epochs))
        trainer.strategy.barrier()

    on_ranks({"dp": 2, "tp": 2}, fit, 1, None)
    on_ranks({"dp": 2, "tp": 1}, fit, 2, tmp_path / "1")


@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=pytest.mark.slow)])
def test_fabric_resumes_on_another_mesh(precision, tmp_path):
    def epoch(mesh, number):
        strategy = L.fabric.strategies.ModelParallelStrategy(
            lambda model, mesh: sw.compile(model, mesh, PLAN), *mesh.shape
        )
        fabric = L.Fabric(strategy=strategy, precision=precision, **launched(mesh))
        fabric.launch()
        model = fabric.setup_module(network())
        optimizer = fabric.setup_optimizers(optimizer_for(model))
        if number > 1:
            fabric.load(tmp_path / "1", {"model": model, "optimizer": optimizer})
        for x in fabric.setup_dataloaders(DataLoader(ROWS, 8 // mesh["dp"].size())):
            fabric.backward(model(x).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step(), optimizer.zero_grad()
        assert_same_state(model.module, plain_run(number), 1e-4 if precision == "32-true" else 3e-2)
        fabric.save(tmp_path / str(number), {"model": model, "optimizer": optimizer})
        fabric.barrier()

    on_ranks({"dp": 2, "tp": 2}, epoch, 1)
    on_ranks({"dp": 1, "tp": 2}, epoch, 2)
