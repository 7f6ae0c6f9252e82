"""PyTorch's own ways to shard a Hugging Face Llama. Each takes a model and a mesh, and returns its step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[torch.Tensor], None]


def step_of(model: Any) -> Step:
    return lambda ids: model(input_ids=ids, labels=ids).loss.backward()


def ddp(model: Any, mesh: DeviceMesh) -> Step:
    return step_of(DistributedDataParallel(model))


def _compile_blocks(model: Any) -> None:
    for block in model.model.layers:
        block.compile()


def fsdp2(model: Any, mesh: DeviceMesh, **options: Any) -> Step:
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, **options)
    return step_of(model)


def fsdp2_compiled(model: Any, mesh: DeviceMesh) -> Step:
    _compile_blocks(model)
    return fsdp2(model, mesh)


class _ReduceScatterByAllToAll:
    """A reduce-scatter made of an all-to-all and a sum, which is several times faster than gloo's own."""

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False
    ) -> None:
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        torch.sum(received.view(group.size(), -1), 0, out=output_tensor)
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(group.size())


def fsdp2_tuned(model: Any, mesh: DeviceMesh) -> Step:
    """A step under FSDP2 with no second gather, and with the faster reduce-scatter."""
    step = fsdp2(model, mesh, reshard_after_forward=False)
    for unit in (*model.model.layers, model):
        unit.set_custom_reduce_scatter(_ReduceScatterByAllToAll())
    return step


def _usual_plan() -> dict[str, Any]:
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    return {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in columns},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }


def dtensor(model: Any, mesh: DeviceMesh) -> Step:
    return step_of(parallelize_module(model, mesh, _usual_plan()))


def dtensor_compiled(model: Any, mesh: DeviceMesh) -> Step:
    step = dtensor(model, mesh)
    # A compiled block cannot take the embedding's all-reduce while that is pending.
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: output + 0)
    _compile_blocks(model)
    return step


def dtensor_tuned(model: Any, mesh: DeviceMesh) -> Step:
    """A step under DTensor with four all-reduces a layer, and with the loss on split logits."""
    whole = {"hidden_states": Replicate()}
    plan = _usual_plan() | {
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole
        ),
        "model.layers.*.mlp": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        ),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)

    def step(ids: torch.Tensor) -> None:
        logits: DTensor = model(input_ids=ids).logits
        with loss_parallel():
            F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten()).backward()

    return step
