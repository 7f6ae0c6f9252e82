"""The model behind the frozen samples of a release, and the script that writes them.

`python tests/support/released.py tests/samples/NAME` freezes what the checkout at hand stores.
Run it with the oldest torch too, and keep the pickles of each rank in a subfolder.
"""

import os
import re
import sys
from pathlib import Path

import torch
from ranks import on_ranks
from torch import nn
from torch.nn import functional as F

import shardwright as sw

MESH = {"dp": 2, "tp": 2}
WIDTH, HEADS, VOCABULARY = 48, 3, 33
ADAM = {"lr": 1e-2, "eps": 1e-3}


class Decoder(nn.Module):
    """It has a fused QKV, heads that two ranks do not divide, and tied weights."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        # No random numbers, which may differ between releases of torch.
        with torch.no_grad():
            for index, parameter in enumerate(self.parameters()):
                steps = torch.arange(parameter.numel(), dtype=torch.float64)
                parameter.copy_((steps * steps / 7 + index).sin().view_as(parameter) / 4)

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return F.cross_entropy(F.linear(F.gelu(x), self.table.weight).flatten(0, 1), ids.roll(1).flatten())


def batch():
    return (torch.arange(64).view(4, 16) ** 2 + 1) % VOCABULARY


def plan(sequence=False, **fsdp):
    return [sw.FSDP("dp", **fsdp), sw.TensorParallel("tp", sequence=sequence)]


def after_one_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    model(batch()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def _write_stages(folder, report, stages):
    for stage in stages:
        (folder / f"{stage}.mlir").write_text(re.sub(r'"[^"]*/(\w+\.py)"', r'"\1"', report.ir(stage)))


def _write_tensors(mesh):
    model, rank = sw.compile(Decoder(), mesh, plan()), torch.distributed.get_rank()
    sw.save_checkpoint("checkpoint", model, after_one_step(model), step=1)
    torch.save(model.state_dict(), f"state_dict-{rank}.pt")
    torch.save(model, f"module-{rank}.pt")
    planned = sw.compile(Decoder(), mesh, sw.Auto(data="dp"), example_inputs=batch())
    after_one_step(planned)
    torch.save(planned, f"auto-module-{rank}.pt")


def write_samples(folder):
    def explain(entries, **options):
        return sw.explain(Decoder(), MESH, entries, example_inputs=batch(), **options)

    folder.mkdir(parents=True)
    entries = plan(sequence=True, keep_gathered=False)
    report = explain(entries, kernels="triton", memory=explain(entries).peak_bytes - 1)
    _write_stages(folder, report, report.stages)
    (folder / "program.py.txt").write_text(report.source)
    _write_stages(folder, explain(plan(param_dtype=torch.bfloat16), float8=True), ["float8", "precision"])
    explain(plan()).save_plan(folder / "plan.json")
    explain([sw.Auto(data="dp", memory=explain(plan()).peak_bytes)]).save_plan(folder / "auto-plan.json")
    # A checkpoint records the path that it was given.
    os.chdir(folder)
    on_ranks(MESH, _write_tensors)
    torch.save(sw.compile(Decoder()), "module.pt")


if __name__ == "__main__":
    # Pickles then name the model's class as the tests import it.
    from released import write_samples as write

    write(Path(sys.argv[1]).resolve())
