"""NCCL has no tags, so all ranks start their collectives in one order, across groups too."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import gpt2, text_batch
from ranks import on_ranks
from reference import assert_same_gradients, compiled_beside_eager
from schedules import BUSY, use_schedule
from strict import use_strict_transport
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw
from shardwright import torch_internals as internals
from shardwright.runtime.comm.communicator import Communicator
from shardwright.runtime.comm.sections import SECTIONS
from shardwright.runtime.step import meetings


def test_the_strict_transport_fails_ranks_that_differ():
    def work(mesh):
        use_strict_transport()
        rt, rank = Communicator.on(mesh), dist.get_rank()
        with SECTIONS, pytest.raises(AssertionError, match="different calls"):
            rt.all_reduce("dp", [torch.ones(2 + rank)], ["sum"], 0)
        with SECTIONS, pytest.raises(AssertionError, match="different calls"):
            if rank:
                rt.all_gather("dp", [torch.ones(2)], [(0, 1, 4, 1)], 0)
            else:
                rt.all_reduce("dp", [torch.ones(2)], ["sum"], 0)

    on_ranks({"dp": 2}, work)


@pytest.mark.parametrize("is_busy", [False, True])
def test_other_lengths_along_the_data_axis_change_no_order(monkeypatch, is_busy):
    """The tensor axis gets other layouts for a short batch than for a long one."""
    if is_busy:
        use_schedule(monkeypatch, BUSY)

    def work(mesh):
        use_strict_transport()
        torch.manual_seed(0)
        options = {} if is_busy else {"bucket_bytes": 0, "keep_gathered": False}
        plan = [sw.FSDP("dp", **options), sw.TensorParallel("tp", sequence=True)]
        model, eager = compiled_beside_eager(gpt2(n_layer=1), mesh, plan, batch="local")
        batches = [text_batch(2, 7), text_batch(4, 64)]
        with mock.patch.object(meetings, "_StepwiseCommunicator", side_effect=AssertionError("they differ")):
            model(**batches[mesh.get_coordinate()[0]], use_cache=False).loss.backward()
        (sum(eager(**batch).loss for batch in batches) / 2).backward()
        assert_same_gradients(model, eager)

    on_ranks({"dp": 2, "tp": 2}, work, timeout=120)


def test_a_mesh_of_some_ranks_needs_no_others_and_its_groups_get_the_users_timeout(tmp_path):
    def work(world):
        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        if dist.get_rank() < 4:
            usual = dist.new_group

            def new_group(ranks, backend, **options):
                # NCCL would split the world's communicator, in which all of its ranks take part.
                assert backend == "gloo"
                return usual(ranks, backend=backend, **options)

            with mock.patch.object(dist, "new_group", new_group):
                model, _ = compiled_beside_eager(torch.nn.Linear(4, 4), mesh, batch="local")
                model(torch.ones(2, 4)).sum().backward()
                sw.save_checkpoint(tmp_path, model)
            return [
                internals.timeout_of(group, torch.device("cpu")).seconds for group in mesh.get_all_groups()
            ]

    assert on_ranks({"all": 5}, work, timeout=77) == [[77, 77]] * 4 + [None]
