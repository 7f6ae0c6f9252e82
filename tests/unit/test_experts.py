"""Mixtures of experts: how their routing is found, split and reported, and their kernels."""

import copy
import itertools
import re

import pytest
import torch
import transformers as hf
import triton
from mixtures import STYLES, Experts, mixture
from models import decoder, text_batch
from ranks import on_ranks
from reference import assert_same_state, compiled_beside_eager, plan_for

import shardwright as sw
from shardwright.errors import ShardingError
from shardwright.runtime.kernels import grouped
from shardwright.runtime.ops import grouped_matmul


def mixtral(**changes):
    torch.manual_seed(0)
    return decoder("mixtral", **{"num_local_experts": 3, "num_hidden_layers": 1} | changes)


@pytest.mark.parametrize("ranks", [2, 3])
def test_tensor_parallelism_splits_inside_the_experts(ranks):
    """Three ranks get shards that the vendor's kernel cannot read."""
    sw.check(mixtral(), {"tp": ranks}, sw.TensorParallel("tp"), example_inputs=text_batch())
    report = sw.explain(mixtral(), {"tp": ranks}, sw.TensorParallel("tp"), example_inputs=text_batch())
    experts = [tensor for name, tensor in report.layouts.items() if "experts" in name]
    assert len(experts) == 2 and all(tensor.placement("tp").dim > 0 for tensor in experts)


def test_no_rank_holds_much_more_than_its_share_of_mixtral():
    with torch.device("meta"):
        model, ids = (
            hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1)),
            torch.ones(1, 8, dtype=torch.long),
        )
    report = sw.explain(
        model.bfloat16(), {"dp": 64}, sw.FSDP("dp"), example_inputs={"input_ids": ids, "labels": ids}
    )
    assert report.memory["parameters"] <= 1.05 * sum(p.nbytes for p in model.parameters()) / 64
    assert report.layouts["lm_head.weight"].placement("dp").dim == 0


