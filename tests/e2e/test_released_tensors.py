"""The tensors, pickled modules, checkpoint and generated source of release ae0cb87 still open."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from released import ADAM, MESH, Decoder, after_one_step, batch, plan
from torch.distributed.tensor import DTensor

import shardwright as sw
from shardwright import released_names
from shardwright.runtime.step.loading import load_source
from shardwright.runtime.tensors.dispatch import as_class
from shardwright.runtime.tensors.held import HeldDTensor
from shardwright.runtime.tensors.whole import WholeDTensor
from shardwright.versions import release

SAMPLES = Path(__file__).parents[1] / "samples" / "ae0cb87"
# A pickled DTensor holds torch's own mesh, which an older torch cannot open.
PICKLES = SAMPLES / "torch-2.11" if release(torch.__version__) < (2, 13) else SAMPLES


def whole(tensors):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in tensors.items()}


def gradients(model):
    return whole({name: parameter.grad for name, parameter in model.named_parameters()})


def trained_eager():
    eager = Decoder()
    return eager, after_one_step(eager)


def assert_same_step(model, eager):
    losses = [module(batch()) for module in (model, eager)]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(gradients(model), gradients(eager))


def test_a_state_dict_loads_without_trust():
    def work(mesh):
        expected = trained_eager()[0].state_dict()
        state = torch.load(PICKLES / f"state_dict-{dist.get_rank()}.pt")
        assert type(state["qkv.weight"]) is WholeDTensor
        model = sw.compile(Decoder(), mesh, plan())
        model.load_state_dict(state)
        torch.testing.assert_close(whole(model.state_dict()), expected)
        torch.testing.assert_close(whole(state), expected)

    on_ranks(MESH, work)


def test_a_held_tensor_loads_without_trust(tmp_path):
    """No sample holds one, so it is saved here under the name that the release gave its class."""

    def work(mesh):
        old = importlib.import_module("shardwright.runtime.subclasses")
        assert old.Excerpt is HeldDTensor
        own = HeldDTensor.__module__
        HeldDTensor.__module__ = old.__name__
        torch.save(as_class(HeldDTensor, DTensor.from_local(torch.arange(3.0), mesh)), tmp_path / "held.pt")
        HeldDTensor.__module__ = own
        assert b"shardwright.runtime.subclasses\nHeldDTensor" in (tmp_path / "held.pt").read_bytes()
        held = torch.load(tmp_path / "held.pt")
        assert type(held) is HeldDTensor and held.to_local().tolist() == [0, 1, 2]

    on_ranks({"tp": 1}, work)


FRESH = """
import sys, torch
{setup}
weight = torch.load(sys.argv[1])["qkv.weight"]
assert type(weight).__name__ == "WholeDTensor" and weight.pieces and weight.shape == (144, 48)
assert type(weight) in sys.modules["torch.optim.optimizer"]._foreach_supported_types
assert "triton" not in sys.modules
"""


@pytest.mark.parametrize(
    "setup", ["import shardwright as sw; sw.compile", "import shardwright.runtime.piecewise"]
)
def test_a_state_dict_loads_in_a_fresh_process(setup):
    command = [sys.executable, "-P", "-c", FRESH.format(setup=setup), PICKLES / "state_dict-0.pt"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("sample", ["module", "auto-module"])
def test_a_pickled_sharded_module_trains(sample):
    def work(mesh):
        model = torch.load(PICKLES / f"{sample}-{dist.get_rank()}.pt", weights_only=False)
        assert_same_step(model, trained_eager()[0])

    on_ranks(MESH, work)


def test_a_pickled_module_for_one_device_trains():
    assert_same_step(torch.load(SAMPLES / "module.pt", weights_only=False), Decoder())


def assert_resumes(model):
    eager, eager_optimizer = trained_eager()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    assert sw.load_checkpoint(SAMPLES / "checkpoint", model, optimizer) == {"step": 1}
    assert_same_step(model, eager)
    optimizer.step()
    eager_optimizer.step()
    torch.testing.assert_close(whole(model.state_dict()), eager.state_dict())


@pytest.mark.parametrize(
    ("axes", "entries"), [(MESH, plan()), ({"dp": 2}, [sw.FSDP("dp")])], ids=["same plan", "another plan"]
)
def test_the_checkpoint_resumes_on_ranks(axes, entries):
    on_ranks(axes, lambda mesh: assert_resumes(sw.compile(Decoder(), mesh, entries, example_inputs=batch())))


def test_the_checkpoint_resumes_in_one_process():
    assert_resumes(sw.compile(Decoder()))


def test_generated_source_executes():
    namespace = load_source((SAMPLES / "program.py.txt").read_text())
    assert callable(namespace["forward"]) and callable(namespace["backward"])
    x, weight, bias, output = torch.randn(4, 8, 48), torch.randn(48), torch.randn(48), torch.empty(4, 8, 48)
    namespace["norm_forward"]([x, weight, bias, output], ((32, 48),))
    torch.testing.assert_close(output, torch.nn.functional.layer_norm(x, (48,), weight, bias))


def test_every_old_name_leads_somewhere():
    for old in released_names.MOVED_MODULES:
        assert importlib.import_module(f"shardwright.{old}").__spec__.origin is None
    for old in released_names.RENAMED:
        assert old.rpartition(".")[0] in released_names.MOVED_MODULES
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("shardwright.runtime.never_released")
