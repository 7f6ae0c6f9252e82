"""Every dense optimizer of torch takes eager's steps, and accumulation loses no gradient."""

import contextlib
import inspect

import pytest
import torch
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state
from small import LAYOUTS, mean_over_batches, own_batch, rows, twins
from torch import nn, optim

import shardwright as sw


def variants():
    for kind in vars(optim).values():
        if isinstance(kind, type) and kind not in (optim.Optimizer, optim.SparseAdam, optim.LBFGS):
            takes = inspect.signature(kind).parameters
            # With a smaller `eps`, dividing by the gradient's size would magnify rounding noise.
            options = {"eps": 1e-3} if "eps" in takes and kind is not optim.Adafactor else {}
            options |= {name: 0.1 for name in ("weight_decay", "momentum") if name in takes}
            yield kind, options
            yield from ((kind, options | {name: True}) for name in ("foreach", "fused") if name in takes)
    yield optim.AdamW, {"eps": 1e-3, "lr": torch.tensor(0.01), "fused": True}
    yield optim.AdamW, {"eps": 1e-3, "lr": torch.tensor(0.01), "amsgrad": True}
    yield optim.LBFGS, {"max_iter": 3, "lr": 0.1}


def check_optimizer(model, eager, kind, options):
    model.load_state_dict(eager.state_dict())
    for m in (model, eager):
        # A key's bias has no gradient but noise, whose sign some optimizers would follow.
        trained = [
            p for p in m.parameters() if p is not m.qkv.bias and (p.dim() == 2 or kind is not optim.Muon)
        ]
        optimizer = kind(trained, **options)

        def closure(m=m):
            m.zero_grad()
            (loss := m(rows(0))).backward()
            nn.utils.clip_grad_norm_(m.parameters(), 1.0)
            return loss

        for _ in range(2):
            optimizer.step(closure)
        if m is model and kind is not optim.Adafactor:
            moments = [x for x in optimizer.state[m.qkv.weight].values() if getattr(x, "shape", 0) == (18, 4)]
            assert all(x.pieces == m.qkv.weight.pieces for x in moments)
    assert_same_state(model, eager)


def check_step_before_backward(model):
    for options in ({"foreach": True}, {"fused": True}, {}):
        model(rows(0)).backward()
        pending = model(rows(0))
        optim.SGD(model.parameters(), **options).step()
        with pytest.raises(RuntimeError, match="inplace operation"):
            pending.backward()


def check_accumulation(model, eager, mesh):
    def branch(m, x):
        return m.norm(x).sin().sum()

    def eager_only(m, x):
        return (x @ m.qkv.weight.T).sin().sum()

    def whole_model(m, x):
        return m(x)

    for last, hooked in ((whole_model, False), (branch, False), (eager_only, False), (whole_model, True)):
        seen, handles = {model: [], eager: []}, []
        for m in (model, eager):
            m.zero_grad()
            if hooked:
                handles.append(
                    m.qkv.weight.register_hook(lambda g, log=seen[m]: log.append(g) or g.clamp(-0.05, 0.05))
                )
        for step, loss in enumerate([whole_model, whole_model, last]):
            with sw.no_sync(model) if step < 2 else contextlib.nullcontext():
                loss(model, own_batch(mesh, step)).backward()
                probed = torch.autograd.grad(model(rows(5)), model.out.weight)
            probe = rows(5).requires_grad_()
            torch.autograd.grad(model(probe), probe)
            assert_close(probed[0], torch.autograd.grad(eager(rows(5)), eager.out.weight)[0])
            mean_over_batches(mesh, lambda x, loss=loss: loss(eager, x), step).backward()
        assert_same_gradients(model, eager)
        for handle in handles:
            handle.remove()
    ours, theirs = seen.values()
    assert len(ours) == len(theirs) == 3
    for pair in zip(ours, theirs):
        assert_close(*pair)


@pytest.mark.parametrize("axes", LAYOUTS, ids=str)
def test_updates_match_eager(axes):
    def work(mesh):
        model, eager = twins(mesh)
        check_accumulation(model, eager, mesh)
        for kind, options in variants():
            try:
                check_optimizer(model, eager, kind, options)
            except Exception as error:
                raise AssertionError(f"{kind.__name__} with {options}") from error
        check_step_before_backward(model)

    on_ranks(axes, work)
