"""The disk cache: a warm start runs no pass, and never gives a stale or damaged program."""

import copy
import logging
import os
import stat

import pytest
import torch
from models import llama
from ranks import on_ranks
from reference import assert_close, assert_same_step
from torch import nn
from torch.distributed.tensor import Shard
from training import batch_at, own_loss

import shardwright as sw
from shardwright.api.driver import cache
from shardwright.passes.history import PassHistory


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path))
    return tmp_path / f"programs-{os.getuid()}"


@pytest.fixture
def stages(monkeypatch):
    """The stages of passes that have run."""
    ran, run = [], PassHistory.run_stage
    monkeypatch.setattr(PassHistory, "run_stage", lambda self, *args: (ran.append(args[0]), run(self, *args)))
    return ran


def mlp(activation=nn.GELU):
    return nn.Sequential(nn.Linear(16, 32), activation(), nn.Linear(32, 16))


def is_warm(stages, model, *args, mesh=None, plan=(), **options):
    stages.clear()
    eager = copy.deepcopy(model)
    assert_same_step(sw.compile(model, mesh, plan, **options), eager, *args)
    return not stages


def test_what_changes_the_program_changes_the_key(folder, stages, monkeypatch):
    x = torch.randn(4, 16)
    starts = [
        lambda: is_warm(stages, mlp(), x),
        lambda: is_warm(stages, mlp(), x[:3]),
        lambda: is_warm(stages, mlp().double(), x.double()),
        lambda: is_warm(stages, mlp(lambda: nn.LeakyReLU(0.1)), x),
        lambda: is_warm(stages, mlp(lambda: nn.LeakyReLU(0.2)), x),
        lambda: is_warm(stages, mlp(), x.clone().requires_grad_()),
        lambda: is_warm(stages, mlp(), x, memory=1e9),
        lambda: is_warm(stages, mlp(), x, kernels="triton"),
    ]
    assert not any([start() for start in starts]) and all([start() for start in starts])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    monkeypatch.setattr(cache, "_SOURCE", b"an edited Shardwright")
    assert not starts[0]()


def test_programs_for_all_sizes_are_cached_too(folder, stages):
    for _ in range(2):
        stages.clear()
        eager = mlp()
        model = sw.compile(copy.deepcopy(eager))
        for rows in (3, 5, 9):
            assert_same_step(model, eager, torch.randn(rows, 16))
    assert not stages


@pytest.mark.parametrize("damage", [lambda d: d[:50], lambda d: b"", lambda d: d.replace(b"gelu", b"silu")])
def test_a_damaged_entry_is_built_again(folder, stages, damage):
    x = torch.randn(4, 16)
    is_warm(stages, mlp(), x)
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [is_warm(stages, mlp(), x) for _ in range(2)] == [False, True]


def test_a_folder_that_others_can_open_is_not_used(folder, stages, caplog):
    x = torch.randn(4, 16)
    is_warm(stages, mlp(), x)
    folder.chmod(0o777)
    with caplog.at_level(logging.WARNING, "shardwright"):
        assert not is_warm(stages, mlp(), x)
    assert "mode 700" in caplog.text


def test_the_least_used_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.program", (age, age))
        cache.read("a")
    assert [cache.read(key) is not None for key in "abc"] == [True, False, True]


def check_layouts(mesh, stages):
    x, warm = torch.ones(4, 16), []
    for dim in (0, 1, 0, 1):
        torch.manual_seed(0)
        model = mlp()
        warm.append(
            is_warm(stages, model, x, mesh=mesh, plan=sw.TensorParallel("a", {"0.weight": Shard(dim)}))
        )
        assert model[0].weight.placements == (Shard(dim),)
    assert warm[2:] == [True, True]


def test_ranks_write_at_once_and_layouts_are_part_of_the_key(folder, stages):
    on_ranks({"a": 4}, check_layouts, stages)


def start_with_decisions(mesh, stages, plan, has_lost_its_cache):
    if has_lost_its_cache and mesh.get_rank():
        os.environ["SHARDWRIGHT_CACHE"] = "off"
    eager = llama(num_hidden_layers=1)
    model = sw.compile(copy.deepcopy(eager), mesh, plan, memory=1e8)
    losses = [own_loss(module(**batch_at(0))) for module in (model, eager)]
    sum(losses).backward()
    assert_close(model.lm_head.weight.grad, eager.lm_head.weight.grad)
    return not stages


@pytest.mark.parametrize("plan", [sw.FSDP("a"), sw.Auto("a")], ids=["FSDP", "Auto"])
def test_ranks_that_must_agree_do_so_whichever_of_them_is_warm(folder, stages, plan):
    warm = [on_ranks({"a": 2}, start_with_decisions, stages, plan, lost) for lost in (False, False, True)]
    assert warm[1] == [True, True] and not warm[0][0] and not warm[2][1]
