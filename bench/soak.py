"""A rank's resident memory over 2,000 steps of a tiny Llama under FSDP, with a random shape each step."""

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw
from shardwright.tools.measure import device_type, launch

RANKS, STEPS = 2, 2000


def run() -> None:
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("dp",))
    config = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = sw.compile(LlamaForCausalLM(config), mesh, [sw.FSDP("dp")])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(dist.get_rank())
    for step in range(1, STEPS + 1):
        shape = int(torch.randint(1, 7, ())), int(torch.randint(2, 100, ()))
        ids = torch.randint(256, shape, device=mesh.device_type)
        loss = model(input_ids=ids, labels=ids).loss
        # Some forwards never get their backward.
        if step % 10:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % 250 == 0 and not dist.get_rank():
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"step {step}: {resident:.1f} MiB, {model.forward.compiles} compiles", flush=True)


if __name__ == "__main__":
    raise SystemExit(launch(RANKS, run))
