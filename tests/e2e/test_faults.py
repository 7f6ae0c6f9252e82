"""Ranks that disagree, fail, die or stall: every rank gets an error, and none hangs."""

import contextlib
import copy
import gc
import itertools
import os
import signal
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import Program
from ranks import IS_STRICT, on_ranks
from reference import assert_close, assert_same_step, compiled_beside_eager, plan_for
from small import place_among_batches
from torch import nn
from torch.distributed.tensor import Shard

import shardwright as sw
from shardwright.runtime.comm.communicator import Communicator
from shardwright.runtime.comm.host_channel import HostChannel
from shardwright.runtime.comm.torch_transport import GlooTransport


class Net(nn.Module):
    def __init__(self, width=16, activation=nn.GELU):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(10, 8)
        self.up, self.activation, self.down = nn.Linear(8, width), activation(), nn.Linear(width, 8)
        self.gain, self.is_broken = 1.0, False

    def forward(self, ids, power=2):
        if self.is_broken:
            raise ValueError("this rank's data is bad")
        hidden = self.table(ids)
        return (self.down(self.activation(self.up(hidden))) * self.gain + hidden).pow(power).mean()


IDS = torch.arange(12).view(4, 3) % 10


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def raises(message):
    return pytest.raises(sw.ShardwrightError, match=f"(?s){message}")


@contextlib.contextmanager
def no_training_collective():
    with mock.patch.object(GlooTransport, "transfer", side_effect=AssertionError("a collective started")):
        yield


def test_ranks_that_set_up_differently():
    def work(mesh):
        plan, other = plan_for(mesh), [sw.DataParallel("dp"), sw.TensorParallel("tp")]
        with torch.device("meta"):
            on_meta = Net()
        mistakes = {
            r"the plan: it is \[FSDP.* on rank 0, and \[DataParallel.* on rank 3": (Net(), other, {}),
            r"the plan.*Shard\(dim=1\).* on rank 3": (Net(), plan_for(mesh, {"up.weight": Shard(1)}), {}),
            "the option batch: it is 'local' on rank 0, and 'global'": (Net(), plan, {"batch": "global"}),
            r"'up.weight': it is float32\[16, 8\] on rank 0, and float32\[20, 8\]": (Net(20), plan, {}),
            "'table.weight'.*float64": (Net().double(), plan, {}),
            "'table.weight'.*on the meta device on rank 3": (on_meta, plan, {}),
            "the module 'activation': it is GELU.*ReLU": (Net(activation=nn.ReLU), plan, {}),
            "example_inputs: it is not given": (Net(), plan, {"example_inputs": (IDS,)}),
            "no axis 'pt'": (Net(), [sw.FSDP("pt")], {}),
        }
        net = Net()
        for message, odd in mistakes.items():
            module, entries, options = odd if is_last() else (net, plan, {})
            with raises(message), no_training_collective():
                sw.compile(module, mesh, entries, **options)
        assert_same_step(*compiled_beside_eager(net, mesh), IDS)

    on_ranks({"dp": 2, "tp": 2}, work)


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def check_first_calls(mesh, batch, shares):
    net, eager = compiled_beside_eager(Net(), mesh, batch=batch, example_inputs=(IDS,))
    unchanged = contextlib.nullcontext()
    mistakes = {
        "the mode of the module 'up': it is training .*eval": (changed(net.up, "training", False), [IDS]),
        "grad mode: it is enabled on rank 0, and disabled": (torch.no_grad(), [IDS]),
        "autocast: it is off .*bfloat16": (torch.autocast("cpu"), [IDS]),
        "requires_grad of 'up.bias'": (changed(net.up.bias, "requires_grad", False), [IDS]),
    }
    if shares:
        mistakes |= {
            r"the input args\[0\].*checksum.*test_faults.py": (unchanged, [IDS.flip(0)]),
            r"the input args\[0\]: it is int64\[4, 3\] on rank ., and int64\[2, 3\]": (unchanged, [IDS[:2]]),
            r"the input args\[1\]: it is absent on rank ., and 4": (unchanged, [IDS, 4]),
            r"op \d+ of the graph.*3\.0.*test_faults.py": (changed(net, "gain", 3.0), [IDS]),
        }
    for message, (change, arguments) in mistakes.items():
        with raises(message), no_training_collective(), change if is_last() else unchanged:
            net(*arguments if is_last() else [IDS])
    expected = pytest.raises(ValueError) if is_last() else raises("ValueError: this rank's data.*on rank")
    with expected, no_training_collective(), changed(net, "is_broken", is_last()):
        net(IDS)
    assert_same_step(net, eager, IDS)
    assert_same_step(net, eager, IDS[:2])


