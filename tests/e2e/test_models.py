"""Unedited Hugging Face models with no layouts written, against eager."""

import pytest
import torch
from models import MODELS, build, llama, text_batch
from ranks import on_ranks
from reference import assert_same_step, compiled_beside_eager, plan_for
from torch.utils._python_dispatch import TorchDispatchMode

# These run on every mesh. The other families run on the one that has both kinds of axis.
MAIN = ("llama", "gpt2", "qwen3", "bert", "t5", "vit")


def loss(output):
    return output.loss


class MatmulCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
            self.flops += result.numel() * args[-1].shape[-2]
        elif name == "convolution":
            self.flops += result.numel() * args[1][0].numel()
        return result


def matmul_flops(model, batch):
    with MatmulCounter() as counter:
        model(**batch).loss.backward()
    return counter.flops


def parameter_bytes(parameters):
    return sum(parameter.untyped_storage().nbytes() for parameter in parameters)


def check_model(mesh, model, batch, sequence=False):
    model, eager = compiled_beside_eager(model, mesh, plan_for(mesh, sequence=sequence))
    assert_same_step(model, eager, loss=loss, **batch)
    assert 0 < matmul_flops(model, batch) <= 0.65 * matmul_flops(eager, batch)
    with torch.no_grad():
        held = parameter_bytes(parameter.to_local() for parameter in model.parameters())
    assert held <= 0.65 * parameter_bytes(eager.parameters())


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("name", MAIN)
def test_on_one_axis(name, axes):
    on_ranks(axes, check_model, *build(name))


@pytest.mark.parametrize(
    "name",
    [
        name if name in MAIN else pytest.param(name, marks=pytest.mark.slow)
        for name in MODELS
        if name != "resnet"
    ],
)
def test_with_fsdp_and_tensor_parallelism(name):
    on_ranks({"dp": 2, "tp": 2}, check_model, *build(name))


def test_resnet_in_training_mode():
    on_ranks({"dp": 2}, check_model, *build("resnet"))


@pytest.mark.parametrize("name", ["nine heads", "nine fused heads", "tied, one key head"])
def test_heads_that_do_not_divide(name):
    on_ranks({"tp": 2}, check_model, *build(name))


def test_fewer_key_heads_than_ranks():
    on_ranks({"tp": 4}, check_model, llama(num_attention_heads=8, num_key_value_heads=2), text_batch())


@pytest.mark.parametrize(
    "axes", [{"tp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_sequence_parallelism(name, axes):
    on_ranks(axes, check_model, build(name)[0], text_batch(length=11), True)
