"""What cannot be traced runs eagerly, in the innermost module that holds it, and gives eager's answer."""

import builtins
import copy
import logging
import os
import pickle
import random

import numpy as np
import pytest
import torch
from cases import Program
from ranks import on_ranks
from reference import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    plan_for,
    whole,
)
from small import LAYOUTS, mean_over_batches, own_batch, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw

pytestmark = pytest.mark.fallback


class Gate(nn.Module):
    """Reads a value, and uses a parameter of its own between its children."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 4))
        self.mix = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        scale = max((x @ self.mix).detach().abs().amax(0).tolist())
        return self.mlp(x / scale) @ self.mix


class Gated(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.gates, self.last = nn.Linear(4, 4), nn.ModuleList([Gate(), Gate()]), nn.Linear(4, 2)
        self.recompute = recompute

    def forward(self, x):
        x = self.first(x)
        for gate in self.gates:
            x = checkpoint(gate, x, use_reentrant=False) if self.recompute else gate(x)
        return self.last(x).square().mean()


def compiled_parts(model):
    return [name for name, part in model.named_modules() if part.forward.compiles]


def test_only_the_holder_and_its_callers_run_eagerly(caplog):
    model, eager = sw.compile(Gated()), Gated()
    with caplog.at_level(logging.WARNING, "shardwright"):
        for count in (3, 4, 5, 6):
            assert_same_step(model, eager, torch.randn(count, 4))
    assert compiled_parts(model) == ["first", "gates.0.mlp", "gates.1.mlp", "last"]
    (message,) = caplog.messages
    assert message.startswith("gates.0 runs eagerly: Python reads a tensor's value")
    assert "test_fallback.py:" in message and "scale = max((x @ self.mix)" in message
    assert_same_step(pickle.loads(pickle.dumps(model)), eager, rows(0))


def test_fullgraph_makes_it_an_error():
    with pytest.raises(sw.ShardwrightError, match=r'(?s)reads a tensor.*test_fallback.py:\d+ in "gates.0"'):
        sw.compile(Gated(), fullgraph=True)(rows(0))


def test_calls_that_can_be_traced_still_compile():
    def forward(m, x, clip=False):
        return m.layer(x).clamp(max=float(x.numpy().max())) if clip else m.layer(x)

    eager = Program(forward, layer=nn.Linear(4, 4))
    model = sw.compile(copy.deepcopy(eager))
    for clip in (True, False, True, False):
        assert_same_step(model, eager, rows(0), clip)
    assert model.forward.compiles == 1


def caught(read, instead=lambda error: 1.0):
    def forward(m, x):
        try:
            scale = read(m.layer(x).detach())
        except BaseException as error:
            scale = instead(error)
        return m.layer(x) * scale

    return forward


def reraise(error):
    raise ValueError("no scale") from error


def assign_data(m, x):
    m.layer.bias.data = m.layer.bias.data * 0.5
    return m.layer(x)


class Signed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if grad.sum() > 0 else -grad


UNTRACEABLE = {
    "a branch": lambda m, x: m.layer(x) if m.layer(x).sum() > 0 else -m.layer(x),
    "a count": lambda m, x: m.layer(x) / len(x[m.layer(x) > -9]),
    "numpy": lambda m, x: m.layer(torch.from_numpy(np.sort(x.numpy()))),
    "a generator": lambda m, x: m.layer(x) * torch.rand(4, generator=torch.Generator().manual_seed(1)),
    "cond": lambda m, x: torch.cond(x.sum() > 0, torch.sin, lambda y: y[[2, 0, 1]], (m.layer(x),)),
    "sparse": lambda m, x: torch.sparse.mm(torch.eye(3).to_sparse(), m.layer(x)),
    "data": assign_data,
    "backward alone": lambda m, x: Signed.apply(m.layer(x)),
    "caught item": caught(lambda x: max(x[0].tolist())),
    "caught numpy": caught(lambda x: float(np.asarray(x).max())),
    "a plain tensor is required": lambda m, x: m.layer(x) * {torch.Tensor: 2}[builtins.type(x)],
    "raised anew": caught(lambda x: max(x[0].tolist()), reraise),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_gives_eagers_answer(name):
    eager = Program(UNTRACEABLE[name], layer=nn.Linear(4, 4))
    model = sw.compile(copy.deepcopy(eager))
    for seed in range(3):
        assert_same_step(model, eager, rows(seed))
    assert compiled_parts(model) == ["layer"]


def test_effects_before_the_refusal_happen_once():
    def forward(m, x):
        m.calls += 1
        return m.norm(x) * random.random() * x.max().item()

    eager = Program(forward, calls=0, norm=nn.BatchNorm1d(4))
    model, results = sw.compile(copy.deepcopy(eager)), []
    for module in (model, eager):
        random.seed(0)
        results.append(torch.stack([module(rows(seed)) for seed in range(12)]))
    assert_close(*results)
    assert_same_state(model, eager)
    assert model.calls == 12


def test_a_function_and_a_lazy_module():
    assert sw.compile(lambda x: x[x > 0].sum())(rows(0)) == rows(0)[rows(0) > 0].sum()
    model = sw.compile(nn.Sequential(nn.LazyLinear(2), nn.Tanh()))
    assert_close(model(rows(0)), nn.functional.linear(rows(0), model[0].weight, model[0].bias).tanh())


@pytest.mark.parametrize("axes", LAYOUTS, ids=str)
def test_parameters_stay_sharded(axes):
    def work(mesh):
        for recompute, outputs in ((False, "whole"), (True, "loss")):
            eager = Gated(recompute)
            model = sw.compile(Gated(recompute), mesh, plan_for(mesh), outputs=outputs)
            optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (model, eager)]
            for step in range(2):
                with sw.no_sync(model):
                    model(own_batch(mesh, step)).backward()
                model(own_batch(mesh, step + 5)).backward()
                (mean_over_batches(mesh, eager, step) + mean_over_batches(mesh, eager, step + 5)).backward()
                assert_same_gradients(model, eager)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_same_state(model, eager)
            assert model.gates[0].mlp.forward.compiles and not model.gates[0].forward.compiles
            assert len(model.gates[0].mix.to_local()) == 4 // axes.get("dp", 1) or "tp" in axes

    on_ranks(axes, work)


def test_mixed_precision():
    def work(mesh):
        model, eager = sw.compile(Gated(), mesh, sw.FSDP("dp", param_dtype=torch.bfloat16)), Gated()
        (loss := model(own_batch(mesh))).backward()
        mean_over_batches(mesh, eager).backward()
        assert loss.dtype == torch.bfloat16
        assert_same_gradients(model, eager, tolerance=0.1)
        body = lambda m, seen: seen.append(m.layer(seen[0]) * float(m.layer(seen[0]).detach().max()))  # noqa: E731
        plan, seen = sw.FSDP("dp", param_dtype=torch.bfloat16), [rows(0)]
        sw.compile(Program(body, layer=nn.Linear(4, 4)), mesh, plan)(seen)
        assert [tensor.dtype for tensor in seen] == [torch.float32, torch.bfloat16]

    on_ranks({"dp": 2}, work)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_eager_module_sees_its_weights_as_a_compiled_one_does(reentrant):
    def inner(m, x):
        weight = m.layer.weight
        parts = [x.float().to(weight.dtype), x.float().type_as(weight), x.float().to(weight.t())]
        parts += [weight.new_ones(3, 4), x @ (weight * 2), x * torch.ones_like(m.gain), x * m.gain.exp()]
        m.seen = [part.dtype for part in parts], weight.float().dtype, next(m.parameters()).dtype
        return torch.cat(parts).sin() @ weight

    def forward(m, x):
        if m.is_eager:
            os.urandom(1)
        x = m.layer(x)
        return (inner(m, x) if reentrant is None else checkpoint(inner, m, x, use_reentrant=reentrant)).sum()

    def work(mesh):
        results = []
        for is_eager in (True, False):
            torch.manual_seed(0)
            model = Program(
                forward, layer=nn.Linear(4, 4), gain=nn.Parameter(torch.rand(4)), is_eager=is_eager
            )
            sw.compile(model, mesh, sw.FSDP("dp", param_dtype=torch.bfloat16))(own_batch(mesh)).backward()
            assert model.gain.dtype == (model.gain * 2).dtype == model.gain.grad.dtype == torch.float32
            results.append((model.seen, [p.grad.full_tensor() for p in model.parameters()]))
        assert results[0][0] == results[1][0] == ([torch.bfloat16] * 7, torch.float32, torch.bfloat16)
        for ours, theirs in zip(results[0][1], results[1][1], strict=True):
            assert_close(ours, theirs, tolerance=0.05)

    on_ranks({"dp": 2}, work)


def test_ranks_that_share_a_batch_draw_the_same_numbers():
    def forward(m, x):
        return nn.functional.dropout(m.layer(x)) * x.max().item() * random.random() * np.random.rand()

    def work(mesh):
        model = sw.compile(Program(forward, layer=nn.Linear(4, 16)), mesh, sw.TensorParallel("tp"))
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(mesh.get_rank())
        return [model(rows(0)).tolist() for _ in range(2)]

    first, second = on_ranks({"tp": 2}, work)
    assert first == second and first[0] != first[1]


def test_an_error_in_eager_code_reaches_the_ranks_that_wait():
    def work(mesh):
        eager = Program(lambda m, x: m.a(x) if x.numpy().sum() > 0 else int("zero"), a=nn.Linear(4, 4))
        for role in (sw.FSDP, sw.TensorParallel):
            model, x = sw.compile(copy.deepcopy(eager), mesh, role("ranks")), rows(0).abs()
            assert_same_step(model, eager, x)
            with pytest.raises(ValueError if mesh.get_rank() else sw.ShardwrightError, match="zero"):
                model(-x if mesh.get_rank() else x)
            assert_same_step(model, eager, x)

    on_ranks({"ranks": 2}, work, timeout=30)


def test_a_function_whose_gradients_need_averaging_is_refused():
    def work(mesh):
        with pytest.raises(sw.ShardwrightError, match="reads a tensor's value"):
            sw.compile(lambda x: x * x.numpy().max(), mesh, sw.DataParallel("dp"))(rows(0))

    on_ranks({"dp": 2}, work)


def test_explain_goes_through_the_children():
    with torch.device("meta"):
        model = Gated()
    report = sw.explain(model, {"dp": 2}, sw.FSDP("dp"), example_inputs=rows(0))
    assert [entry.module for entry in report.eager] == ["gates.0", "gates.1"]
    assert {(entry.file, entry.line) for entry in report.eager} == {
        (__file__, Gate.forward.__code__.co_firstlineno + 1)
    }
    assert set(report.layouts) == set(dict(model.named_parameters()))
    assert "Left out of these figures" in str(report) and "reads a tensor's value" in str(report)
    assert sw.explain(model.first, example_inputs=rows(0)).eager == []
    with pytest.raises(sw.ShardwrightError, match="reads a tensor's value"):
        sw.explain(model, example_inputs=rows(0), fullgraph=True)


@pytest.mark.parametrize("name", [name for name in UNTRACEABLE if "required" not in name])
def test_explain_says_where_it_had_to_stop(name):
    model = nn.Sequential(nn.Linear(4, 4), Program(UNTRACEABLE[name], layer=nn.Linear(4, 4)))
    report = sw.explain(model, {"dp": 2}, sw.FSDP("dp"), example_inputs=rows(0))
    assert report.eager and "0.weight" in report.layouts
    assert "1.layer.weight" in report.layouts or "where tracing needed real values" in str(report)


def test_explain_leaves_a_loop_that_would_not_end():
    def forward(m, x):
        while x.norm() > 1 or x.norm() < 1:
            x = m.layer(x)
        while not x.norm() < 2:
            x = x / 2
        return x

    assert sw.explain(Program(forward, layer=nn.Linear(4, 4)), example_inputs=rows(0)).eager


def test_a_meta_model_is_laid_out_filled_and_trained():
    def work(mesh):
        with torch.device("meta"):
            model = Gated()
            nn.utils.parametrizations.weight_norm(model.last)
        sw.compile(model, mesh, sw.TensorParallel("tp", {"*.mlp.0": "colwise"}), example_inputs=rows(0))
        assert model.gates[1].mlp[2].weight.to_local().shape == (4, 6)
        sw.materialize(model, lambda module: [nn.init.normal_(p) for p in module.parameters()])
        eager = Gated()
        nn.utils.parametrizations.weight_norm(eager.last)
        eager.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
        assert_same_step(model, eager, rows(0))

    on_ranks({"tp": 2}, work)