@pytest.mark.parametrize(
    ("axes", "batch", "shares"),
    [({"dp": 2}, "local", False), ({"dp": 2}, "global", True), ({"dp": 2, "tp": 2}, "local", True)],
    ids=str,
)
def test_first_calls_that_differ_or_fail(axes, batch, shares):
    on_ranks(axes, check_first_calls, batch, shares)


def test_a_failure_reaches_ranks_that_wait_for_the_planner():
    def work(mesh):
        net, eager = compiled_beside_eager(Net(), mesh, [sw.Auto("tp")])
        with pytest.raises(Exception, match="this rank's data"), changed(net, "is_broken", is_last()):
            net(IDS)
        assert_same_step(net, eager, IDS)

    on_ranks({"tp": 2}, work)


def test_debug_compares_the_values_in_every_call_and_otherwise_in_the_first():
    def work(mesh):
        net, eager = compiled_beside_eager(Net(), mesh, debug=True)
        assert_same_step(net, eager, IDS)
        with raises(r"the input args\[0\]"), no_training_collective():
            net(IDS.flip(0) if is_last() else IDS)
        with raises("the mode of the module: it is training"):
            net.train(not is_last())(IDS)
        assert_same_step(sw.compile(net.train(), batch="global"), eager, IDS)
        with mock.patch.object(HostChannel, "all_gather", side_effect=AssertionError("they compared")):
            assert_same_step(net, eager, IDS)
            assert_same_step(net, eager, IDS[:2])

    on_ranks({"tp": 2}, work)


def test_one_rank_alone_may_evaluate_a_replicated_module():
    def work(mesh):
        net, eager = compiled_beside_eager(Net(), mesh, batch="local")
        assert_same_step(net, eager, IDS)
        if is_last():
            assert torch.allclose(net.eval()(IDS[:1]), eager(IDS[:1]))
            assert torch.allclose(net.table(IDS), eager.table(IDS))
        assert_same_step(net.train(), eager, IDS)

    on_ranks({"ddp": 2}, work)


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_a_later_change_on_one_rank_is_named_on_all(axis):
    def work(mesh):
        net, _ = compiled_beside_eager(Net(), mesh, batch="local")
        net(IDS).backward()
        net.up.bias.requires_grad_(not is_last())
        with raises("compiled a program that rank 0 has not: requires_grad of 'up.bias' is False"):
            net(IDS).backward()

    on_ranks({axis: 2}, work)


def skip_backward(net, other, optimizer):
    for step in range(2):
        loss = net(IDS)
        if step or not is_last():
            loss.backward()


def skip_backward_and_clip(net, other, optimizer):
    loss = net(IDS)
    if not is_last():
        loss.backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)


def skip_the_update(net, other, optimizer):
    if not is_last():
        optimizer.step()
    net(IDS).backward()


def swap_two_models(net, other, optimizer):
    for model in (net, other) if is_last() else (other, net):
        model(IDS).backward()


def validate_alone(net, other, optimizer):
    with torch.set_grad_enabled(not is_last()):
        net(IDS).backward()


def pass_more_rows(net, other, optimizer):
    net(IDS.repeat(2 + is_last(), 1)).backward()


def save_alone(net, other, optimizer):
    sw.export(net, "never written") if is_last() else net(IDS).backward()


FORWARD, BACKWARD = "to run the forward of model 1 .Net.", "to run the backward of model 1 .Net."
SLIPS = {
    skip_backward: {
        "dp": f"rank 0 is {BACKWARD}, and rank 1 is {FORWARD}.*Rank 1 is at .*test_faults.py",
        "tp": f"rank 0 is {BACKWARD}, and rank 1 is {FORWARD}",
        "ddp": f"rank 0 is {BACKWARD} after 1 call of it, and rank 1 is {BACKWARD} after 2 calls",
        "dp tp": f"rank 2 is {BACKWARD}, and rank 3 is {FORWARD}",
    },
    skip_backward_and_clip: {"dp": f"{BACKWARD}, and rank 1 is to run an op on a sharded tensor"},
    skip_the_update: dict.fromkeys(["dp", "ddp", "tp"], "after 1 more optimizer step, and rank 1 .* after 0"),
    swap_two_models: dict.fromkeys(
        ["dp", "ddp", "tp"], r"of copy 1 of model 1 .Net. at test_faults.py:\d+, and"
    ),
    validate_alone: {"dp": "rank 1 is to run, without gradients, the forward"},
    pass_more_rows: dict.fromkeys(
        ["tp", "dp tp", "ddp tp"], r"args\[0\] \[8, 3\].*args\[0\] \[12, 3\].*same batch"
    ),
    save_alone: dict.fromkeys(["dp", "ddp"], "rank 1 is to export to"),
}


