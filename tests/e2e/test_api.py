"""The public calls: their order, their modes and their errors."""

import copy

import pytest
import torch
import torch.distributed as dist
from cases import Program
from models import build
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_step, compiled_beside_eager, plan_for
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardwright as sw


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 12), nn.GELU(), nn.Linear(12, 8))


def shard_shapes(module):
    return [tuple(parameter.to_local().shape) for parameter in module.parameters()]


def check_order(mesh, shapes):
    plan, x = plan_for(mesh), torch.arange(48.0).view(4, 12).sin()

    def called(module):
        module(x).sum().backward()
        return module

    modules = [
        sw.compile(mlp(), mesh, plan),
        sw.compile(mlp(), mesh, plan, example_inputs=(x,)),
        sw.shard(sw.compile(mlp()), mesh, plan),
        sw.compile(sw.shard(mlp(), mesh, plan)),
        sw.shard(called(sw.compile(mlp())), mesh, plan),
        sw.compile(called(sw.shard(mlp(), mesh, plan))),
        sw.shard(called(sw.compile(mlp(), mesh, [sw.DataParallel(plan[0].axis)])), mesh, plan),
    ]
    assert shard_shapes(modules[1]) == shapes
    for module in modules:
        assert_same_step(module, mlp(), x)
        assert shard_shapes(module) == shapes
    reports = [sw.explain(module, example_inputs=(x,)) for module in modules]
    assert len({tuple(map(report.ir, report.stages)) for report in reports}) == 1


def test_order_does_not_matter():
    on_ranks({"dp": 2}, check_order, [(6, 12), (6,), (4, 12), (4,)])
    on_ranks({"tp": 2}, check_order, [(6, 12), (6,), (8, 6), (8,)])


@pytest.mark.parametrize("role", [sw.FSDP, sw.DataParallel])
def test_gradients_agree_with_and_without_buckets(role):
    def work(mesh):
        x, counts, gradients = torch.randn(4, 12) + dist.get_rank(), [], []
        for plan in ([role("dp")], [role("dp", bucket_bytes=0)]):
            module = sw.compile(mlp(), mesh, plan)
            module(x).square().sum().backward()
            gradients.append([parameter.grad.full_tensor() for parameter in module.parameters()])
            counts.append(len(sw.explain(module, example_inputs=(x,)).collectives))
        assert all(map(torch.equal, *gradients)) and counts[1] == 4 * counts[0]

    on_ranks({"dp": 2}, work)


@pytest.mark.parametrize("keep", [False, True])
def test_gathering_again_or_keeping(keep):
    def work(mesh):
        model, batch = build("gpt2")
        model, eager = compiled_beside_eager(
            model, mesh, [sw.FSDP("dp", bucket_bytes=50_000, keep_gathered=keep)], batch="local"
        )
        assert_same_step(model, eager, **batch)
        calls = sw.explain(model, example_inputs=batch).collectives
        assert any(call.kind == "all_gather" and call.phase == "backward" for call in calls) != keep

    on_ranks({"dp": 2}, work)


def test_output_modes():
    def work(mesh):
        for outputs in ("whole", "sharded", "loss"):
            model, batch = build("llama")
            model, eager = compiled_beside_eager(model, mesh, outputs=outputs)
            ours, theirs = model(**batch), eager(**batch)
            assert type(ours) is type(theirs)
            assert (
                type(ours.logits) is {"whole": torch.Tensor, "sharded": DTensor, "loss": type(None)}[outputs]
            )
            losses = [ours.loss.full_tensor() if outputs == "sharded" else ours.loss, theirs.loss]
            if outputs == "loss":
                assert ours.past_key_values is None
            else:
                keys = [output.past_key_values.layers[0].keys for output in (ours, theirs)]
                assert keys[0].placements == (Shard(1),)
                assert_close(*keys)
                assert_close(ours.logits, theirs.logits)
            if outputs == "sharded":
                assert ours.logits.placements == (Shard(2),)
                losses = [
                    losses[0] + ours.logits.full_tensor().sin().mean(),
                    losses[1] + theirs.logits.sin().mean(),
                ]
            torch.autograd.backward(losses)
            assert_same_gradients(model, eager)

    on_ranks({"tp": 2}, work)


def test_colwise_and_rowwise_follow_the_graph():
    def work(mesh):
        model, batch = build("gpt2")
        layouts = {
            "*.c_attn": "colwise",
            "*.attn.c_proj": "rowwise",
            "*.c_fc": "rowwise",
            "*.wpe": Replicate(),
        }
        model, eager = compiled_beside_eager(model, mesh, plan_for(mesh, layouts))
        assert_same_step(model, eager, **batch)
        block = model.transformer.h[0]
        layers = (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, model.transformer.wpe)
        assert [layer.weight.placements[0] for layer in layers] == [Shard(1), Shard(0), Shard(0), Replicate()]
        assert model.lm_head.weight is model.transformer.wte.weight

    on_ranks({"tp": 2}, work)


