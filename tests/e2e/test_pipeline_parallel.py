"""A pipeline gives the answer of one process, with the plain training loop."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from cases import CASES
from mixtures import counting_sends, mixture
from models import MODELS, build, decoder, gpt2, llama, text_batch
from ranks import on_ranks
from reference import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    case_with_reference,
    compiled_beside_eager,
    plan_for,
    whole,
)
from small import place_among_batches
from torch import nn
from training import ADAM, own_loss, train

import shardwright as sw
from shardwright.errors import CommunicationError, RankError
from shardwright.runtime.step.stages import StagedStep
from shardwright.sharding.schedules import SCHEDULES


def staged(module, mesh, microbatches=4, schedule="auto", **options):
    others = [entry for entry in plan_for(mesh) if entry.axis != "pp"]
    plan = [*others, sw.PipelineParallel("pp", microbatches, schedule)]
    return compiled_beside_eager(module, mesh, plan, **options)


def counting_calls():
    """A list that gets an item each time that this rank runs the call's half of a schedule."""
    calls, call = [], StagedStep._call
    StagedStep._call = lambda *arguments: calls.append(None) or call(*arguments)
    return calls


def slow_but(values, *quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def weighted_loss(outputs):
    return 0.3 * outputs.loss


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_with_tied_weights_and_rows_that_do_not_divide(schedule):
    def work(mesh):
        calls, (model, eager) = counting_calls(), staged(gpt2(), mesh, 4, schedule)
        for _ in range(2):
            assert_same_step(model, eager, loss=weighted_loss, **text_batch(7))
        assert len(calls) == 2
        held = [p.to_local().numel() for p in model.parameters()]
        assert all(count in (0, p.numel()) for count, p in zip(held, model.parameters()))
        return sum(held), sum(p.numel() for p in eager.parameters())

    (first, total), (second, _) = on_ranks({"pp": 2}, work)
    assert first + second == total
    assert min(first, second) > total / 4


@pytest.mark.parametrize("name", slow_but(MODELS, "t5", "resnet"))
def test_models_with_one_loss_and_then_with_all_outputs(name):
    def work(mesh):
        module, batch = build(name)
        model, eager = staged(module, mesh, 2, "zero-bubble")
        assert_same_step(model, eager, loss=own_loss, **batch)
        assert_same_step(model, eager, **batch)

    on_ranks({"pp": 2 if name == "resnet" else 3}, work)


@pytest.mark.parametrize("schedule", slow_but(SCHEDULES, "1f1b"))
def test_the_hard_cases(schedule):
    def work(mesh):
        for name in CASES:
            module, reference, args, tolerance = case_with_reference(name)
            sw.compile(module, mesh, sw.PipelineParallel("pp", 2, schedule))
            try:
                assert_same_step(module, reference, *args, tolerance=tolerance)
            except Exception as error:
                error.add_note(f"in {name}")
                raise

    on_ranks({"pp": 2}, work)


def test_dropout_draws_what_one_process_does():
    def work(mesh):
        model, alone = staged(gpt2(resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2, n_layer=1), mesh, 3)
        assert_same_step(model, sw.compile(alone), loss=own_loss, **text_batch(5))

    on_ranks({"pp": 2}, work)


def test_changing_sizes_and_evaluation():
    def work(mesh):
        model, eager = staged(llama(use_cache=False, num_hidden_layers=1), mesh, dynamic=True)
        for rows, length in ((6, 9), (9, 7), (2, 11)):
            assert_same_step(model, eager, loss=own_loss, **text_batch(rows, length))
        assert model.forward.compiles == 1
        with torch.no_grad():
            assert_close(model.eval()(**text_batch(1)).logits, eager.eval()(**text_batch(1)).logits)

    on_ranks({"pp": 2}, work)


def mean_step(model, eager, mesh, batches, weights):
    """A step on each rank's own batch, whose loss has a weight of its own."""
    (sum(weight * eager(**batch).loss for batch, weight in zip(batches, weights)) / len(batches)).backward()
    own = place_among_batches(mesh)[0]
    (weights[own] * model(**batches[own]).loss).backward()


@pytest.mark.parametrize("other", slow_but(["dp", "ddp", "tp", "cp", "ep"], "dp", "ep"))
def test_beside_each_other_role(other):
    def work(mesh):
        sends = counting_sends()
        module = mixture("qwen2_moe") if other == "ep" else llama(tie_word_embeddings=True, use_cache=False)
        model, eager = staged(module, mesh, 2, "zero-bubble", batch="local")
        count = 1 if other in ("tp", "cp") else 2
        batches = [text_batch(4 - rank, 8 + 2 * rank, seed=rank) for rank in range(count)]
        with sw.no_sync(model):
            mean_step(model, eager, mesh, batches, [1.0, 1.0])
        mean_step(model, eager, mesh, batches, [1.0, 3.0])
        assert_same_gradients(model, eager)
        return bool(sends)

    assert any(on_ranks({"pp": 2, other: 2}, work)) == (other == "ep")


@pytest.mark.slow
@pytest.mark.parametrize("pair", [*itertools.combinations(["dp", "ep", "cp", "tp", "pp"], 2)], ids="-".join)
def test_each_pair_of_roles_on_a_mixture(pair):
    def work(mesh):
        model, eager = compiled_beside_eager(mixture("mixtral"), mesh)
        assert_same_step(model, eager, loss=own_loss, **text_batch(8, 8))

    on_ranks(dict.fromkeys(pair, 2), work)


@pytest.mark.parametrize(
    "form", slow_but(["triton", "bf16", "float8", "memory", "auto", "sequence"], "memory")
)
def test_with_each_way_to_lower(form):
    def work(mesh):
        eager, batch = llama(use_cache=False), text_batch(8, 16)
        others = {"bf16": sw.FSDP("other", param_dtype=torch.bfloat16), "auto": sw.Auto("other")}
        others["sequence"] = sw.TensorParallel("other", sequence=True)
        plan = [sw.PipelineParallel("pp", 2, "interleaved"), others.get(form, sw.FSDP("other"))]
        options = {"triton": {"kernels": "triton"}, "float8": {"float8": True}}.get(form, {})
        options |= {"batch": "global", "outputs": "loss"}
        if form in ("memory", "sequence"):
            options["memory"] = sw.explain(eager, mesh, plan, example_inputs=batch, **options).peak_bytes - 1
        model = sw.compile(copy.deepcopy(eager), mesh, plan, **options)
        for module in (model, eager):
            module(**batch).loss.backward()
        ours, theirs = (torch.cat([whole(p.grad).flatten() for p in m.parameters()]) for m in (model, eager))
        assert (ours - theirs).norm() < {"float8": 0.2, "bf16": 0.03}.get(form, 1e-5) * theirs.norm()

    on_ranks({"pp": 2, "other": 1 if form in ("triton", "memory") else 2}, work)


class Bent(nn.Module):
    """Its backward is not a multiple of the loss's gradient."""

    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bend):
            ctx.bend = bend
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.bend(gradient), None

    def __init__(self, bend):
        super().__init__()
        self.bend = bend
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.Clip.apply(self.first(x), self.bend)).square().mean()