@pytest.mark.parametrize("axes", ["dp", "ddp", "tp", "dp tp", pytest.param("ddp tp", marks=pytest.mark.slow)])
def test_ranks_that_fall_out_of_step_all_say_so_and_then_go_on(axes):
    def work(mesh):
        net, eager = compiled_beside_eager(Net(), mesh, batch="local", example_inputs=(IDS,))
        other, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), lr=0.0)
        for model, rows in ((other, 4), (net, 4), (net, 3)):
            model(IDS[:rows]).backward()
        for slip, messages in SLIPS.items():
            if axes in messages:
                with raises(f"out of step.*{messages[axes]}"):
                    slip(net, other, optimizer)
                assert_same_step(net, eager, IDS)

    on_ranks(dict.fromkeys(axes.split(), 2), work)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("axes", "when", "message"),
    [
        ({"dp": 2}, "forward", r"all_gather over 'dp' in the forward of the module 'table' \(test_faults"),
        ({"dp": 2}, "backward", r"reduce_scatter over 'dp' in the backward of the module '\w+'"),
        ({"tp": 2}, "forward", r"all_\w+ over 'tp' in the forward of the module '\w+'"),
        ({"dp": 2}, "save", "gather in which the ranks save to"),
    ],
    ids=["gather", "reduce", "tensor", "save"],
)
def test_a_rank_dies(axes, when, message, tmp_path):
    def work(mesh):
        net, _ = compiled_beside_eager(Net(), mesh, batch="local")
        net(IDS).backward()
        dist.barrier()
        with raises(message):
            if is_last() and when == "forward":
                die()
            loss = net(IDS)
            if is_last() and when == "backward":
                die()
            loss.backward()
            with mock.patch("os.fsync", lambda _: is_last() and die()):
                sw.save_checkpoint(tmp_path, net)

    on_ranks(axes, work, dying=[1])


def test_a_rank_stalls():
    """The mesh's own groups have torch's default of half an hour, which must not count."""

    def work(mesh):
        net, _ = compiled_beside_eager(Net(), mesh, batch="local")
        net(IDS).backward()
        if is_last():
            time.sleep(1000)
        with raises(
            r"(all|reduce)_\w+ over '[dt]p' in the \w+ward of the module '\w+'.*[Rr]anks? (2, )?3 did not"
        ):
            net(IDS).backward()

    on_ranks({"dp": 2, "tp": 2}, work, timeout=10, dying=[3])


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
def test_the_step_after_an_error_is_right(axes):
    """The error comes while the next parameters are on their way."""

    def work(mesh):
        plan = [sw.FSDP("dp", bucket_bytes=0)] if "dp" in axes else plan_for(mesh, {"table": Shard(0)})
        net, eager = compiled_beside_eager(Net(), mesh, plan, batch="local")
        for _ in range(3):
            with pytest.raises(IndexError):
                net(IDS + 5)
            with torch.no_grad():
                for parameter in (*net.parameters(), *eager.parameters()):
                    parameter.mul_(1.5)
            assert_same_step(net, eager, IDS)

    on_ranks(axes, work)


@torch.library.custom_op("faults::checked", mutates_args=())
def checked(x: torch.Tensor, fails: torch.Tensor) -> torch.Tensor:
    if fails:
        raise MemoryError("no room")
    return x.clone()


checked.register_fake(lambda x, fails: torch.empty_like(x))


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fails):
        ctx.save_for_backward(fails)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return checked(grad, *ctx.saved_tensors), None


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(7, 6)
        self.layers = nn.Sequential(*(nn.Linear(6, 6) for _ in range(5)))

    def forward(self, ids, fails):
        return self.layers[4](FailsInBackward.apply(self.layers[:4](self.table(ids)), fails)).square().mean()


