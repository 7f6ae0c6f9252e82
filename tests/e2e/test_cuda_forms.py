"""The ops that only a CUDA trace holds, called directly: a CPU build traces them but has no kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases import Program, heads, randomized
from ranks import on_ranks
from reference import assert_close, assert_same_step, loss_of, plan_for
from torch import nn

import shardwright as sw
from shardwright.runtime.ops import masks

aten = torch.ops.aten


def flash(q, k, v, bias, dropout, causal):
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal)[0]


def efficient(q, k, v, bias, dropout, causal):
    if bias is not None:
        # As torch prepares it.
        bias = F.pad(bias, (0, 2))[..., :-2].expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout, causal)[0]


def cudnn(q, k, v, bias, dropout, causal):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, dropout, causal)[0]


def portable(q, k, v, bias, dropout, causal):
    return F.scaled_dot_product_attention(q, k, v, bias, dropout, causal, enable_gqa=True)


def block(attend, bias=None, dropout=0.0, groups=4):
    def forward(m, x):
        q, k, v = (heads(projection(x), 8) for projection in (m.q, m.k, m.v))
        return m.out(attend(q, k, v, m.bias, dropout, m.bias is None).transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    sizes = {"q": (16, 32), "k": (16, 8 * groups), "v": (16, 8 * groups), "out": (32, 16)}
    mask = torch.randn(1, 4, 6, 6)
    bias = {None: None, "fixed": nn.Buffer(mask), "learned": nn.Parameter(mask)}[bias]
    return Program(forward, **{name: nn.Linear(*size) for name, size in sizes.items()}, bias=bias)


FORMS = [
    (flash, None, 2),
    (efficient, None, 4),
    (efficient, "fixed", 4),
    (efficient, "learned", 4),
    (cudnn, None, 2),
    (cudnn, "fixed", 4),
]


def check_forms(mesh):
    for attend, bias, groups in FORMS:
        module, eager = (block(form, bias, groups=groups) for form in (attend, portable))
        sw.compile(module, mesh, plan_for(mesh) if mesh else (), batch="global")
        assert_same_step(module, eager, torch.randn(4, 6, 16))


@pytest.mark.parametrize(("attend", "bias", "groups"), FORMS)
def test_attention_imports_as_the_one_op(attend, bias, groups):
    text = sw.explain(block(attend, bias, 0.1, groups), example_inputs=torch.randn(4, 6, 16)).ir("import")
    assert text.count("sw.attention ") == text.count("sw.attention_backward ") == 1
    assert "sw.opaque" not in text


def test_attention_equals_eager():
    check_forms(None)
    on_ranks({"dp": 2, "tp": 2}, check_forms)


@pytest.mark.parametrize("attend", [flash, efficient, cudnn])
def test_attention_takes_any_length(attend):
    module, eager = sw.compile(block(attend)), block(portable)
    for length in (6, 9, 40):
        assert_same_step(module, eager, torch.randn(4, length, 16))


def dropped_weights(mesh, attend):
    """With equal scores and one-hot values, the output shows the mask and the values' gradient its sums."""
    module = Program(lambda m, q, v: attend(q, q, v, None, 0.5, False))
    sw.compile(module, mesh, plan_for(mesh) if mesh else (), batch="global")
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        v = torch.eye(16).repeat(4, 2, 1, 1).requires_grad_()
        outputs.append(module(torch.zeros(4, 2, 16, 16), v))
        outputs[-1].sum().backward()
        assert_close(v.grad[..., 0], outputs[-1].detach().sum(2))
    first, again, other = outputs
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.equal(first[:2], first[2:])
    assert set((first * 8).round().unique().tolist()) == {0, 1} and 0.4 < (first > 0).float().mean() < 0.6


@pytest.mark.parametrize("attend", [flash, efficient, cudnn])
def test_attention_dropout_is_reproducible_and_backward_has_its_mask(attend):
    dropped_weights(None, attend)


@pytest.mark.parametrize("attend", [efficient, cudnn])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_window_stays_a_formula_and_backward_has_each_tiles_dropout(monkeypatch, attend, ranks):
    def forward(m, q, v):
        at = torch.arange(16)
        seen = (at <= at[:, None]) & (at[:, None] - at < 6)
        return attend(q, q, v, torch.where(seen, 0.0, -torch.inf)[None, None], 0.5, False)

    def work(mesh):
        q, v = torch.zeros(2, 1, 16, 16), torch.eye(16).repeat(2, 1, 1, 1).requires_grad_()
        module = sw.compile(Program(forward), mesh, sw.ContextParallel("cp"))
        assert sw.explain(module, example_inputs=(q, v)).dense_masks == []
        (weights := module(q, v)).sum().backward()
        assert_close(v.grad[..., 0], weights.detach().sum(2))
        assert not weights.triu(1).any() and not weights.tril(-6).any()
        assert set((weights[:, :, 5:] * 3).round(decimals=4).unique().tolist()) == {0, 1}

    monkeypatch.setattr(masks, "CPU_BLOCK", 4)
    on_ranks({"cp": ranks}, work)


def test_attention_dropout_differs_between_shards():
    on_ranks({"dp": 2}, dropped_weights, flash)


def test_check_says_that_it_cannot_compare_attention_dropout():
    with pytest.raises(sw.ShardwrightError, match="cannot check dropout inside a GPU's attention"):
        sw.check(block(flash, dropout=0.1), {"dp": 2}, [sw.FSDP("dp")], example_inputs=torch.randn(4, 6, 16))


NORMS = {
    "rms": (lambda m, x: aten._fused_rms_norm(x, [8], m.norm.weight, 1e-5)[0], lambda: nn.RMSNorm(8, 1e-5)),
    "batch": (
        lambda m, x: aten.cudnn_batch_norm(
            x, m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var, True, 0.1, 1e-5
        )[0],
        lambda: nn.BatchNorm2d(8),
    ),
}


@pytest.mark.parametrize("kernels", ["aten", "triton"])
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, kernels):
    forward, make = NORMS[name]
    module, x = Program(forward, norm=randomized(make())), torch.randn(4, 8, 3, 8)
    eager = Program(lambda m, x: m.norm(x), norm=copy.deepcopy(module.norm))
    if name == "batch":
        eager.norm.num_batches_tracked = module.norm.num_batches_tracked = None
    assert "sw.opaque" not in sw.explain(module, example_inputs=x).ir("import")
    assert_same_step(sw.compile(module, kernels=kernels), eager, x)


def test_fused_dropout_has_one_mask_on_both_paths():
    results = []
    for kernels in ("aten", "triton"):
        torch.manual_seed(3)
        x = torch.ones(8, 64, requires_grad=True)
        y, kept = sw.compile(lambda x: aten.native_dropout(x, 0.25, True), kernels=kernels)(x)
        loss_of(y).backward()
        assert_close(y, kept / 0.75)
        assert torch.equal(x.grad != 0, kept) and 0.65 < kept.float().mean() < 0.85
        results.append(kept)
    assert torch.equal(*results)