BENDS = {
    "clamp": lambda gradient: gradient.clamp(-0.01, 0.01),
    "int": lambda gradient: (gradient * 100).int().float(),
    "bool": lambda gradient: gradient.bool().float(),
    "float8": lambda gradient: gradient.to(torch.float8_e5m2).float(),
}


@pytest.mark.parametrize("bend", BENDS)
def test_a_backward_that_is_not_linear_runs_again_only_when_the_gradient_changes(bend):
    def work(mesh):
        calls, (model, eager), x = (
            counting_calls(),
            staged(Bent(BENDS[bend]), mesh, 2, "1f1b"),
            torch.randn(6, 8),
        )
        for factor in (1, 1, 40, 40):
            assert_same_step(model, eager, x, loss=lambda loss, factor=factor: loss * factor)
        assert len(calls) == 5

    on_ranks({"pp": 2}, work)


class Faint(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return super().forward(x).float().mean() * 1e-7


def test_in_fp16_a_loss_may_weigh_nothing_or_so_much_that_it_overflows():
    def work(mesh):
        model, eager = staged(Faint(nn.Linear(8, 8), nn.Linear(8, 8)), mesh, 2, "1f1b")
        x, overflowing = torch.randn(4, 8), 1e15
        for factor in (0, 0, 1e7, overflowing, 0, 1e7):
            for module in (model, eager):
                module.zero_grad()
                (module(x) * factor).backward()
            if factor < overflowing:
                assert_same_gradients(model, eager, 4e-3)

    on_ranks({"pp": 2}, work)


def test_a_scaler_that_backs_off_gently_skips_the_steps_that_eagers_does():
    def work(mesh):
        # With one micro-batch, no sum is wider than eager's.
        models = staged(Faint(nn.Linear(8, 8), nn.Linear(8, 8)), mesh, 1, "1f1b")
        x, scales = torch.randn(4, 8), []
        for module in models:
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**45, backoff_factor=0.9)
            optimizer = torch.optim.SGD(module.parameters(), 0.0)
            for _ in range(40):
                optimizer.zero_grad()
                scaler.scale(module(x)).backward()
                scaler.step(optimizer)
                scaler.update()
            scales.append(scaler.get_scale())
        assert scales[0] == scales[1] > 2.0**45 * 0.9**39

    on_ranks({"pp": 2}, work)


def test_small_fp16_gradients_do_not_underflow_under_a_scaler():
    def work(mesh):
        calls, x = counting_calls(), torch.randn(4, 8)
        model, eager = staged(Faint(nn.Linear(8, 8), nn.Linear(8, 8)), mesh, 2, "1f1b")
        for module in (model, eager):
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
            optimizer = torch.optim.SGD(module.parameters(), 1e5)
            for _ in range(3):
                optimizer.zero_grad()
                scaler.scale(module(x)).backward()
                scaler.step(optimizer)
                scaler.update()
        assert eager[0].weight.grad.any()
        assert_same_gradients(model, eager, 4e-3)
        assert_same_state(model, eager, 4e-3)
        assert len(calls) == 4

    on_ranks({"pp": 2}, work)


