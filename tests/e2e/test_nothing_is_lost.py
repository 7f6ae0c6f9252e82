"""Damaged files, full disks, hooks and habits from DDP give the saved state or a clear error."""

import contextlib
import copy
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from models import gpt2
from ranks import on_ranks
from reference import assert_close, assert_same_state, assert_same_step
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from training import batch_at

import shardwright as sw
from shardwright.api.ranks import attendance


def mlp(seed=0, width=64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, width), nn.BatchNorm1d(width), nn.Linear(width, 3))


def sharded(module, mesh, role=sw.FSDP):
    return sw.compile(module, mesh, [role("x")] if mesh else ())


def trained(mesh, seed):
    model = sharded(mlp(seed), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 1
    optimizer.step()
    return model, optimizer


def values(*objects):
    def plain(item):
        if isinstance(item, dict | list):
            return [plain(x) for x in (item.values() if isinstance(item, dict) else item)]
        item = item.to_local() if isinstance(item, DTensor) else item
        return item.tolist() if isinstance(item, torch.Tensor) else item

    return [plain(item.state_dict()) for item in objects]


@contextlib.contextmanager
def changing_nothing(message, *objects):
    before = values(*objects)
    with pytest.raises(sw.ShardwrightError, match=message):
        yield
    assert values(*objects) == before


@contextlib.contextmanager
def file_size_limit(count):
    handler, old = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count or old[0], old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)
        signal.signal(signal.SIGXFSZ, handler)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def damage(folder, key):
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    place = [place for index, place in places.items() if index.fqn == key][-1]
    flip(folder / place.relative_path, place.offset + place.length // 2)


def on_first_rank(action, *arguments):
    dist.barrier()
    if not dist.get_rank():
        action(*arguments)
    dist.barrier()


def check_damage(mesh, folder):
    saved, loaded = trained(mesh, 0), trained(mesh, 1)
    for key in ("model.0.weight", "optimizer.state.0.weight.exp_avg_sq", "ranks.1", None):
        sw.save_checkpoint(folder, *saved)
        on_first_rank(*((damage, folder, key) if key else (flip, folder / ".metadata", -60)))
        with changing_nothing("is damaged", *loaded):
            sw.load_checkpoint(folder, *loaded)
    dcp.save({"model": saved[0].state_dict()}, checkpoint_id=folder / "theirs")
    on_first_rank(damage, folder / "theirs", "model.0.weight")
    with changing_nothing("is damaged", *loaded):
        sw.load_checkpoint(folder / "theirs", loaded[0])


class Counter:
    def __init__(self, count, limit=9):
        self.count, self.limit = count, limit

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        assert self.count < self.limit, "too many"


def check_failure_on_one_rank(mesh, folder):
    sw.save_checkpoint(folder, *trained(mesh, 0), counter=Counter(5))
    loaded, counter = trained(mesh, 1), Counter(1, limit=2 if mesh.get_rank() else 9)
    with changing_nothing("'counter'.*too many", *loaded, counter):
        sw.load_checkpoint(folder, *loaded, counter=counter)
    loaded[1].step()
    with torch.device("meta"):
        empty = sharded(mlp(), mesh)
    with pytest.raises(sw.ShardwrightError, match="too many"):
        sw.load_checkpoint(folder, empty, counter=counter)
    assert all(tensor.is_meta for tensor in empty.state_dict().values())
    sw.load_checkpoint(folder, empty)
    assert values(empty) == values(trained(mesh, 0)[0])


def check_full_disk(mesh, folder):
    def files():
        dist.barrier()
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    first, second = sharded(mlp(0), mesh), sharded(mlp(1), mesh)
    for rank, save in enumerate([lambda m: sw.export(m, folder), lambda m: sw.save_checkpoint(folder, m)]):
        save(first)
        before = files()
        with pytest.raises(sw.ShardwrightError, match="File too large"):  # noqa: SIM117
            with file_size_limit(8000 if mesh.get_rank() == rank else None):
                save(second)
        assert files() == before


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.extra = torch.zeros(0)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def hooked(seed):
    def on_save(module, state, prefix, metadata):
        state[f"{prefix}doubled"], state[f"{prefix}seed"] = state.pop(f"{prefix}weight") * 2, module.seed

    def on_load(module, state, prefix, *details):
        state[f"{prefix}weight"], module.seed = state.pop(f"{prefix}doubled") / 2, state.pop(f"{prefix}seed")

    torch.manual_seed(seed)
    model = nn.Sequential(Stateful(), nn.Linear(4, 4), torch.ao.quantization.PerChannelMinMaxObserver())
    model[1].seed = seed
    model[1].register_state_dict_post_hook(on_save)
    model[1].register_load_state_dict_pre_hook(on_load)
    model.register_load_state_dict_post_hook(lambda module, _: setattr(module, "was_loaded", True))
    return model


def check_hooks_and_extra_state(mesh, folder):
    for extra in (torch.arange(3.0) + mesh.get_rank(), {"steps": [1, 2], "scale": torch.ones(2)}):
        saved, loaded = sharded(hooked(0), mesh), sharded(hooked(1), mesh)
        saved[0].extra = extra
        saved[2].min_val, saved[2].max_val = torch.zeros(5), torch.ones(5)
        sw.save_checkpoint(folder, saved)
        sw.load_checkpoint(folder, loaded)
        assert values(loaded) == values(saved) and loaded.was_loaded and loaded[1].seed == 0
    dcp.save({"app": saved.state_dict()}, checkpoint_id=folder / "theirs")
    sw.load_checkpoint(folder / "theirs", loaded := sharded(hooked(1), mesh))
    assert values(loaded)[0][:2] == values(saved)[0][:2] and loaded[0].extra["steps"] == [1, 2]


def check_state_dict_of_one_rank(mesh, folder):
    folder.mkdir(exist_ok=True)
    for role in (sw.FSDP, sw.DataParallel):
        saved, loaded = sharded(mlp(0), mesh, role), sharded(mlp(1), mesh, role)
        on_first_rank(torch.save, saved.state_dict(), folder / "all.pt")
        on_first_rank(torch.save, saved[0].state_dict(), folder / "part.pt")
        for module, name in ((loaded, "all.pt"), (loaded[0], "part.pt")):
            with changing_nothing("only the shard", loaded) if role is sw.FSDP else contextlib.nullcontext():
                module.load_state_dict(torch.load(folder / name))
    assert_same_state(loaded, mlp(0), 0)
    saved, loaded = trained(mesh, 0)[1], trained(mesh, 1)[1]
    torch.save(saved.state_dict(), folder / f"{mesh.get_rank()}.pt")
    dist.barrier()
    with changing_nothing("only the shard", loaded):
        loaded.load_state_dict(torch.load(folder / "0.pt"))
    loaded.load_state_dict(torch.load(folder / f"{mesh.get_rank()}.pt"))
    assert values(loaded) == values(saved)


def check_save_pretrained(mesh, folder):
    def assert_saved(name):
        assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(folder / name), eager, 0)

    eager = gpt2(n_embd=12, n_head=3, n_layer=1)
    model = sw.compile(copy.deepcopy(eager), mesh, [sw.TensorParallel("x")], example_inputs=batch_at(0))
    attendance.FIRST_RANK_SECONDS = 0.1
    if not mesh.get_rank():
        with pytest.raises(sw.ShardwrightError, match="Call it on all ranks"):
            model.save_pretrained(folder / "alone")
    attendance.FIRST_RANK_SECONDS = 60
    dist.barrier()
    copy.deepcopy(model).save_pretrained(folder / "all")
    model.save_pretrained(folder / "given", state_dict=model.state_dict())
    with pytest.raises(sw.ShardwrightError, match="URL"):
        model.save_pretrained("memory://bucket/run")
    on_first_rank(sharded(copy.deepcopy(eager), mesh, sw.DataParallel).save_pretrained, folder / "replicated")
    for name in ("all", "given", "replicated"):
        assert_saved(name)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


