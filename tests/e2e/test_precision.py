"""Autocast, a gradient scaler, and FSDP's policy of low-precision copies beside fp32 masters."""

import copy

import pytest
import torch
from models import build, llama, text_batch
from ranks import on_ranks
from reference import TOLERANCE, assert_close, assert_same_gradients, assert_same_state, plan_for
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from training import batch_at, sent_types

import shardwright as sw

BF16 = torch.bfloat16


def check_autocast(mesh):
    model, _ = build("nine fused heads")
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, plan_for(mesh), batch="global")
    losses = []
    for module in (model, eager):
        with torch.autocast("cpu", BF16):
            losses.append(module(**batch_at(0)).loss)
        losses[-1].backward()
    assert_close(*losses, tolerance=2e-3)
    assert_same_gradients(model, eager, TOLERANCE[BF16])


def test_autocast():
    on_ranks({"dp": 2, "tp": 2}, check_autocast)


def test_autocast_gathers_in_its_own_type():
    with torch.autocast("cpu", BF16):
        report = sw.explain(nn.Linear(8, 8), {"dp": 2}, [sw.FSDP("dp")], example_inputs=torch.ones(2, 8))
    assert sent_types(report) == {"all_gather": {"bf16"}, "reduce_scatter": {"f32"}}


def check_scaler(mesh, name):
    model, _ = build(name)
    eager = copy.deepcopy(model)
    sw.compile(model, mesh, plan_for(mesh), example_inputs=batch_at(0))
    scales = {}
    for module in (model, eager):
        # The first gradient is a replicated one, and the last one is split.
        parameters = sorted(module.parameters(), key=torch.numel)
        optimizer, scaler = torch.optim.SGD(parameters, 0.1), torch.amp.GradScaler("cpu", 2.0**28, 2, 2.0**-9)
        for step in range(5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = module(**batch_at(step)).loss
            scaler.scale(loss).backward()
            if step == 3 and (module is eager or mesh.get_rank() == 1):
                with torch.no_grad():
                    gradient = parameters[-1].grad
                    (gradient if module is eager else gradient.to_local())[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            scales.setdefault(module, []).append(scaler.get_scale())
    assert scales[model] == scales[eager]
    assert scales[model][0] < 2.0**28 and scales[model][1] == scales[model][2] > scales[model][3]
    assert_same_state(model, eager, TOLERANCE[torch.float16])


@pytest.mark.parametrize("name", ["llama", "nine fused heads"])
def test_all_ranks_skip_the_steps_that_overflow(name):
    on_ranks({"tp": 2}, check_scaler, name)


def check_policy_beside_fsdp2(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 15), nn.LayerNorm(15), nn.Tanh(), nn.Linear(15, 4, bias=False))
    peer = copy.deepcopy(model)
    fully_shard(peer, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
    sw.compile(model, mesh, [sw.FSDP("dp", param_dtype=BF16, reduce_dtype=torch.float32)])
    x = torch.randn(3 + mesh.get_rank(), 8)
    results = []
    for module in (model, peer):
        given = x.clone().requires_grad_()
        results.append((module(given), given))
        results[-1][0].float().square().sum().backward()
    assert_close(results[0][0], results[1][0])
    assert_close(results[0][1].grad, results[1][1].grad, tolerance=TOLERANCE[BF16])
    for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad.full_tensor(), tolerance=TOLERANCE[BF16])
    # Neither the sum over ranks nor so small a step would survive in bf16.
    gradient, before = model[0].weight.grad.full_tensor(), model[0].weight.full_tensor()
    assert not torch.equal(gradient, gradient.to(BF16).float())
    torch.optim.SGD(model.parameters(), 1e-5).step()
    assert_close(model[0].weight, before - 1e-5 * gradient, tolerance=1e-7)


def test_the_policy_beside_fsdp2s():
    on_ranks({"dp": 2}, check_policy_beside_fsdp2)


def check_policy_on_a_llama(mesh):
    model = llama(tie_word_embeddings=True, use_cache=False)
    model.gradient_checkpointing_enable()
    eager = copy.deepcopy(model)
    for parameter in eager.parameters():
        parameter.data = parameter.data.to(BF16)
    sw.compile(model, mesh, [sw.FSDP("dp", param_dtype=BF16), sw.TensorParallel("tp")], batch="global")
    losses = [module(**text_batch()).loss for module in (model, eager)]
    sum(losses).backward()
    assert_close(*losses, tolerance=2e-3)
    assert {tensor.dtype for p in model.parameters() for tensor in (p, p.grad)} == {torch.float32}
    assert_same_gradients(model, eager.float(), TOLERANCE[BF16])


def test_the_policy_with_tensor_parallelism_and_checkpointing():
    on_ranks({"dp": 2, "tp": 2}, check_policy_on_a_llama)


@pytest.mark.parametrize("batch", ["local", "global"])
@pytest.mark.parametrize(("reduce", "name"), [(None, "f32"), (BF16, "bf16")])
def test_the_types_that_travel(batch, reduce, name):
    plan = [sw.FSDP("dp", param_dtype=BF16, reduce_dtype=reduce, keep_gathered=False)]
    model = llama(tie_word_embeddings=True, num_hidden_layers=1)
    report = sw.explain(model, {"dp": 2}, plan, example_inputs=batch_at(0), batch=batch, outputs="loss")
    sent = sent_types(report)
    assert (sent["all_gather"], sent["reduce_scatter"]) == ({"bf16"}, {name})


def test_a_type_that_cannot_be_computed_in_is_refused():
    with pytest.raises(sw.ShardwrightError, match="param_dtype"):
        sw.explain(nn.Linear(2, 2), {"dp": 2}, [sw.FSDP("dp", param_dtype=torch.int8)], example_inputs=())
