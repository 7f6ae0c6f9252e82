"""Compares a compiled module with eager PyTorch on one process."""

import copy
import dataclasses
import random

import torch
from cases import CASES
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardwright as sw

# Sums are taken in another order. For bf16 that is a few units in the last place of the largest term.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, dict):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def assert_close(actual, expected, what="", tolerance=None, scale=0.0):
    """Equal within a tolerance that is relative to the largest expected value, or to `scale`."""
    assert (actual is None) == (expected is None), f"{what}: {actual} beside {expected}"
    if expected is not None:
        tolerance = TOLERANCE.get(expected.dtype, 0) if tolerance is None else tolerance
        finite = (
            expected.detach().double().abs().nan_to_num(0, 0)
            if expected.is_floating_point()
            else torch.zeros(0)
        )
        largest = max(scale, float(finite.max()) if finite.numel() else 0.0)
        torch.testing.assert_close(
            whole(actual),
            expected,
            rtol=tolerance,
            atol=tolerance * largest,
            equal_nan=True,
            msg=lambda text: f"{what}: {text}",
        )


def loss_of(outputs):
    """A scalar that weighs each element differently, so that a misplaced shard shows."""
    generator = torch.Generator().manual_seed(1)
    floats = [whole(tensor).float() for tensor in tensors_in(outputs) if tensor.requires_grad]
    return sum((x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in floats)


def assert_same_outputs(actual, expected, tolerance=None):
    assert type(actual) is type(expected) or isinstance(actual, DTensor)
    for index, (ours, theirs) in enumerate(zip(tensors_in(actual), tensors_in(expected), strict=True)):
        assert_close(ours, theirs, f"output {index}", tolerance)
        assert ours.requires_grad == theirs.requires_grad


def assert_same_gradients(module, eager, tolerance=None):
    # A gradient that is zero in exact arithmetic, such as a key's bias's, is rounding noise of the others.
    scale = 0.1 * max(
        (float(p.grad.abs().max()) for p in eager.parameters() if p.grad is not None and p.numel()),
        default=0.0,
    )
    for (name, ours), theirs in zip(module.named_parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, f"gradient of {name}", tolerance, scale)


def assert_same_state(module, eager, tolerance=None):
    assert list(module.state_dict()) == list(eager.state_dict())
    for (name, ours), theirs in zip(module.state_dict().items(), eager.state_dict().values()):
        assert_close(ours, theirs, name, tolerance)


def assert_same_step(module, eager, *args, loss=loss_of, tolerance=None, **kwargs):
    """One forward and backward of each, from the same random state."""
    results = []
    for model in (module, eager):
        model.zero_grad()
        torch.manual_seed(7)
        results.append(model(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
        loss(results[-1]).backward()
    assert_same_outputs(*results, tolerance)
    assert_same_gradients(module, eager, tolerance)
    assert_same_state(module, eager, tolerance)


def case_with_reference(name, device="cpu"):
    """A case's module, what it must equal, its arguments and the tolerance. Eager draws other masks."""
    torch.manual_seed(0)
    module, args = CASES[name]()
    reference = copy.deepcopy(module.to(device))
    if "dropout" in name:
        sw.compile(reference, kernels="aten")
    tolerance = TOLERANCE[torch.bfloat16] if "autocast" in name else None
    return module, reference, [argument.to(device) for argument in args], tolerance


def random_layouts(module, seed):
    choose = random.Random(seed).choice
    return {name: choose([Replicate(), *map(Shard, range(p.dim()))]) for name, p in module.named_parameters()}


def plan_for(mesh, layouts=None, sequence=False):
    """By the axes: "dp" is FSDP, "ddp" data, "ep" expert, "cp" context, "pp" pipeline, "tp" tensor."""
    roles = {
        "dp": sw.FSDP("dp"),
        "ddp": sw.DataParallel("ddp"),
        "ep": sw.ExpertParallel("ep"),
        "cp": sw.ContextParallel("cp"),
        "tp": sw.TensorParallel("tp", layouts, sequence),
        "pp": sw.PipelineParallel("pp"),
    }
    return [roles[axis] for axis in (mesh if isinstance(mesh, dict) else mesh.mesh_dim_names)]


def compiled_beside_eager(module, mesh=None, plan=None, **options):
    eager = copy.deepcopy(module)
    plan = plan_for(mesh) if plan is None and mesh is not None else plan or ()
    return sw.compile(module, mesh, plan, **{"batch": "global"} | options), eager
