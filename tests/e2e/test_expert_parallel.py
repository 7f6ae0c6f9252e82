"""Expert parallelism gives the mean of eager's gradients, however the tokens are routed."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from mixtures import FAMILIES, Experts, counting_sends, mixture
from models import text_batch
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, compiled_beside_eager, plan_for

import shardwright as sw


def language_loss(module, batch):
    return module(**batch).loss


def squares(module, batch):
    return module(*batch).square().mean()


def assert_mean_step(model, eager, batches, own, loss=language_loss, zeroes=True):
    """A rank whose batch is None takes no step, and counts as zeros."""
    if zeroes:
        model.zero_grad()
        eager.zero_grad()
    losses = [batch and loss(eager, batch) for batch in batches]
    (sum(filter(lambda x: x is not None, losses)) / len(batches)).backward()
    if batches[own] is not None:
        (ours := loss(model, batches[own])).backward()
        assert_close(ours, losses[own], "the loss")


def batch_number(mesh):
    number = 0
    for axis in (axis for axis in mesh.mesh_dim_names if axis in ("ep", "dp", "ddp")):
        number = number * mesh[axis].size() + mesh.get_local_rank(axis)
    return number


def trains_like_eager(mesh, family, count, **options):
    sends = counting_sends()
    model, eager = compiled_beside_eager(mixture(family, num_hidden_layers=1), mesh, batch="local", **options)
    batches = [text_batch(rows=1 + 2 * rank, length=8 + 2 * rank, seed=rank) for rank in range(count)]
    assert_mean_step(model, eager, batches, batch_number(mesh))
    assert_same_gradients(model, eager)
    assert len(sends) >= 2


def slow_but(values, *quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("family", slow_but(FAMILIES, "deepseek_v3", "gpt_oss"))
def test_families_with_batches_of_different_sizes(family):
    on_ranks({"ep": 2}, trains_like_eager, family, 2)


@pytest.mark.parametrize("other", slow_but(["dp", "ddp", "tp", "cp"], "tp"))
@pytest.mark.parametrize("family", slow_but(["qwen2_moe", "gpt_oss"], "qwen2_moe"))
def test_beside_another_role(family, other):
    on_ranks({other: 2, "ep": 2}, trains_like_eager, family, 4 if "dp" in other else 2)


def test_any_routing_runs_one_program_and_sends_a_token_to_a_rank_once():
    """Seven experts lie on four ranks as 2, 2, 2 and 1."""

    def work(mesh):
        sends, rank = counting_sends(), dist.get_rank()
        model, eager = compiled_beside_eager(Experts(experts=7), mesh, batch="local")
        tokens = [torch.randn(3 + index, 16) for index in range(4)]
        routings = [torch.tensor(pair).expand(6, 2) for pair in ([0, 1], [6, 6], [2, 5])]
        for choices in (*routings, torch.randint(7, (6, 2))):
            sends.clear()
            batches = [(x, choices[: len(x)].contiguous()) for x in tokens]
            assert_mean_step(model, eager, batches, rank, squares)
            assert_same_gradients(model, eager)
            holders = batches[rank][1] // 2
            assert [count for count, _ in sends[0][0]] == [int((holders == r).any(1).sum()) for r in range(4)]
        assert model.forward.compiles == 1
        assert len(model.up.to_local()) == (2, 2, 2, 1)[rank]

    on_ranks({"ep": 4}, work)


def test_more_ranks_than_experts_and_accumulation():
    def work(mesh):
        model, eager = compiled_beside_eager(Experts(experts=2, slots=1), mesh, batch="local")
        steps = [[(torch.randn(4, 16),) for _ in range(3)] for _ in range(2)]
        with sw.no_sync(model):
            assert_mean_step(model, eager, steps[0], dist.get_rank(), squares)
        assert_mean_step(model, eager, steps[1], dist.get_rank(), squares, zeroes=False)
        assert_same_gradients(model, eager)

    on_ranks({"ep": 3}, work)


class Scaled(Experts):
    """What it does to its rows depends on the batch's size."""

    def forward(self, x, skips=False):
        return self.router(x) if skips else super().forward(x)

    def inner(self, rows):
        return super().inner(rows) / (rows.shape[0] + 1)