def test_optimizers_clipping_and_a_graph_that_is_kept():
    def work(mesh):
        for options in ({"foreach": True}, {"fused": True}):
            pair = staged(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), mesh, 2)
            x, norms = torch.randn(4, 8), []
            for module in pair:
                optimizer = torch.optim.AdamW(module.parameters(), **ADAM, **options)
                for _ in range(2):
                    optimizer.zero_grad()
                    loss = module(x).square().sum()
                    loss.backward(retain_graph=True)
                    loss.backward()
                    norms.append(float(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)))
                    optimizer.step()
            assert norms[:2] == pytest.approx(norms[2:], 1e-5)
            assert_same_state(*pair)

    on_ranks({"pp": 2}, work)


def test_files_under_other_plans(tmp_path):
    def small():
        return llama(num_hidden_layers=1, tie_word_embeddings=True)

    def work(mesh):
        model, eager = staged(small(), mesh, 2)
        other = sw.compile(copy.deepcopy(eager), mesh, sw.FSDP("pp"), batch="global")
        ours, theirs, resumed = (torch.optim.AdamW(m.parameters(), **ADAM) for m in (model, eager, other))
        train(model, ours, [0])
        train(eager, theirs, [0])
        sw.save_checkpoint(tmp_path / "staged", model, ours)
        sw.export(model, tmp_path / "weights")
        with torch.device("meta"):
            fresh = sw.shard(small(), mesh, sw.PipelineParallel("pp", 2))
        with pytest.raises(sw.ShardwrightError, match="Pass example_inputs"):
            sw.materialize(fresh, tmp_path / "weights")
        sw.materialize(sw.compile(fresh, example_inputs=text_batch()), tmp_path / "weights")
        assert_same_state(fresh, eager)
        assert any(not p.to_local().numel() for p in fresh.parameters())
        sw.load_checkpoint(tmp_path / "staged", other, resumed)
        train(other, resumed, [1])
        sw.save_checkpoint(tmp_path / "split", other, resumed)
        sw.load_checkpoint(tmp_path / "split", model, ours)
        assert train(model, ours, [2]) == pytest.approx(train(eager, theirs, [1, 2])[1:], 1e-4)
        assert_same_state(model, eager, 1e-4)

    on_ranks({"pp": 2}, work)


def test_generating_keeps_each_layers_cache_on_its_stage():
    def work(mesh):
        model, eager = staged(llama().eval(), mesh, 2, "1f1b")
        options = {
            "input_ids": text_batch(2, 4)["input_ids"],
            "max_new_tokens": 3,
            "return_dict_in_generate": True,
        }
        ours = model.generate(**options)
        assert torch.equal(ours.sequences, eager.generate(**options).sequences)
        return [bool(layer.keys.to_local().numel()) for layer in ours.past_key_values.layers]

    assert on_ranks({"pp": 2}, work) == [[True, False], [False, True]]


@pytest.mark.fallback
def test_a_model_that_runs_eagerly_in_part():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
                x = x * float(x.detach().numpy().std())
            return x

    def work(mesh):
        assert_same_step(*staged(Routed(), mesh, 2), torch.randn(4, 8))

    on_ranks({"pp": 2}, work)


@pytest.mark.parametrize("axes", slow_but([{"pp": 3}, {"pp": 2, "dp": 2}], {"pp": 3}), ids=str)
def test_a_stage_that_fails_raises_on_all_and_the_module_stays_usable(axes):
    def work(mesh):
        model, eager = staged(decoder("llama", use_cache=False), mesh, 2, "1f1b")
        batch, stage = text_batch(), mesh.get_local_rank("pp")
        assert_same_step(model, eager, loss=own_loss, **batch)
        with pytest.raises(RankError if stage else IndexError, match="out of range"):
            model(**batch | {"input_ids": batch["input_ids"] + 100})
        assert_same_step(model, eager, loss=own_loss, **batch)

    on_ranks(axes, work, timeout=30)


def test_a_rank_that_dies_is_named_by_all_others():
    def work(mesh):
        model, _ = staged(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), mesh, 4, "1f1b")
        model(x := torch.randn(8, 8))
        if dist.get_rank() == 3:
            StagedStep._call = lambda *arguments: os._exit(0)
        with pytest.raises(CommunicationError, match="Rank 3 did not come"):
            model(x)

    on_ranks({"pp": 4}, work, timeout=30, dying=[3])


def test_different_paths_beside_fsdp_are_an_error_on_all_ranks():
    def work(mesh):
        model, eager = staged(Bent(BENDS["clamp"]), mesh, 2, batch="local")
        with pytest.raises(RankError, match="pipeline"), sw.join(model):
            for _ in range(1 + mesh.get_local_rank("dp")):
                model(torch.ones(4, 8)).backward()
        assert_close(model(torch.ones(4, 8)), eager(torch.ones(4, 8)))

    on_ranks({"pp": 2, "dp": 2}, work, timeout=30)
