"""Trains a small byte-level Llama under FSDP in bf16 and with float8 linears, and draws both loss curves."""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw
from shardwright.tools.measure import device_type, launch

RANKS, STEPS, ROWS, LENGTH = 2, 200, 4, 64
COLOURS = {"bf16": "#1f6feb", "float8": "#e8710a"}


def losses(mesh: DeviceMesh, float8: bool) -> list[float]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4
    )
    plan = [sw.FSDP("dp", param_dtype=torch.bfloat16)]
    model = sw.compile(LlamaForCausalLM(config), mesh, plan, outputs="loss", float8=float8)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=True)
    text = torch.tensor(list(" ".join(" ".join(map(topics.get, sorted(topics))).split()).encode()))
    starts = torch.randint(len(text) - LENGTH, (RANKS, STEPS, ROWS, 1))[dist.get_rank()]
    curve = []
    for ids in text[starts + torch.arange(LENGTH)].to(mesh.device_type):
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        curve.append(loss.detach())
    dist.all_reduce(total := torch.stack(curve))
    return (total / RANKS).tolist()


def picture(curves: dict[str, list[float]]) -> str:
    def x(step: float) -> int:
        return round(40 + 540 * step / STEPS)

    def y(loss: float) -> int:
        return round(230 - 44 * (loss - 1))

    parts = [
        f'<path d="M40 {y(n)}H580" stroke="#ddd"/><text x="24" y="{y(n) + 4}">{n}</text>' for n in range(1, 7)
    ]
    parts += [f'<text x="{x(step) - 8}" y="248">{step}</text>' for step in range(0, STEPS + 1, 50)]
    for row, (name, curve) in enumerate(curves.items()):
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in enumerate(curve))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{COLOURS[name]}"/>')
        parts.append(f'<text x="440" y="{36 + 40 * row}" fill="{COLOURS[name]}">{name}: loss by step</text>')
    frame = (
        'xmlns="http://www.w3.org/2000/svg" width="600" height="260" font-family="sans-serif" font-size="13"'
    )
    return "\n".join([f"<svg {frame}>", '<rect width="600" height="260" fill="white"/>', *parts, "</svg>\n"])


def run(path: Path | None) -> None:
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("dp",))
    curves = {name: losses(mesh, name == "float8") for name in COLOURS}
    if not dist.get_rank():
        for name, curve in curves.items():
            means = (statistics.mean(curve[first : first + 50]) for first in range(0, STEPS, 50))
            print(f"{name}, mean loss of each 50 steps:", *(f"{mean:.3f}" for mean in means), flush=True)
        if path is not None:
            path.write_text(picture(curves))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="an SVG file to write")
    raise SystemExit(launch(RANKS, run, parser.parse_args().picture))