def test_ranks_that_differ_in_their_work_or_path_gather_the_experts():
    def work(mesh):
        sends, rank = counting_sends(), dist.get_rank()
        model, eager = compiled_beside_eager(Scaled(), mesh, batch="local", dynamic=False)
        x, y = torch.randn(4, 16), torch.randn(6, 16)
        for batches in ([(x,), (y,)], [(x,), (y, True)]):
            assert_mean_step(model, eager, batches, rank, squares)
            assert_same_gradients(model, eager)
        with sw.join(model):
            assert_mean_step(model, eager, [(x,), None], rank, squares)
        assert not sends
        assert_mean_step(model, eager, [(x,), (-x,)], rank, squares)
        assert_same_gradients(model, eager)
        assert sends
        model, eager = compiled_beside_eager(Scaled(), mesh, batch="local", dynamic=True)
        sends.clear()
        assert_mean_step(model, eager, [(x,), (y,)], rank, squares)
        assert_same_gradients(model, eager)
        assert sends

    on_ranks({"ep": 2}, work)


class ByTask(Experts):
    """Each task does something else to its rows, with the same kinds of ops."""

    def __init__(self, change):
        super().__init__()
        self.change, self.task, self.gains = change, 0, torch.nn.Parameter(torch.randn(2, 32))
        self.stacks = torch.nn.ParameterList([torch.randn_like(self.up) for _ in range(2)])

    def forward(self, x, task):
        self.task = task
        return super().forward(x)

    def first_stack(self):
        return self.stacks[self.task if self.change == "stack" else 0]

    def inner(self, rows):
        first, second = (torch.tanh, torch.sigmoid)[:: -1 if self.task and self.change == "order" else 1]
        rows = first(second(rows)) * self.gains[self.task if self.change == "index" else 0]
        return rows * (2.0 + self.task) + (3.0 - self.task) if self.change == "numbers" else rows


def test_ranks_that_treat_rows_otherwise_do_not_serve_each_other():
    def work(mesh):
        for change in ("stack", "order", "index", "numbers"):
            model, eager = compiled_beside_eager(ByTask(change), mesh, batch="local")
            batches = [(torch.randn(4, 16), task) for task in range(2)]
            assert_mean_step(model, eager, batches, dist.get_rank(), squares)
            assert_same_gradients(model, eager)

    on_ranks({"ep": 2}, work)


def test_a_ranks_own_vector_may_be_as_long_as_its_pairs():
    class Weighted(Experts):
        def forward(self, x, weights):
            self.weights = weights
            return super().forward(x)

        def inner(self, rows):
            return rows * self.weights

    def work(mesh):
        model, eager = compiled_beside_eager(Weighted(), mesh, batch="local")
        batches = [(torch.randn(16, 16), torch.randn(32)) for _ in range(2)]
        assert_mean_step(model, eager, batches, dist.get_rank(), squares)
        assert_same_gradients(model, eager)

    on_ranks({"ep": 2}, work)


def test_no_sync_holds_the_experts_back_from_other_axes():
    """The steps in which ranks skip the experts hold, or send, all of them in place of a share."""

    def work(mesh):
        model, eager = compiled_beside_eager(Scaled(), mesh, batch="local", dynamic=False)
        for skipping in ((0, 0), (0, 2, 0), (2, 0, 0), (0, 4), (0, 2)):
            model.zero_grad()
            eager.zero_grad()
            for step, count in enumerate(skipping, 1):
                batches = [(torch.randn(4, 16), rank < count) for rank in range(4)]
                with sw.no_sync(model) if step < len(skipping) else contextlib.nullcontext():
                    assert_mean_step(model, eager, batches, dist.get_rank(), squares, zeroes=False)
                if step < len(skipping) and model.up.grad is not None:
                    assert not model.up.grad.to_local().any()
            assert_same_gradients(model, eager)

    on_ranks({"dp": 2, "ep": 2}, work)


