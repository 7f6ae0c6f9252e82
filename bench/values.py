"""Times forwards that read values, under FSDP on two ranks, beside FSDP2.

One is a Llava with a new number of images in each step. The other is a Llama with a module that runs eagerly.
The contenders take turns on the same batches, and every gradient is checked first.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from step import RANKS, SIZES, Contender, check_gradients, llama
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

import shardwright as sw
from shardwright.runtime.comm.host_channel import HostChannel
from shardwright.tools.measure import device_type, launch

VOCABULARY, ROWS, LENGTH, ROUNDS = SIZES["small"][5:]
IMAGE_TOKEN, IMAGE_SIZE, PATCH, MOST_IMAGES = VOCABULARY - 1, 24, 8, 8
TOKENS_AN_IMAGE = (IMAGE_SIZE // PATCH) ** 2
# Sizes that change, and a size of 1, compile again.
WARM_ROUNDS = MOST_IMAGES


class Case(NamedTuple):
    build: Callable[[], Any]
    # From a step and a rank.
    batch: Callable[[int, int], dict[str, torch.Tensor]]
    target: float


def llava() -> Any:
    text = llama("small").config
    vision = CLIPVisionConfig(
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        image_size=IMAGE_SIZE,
        patch_size=PATCH,
    )
    config = LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN, vision_feature_layer=-1
    )
    model = LlavaForConditionalGeneration(config)
    # The check of the gradients is relative to each, and these have none: one is unused, and softmax
    # cancels the other.
    for name, module in list(model.model.vision_tower.named_modules()):
        if name.endswith("post_layernorm"):
            module.weight = module.bias = None
        elif name.endswith("k_proj"):
            module.bias = None
    return model


def text_batch(step: int, rank: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(step * RANKS + rank)
    ids = torch.randint(IMAGE_TOKEN, (ROWS // RANKS, LENGTH))
    return {"input_ids": ids, "labels": ids}


def image_batch(step: int, rank: int) -> dict[str, torch.Tensor]:
    ids, images = text_batch(step, rank)["input_ids"], 1 + (3 * step + rank) % MOST_IMAGES
    for image in range(images):
        start = image // len(ids) * (TOKENS_AN_IMAGE + 1)
        ids[image % len(ids), start : start + TOKENS_AN_IMAGE] = IMAGE_TOKEN
    pixels = torch.randn(images, 3, IMAGE_SIZE, IMAGE_SIZE)
    return {"input_ids": ids, "pixel_values": pixels, "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100)}


class ClockedSiLU(nn.SiLU):
    """No graph can hold the clock."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self.last_call = time.monotonic()
        return super().forward(input)


def llama_with_eager_module() -> Any:
    model = llama("small")
    model.model.layers[1].mlp.act_fn = ClockedSiLU()
    return model


CASES = {"llava": Case(llava, image_batch, 1.2), "fallback": Case(llama_with_eager_module, text_batch, 1.0)}


def fsdp2(model: nn.Module, mesh: DeviceMesh) -> None:
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for unit in (*(layer for stack in stacks for layer in stack), model):
        fully_shard(unit, mesh=mesh)


def train(model: nn.Module, batch: dict[str, torch.Tensor], weight: float = 1.0) -> None:
    (model(**batch).loss * weight).backward()


def compare(name: str, mesh: DeviceMesh, rounds: int) -> None:
    case = CASES[name]

    def batch_of(step: int, rank: int) -> dict[str, torch.Tensor]:
        return {key: value.to(mesh.device_type) for key, value in case.batch(step, rank).items()}

    reference, batch = case.build().to(mesh.device_type), batch_of(0, dist.get_rank())
    ours, theirs = (
        Contender(model := copy.deepcopy(reference), partial(train, model, batch)) for _ in range(2)
    )
    sw.compile(ours.model, mesh, [sw.FSDP("ranks")])
    fsdp2(theirs.model, mesh)
    for rank in range(RANKS):
        train(reference, batch_of(0, rank), 1 / RANKS)
    check_gradients("Shardwright", ours, reference)
    check_gradients("FSDP2", theirs, reference)
    for step in range(1, 1 + WARM_ROUNDS + rounds):
        batch |= batch_of(step, dist.get_rank())
        ours.take_turn()
        theirs.take_turn()
    if dist.get_rank() == 0:
        mine, peers = ours.times[WARM_ROUNDS:], theirs.times[WARM_ROUNDS:]
        ratio = statistics.median(peer / own for peer, own in zip(peers, mine))
        print(
            f"{name}: Shardwright {statistics.median(mine) * 1e3:.1f} ms, FSDP2 "
            f"{statistics.median(peers) * 1e3:.1f} ms, speed-up {ratio:.2f} (target {case.target})",
            flush=True,
        )


def comparisons(mesh: DeviceMesh, rounds: int) -> None:
    """Prints what the ranks' comparisons cost: steps with them and without take turns."""
    batch = {key: value.to(mesh.device_type) for key, value in text_batch(0, dist.get_rank()).items()}
    model = sw.compile(llama("small").to(mesh.device_type), mesh, [sw.FSDP("ranks")])
    usual, trusting = (Contender(model, partial(train, model, batch)) for _ in range(2))
    for _ in range(1 + 4 * rounds):
        usual.take_turn()
        with mock.patch.object(HostChannel, "all_equal", lambda *arguments: True):
            trusting.take_turn()
    if dist.get_rank() == 0:
        ratio = statistics.median(a / b for a, b in zip(usual.times[1:], trusting.times[1:]))
        print(f"the ranks' comparisons: {ratio - 1:.1%} of a small FSDP step (target 2%)", flush=True)


def run(options: argparse.Namespace) -> None:
    mesh = init_device_mesh(device_type(RANKS), (RANKS,), mesh_dim_names=("ranks",))
    for name in options.cases:
        compare(name, mesh, options.rounds)
    comparisons(mesh, options.rounds)


if __name__ == "__main__":
    os.environ["SHARDWRIGHT_CACHE"] = "off"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    raise SystemExit(launch(RANKS, run, parser.parse_args()))