def test_experts_that_rest_split_on_another_dimension_train_and_resume(tmp_path):
    def train(module, optimizer):
        module(**text_batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def work(mesh):
        model, eager = compiled_beside_eager(mixtral(), mesh, batch="local")
        other = sw.compile(copy.deepcopy(eager), mesh, sw.DataParallel("dp"))
        assert model.model.layers[0].mlp.experts.down_proj.to_local().shape == (3, 32, 128)
        ours, theirs, resumed = (
            torch.optim.SGD(m.parameters(), 0.5, momentum=0.9) for m in (model, eager, other)
        )
        train(model, ours)
        sw.save_checkpoint(tmp_path / "run", model, ours)
        sw.export(model, tmp_path / "weights")
        train(eager, theirs)
        with torch.device("meta"):
            fresh = sw.shard(mixtral(), mesh, sw.FSDP("dp"))
        sw.materialize(fresh, tmp_path / "weights")
        torch.testing.assert_close([p.full_tensor() for p in fresh.parameters()], [*eager.parameters()])
        sw.load_checkpoint(tmp_path / "run", other, resumed)
        train(other, resumed)
        train(eager, theirs)
        assert_same_state(other, eager)

    on_ranks({"dp": 2}, work)


def explained(module, mesh, inputs, plan=None, **options):
    return sw.explain(module, mesh, plan or plan_for(mesh), example_inputs=inputs, **options)


def kinds(report):
    return [call.kind for call in report.collectives]


def tokens(count=10):
    return torch.randn(count, 16, requires_grad=True)


@pytest.mark.parametrize(("style", "slots"), [*((style, 2) for style in STYLES), ("index_add", 1)])
def test_each_way_to_write_a_mixture_is_found(style, slots):
    module, mesh = Experts(7, slots, style), {"ep": 4}
    report = explained(module, mesh, tokens(), debug=True)
    assert kinds(report).count("send_tokens") == kinds(report).count("return_tokens") == 2
    assert "1.25 times an even share" in str(report)
    for batch in ("local", "global"):
        sw.check(module, mesh, plan_for(mesh), example_inputs=tokens(), batch=batch)


class Ranked(Experts):
    def inner(self, rows):
        return rows.cumsum(0)


class Positioned(Experts):
    def inner(self, rows):
        return rows + torch.arange(len(rows))[:, None]


@pytest.mark.parametrize("kind", [Ranked, Positioned])
def test_work_that_depends_on_the_order_of_rows_stays_and_is_reported(kind):
    report = explained(kind(), {"ep": 2}, tokens())
    assert "send_tokens" not in kinds(report)
    assert "no routing was recognised" in str(report) and "not recognised" in str(report)
    sw.check(kind(), {"ep": 2}, sw.ExpertParallel("ep"), example_inputs=tokens())


class Penalized(Experts):
    def forward(self, x):
        return super().forward(super().forward(x)), self.up.square().sum()


def test_experts_that_are_used_twice_and_also_whole():
    assert kinds(explained(Penalized(), {"ep": 3}, tokens())).count("count_tokens") == 2
    sw.check(Penalized(), {"ep": 3}, sw.ExpertParallel("ep"), example_inputs=tokens())


@pytest.mark.parametrize("count", [1, 10])
def test_row_moves_run_inside_kernels(count):
    module, mesh = Experts(7), {"ep": 4}
    source = explained(module, mesh, tokens(count), kernels="triton").source
    assert "sum_rows(" not in source and "index_select" not in source
    sw.check(module, mesh, plan_for(mesh), example_inputs=tokens(count), kernels="triton")


def test_the_form_follows_the_cost():
    assert "go to all ranks" in str(explained(Experts(8, 4), {"ep": 2}, tokens()))
    assert "go to their experts' ranks" in str(explained(Experts(8, 2), {"ep": 8}, tokens()))


def test_tensor_parallelism_reduces_tokens_and_not_pairs():
    model = mixture("qwen3_moe", num_hidden_layers=1).bfloat16()
    calls = explained(model, {"tp": 2}, text_batch(), outputs="loss").collectives
    assert max(call.tensor_bytes for call in calls if "mlp" in call.origin.module) == 4 * 12 * 64 * 2


def test_shared_experts_and_gradients_of_weights_run_while_tokens_travel():
    source = explained(mixture("qwen2_moe", num_hidden_layers=1), {"ep": 4}, text_batch()).source
    flights = re.findall(r"(?s)(\w+) = rt\.(?:send|return)_tokens(.*?)\1\.wait", source)
    assert len(flights) == 4
    assert all(re.search(r"ops\.linear|torch\.mm|grouped_matmul", beside) for _, beside in flights)


@pytest.mark.slow
def test_recomputation_sends_tokens_again_and_reads_no_route_again():
    model, mesh, batch = mixture("qwen3_moe", num_hidden_layers=4), {"ep": 4}, text_batch(8, 32)
    memory = 0.55 * explained(model, mesh, batch).peak_bytes
    found = kinds(explained(model, mesh, batch, memory=memory))
    assert found.count("send_tokens") > 8 and found.count("count_tokens") == 4
    sw.check(model, mesh, plan_for(mesh), example_inputs=batch, memory=memory)


def large_mixtral(layers=2):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_local_experts": 32}
    with torch.device("meta"):
        config = hf.MixtralConfig(**sizes, num_hidden_layers=layers, use_cache=False, vocab_size=2048)
        return hf.MixtralForCausalLM(config).bfloat16(), torch.ones(1, 1024, dtype=torch.long)


def test_the_planner_sends_tokens_in_place_of_large_experts(tmp_path):
    model, ids = large_mixtral()
    report = explained(model, {"x": 8}, {"input_ids": ids, "labels": ids}, sw.Auto(data="x"))
    experts = sum(p.nbytes for p in model.parameters() if p.dim() == 3)
    assert sum(call.bytes for call in report.collectives) < experts / 3
    report.save_plan(tmp_path / "plan.json")
    again = explained(model, {"x": 8}, {"input_ids": ids, "labels": ids}, tmp_path / "plan.json")
    assert "expert parallel" in str(again) and kinds(again) == kinds(report)


def test_one_axis_holds_the_experts():
    with pytest.raises(ShardingError, match="both 'a' and 'b' are to hold the experts"):
        explained(Experts(), {"a": 2, "b": 2}, tokens(), [sw.ExpertParallel("a"), sw.ExpertParallel("b")])


def test_float8_applies_to_experts():
    module, x = Experts(), tokens(64)
    exact = copy.deepcopy(module)
    assert explained(module, {"ep": 2}, x, float8=["up", "down"]).ir().count('dtype = "f32"} : ') >= 6
    for model in (sw.compile(module, float8=["up", "down"]), exact):
        model(x).square().mean().backward()
    for ours, theirs in ((module.up, exact.up), (module.down, exact.down)):
        assert 1e-3 < (ours.grad - theirs.grad).norm() / theirs.grad.norm() < 0.15


def grouped_operands(dtype, sums_groups):
    counts = [0, 70, 1, 0, 150, 3]
    left, ends = torch.randn(sum(counts), 40).to(dtype), torch.tensor(counts).cumsum(0).int()
    if sums_groups:
        right = torch.randn(len(left), 72).to(dtype)
        pairs = zip(left.float().split(counts), right.float().split(counts))
        return left.t(), right, ends, torch.stack([a.t() @ b for a, b in pairs])
    right = torch.randn(len(counts), 72, 40).to(dtype).transpose(1, 2)
    return left, right, ends, torch.cat([a @ b for a, b in zip(left.float().split(counts), right.float())])


@pytest.mark.parametrize("sums_groups", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_the_grouped_kernel(dtype, sums_groups):
    left, right, ends, expected = grouped_operands(dtype, sums_groups)
    scale = None if dtype == torch.float32 else torch.tensor(0.5)
    expected = expected if scale is None else expected * scale
    actual = grouped.multiply_groups(left, right, ends, scale, torch.full_like(expected, torch.nan))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    in_turn = grouped_matmul(left, right, ends, scale, None if scale is None else torch.float32)
    torch.testing.assert_close(in_turn, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "sums_groups"),
    [*itertools.product([torch.float32, torch.bfloat16, torch.float8_e4m3fn], [False, True])],
)
def test_the_grouped_kernel_compiles_for_a_gpu(dtype, sums_groups):
    left, right, ends, out = grouped_operands(dtype, sums_groups)
    _, values, constants, options = grouped.launch_arguments(left, right, ends, None, out)
    names = grouped.grouped_product.arg_names
    fixed = dict(zip(names[len(values) :], constants))
    signature = dict(zip(names, map(triton.runtime.jit.mangle_type, values))) | dict.fromkeys(
        fixed, "constexpr"
    )
    source = triton.compiler.ASTSource(grouped.grouped_product, signature, fixed)
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), options)
    assert ("mma" in compiled.asm["ptx"]) == (dtype != torch.float32)