@pytest.mark.parametrize(
    "check",
    [
        check_damage,
        check_failure_on_one_rank,
        check_full_disk,
        check_hooks_and_extra_state,
        check_state_dict_of_one_rank,
        check_save_pretrained,
    ],
)
def test_on_two_ranks(check, tmp_path):
    on_ranks({"x": 2}, check, tmp_path / "run", timeout=60)


def test_sharded_extras_resume_on_other_ranks(tmp_path):
    def save(mesh):
        ema, optimizer = trained(mesh, 1)
        sw.save_checkpoint(tmp_path, sharded(mlp(), mesh), ema=ema, second=optimizer, kept=[ema[0].weight])

    def resume(mesh):
        (ema, _), (eager, eager_optimizer) = trained(mesh, 2), trained(None, 1)
        optimizer = torch.optim.AdamW(ema.parameters())
        kept = sw.load_checkpoint(tmp_path, sharded(mlp(), mesh), ema=ema, second=optimizer)["kept"]
        assert_close(kept[0].detach(), eager[0].weight.detach())
        for parameter in (*ema.parameters(), *eager.parameters()):
            parameter.grad = parameter.detach() + 1
        optimizer.step()
        eager_optimizer.step()
        assert_same_state(ema, eager)

    on_ranks({"x": 2}, save)
    on_ranks({"x": 3}, resume)
    resume(None)


