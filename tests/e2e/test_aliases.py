"""Plain tensors that shared a parameter's memory before sharding act as they do in eager."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, plan_for
from small import Attention, rows
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwright as sw


def step(model, **options):
    model.zero_grad()
    model(rows(0)).backward()
    torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3, **options).step()


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def reads_follow_updates(prepare):
    model = Attention()
    state, row, data = model.state_dict(), model.qkv.weight.detach()[3], model.out.weight.data.t()
    prepare(model)
    seen, column = [], state["qkv.weight"][:, 1]
    updates = [
        step,
        lambda m: step(m, foreach=True),
        lambda m: step(m, fused=True),
        lambda m: [p.data.mul_(0.9) for p in m.parameters()],
        lambda m: torch._foreach_mul_([p.data for p in m.parameters()], 1.1),
        lambda m: m.qkv.weight.data[3].zero_(),
        lambda m: m.load_state_dict(Attention().state_dict()),
        lambda m: setattr(m.out.weight, "data", m.out.weight.data * 2),
        step,
    ]
    for update in updates:
        update(model)
        seen += [row.clone(), data + 0, torch.tensor(column.tolist())]
    step(model)
    seen += reloaded(state).values()
    step(model)
    seen += copy.deepcopy(state).values()
    assert all(type(tensor) is torch.Tensor for tensor in seen)
    return model, seen


def writes_land(prepare):
    model = Attention()
    weights, state = [p.data for p in model.parameters()], model.state_dict()
    prepare(model)
    step(model)
    for weight, parameter in zip(weights, model.parameters()):
        weight -= 0.01 * parameter.grad
    state["qkv.weight"][2:11].zero_()
    torch.manual_seed(1)
    nn.init.normal_(state["out.weight"].data)
    torch.mul(state["out.bias"], 3, out=state["out.bias"])
    step(model)
    model.load_state_dict(state)
    return model, [model(rows(1))]


def a_flat_buffer(prepare):
    model = Attention()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    step(prepare(model))
    return model, [flat.mul_(0.5).clone(), model(rows(1))]


def an_unsharded_twin(prepare):
    model, twin, compiled = Attention(), Attention(), Attention()
    for other in (twin, compiled):
        other.load_state_dict(model.state_dict(), assign=True)
    step(prepare(model))
    step(twin)
    step(model)
    compiled = sw.compile(compiled) if "forward" in vars(model) else compiled
    return model, [compiled(rows(1)), twin(rows(1)), copy.deepcopy(twin)(rows(2)), twin.qkv.weight.grad]


def a_sharded_twin(prepare):
    state = Attention().state_dict()
    model, twin = Attention(), Attention()
    for each in (model, twin):
        each.load_state_dict(state, assign=True)
        step(prepare(each))
    step(model)
    return model, [twin(rows(1)), state["qkv.weight"].clone()]


def a_view_that_forward_reads(prepare):
    model = Attention()
    model.kept = model.qkv.weight.detach()[:3]
    model.norm.register_forward_hook(lambda _, args, out: out + model.kept)
    for _ in range(2):
        step(prepare(model))
    return model, [model(rows(1))]


def from_before_the_layouts_settle(prepare):
    model = prepare(Attention())
    state, row = model.state_dict(), model.qkv.weight.data[3]
    step(model)
    state["out.weight"].mul_(2)
    return model, [row + torch.zeros(4), state["qkv.weight"] + torch.zeros(4)]


SCRIPTS = [reads_follow_updates, writes_land, a_flat_buffer, an_unsharded_twin, a_sharded_twin]
SCRIPTS += [a_view_that_forward_reads, from_before_the_layouts_settle]


@pytest.mark.parametrize(
    "axes",
    [{"tp": 2}, *(pytest.param(axes, marks=pytest.mark.slow) for axes in ({"dp": 2}, {"ddp": 2, "tp": 2}))],
    ids=str,
)
def test_aliases_act_as_in_eager(axes):
    def work(mesh):
        for script in SCRIPTS:
            model, seen = script(lambda m: sw.compile(m, mesh, plan_for(mesh)))
            eager, expected = script(lambda m: m)
            for index, (ours, theirs) in enumerate(zip(seen, expected, strict=True)):
                assert_close(ours, theirs, f"{script.__name__} {index}", 1e-3)
            assert_same_state(model, eager, 1e-3)
            assert_same_gradients(model, eager, 1e-3)

    on_ranks(axes, work)


def test_one_rank_alone_reads_before_any_update():
    # Made before the fork, after which the ranks freeze the garbage collector.
    model, eager = Attention(), Attention()
    state = model.state_dict()

    def work(mesh):
        if dist.get_rank():
            state["out.bias"].add_(1)
        sw.compile(model, mesh, plan_for(mesh)).to("cpu")(rows(0)).backward()
        assert model.qkv.weight.data.norm() > 0
        model.load_state_dict(state)
        if dist.get_rank():
            other = Attention()
            other.load_state_dict(reloaded(state))
            assert repr(state) == repr(eager.state_dict()) == repr(other.state_dict())
        for each in (model, eager):
            step(each)
        assert_close(state["qkv.weight"].clone(), eager.qkv.weight.detach(), tolerance=1e-3)

    on_ranks({"tp": 2}, work, timeout=20)


def test_whole_weights_are_freed_with_their_last_alias():
    def work(mesh):
        model = Attention()
        memory = {name: StorageWeakRef(p.untyped_storage()) for name, p in model.named_parameters()}
        held = model.qkv.weight.data
        gc.disable()
        sw.compile(model, mesh, plan_for(mesh))
        assert [name for name in memory if not memory[name].expired()] == ["qkv.weight"]
        del held
        assert memory["qkv.weight"].expired()

    on_ranks({"dp": 2}, work)


def test_a_twin_that_cannot_share_shards_is_refused():
    def work(mesh):
        first, second = nn.Linear(4, 6), nn.Linear(6, 4)
        second.weight = nn.Parameter(first.weight.detach().t())
        sw.compile(first, mesh, plan_for(mesh))
        with pytest.raises(sw.ShardwrightError, match="'weight' shares its memory"):
            sw.compile(second, mesh, plan_for(mesh))
        first, second = nn.Linear(4, 6), nn.Linear(4, 6)
        second.load_state_dict(first.state_dict(), assign=True)
        sw.compile(first, mesh, sw.FSDP("dp"))
        with pytest.raises(sw.ShardwrightError, match="another shape or plan"):
            sw.compile(second, mesh, sw.DataParallel("dp"))

    on_ranks({"dp": 2}, work)