@pytest.mark.parametrize(
    "axes",
    [{"dp": 2}, {"ddp": 2, "dp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_an_error_inside_one_ranks_step_leaves_none_waiting(axes):
    def work(mesh):
        roles = {
            "dp": sw.FSDP("dp", bucket_bytes=0, keep_gathered=False),
            "ddp": sw.DataParallel("ddp"),
            "tp": sw.TensorParallel("tp"),
        }
        eager, ids, no = Deep(), torch.arange(4), torch.tensor(False)
        net = sw.compile(copy.deepcopy(eager), mesh, [roles[axis] for axis in axes])
        is_faulty = place_among_batches(mesh)[0] == 0
        for faulty, error in [((ids + 9, no), IndexError), ((ids, ~no), MemoryError)] * 2:
            if is_faulty:
                with pytest.raises(error):
                    net(*faulty).backward()
                with raises("out of step"):
                    net(ids, no)
            else:
                assert_close(loss := net(ids, no), eager(ids, no))
                with raises("out of step"):
                    loss.backward()
            net.zero_grad()
            assert_same_step(net, eager, ids, no)

    on_ranks(axes, work, timeout=20)


def live_tensors():
    return [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]


def test_the_step_after_ctrl_c_is_right():
    def work(mesh):
        armed = []

        @torch.library.custom_op("faults::trip", mutates_args=(), schema="(Tensor x, bool back) -> Tensor")
        def trip(x, back):
            if back and armed:
                raise armed.pop()
            return x.clone()

        trip.register_fake(lambda x, back: torch.empty_like(x))
        trip.register_autograd(lambda ctx, gradient: (trip(gradient, True), None))
        parts = {name: nn.Linear(4, 4) for name in "abc"}
        module = Program(lambda m, x: m.c(m.b(torch.ops.faults.trip(m.a(x), False))).square().sum(), **parts)
        module, eager = compiled_beside_eager(module, mesh, sw.FSDP("dp", bucket_bytes=0), batch="local")
        for _ in range(5):
            armed.append(KeyboardInterrupt())
            with pytest.raises(KeyboardInterrupt):
                module(torch.ones(3, 4)).backward()
            assert_same_step(module, eager, torch.ones(3, 4))

    on_ranks({"dp": 2}, work, timeout=20)


@pytest.mark.parametrize("axis", ["dp", "ddp", "tp"])
def test_the_step_after_a_real_ctrl_c_is_right_wherever_it_finds_the_ranks(axis):
    """The last rank gets it in its own code, and the first while it waits, or in a collective."""

    def interrupt():
        signal.raise_signal(signal.SIGINT)

    # The strict transport has no messages of gloo's.
    starts_a_collective = (Communicator, "_start") if IS_STRICT else (GlooTransport, "transfer")

    def interrupting(owner, name, skipped):
        usual, calls = getattr(owner, name), itertools.count()
        return mock.patch.object(
            owner, name, lambda *a, **k: (next(calls) == skipped and interrupt(), usual(*a, **k))[1]
        )

    def work(mesh):
        plan = [sw.FSDP("dp", bucket_bytes=0)] if axis == "dp" else plan_for(mesh, {"up": "colwise"})
        net, eager = compiled_beside_eager(Net(), mesh, plan, batch="local")
        assert_same_step(net, eager, IDS)
        for place in ("forward", "backward"):
            with pytest.raises(KeyboardInterrupt):
                loss = net(IDS) if place == "backward" else None
                with interrupting(HostChannel, "all_equal", 0):
                    interrupt() if is_last() else (loss or net(IDS)).backward()
            assert_same_step(net, eager, IDS)
        with (
            pytest.raises(KeyboardInterrupt),
            interrupting(*starts_a_collective, is_last() and axis == "dp"),
        ):
            net(IDS).backward()
        assert_same_step(net, eager, IDS)

    on_ranks({axis: 2}, work, timeout=30)


@pytest.mark.slow
def test_nothing_piles_up_over_two_thousand_steps_of_varying_shapes():
    def work(mesh):
        net, _ = compiled_beside_eager(Net(), mesh, batch="local")
        counts, generator = [], torch.Generator().manual_seed(mesh.get_coordinate()[0])
        for step in range(2000):
            net.zero_grad()
            loss = net(
                torch.zeros(torch.randint(2, 30, (2,), generator=generator).tolist(), dtype=torch.long)
            )
            if step % 5:
                loss.backward()
            if step in (199, 1999):
                gc.collect()
                counts.append((len(live_tensors()), len(gc.get_objects())))
        assert net.forward.compiles == 2
        assert counts[1][0] == counts[0][0] and counts[1][1] < counts[0][1] + 100, counts

    on_ranks({"dp": 2}, work)


def test_a_forward_without_backward_frees_what_it_saved():
    net, saved = sw.compile(Net()), []
    net(IDS)
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(weakref.ref(t)) or t, lambda t: t
        ):
            loss = net(IDS)
        before = sum(tensor() is not None for tensor in saved)
        del loss
        left = [tensor() for tensor in saved if tensor() is not None]
    finally:
        gc.enable()
    assert before > len(left) and all(any(t is own for own in (IDS, *net.parameters())) for t in left)


def test_ranks_that_once_passed_different_rows_go_on_with_one_program():
    def work(mesh):
        net, eager = compiled_beside_eager(nn.Linear(8, 8), mesh)
        assert_same_step(net, eager, torch.ones(7, 8))
        with raises("same batch"):
            net(torch.ones(7 + dist.get_rank(), 8))
        for rows in (7, 8, 7):
            assert_same_step(net, eager, torch.ones(rows, 8))

    on_ranks({"tp": 2}, work)
