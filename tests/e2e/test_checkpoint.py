"""A run that is saved under one plan goes on under another as if nothing had stopped."""

import copy
import multiprocessing
import os
import random
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from models import gpt2, llama
from ranks import on_ranks
from reference import assert_same_state, plan_for
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from training import ADAM, batch_at, train

import shardwright as sw


def noisy():
    """Fused, uneven and tied weights, and dropout that needs the random state."""
    return gpt2(n_embd=72, n_head=9, n_layer=1, resid_pdrop=0.2, embd_pdrop=0.2)


def start(mesh, device="cpu"):
    with torch.device(device):
        model = noisy()
    sw.compile(model, mesh, plan_for(mesh) if mesh else (), batch="global", example_inputs=batch_at(0))
    groups = [[p for p in model.parameters() if p.dim() == dims] for dims in (1, 2)]
    optimizer = torch.optim.AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], **ADAM)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def first_steps(mesh, folder):
    model, optimizer, scheduler = start(mesh)
    losses = train(model, optimizer, range(2), scheduler)
    sw.save_checkpoint(folder, model, optimizer, scheduler=scheduler, step=2)
    return losses, random.random()


def later_steps(mesh, folder):
    torch.manual_seed(99)
    model, optimizer, scheduler = start(mesh, "meta")
    step = sw.load_checkpoint(folder, model, optimizer, scheduler=scheduler)["step"]
    drawn = random.random()
    return train(model, optimizer, range(step, 5), scheduler), drawn


def test_resuming_under_another_plan(tmp_path):
    model, optimizer, scheduler = start(None)
    expected = train(model, optimizer, range(5), scheduler)
    torch.manual_seed(0)
    before, drawn = on_ranks({"dp": 2, "tp": 2}, first_steps, tmp_path)[0]
    resumed = [on_ranks(axes, later_steps, tmp_path)[0] for axes in ({"dp": 3}, {"tp": 2})]
    for after, drawn_again in (*resumed, later_steps(None, tmp_path)):
        assert before + after == pytest.approx(expected, rel=1e-5)
        assert drawn_again == drawn


def with_fsdp2(model, mesh):
    for layer in (*model.model.layers, model):
        fully_shard(layer, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), **ADAM)


def trade_with_fsdp2(mesh, folder):
    def tied():
        return llama(tie_word_embeddings=True, num_hidden_layers=1, vocab_size=97)

    eager = tied()
    model, optimizer = with_fsdp2(copy.deepcopy(eager), mesh)
    losses = train(model, optimizer, range(2))
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer)))
    dcp.save({"app": state}, checkpoint_id=folder / "theirs")

    model = sw.compile(tied(), mesh, [sw.TensorParallel("dp")])
    optimizer = torch.optim.AdamW(model.parameters())
    sw.load_checkpoint(folder / "theirs", model, optimizer)
    losses += train(model, optimizer, range(2, 4))
    sw.save_checkpoint(folder / "ours", model, optimizer)

    model, optimizer = with_fsdp2(tied(), mesh)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder / "ours")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    losses += train(model, optimizer, range(4, 6))
    assert losses == pytest.approx(
        train(eager, torch.optim.AdamW(eager.parameters(), **ADAM), range(6)), 1e-5
    )


def test_checkpoints_pass_to_and_from_fsdp2(tmp_path):
    on_ranks({"dp": 2}, trade_with_fsdp2, tmp_path)


def small(width=4):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    return model, optimizer


def save_until_killed(folder, count):
    """Dies at the `count`-th time that it flushes or renames anything."""

    def dying(function):
        def call(*arguments):
            nonlocal count
            if (count := count - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    os.fsync, os.rename, os.replace = map(dying, (os.fsync, os.rename, os.replace))
    torch.manual_seed(2)
    sw.save_checkpoint(folder, *small(), seed=2)


def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path):
    seen = []
    for count in range(20):
        torch.manual_seed(1)
        sw.save_checkpoint(tmp_path, *small(), seed=1)
        process = multiprocessing.get_context("fork").Process(
            target=save_until_killed, args=(tmp_path, count)
        )
        process.start()
        process.join()
        model, optimizer = small()
        seen.append(sw.load_checkpoint(tmp_path, model, optimizer)["seed"])
        torch.manual_seed(seen[-1])
        assert_same_state(model, small()[0], 0)
        if process.exitcode == 0:
            break
    assert seen == sorted(seen) and seen.count(1) >= 3 and seen[-1] == 2
    assert len(list(tmp_path.iterdir())) == 2


def check_refusals(mesh, folder):
    model, optimizer = small()
    eager = copy.deepcopy(model)
    sw.shard(model, mesh, plan_for(mesh))
    moments = [state["exp_avg"].full_tensor() for state in optimizer.state.values()]
    for name, message in [
        ("wider", r"'0.weight' is stored with shape \[5, 4\], but should be \[4, 4\]"),
        ("no bias", "'1.bias' is missing"),
        ("no moment", "'1.bias.exp_avg_sq' is missing"),
        ("wide moment", r"'1.bias.exp_avg' is stored with shape \[7\]"),
        ("no optimizer", "0 parameter groups"),
        ("cut", "is missing or cut short"),
        ("absent", "there is no checkpoint"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.load_checkpoint(folder / name, model, optimizer)
    with pytest.raises(sw.ShardwrightError, match="no state for 'scaler'"):
        sw.load_checkpoint(folder / "no optimizer", model, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(sw.ShardwrightError, match="cannot save"):
        sw.save_checkpoint(folder / "wider", model, unpicklable=(lambda: 0) if mesh.get_rank() else 0)
    assert_same_state(model, eager, 0)
    for before, state in zip(moments, optimizer.state.values(), strict=True):
        assert torch.equal(before, state["exp_avg"].full_tensor())


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    sw.save_checkpoint(tmp_path / "wider", *small(5))
    sw.save_checkpoint(tmp_path / "no optimizer", small()[0])
    sw.save_checkpoint(tmp_path / "cut", *small())
    (shard,) = (tmp_path / "cut").glob("*/*.distcp")
    os.truncate(shard, shard.stat().st_size - 10)
    model, optimizer = small()
    state = optimizer.state[model[1].bias]
    state["exp_avg"] = torch.zeros(7)
    sw.save_checkpoint(tmp_path / "wide moment", model, optimizer)
    state["exp_avg"] = state.pop("exp_avg_sq")
    sw.save_checkpoint(tmp_path / "no moment", model, optimizer)
    model[1].bias = None
    sw.save_checkpoint(tmp_path / "no bias", model)
    on_ranks({"dp": 2}, check_refusals, tmp_path)