def test_dropout_masks_by_rank():
    """Copies get one mask though the ranks are seeded differently, and other batches get another."""

    def work(mesh):
        module = sw.compile(Program(lambda m, x: m.drop(x), drop=nn.Dropout()), mesh, plan_for(mesh))
        torch.manual_seed(mesh.get_coordinate()[1])
        return module(torch.ones(64)).tolist()

    first, first_copy, second, second_copy = on_ranks({"dp": 2, "tp": 2}, work)
    assert first == first_copy and second == second_copy and first != second


def test_initial_weights_come_from_the_first_rank():
    def work(mesh):
        module = mlp()
        module[0].weight.data += dist.get_rank()
        assert_same_step(sw.compile(module, mesh, plan_for(mesh)), mlp(), torch.ones(2, 12))

    on_ranks({"dp": 2}, work)


def test_a_function_with_parameters_in_its_closure():
    def work(mesh):
        module, eager = mlp(), mlp()
        batches = [torch.full((2 + rank, 12), 1.0 + rank) for rank in range(2)]
        sw.compile(lambda x: module(x).sum(), mesh, plan_for(mesh))(batches[dist.get_rank()]).backward()
        (sum(eager(x).sum() for x in batches) / 2).backward()
        assert_same_gradients(module, eager)

    on_ranks({"dp": 2}, work)


def test_an_index_outside_a_split_vocabulary_is_an_error():
    def work(mesh):
        module = sw.compile(nn.Embedding(6, 4), mesh, plan_for(mesh, {"weight": Shard(0)}))
        with pytest.raises(IndexError, match="is 6, outside the range 0 to 5"):
            module(torch.tensor([1, 6]))
        assert module(torch.tensor([1, 5])).shape == (2, 4)

    on_ranks({"tp": 2}, work)


def branching():
    return Program(lambda m, x: x if m.layers(x).sum() > 9 else m.layers(x), layers=mlp())


MISTAKES = {
    "no axis 'pt'.*Use one of 'tp'": lambda mesh: (mesh, [sw.TensorParallel("pt")]),
    "axis 'tp' twice": lambda mesh: (mesh, [sw.FSDP("tp"), sw.TensorParallel("tp")]),
    "'layer.0' matches no parameter.*'layers.0'": lambda mesh: (mesh, plan_for(mesh, {"layer.0": "colwise"})),
    "'layers.0.weight' f32.12, 12. on dimension 2.*Use Shard.0. or Shard.1.": lambda mesh: (
        mesh,
        plan_for(mesh, {"*.0.weight": Shard(2)}),
    ),
    "'columns' is not a layout": lambda mesh: (mesh, plan_for(mesh, {"*": "columns"})),
    "needs a mesh.*init_device_mesh": lambda mesh: (None, plan_for(mesh)),
    "not a DeviceMesh": lambda mesh: ({"tp": 2}, plan_for(mesh)),
    "is not a plan": lambda mesh: (mesh, ["fsdp"]),
    "control flow.*test_api.py.*torch.where": lambda mesh: (mesh, plan_for(mesh)),
}


def test_mistakes_are_named_and_leave_the_module_as_it_was():
    def work(mesh):
        module, x = branching(), torch.ones(2, 12)
        parameters, attributes = list(module.parameters()), copy.copy(vars(module))
        for message, arguments in MISTAKES.items():
            with pytest.raises(sw.ShardwrightError, match=f"(?s){message}") as caught:
                sw.compile(module, *arguments(mesh), example_inputs=(x,))
            assert len(str(caught.value)) < 500
        assert all(ours is theirs for ours, theirs in zip(module.parameters(), parameters))
        assert vars(module) == attributes
        assert_same_step(module, branching(), x)

    on_ranks({"tp": 2}, work)


def test_a_missing_process_group_is_named():
    with pytest.raises(sw.ShardwrightError, match=r"(?s)no process group.*torchrun"):
        sw.compile(mlp(), {"dp": 2}, [sw.FSDP("dp")])


def test_hostile_names_stay_text():
    name = "a\"'\nraise SystemExit # <b>é{0}%s"
    module = Program(lambda m, x: m.layers[name](x), layers=nn.ModuleDict({name: nn.Linear(3, 3)}))
    axis = 'd p"\n'
    sw.check(module, {axis: 2}, [sw.FSDP(axis)], example_inputs=(torch.ones(3, 3),), batch="global")
    assert_same_step(*compiled_beside_eager(module), torch.ones(3))
