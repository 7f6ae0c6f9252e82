"""Fine-tunes a pretrained language model, exports it and generates from it.

    torchrun --nproc-per-node 4 examples/finetune.py --tp 2 --folder run

Started again with the same folder, on any number of ranks, it goes on from its last checkpoint.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

ROWS, LENGTH = 4, 64
PROMPT = "The assert statement is"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint and the export")
    parser.add_argument("--tp", type=int, default=1, help="the other ranks share the batch, by FSDP")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--save-every", type=int, default=4)
    return parser.parse_args()


def local_folder(model: str) -> str:
    return (
        model
        if Path(model).is_dir()
        else snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    )


def batches(tokenizer: Any, steps: int) -> torch.Tensor:
    """A batch of tokens for each step, from Python's own reference manual, which every installation has."""
    count = steps * ROWS * LENGTH
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[: 8 * count]
    return torch.tensor(tokenizer(text, verbose=False).input_ids[:count]).view(steps, ROWS, LENGTH)


def optimizer_for(model: torch.nn.Module, steps: int) -> tuple[Any, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def train_step(model: Any, optimizer: Any, scheduler: Any, ids: torch.Tensor) -> torch.Tensor:
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return loss.detach()


def continuation(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    return tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=16, do_sample=False)[0])


def main() -> None:
    options, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    shape = int(os.environ["WORLD_SIZE"]) // options.tp, options.tp
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    source, checkpoint = local_folder(options.model), options.folder / "checkpoint"
    tokenizer = AutoTokenizer.from_pretrained(source)
    own_rows = batches(tokenizer, options.steps).chunk(shape[0], dim=1)[mesh.get_local_rank("dp")]
    own_rows = own_rows.contiguous().to(device)

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.float32)
    example = {"input_ids": own_rows[0], "labels": own_rows[0], "use_cache": False}
    sw.compile(model, mesh, [sw.FSDP("dp"), sw.TensorParallel("tp")], example_inputs=example, outputs="loss")
    optimizer, scheduler = optimizer_for(model, options.steps)
    if (checkpoint / ".metadata").exists():
        done = sw.load_checkpoint(checkpoint, model, optimizer, scheduler=scheduler)["done"]
    else:
        sw.materialize(model, source)
        done = 0

    for step in range(done, options.steps):
        loss = train_step(model, optimizer, scheduler, own_rows[step])
        dist.all_reduce(loss, group=mesh.get_group("dp"))
        if not dist.get_rank():
            print(f"step {step} loss {loss.item() / shape[0]:.6f}", flush=True)
        if (step + 1) % options.save_every == 0:
            sw.save_checkpoint(checkpoint, model, optimizer, scheduler=scheduler, done=step + 1)

    sw.export(model, options.folder / "export")
    text = continuation(sw.compile(model, outputs="whole"), tokenizer)
    if not dist.get_rank():
        tokenizer.save_pretrained(options.folder / "export")
        print(f"generated {text!r}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
