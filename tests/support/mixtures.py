"""Tiny mixtures of experts: Hugging Face's, unedited, and one that is written by hand in several styles."""

import torch
import torch.nn.functional as F
from models import decoder
from torch import nn

from shardwright.runtime.comm.communicator import Communicator

_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
_TOP = {"num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 6, **_TOP},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
        **_TOP,
    },
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16, "num_experts_per_tok": 3},
    "olmoe": {"num_experts": 5, "eos_token_id": 2, **_TOP},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 32, "num_key_value_heads": 4, **_LATENT, **_TOP},
    },
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "sliding_window": 4, **_TOP},
    "granitemoe": {"num_local_experts": 6, **_TOP},
    "phimoe": {"num_local_experts": 6, "router_jitter_noise": 0.0, **_TOP},
}


def mixture(family, **changes):
    """With noise on every parameter, so that biases count and the routers tell tokens apart."""
    torch.manual_seed(0)
    auxiliary = {} if family == "deepseek_v3" else {"output_router_logits": True, "router_aux_loss_coef": 0.1}
    model = decoder(family, **{"use_cache": False} | auxiliary | FAMILIES[family] | changes).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def counting_sends():
    """A list that gets the route of each send of tokens on this rank."""
    routes, send = [], Communicator.send_tokens

    def counted(rt, axis, tensors, forms, route, to_all):
        routes.append(route.tolist())
        return send(rt, axis, tensors, forms, route, to_all)

    Communicator.send_tokens = counted
    return routes


class Experts(nn.Module):
    """Takes its choices from the caller, or else from a router. `style` is how it sorts and combines."""

    def __init__(self, experts=4, slots=2, style="index_copy", width=16):
        super().__init__()
        self.experts, self.slots, self.style = experts, slots, style
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, 32) / 4)
        self.down = nn.Parameter(torch.randn(experts, width, 32) / 4)
        self.bias = nn.Parameter(torch.randn(experts, 32))
        self.gain = nn.Parameter(torch.randn(32))

    def first_stack(self):
        return self.up

    def inner(self, rows):
        return F.gelu(rows) * self.gain

    def forward(self, x, choices=None):
        scores = self.router(x).softmax(-1)
        choices = scores.topk(self.slots).indices if choices is None else choices
        weights, flat = scores.gather(1, choices), choices.flatten()
        order = flat.argsort(stable=True)
        tokens = order // self.slots
        if self.style == "scatter_add":
            counts = torch.zeros(self.experts, dtype=torch.long).scatter_add(0, flat, torch.ones_like(flat))
            rows = x.gather(0, tokens[:, None].expand(-1, x.shape[1]))
        elif self.style == "argsort":
            counts, rows = F.one_hot(choices, self.experts).sum((0, 1)), x[tokens]
        elif self.style == "bmm":
            counts, rows = (flat[:, None] == torch.arange(self.experts)).sum(0), x[tokens]
        elif self.style == "index_add":
            counts, rows = torch.histc(choices.float(), self.experts, 0, self.experts), x[tokens]
        else:
            counts, rows = torch.histc(flat.float(), self.experts, 0, self.experts), x[tokens]
        ends = counts.cumsum(0).int()
        rows = self.inner(F.grouped_mm(rows, self.first_stack(), offs=ends) + self.bias[flat[order]])
        rows = F.grouped_mm(rows, self.down.transpose(1, 2), offs=ends)
        if self.style in ("index_add", "scatter_add"):
            rows = rows * weights.flatten()[order, None]
            if self.style == "index_add":
                return x.index_add(0, tokens, rows)
            return x.scatter_add(0, tokens[:, None].expand_as(rows), rows)
        if self.style == "argsort":
            pairs = rows[order.argsort()].view(-1, self.slots, x.shape[1])
        else:
            pairs = torch.empty_like(rows).index_copy(0, order, rows).view(-1, self.slots, x.shape[1])
        if self.style == "bmm":
            return x + torch.bmm(weights[:, None], pairs)[:, 0]
        if self.style == "chunks":
            chunks = zip(pairs.split(4), weights.split(4))
            return x + torch.cat([(part * w.unsqueeze(-1)).sum(dim=1) for part, w in chunks])
        return x + (pairs * weights[..., None]).sum(1)


STYLES = ("index_copy", "index_add", "scatter_add", "argsort", "bmm", "chunks")
