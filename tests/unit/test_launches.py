"""With NCCL's calls a bucket is one launch, and leaves no buffer behind."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
from buckets import Launches, check_buckets
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

import shardwright as sw
from shardwright.runtime.comm.launches import CollectiveLauncher
from shardwright.runtime.comm.native_collectives import NativeCollectives
from shardwright.runtime.comm.torch_transport import BatchedTransport

CPU = torch.device("cpu")


def native(group):
    along = NativeCollectives(BatchedTransport(group, CPU))
    # The strict one has messages of its own.
    along.launcher = CollectiveLauncher(group, CPU)
    return along


def on_a_fake_rank(work):
    with multiprocessing.get_context("fork").Pool(1, _start_fake_rank) as pool:
        return pool.apply(work)


def _start_fake_rank():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_bucket_is_one_launch_that_copies_no_large_tensor(ranks):
    on_ranks({"x": ranks}, lambda mesh: check_buckets(native(mesh.get_group()), CPU))


def test_each_message_has_a_call_where_torch_wraps_the_backend():
    def work(mesh):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        pieces = [torch.full((2,), mesh.get_rank(), dtype=dtype) for dtype in (torch.int64, torch.float32)]
        with Launches() as seen:
            wholes = native(mesh.get_group()).all_gather(pieces, [(0, 1, 4, 1)] * 2, 0)()
        return [whole.tolist() for whole in wholes], len(seen.names)

    assert on_ranks({"x": 2}, work) == [([[0, 0, 1, 1]] * 2, 2)] * 2


def launches_of_steps():
    model = nn.Sequential(nn.Linear(512, 1024), nn.LayerNorm(1024), nn.Linear(1024, 512))
    mesh, batch = init_device_mesh("cpu", (4,), mesh_dim_names=("dp",)), torch.ones(2, 512)
    sw.compile(model, mesh, [sw.FSDP("dp")], example_inputs=batch)
    model(batch).sum().backward()
    with Launches() as seen:
        model(batch).sum().backward()
    return seen.names, [call.kind for call in sw.explain(model, example_inputs=batch).collectives]


def test_a_step_launches_each_of_its_collectives_once():
    launched, planned = on_a_fake_rank(launches_of_steps)
    assert len(launched) == len(planned) and all("coalesced" in name for name in launched)


class Buffers(Launches):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.storages += [
            StorageWeakRef(x.untyped_storage()) for x in tree_leaves(result) if torch.is_tensor(x)
        ]
        return result


def buffers_left():
    along, cuts = native(dist.group.WORLD), [(0, 1, 8, 1), (1, 1, 7, 1), (0, 1, 1 << 18, 1)]
    with Buffers() as seen:
        wholes = [torch.ones(8), torch.ones(3, 7), torch.ones(1 << 18, 4)]
        pieces = along.reduce_scatter(wholes, [("avg", cut) for cut in cuts], 0)()
        wholes = along.all_reduce(along.all_gather(pieces, cuts, 0)(), ["sum"] * 3, 0, ())()
        del wholes, pieces
    return len(seen.storages), sum(not storage.expired() for storage in seen.storages)


def test_every_buffer_goes_back_to_the_allocator_with_its_results():
    made, left = on_a_fake_rank(buffers_left)
    assert made and not left