def test_a_run_warns_if_no_tokens_travel(caplog):
    def work(mesh):
        model = sw.compile(torch.nn.Linear(2, 2), mesh, plan_for(mesh))
        for rows in (2, 3):
            model(torch.ones(rows, 2))
        assert caplog.text.count("No tokens travel along 'ep'") == 1

    on_ranks({"ep": 2}, work)


def test_ranks_that_part_in_backward():
    def loss(module, batch):
        output = module(**batch)
        return output.loss if len(batch["labels"]) == 2 else output.logits.square().mean()

    def work(mesh):
        model, eager = compiled_beside_eager(mixture("mixtral", num_hidden_layers=1), mesh, batch="local")
        assert_mean_step(model, eager, [text_batch(2), text_batch(3)], dist.get_rank(), loss)
        assert_same_gradients(model, eager)

    on_ranks({"ep": 2}, work)


def test_a_rank_that_fails_still_serves_the_others_tokens():
    def work(mesh):
        model, eager = compiled_beside_eager(mixture("mixtral").eval(), mesh, batch="local")
        batch, rank = text_batch(2), dist.get_rank()
        bad = batch | {"input_ids": batch["input_ids"] + 100 * rank}
        with torch.no_grad():
            if rank:
                with pytest.raises(IndexError):
                    model(**bad)
            else:
                assert_close(model(**bad).logits, eager(**batch).logits)
        assert_mean_step(model, eager, [batch, text_batch(2, seed=1)], rank)
        assert_same_gradients(model, eager)

    on_ranks({"ep": 2}, work, timeout=30)


def test_the_host_reads_one_route_a_layer_and_none_in_backward():
    report = sw.explain(mixture("qwen2_moe"), {"ep": 4}, sw.ExpertParallel("ep"), example_inputs=text_batch())
    forward, backward = report.source.split("def backward")
    assert [part.count(".cpu()") + part.count(".item()") for part in (forward, backward)] == [2, 0]


def test_experts_resume_under_another_plan(tmp_path):
    def work(mesh):
        model, eager = compiled_beside_eager(mixture("gpt_oss", num_hidden_layers=1), mesh)
        other = sw.compile(copy.deepcopy(eager), mesh, sw.TensorParallel("ep"))
        ours, theirs, resumed = (torch.optim.SGD(m.parameters(), 0.5, 0.9) for m in (model, eager, other))

        def train(module, optimizer):
            module(**text_batch()).loss.backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

        train(model, ours)
        train(eager, theirs)
        sw.save_checkpoint(tmp_path / "run", model, ours)
        sw.export(model, tmp_path / "weights")
        with torch.device("meta"):
            fresh = sw.shard(mixture("gpt_oss", num_hidden_layers=1), mesh, plan_for(mesh))
        sw.materialize(fresh, tmp_path / "weights")
        assert_same_state(fresh, eager)
        sw.load_checkpoint(tmp_path / "run", other, resumed)
        train(other, resumed)
        train(eager, theirs)
        assert_same_state(other, eager)

    on_ranks({"ep": 2}, work)


def test_generating_with_ranks_that_end_at_different_steps():
    def work(mesh):
        model = mixture("mixtral", num_hidden_layers=1, use_cache=True, output_router_logits=False).eval()
        model, eager = compiled_beside_eager(model, mesh, batch="local")
        rank = dist.get_rank()
        options = {"input_ids": text_batch(1 + rank, 4)["input_ids"], "max_new_tokens": 2 + rank}
        assert torch.equal(model.generate(**options), eager.generate(**options))

    on_ranks({"ep": 2}, work)


@pytest.mark.slow
def test_changing_lengths_share_one_program_in_which_tokens_travel():
    def work(mesh):
        sends, rank = counting_sends(), dist.get_rank()
        model = mixture("qwen2_moe", output_router_logits=False)
        model, eager = compiled_beside_eager(model, mesh, batch="local", dynamic=True)
        for step in range(3):
            assert_mean_step(model, eager, [text_batch(3, 7 + step), text_batch(2, 11 - step)], rank)
            assert_same_gradients(model, eager)
        assert (len(sends), model.forward.compiles) == (12, 1)

    on_ranks({"ep": 2}, work)
