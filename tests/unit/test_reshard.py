"""Every pair of layouts of a small tensor: the chain is valid, cheap and moves the right elements."""

import functools
import itertools
import math

import pytest
import torch
from ranks import on_ranks

from shardwright.api.simulation import local_value
from shardwright.codegen.host import write_host_program
from shardwright.dialects.builder import Builder
from shardwright.dialects.func import FuncOp
from shardwright.dialects.primitives import Output
from shardwright.dialects.program_info import Argument, ProgramInfo
from shardwright.passes.lower.bucket import BucketPass
from shardwright.passes.lower.partition import PartitionPass
from shardwright.runtime.comm import collectives, gloo_collectives, native_collectives
from shardwright.runtime.comm.communicator import Communicator
from shardwright.runtime.comm.thread_transport import run_on_threads
from shardwright.runtime.comm.torch_transport import BatchedTransport, GlooTransport
from shardwright.runtime.step.loading import load_source
from shardwright.sharding.costs import CostModel
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.placement import SUM, WHOLE, Part, split
from shardwright.sharding.reshard import find_chain
from shardwright.sharding.syntax import parse_type
from shardwright.sharding.tensor_type import TensorType

MESHES = [Mesh(("a", "b"), (2, 2)), Mesh(("a", "b"), (2, 3))]
VALUE = torch.arange(50.0).view(10, 5)


def layouts(mesh):
    """Uneven on most axes, with empty shards when nested, and with factored rows."""
    tensor, found = TensorType("f32", (10, 5)), {}
    for first, second in itertools.permutations(mesh.axes):
        fused = split(0, [Part(2, 2, 1), Part(1, 3, 2)], mesh.size(first))
        for outer in (WHOLE, SUM, split(0), split(1), fused):
            for inner in (WHOLE, SUM, split(0), split(1)):
                found[tensor.placed(first, outer).placed(second, inner)] = None
    return list(found)


def program(source, mesh):
    builder = Builder(mesh, [source])
    for slot, target in enumerate(layouts(mesh)):
        value = builder.reshard(builder.block.args[0], target)
        builder.emit(Output(slot), builder.reshard(value, target.settled()))
    func = FuncOp.of("reshard", ProgramInfo(mesh, (Argument("input", "x"),)), builder.block)
    for rewrite in (PartitionPass(), BucketPass()):
        rewrite.run(func)
    func.verify()
    return load_source(write_host_program(func).source)["forward"]


@functools.cache
def all_programs(mesh):
    return [(source, program(source, mesh)) for source in layouts(mesh)]


def check_pairs(rt, programs):
    targets = {target: local_value(VALUE, target.settled(), rt) for target in layouts(rt.mesh)}
    for source, forward in programs:
        outputs, _ = forward(rt, (), [local_value(VALUE, source, rt)])
        for (target, expected), output in zip(targets.items(), outputs, strict=True):
            assert torch.equal(output, expected), f"{source} to {target}"


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_every_pair(mesh):
    programs = all_programs(mesh)
    run_on_threads(mesh, torch.device("cpu"), lambda rt: check_pairs(rt, programs))


KINDS = {
    "gloo": lambda group: gloo_collectives.GlooCollectives(GlooTransport(group)),
    "native": lambda group: native_collectives.NativeCollectives(
        BatchedTransport(group, torch.device("cpu"))
    ),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_every_pair_on_real_ranks(mesh, kind):
    """With the calls that suit gloo and those that suit NCCL, packed and one tensor at a time."""
    programs = all_programs(mesh)

    def work(device_mesh):
        rt = Communicator.on(device_mesh)
        rt.collectives = {axis: kind(device_mesh.get_group(axis)) for axis in mesh.axes}
        check_pairs(rt, programs[::2])
        collectives.OWN_MESSAGE_BYTES = gloo_collectives.OWN_MESSAGE_BYTES = 0
        native_collectives.OWN_PIECE_BYTES = 0
        check_pairs(rt, programs[1::2])

    on_ranks(dict(zip(mesh.axes, mesh.sizes)), work)


def test_a_maximum_or_minimum_over_ranks_keeps_nan():
    terms = torch.randn(3, 6)
    terms.fill_diagonal_(math.nan)

    def work(mesh):
        rank = mesh.get_rank()
        for make, (kind, reduce) in itertools.product(
            KINDS.values(), {"max": torch.amax, "min": torch.amin}.items()
        ):
            group, expected = make(mesh.get_group()), reduce(terms, 0)
            results = group.all_reduce([terms[rank], terms[rank, 4]], [kind, "sum"], 0, ())()
            results += group.reduce_scatter([terms[rank]], [(kind, (0, 1, 6, 1))], 0)()
            torch.testing.assert_close(
                results, [expected, terms[:, 4].sum(), expected.chunk(3)[rank]], equal_nan=True
            )

    on_ranks({"a": 3}, work)


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ("f32[4096@a, 4096]", "f32[4096, 4096@a]", ["all_to_all"]),
        ("f32[4096, 4096] partial[a]", "f32[4096@a, 4096]", ["reduce_scatter"]),
        ("f32[4096@a, 4096@b]", "f32[4096@b, 4096@a]", ["permute"]),
        ("f32[4096@(a, b), 4096]", "f32[4096@(b, a), 4096]", ["permute"]),
        ("f32[4096@a, 4096]", "f32[4096, 4096@b]", ["shard", "all_gather"]),
        ("f32[4096, 4096] partial[a, b]", "f32[4096@b, 4096]", ["reduce_scatter", "all_reduce"]),
        ("f32[(3, 1024@a), 4096]", "f32[3072@a, 4096]", ["all_to_all"]),
    ],
)
def test_cheapest_chain(source, target, kinds):
    chain = find_chain(parse_type(source), parse_type(target), CostModel(MESHES[0]))
    assert [step.kind for step in chain] == kinds


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_large_split_tensors_never_become_whole(mesh):
    tensor = TensorType("f32", (6144, 6144))
    options = {
        tensor.placed(first, split(outer)).placed(second, split(inner))
        for first, second in itertools.permutations(mesh.axes)
        for outer, inner in itertools.product((0, 1), repeat=2)
    }
    for source, target in itertools.product(options, repeat=2):
        assert tensor not in [step.result for step in find_chain(source, target, CostModel(mesh))]