def test_materialize_sets_extra_state(tmp_path):
    saved, loaded = Stateful(), Stateful()
    saved.extra, loaded.get_extra_state = torch.tensor(5.0), lambda: torch.tensor(1.0)
    sw.export(saved, tmp_path)
    assert sw.materialize(loaded, tmp_path).extra == 5


def test_a_save_removes_what_a_killed_one_left_even_if_it_fails(tmp_path):
    (tmp_path / f"shards-{'0' * 32}").mkdir()
    with pytest.raises(sw.ShardwrightError, match="File too large"), file_size_limit(8000):
        sw.save_checkpoint(tmp_path, mlp())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["memory://bucket/run", Path("memory://bucket/run"), "cache::memory://run"])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Linear(2, 2), torch.ones(2, 2)
    report = sw.explain(model, {"dp": 2}, [sw.FSDP("dp")], example_inputs=x)
    for call in [
        lambda: sw.save_checkpoint(url, model),
        lambda: sw.load_checkpoint(url, model),
        lambda: sw.export(model, url),
        lambda: sw.materialize(model, url),
        lambda: sw.explain(model, {"dp": 2}, url, example_inputs=x),
        lambda: sw.explain(model, example_inputs=x, hardware=url),
        lambda: report.save_plan(url),
        lambda: report.save_html(url),
    ]:
        with pytest.raises(sw.ShardwrightError, match="is a URL"):
            call()
    assert not any(tmp_path.iterdir())


def test_a_mesh_in_another_order_is_right_or_refused(tmp_path):
    def work(_):
        plan, eager = [sw.FSDP("dp"), sw.TensorParallel("tp", {"0": "colwise", "2": "rowwise"})], mlp(width=6)
        for ranks in ([[1, 0], [3, 2]], [[0, 3], [1, 2]]):
            with pytest.raises(sw.ShardwrightError, match="ascending order"):
                sw.compile(mlp(), DeviceMesh("cpu", ranks, mesh_dim_names=("dp", "tp")), plan)
        transposed = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
        model = sw.compile(copy.deepcopy(eager), transposed, plan, batch="global")
        assert_same_step(model, eager, torch.randn(8, 64))
        sw.save_checkpoint(tmp_path, model)
        sw.load_checkpoint(tmp_path, loaded := mlp(1, width=6))
        assert_same_state(loaded, eager)

    on_ranks({"x": 4}, work)


def test_a_failed_load_undoes_the_resizing_of_a_sharded_parameter(tmp_path):
    class Growing(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            self.weight.data = torch.zeros(8, 4)
            raise OSError("half-way")

    def work(mesh):
        model = sw.compile(Growing(4, 6), mesh, sw.FSDP("dp"))
        before = model.weight.full_tensor().detach()
        sw.save_checkpoint(tmp_path, model)
        with pytest.raises(sw.ShardwrightError, match="half-way"):
            sw.load_checkpoint(tmp_path, model)
        assert torch.equal(model.weight.full_tensor(), before)

    on_ranks({"dp": 2}, work)
