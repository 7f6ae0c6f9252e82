"""Every transport moves messages and broadcasts alike."""

import pytest
import torch
from ranks import on_ranks

from shardwright.runtime.comm.collectives import Collectives
from shardwright.runtime.comm.communicator import Communicator
from shardwright.runtime.comm.thread_transport import run_on_threads
from shardwright.runtime.comm.torch_transport import BatchedTransport
from shardwright.runtime.comm.transport import Transport
from shardwright.sharding.mesh import Mesh

AXES = {"a": 2, "b": 2}
CPU = torch.device("cpu")


def on_threads(work):
    run_on_threads(Mesh(tuple(AXES), tuple(AXES.values())), CPU, work)


def on_gloo(work):
    on_ranks(AXES, lambda mesh: work(Communicator.on(mesh)))


def on_batched(work):
    """NCCL's calls, which gloo takes too."""

    def run(mesh):
        rt = Communicator.on(mesh)
        rt.collectives = {axis: Collectives(BatchedTransport(mesh.get_group(axis), CPU)) for axis in AXES}
        work(rt)

    on_ranks(AXES, run)


everywhere = pytest.mark.parametrize("run", [on_threads, on_gloo, on_batched])


@everywhere
def test_from_first_gives_the_first_ranks_values(run):
    def value(a, b, shape, dtype):
        return (torch.arange(torch.Size(shape).numel()) + 10 * a + 3 * b).view(shape).to(dtype)

    def work(rt):
        a, b = rt.coordinate
        for axes, source in {(): (a, b), ("a",): (0, b), ("b",): (a, 0), ("a", "b"): (0, 0)}.items():
            for form in [
                ((), torch.int64),
                ((2, 3), torch.bfloat16),
                ((4,), torch.bool),
                ((0,), torch.float32),
            ]:
                own = value(a, b, *form)
                assert rt.from_first(own, axes, "a test") is own
                assert torch.equal(own, value(*source, *form))

    run(work)


@everywhere
def test_messages_with_one_tag_keep_their_order(run):
    def work(rt):
        transport = rt.collectives["b"].transport
        peer, arrived = 1 - transport.index, torch.zeros(2, 3)
        sends = [(peer, torch.full((3,), 10.0 * transport.index + turn)) for turn in range(2)]
        transport.transfer(sends, [(peer, row) for row in arrived], 7)()
        assert arrived.tolist() == [[10.0 * peer + turn] * 3 for turn in range(2)]

    run(work)


def test_a_transport_without_broadcast_cannot_be_made():
    class Partial(Transport):
        def transfer(self, sends, receives, tag):
            return lambda: None

    with pytest.raises(TypeError, match="broadcast"):
        Partial(2, 0)
