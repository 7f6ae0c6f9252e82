"""What fusion must make of the work between matmuls, at a real model's sizes. Nothing here runs."""

import re

import decoder
import kernel_targets
import pytest
import torch
import traffic
from families import families

import shardwright as sw
from shardwright.dialects.kernel import KernelOp
from shardwright.dialects.ops import types_of
from shardwright.dialects.primitives import Collective
from shardwright.dialects.sw import functions, parse_module

FAMILIES = families(decoder.Sizes(), 2, 4096, "meta")
# What the host may do beside launching: none of it computes.
FREE = {"expect", "empty", "contiguous", "reshape", "transpose", "permute", "t", "dense", "clear", "copy"}


@pytest.fixture(scope="module")
def llama():
    return kernel_targets.step_of(*kernel_targets.llama(layers=1))


@pytest.fixture(scope="module")
def split_llama():
    return kernel_targets.step_of(*kernel_targets.llama(layers=1), *kernel_targets.SPLIT)


def ops_of(report, stage="final"):
    return list(functions(parse_module(report.ir(stage)))[0].block.ops)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "entropy" not in name])
def test_a_family_is_one_kernel_forward_and_at_most_two_backward(name):
    function, make_inputs = FAMILIES[name]
    report = sw.explain(function, example_inputs=make_inputs(), kernels="triton")
    host = report.source.partition("def forward(rt")[2]
    forward, backward = (re.findall(r"^    \w+\(\[", half, re.M) for half in host.split("def backward(rt"))
    assert len(forward) == 1 and len(backward) <= 2
    assert set(re.findall(r"\.(\w+)\(", host)) <= FREE and not re.search(r"= \w+ [-+*/] ", host)


@pytest.mark.parametrize("step", ["llama", "split_llama"])
def test_cross_entropy_keeps_no_f32_logits(step, request):
    report = request.getfixturevalue(step)
    tensors = [t.local(report.mesh) for op in ops_of(report) for t in types_of(op.results)]
    logits = [t for t in tensors if {128256, 128256 // 2} & set(t.shape) and t.numel >= 8192 * 128256 // 2]
    assert logits and {tensor.dtype for tensor in logits} == {"bf16"}


def work_before_each_collective(ops):
    done, found = set(), []
    for op in ops:
        if not isinstance(op, KernelOp) and isinstance(op.primitive, Collective) and op.primitive.start:
            found.append(set(done))
        computing = [inner for inner in (op.ops() if isinstance(op, KernelOp) else [op]) if inner.operands]
        done |= {(inner.name, inner.origin) for inner in computing if not inner.primitive.is_view}
    return found


def test_no_work_moves_ahead_of_a_collective(split_llama):
    before, after = (
        work_before_each_collective(ops_of(split_llama, stage)) for stage in ("schedule", "fuse")
    )
    assert len(before) > 10
    # On the lines whose ops were spelled out in parts, there is nothing to compare.
    spelled_out = {origin for _, origin in after[-1] - before[-1]}
    for scheduled, fused in zip(before, after, strict=True):
        assert {origin for _, origin in fused - scheduled} <= spelled_out


def test_a_layer_takes_a_third_of_eagers_launches_and_bytes():
    eager, ours, least = traffic.eager(), traffic.ours(), traffic.least()
    assert least.launches <= ours.launches <= eager.launches / 3
    assert least.moved <= ours.moved <= eager.moved / 3


def test_llamas_kernels_compile_well(llama):
    """One of each schedule. `make test-kernels` takes all kernels, tiles and targets."""
    by_schedule = {kernel.schedule: kernel for kernel in llama.kernels}
    assert {"flat", "tiled", "rows", "looped", "rows_and_columns", "columns"} <= by_schedule.keys()
    for kernel in by_schedule.values():
        kernel_targets.check_on_sm_90(kernel, tile_count=1)
    assert by_schedule["looped"].compile("sm_80").asm["cubin"]
    assert "global_load_dwordx4" in by_schedule["flat"].compile("gfx942").asm["amdgcn"]


def test_rows_of_an_odd_length_still_load_128_bits():
    function, make_inputs = FAMILIES["cross-entropy, odd rows"]
    for kernel in sw.explain(function, example_inputs=make_inputs(), kernels="triton").kernels:
        if kernel.schedule in ("looped", "tiled"):
            kernel_targets.check_on_sm_90(kernel, tile_count=1)
            assert kernel_targets.load_widths(kernel.compile(), kernel.source)["in0"] == {128}


def test_an_unknown_target_is_refused():
    (kernel,) = sw.explain(torch.tanh, example_inputs=torch.ones(4), kernels="triton").kernels
    with pytest.raises(sw.ShardwrightError, match="names no GPU"):
        kernel.compile("h100")
