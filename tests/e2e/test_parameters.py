"""Parameters tell the truth, in the layouts that torch's placements cannot express too."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from models import build
from ranks import on_ranks
from reference import assert_close, assert_same_state, assert_same_step, plan_for
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import shardwright as sw
from shardwright.runtime.tensors.whole import WholeDTensor

MESHES = [{"tp": 2}, {"dp": 2, "tp": 2}]
AWKWARD = {"gpt2": "c_attn.weight", "nine heads": "q_proj.weight", "nine fused heads": "c_attn.weight"}
# Adam divides by the gradient's size, so with a smaller `eps` it would magnify rounding noise.
ADAM = {"lr": 1e-2, "eps": 1e-3}


def own_loss(outputs):
    return outputs.loss


def sharded(mesh, name):
    model, batch = build(name)
    model.config.use_cache = False
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, plan_for(mesh), batch="global", example_inputs=batch)
    awkward = [p for key, p in model.named_parameters() if key.endswith(AWKWARD[name])]
    assert awkward and all(isinstance(p, WholeDTensor) for p in awkward)
    assert all(p.to_local().numel() < p.numel() for p in awkward)
    return model, eager, batch


def train(model, optimizer, batch, **clipping):
    optimizer.zero_grad()
    model(**batch).loss.backward()
    norm = clip_grad_norm_(model.parameters(), 0.5, **clipping)
    assert norm > 0.5 or clipping.get("norm_type") == torch.inf
    optimizer.step()
    return norm


def check_optimizers(model, eager, batch):
    for kind, clipping in [
        ({"foreach": False}, {"foreach": False}),
        ({"foreach": True}, {"foreach": True}),
        ({"fused": True}, {}),
        ({"amsgrad": True, "foreach": True}, {"norm_type": torch.inf}),
    ]:
        ours, theirs = (torch.optim.AdamW(m.parameters(), **ADAM, **kind) for m in (model, eager))
        for _ in range(2):
            norms = train(model, ours, batch, **clipping), train(eager, theirs, batch, **clipping)
            assert_close(*norms, f"norm with {kind}", 1e-4)
        assert_same_state(model, eager, 1e-4)
        model.load_state_dict(eager.state_dict())
    for module in (model, eager):
        module.zero_grad()
        module(**batch).loss.backward()
        clip_grad_value_(module.parameters(), 0.01)
        torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, weight_decay=0.1).step()
    assert_same_state(model, eager)


def check_checkpoint(model, eager, batch, folder):
    ours, theirs = (torch.optim.AdamW(m.parameters(), **ADAM) for m in (model, eager))
    train(model, ours, batch), train(eager, theirs, batch)
    dcp.save(dict(zip("mo", get_state_dict(model, ours))), checkpoint_id=folder)

    # One process reads what the ranks wrote.
    blank = copy.deepcopy(dict(zip("mo", get_state_dict(eager, theirs))))
    for tensor in [*blank["m"].values(), *(t for s in blank["o"]["state"].values() for t in s.values())]:
        tensor.zero_()
    dcp.load(blank, checkpoint_id=folder, no_dist=True)
    for name, parameter in eager.named_parameters():
        assert_close(blank["m"][name], parameter.detach(), name, 1e-4)
        assert_close(
            blank["o"]["state"][name]["exp_avg"], theirs.state[parameter]["exp_avg"], name, 1e-4, 1e-3
        )

    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    model.zero_grad()
    ours = torch.optim.AdamW(model.parameters(), **ADAM)
    state = dict(zip("mo", get_state_dict(model, ours)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, ours, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(model, ours, batch), train(eager, theirs, batch)
    assert_same_state(model, eager, 1e-4)
    model.load_state_dict(eager.state_dict())


def check_copies(model, eager, batch):
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(twin, eager, loss=own_loss, **batch)
        with torch.no_grad():
            for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
                assert type(ours) is type(theirs) and isinstance(ours, torch.nn.Parameter)
                ours.zero_()
        assert_same_state(model, eager)
    twin.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    assert_same_state(twin, eager)


def check_conversions(model, eager, batch):
    model.to(torch.float64), eager.to(torch.float64)
    assert all(isinstance(p, DTensor) and p.dtype == torch.float64 for p in model.parameters())
    # The models compute their norms and losses in fp32 whatever their own type.
    assert_same_step(model, eager, loss=own_loss, tolerance=2e-5, **batch)
    with torch.no_grad():
        for parameter in eager.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(eager.state_dict()), assign=assign)
        if assign:
            model.tie_weights()
        assert_same_step(model, eager, loss=own_loss, tolerance=2e-5, **batch)


def check_everything(mesh, name, folder):
    model, eager, batch = sharded(mesh, name)
    assert_same_state(model, eager, 0)
    check_optimizers(model, eager, batch)
    check_checkpoint(model, eager, batch, folder)
    check_copies(model, eager, batch)
    check_conversions(model, eager, batch)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("gpt2", MESHES[0]),
        pytest.param("nine heads", MESHES[1], marks=pytest.mark.slow),
        pytest.param("gpt2", MESHES[1], marks=pytest.mark.slow),
        pytest.param("nine heads", MESHES[0], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_training_loop_sees_true_parameters(axes, name, tmp_path):
    build(name)
    on_ranks(axes, check_everything, name, tmp_path)


def check_tensor_methods(mesh):
    model, eager, _ = sharded(mesh, "nine fused heads")
    ours, theirs = (m.transformer.h[0].attn.c_attn.weight for m in (model, eager))
    row = torch.randn(theirs.shape[1])
    for method in [
        lambda w: w * 2 + w.square(),
        lambda w: w * row,
        lambda w: w.t(),
        lambda w: w[3:9, 50:100],
        lambda w: w.sum(0),
        lambda w: w.norm(dim=0),
        lambda w: w.sum(),
        lambda w: w.mean(),
        lambda w: w.abs().max(),
        lambda w: w.t() @ w,
        lambda w: w.to(torch.bfloat16),
    ]:
        assert_close(method(ours.detach()), method(theirs.detach()), tolerance=1e-4)
    weights = torch.randn(theirs.shape)
    for weight, whole in ((ours, ours.full_tensor()), (theirs, theirs)):
        (whole * weights).sum().backward()
        weight.square().sum().backward()
    assert_close(ours.grad, theirs.grad)
    for weight in (ours, theirs):
        weight.data.mul_(0.5).clamp_(-0.01, 0.02)
        weight.data[2][5:9].zero_()
    assert_close(ours, theirs)


@pytest.mark.parametrize("axes", MESHES, ids=str)
def test_tensor_methods_on_fused_uneven_heads(axes):
    on_ranks(axes, check_tensor_methods)
