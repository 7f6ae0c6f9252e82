"""PyTorch's own context parallelism for a Llama: FSDP2, and its ring attention around the CPU's kernel."""

from typing import Any

import peers
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from transformers import AttentionInterface

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class RingAttention(torch.autograd.Function):
    """Torch's public `context_parallel` has no CPU form, but its templates take any kernel."""

    @staticmethod
    def forward(ctx: Any, group: Any, *qkv: torch.Tensor) -> torch.Tensor:
        output, sums = ring._templated_ring_attention(group, 2, FORWARD, *qkv, is_causal=True)
        ctx.group = group
        ctx.save_for_backward(*qkv, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        found = ring._templated_ring_attention_backward(
            ctx.group, 2, BACKWARD, grad, "grad_out", *ctx.saved_tensors, is_causal=True, dropout_p=0.0
        )
        return None, *found[:3]


def ring_attention(model: Any, mesh: DeviceMesh) -> peers.Step:
    """Each rank has a piece from the front and one from the back, with labels that were shifted before."""
    ways, rank = mesh.size(), mesh.get_local_rank()

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        return RingAttention.apply(mesh.get_group(), q, k, v).transpose(1, 2), None

    def step(ids: torch.Tensor) -> None:
        pieces = torch.arange(ids.shape[1]).chunk(2 * ways)
        own, labels = torch.cat([pieces[rank], pieces[-1 - rank]]), F.pad(ids[:, 1:], (0, 1), value=-100)
        logits = model(input_ids=ids[:, own], position_ids=own[None]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels[:, own].flatten(), reduction="sum")
        (loss * ways / (labels != -100).sum()).backward()

    AttentionInterface.register("ring", attend)
    model.set_attn_implementation("ring")
    peers.fsdp2_tuned(model, mesh)
    return step
