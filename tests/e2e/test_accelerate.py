"""An adapted `Accelerator` beside a plain loop on one process."""

import contextlib

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from ranks import on_ranks
from reference import assert_close, assert_same_state, plan_for
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from trainers import as_launched, batches_of

import shardwright as sw

ROWS = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))


def parts(rows):
    """A scheduler for Accelerate counts each process's batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4 // rows, 0.5)
    return model, optimizer, scheduler, DataLoader(ROWS, rows)


def plain_run(epochs, context=contextlib.nullcontext):
    (model, optimizer, scheduler, loader), norms = parts(4), []
    for step, x in enumerate([*loader] * epochs):
        with context():
            output = model(x)
        (output.float().square().mean() / 2).backward()
        if step % 2:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return model, torch.stack(norms)


def prepared(mesh, **options):
    as_launched(mesh)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **options)
    if options.get("mixed_precision") == "fp16":
        # Accelerate makes none on a CPU.
        accelerator.native_amp, accelerator.scaler = True, torch.GradScaler("cpu", init_scale=1024)
    assert sw.adapt(accelerator, mesh, plan_for(mesh)) is accelerator
    model, optimizer, scheduler, loader = parts(4 // batches_of(mesh))
    optimizer, model, scheduler, loader = accelerator.prepare(optimizer, model, scheduler, loader)
    return accelerator, model, optimizer, scheduler, loader


def epoch(accelerator, model, optimizer, scheduler, loader):
    norms = []
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return torch.stack(norms)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[:5])


def test_a_run_that_resumes_under_another_plan(tmp_path):
    def first(mesh):
        accelerator, model, *rest = prepared(mesh)
        eager, norms = plain_run(1)
        assert_close(epoch(accelerator, model, *rest), norms, tolerance=1e-4)
        for data, rows in [(ROWS[:7], 7), (Stream(), 5)]:
            loader = accelerator.prepare(DataLoader(data, 2))
            outputs, names = [], []
            for x in loader:
                outputs.append(accelerator.gather_for_metrics(model(x)))
                names += accelerator.gather_for_metrics([f"{row[0]:.3f}" for row in x])
            assert_close(torch.cat(outputs), eager(ROWS[:rows]).detach(), tolerance=1e-4)
            assert names == [f"{row[0]:.3f}" for row in ROWS[:rows]]
        index = mesh.get_local_rank("dp")
        assert (accelerator.num_processes, accelerator.process_index) == (2, index)
        assert accelerator.reduce(torch.tensor(1 + index)) == 3
        with accelerator.split_between_processes([1, 2, 3]) as own:
            assert own == [[1, 2], [3]][index]
        if mesh.get_rank() == 3:
            accelerator.set_trigger()
        assert accelerator.check_trigger() and not accelerator.check_trigger()
        accelerator.save_state(tmp_path / "state")
        accelerator.save_model(model, tmp_path / "model")
        accelerator.wait_for_everyone()
        torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), eager.state_dict())

    def second(mesh):
        accelerator, model, *rest = prepared(mesh)
        accelerator.load_state(tmp_path / "state")
        eager, norms = plain_run(2)
        assert_close(epoch(accelerator, model, *rest), norms[3:], tolerance=1e-4)
        assert_same_state(model, eager, 1e-4)

    on_ranks({"dp": 2, "tp": 2}, first)
    on_ranks({"ddp": 2}, second)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    def work(mesh):
        accelerator, model, optimizer, *rest = prepared(mesh, mixed_precision=precision)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float16
        eager, norms = plain_run(1, lambda: torch.autocast("cpu", dtype))
        assert_close(epoch(accelerator, model, optimizer, *rest), norms, tolerance=3e-2)
        assert_same_state(model, eager, 3e-2)
        output = accelerator.unwrap_model(model, keep_fp32_wrapper=False)(ROWS)
        assert output.dtype == torch.float32 and torch.equal(output, output.to(dtype).float())
        if precision == "fp16":
            accelerator.backward(output.sum() * (1e9 if mesh.get_rank() else 1e-3))
            optimizer.step()
            assert accelerator.optimizer_step_was_skipped and accelerator.scaler.get_scale() == 512
            assert_same_state(model, eager, 3e-2)

    on_ranks({"dp": 2}, work)


def test_uneven_inputs_join_and_adapting_late_is_refused():
    def work(mesh):
        uneven = DataLoaderConfiguration(even_batches=False)
        accelerator, model, *_ = prepared(mesh, dataloader_config=uneven)
        loader = accelerator.prepare(DataLoader(ROWS[:6], 2))
        with accelerator.join_uneven_inputs([model]):
            for x in loader:
                model(x).sum().backward()
        eager = parts(4)[0]
        (eager(ROWS[:6]).sum() / 2).backward()
        assert_close(model[0].weight.grad, eager[0].weight.grad)
        with pytest.raises(sw.ShardwrightError, match="Call adapt before prepare"):
            sw.adapt(accelerator, mesh, plan_for(mesh))

    on_ranks({"dp": 2}, work)
