"""What `explain` predicts, beside what real steps send and allocate."""

import multiprocessing
from collections import Counter

import models
import pytest
import torch
import torch.distributed as dist
from planning import SLOW
from ranks import IS_STRICT, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwright as sw
from shardwright.api.plans import PlannedAxis
from shardwright.passes.plan.choice import AxisChoice
from shardwright.runtime.comm.communicator import Communicator
from shardwright.sharding.roles import AUTO
from shardwright.tools.measure import peak_bytes

KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
# With one row the parameters make most of the peak, and with eight the activations.
RUNS = {
    "data parallel": (sw.DataParallel("x"), 1),
    "FSDP": (sw.FSDP("x", keep_gathered=False, bucket_bytes=1 << 20), 1),
    "sequence parallel": (sw.TensorParallel("x", sequence=True), 8),
    "a layout for each op": (PlannedAxis(AxisChoice("x", AUTO, price=1e-7, hardware=SLOW)), 8),
}


class Wire(TorchDispatchMode):
    """Notes each collective that a step starts, with the bytes that torch's own calls then send for it."""

    def __init__(self):
        super().__init__()
        self.calls = []
        for kind in KINDS:
            setattr(Communicator, kind, self._noted(kind, getattr(Communicator, kind)))

    def _noted(self, kind, start):
        def noted(rt, axis, *args, **kwargs):
            self.calls.append([kind, axis, 0])
            return start(rt, axis, *args, **kwargs)

        return noted

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.calls[-1][2] += self._sent(op.overloadpacket.__name__, args)
        return op(*args, **kwargs or {})

    @staticmethod
    def _sent(name, args):
        """A ring passes on all pieces but one, and an all-reduce does so twice."""
        first, second = (sum(t.nbytes for t in tree_leaves(x) if torch.is_tensor(t)) for x in args[:2])
        if "allgather" in name or "reduce_scatter" in name:
            return abs(first - second)
        ranks = dist.ProcessGroup.unbox(args[2 if name == "alltoall_base_" else 1]).size()
        if "allreduce" in name:
            return 2 * first * (ranks - 1) // ranks
        return {"send": first, "recv_": 0, "alltoall_base_": first * (ranks - 1) // ranks}[name]


def predicted_and_real(mesh, model, plan, batch):
    sw.compile(model, mesh, plan, example_inputs=batch, outputs="loss")
    report = sw.explain(model, example_inputs=batch)

    def step():
        model.zero_grad()
        model(**batch).loss.backward()

    step()
    # No optimizer runs here.
    peaks = report.peak_bytes - report.memory["optimizer state"], peak_bytes(model, step)
    with Wire() as wire:
        step()
    return [[call.kind, *call.axes, call.bytes] for call in report.collectives], wire.calls, *peaks


def run_named(mesh, name):
    model = models.llama(hidden_size=256, intermediate_size=768, vocab_size=2048, num_hidden_layers=1)
    plan, rows = RUNS[name]
    return predicted_and_real(mesh, model, plan, models.text_batch(rows, 64))


@pytest.mark.parametrize("name", RUNS)
def test_on_two_ranks(name):
    results = on_ranks({"x": 2}, run_named, name)
    for predicted, sent, predicted_peak, peak in results:
        assert predicted == sent and sent
        # Gloo copies all that NCCL's calls give it. The next test has their peak on a backend that does not.
        if not IS_STRICT:
            assert predicted_peak == pytest.approx(peak, rel=0.1)


def first_of_two(name):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    return run_named(init_device_mesh("cpu", (2,), mesh_dim_names=("x",)), name)


@pytest.mark.parametrize("name", RUNS)
def test_nccls_calls_need_no_more_than_is_predicted(name):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        predicted, sent, predicted_peak, peak = pool.apply(first_of_two, [name])
    assert predicted == sent and peak <= 1.02 * predicted_peak


def one_rank_of_many():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=256)
    mesh = init_device_mesh("cpu", (32, 8), mesh_dim_names=("dp", "tp"))
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 1}
    model = models.llama(hidden_size=512, intermediate_size=1536, vocab_size=2048, **heads)
    return predicted_and_real(mesh, model, [sw.FSDP("dp"), sw.TensorParallel("tp")], models.text_batch(4, 64))


def test_on_one_rank_of_a_large_mesh():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        predicted, sent, predicted_peak, peak = pool.apply(one_rank_of_many)
    assert predicted == sent
    assert Counter(axis for _, axis, _ in sent).keys() == {"dp", "tp"}
    assert predicted_peak == pytest.approx(peak, rel=0.1)
