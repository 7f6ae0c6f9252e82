"""A bf16 model whose matmuls get padded: with biases, a tied table, uneven shards, and logits that leave."""

import torch
import torch.nn.functional as F
from cases import Program
from reference import TOLERANCE, assert_same_step, compiled_beside_eager
from torch import nn

import shardwright as sw
from shardwright.dialects.ops import types_of
from shardwright.dialects.sw import functions, parse_module

VOCABULARY = 1029


def forward(m, ids):
    logits = m.head(m.inner(m.odd(F.embedding(ids, m.head.weight)).tanh()))
    return F.cross_entropy(logits.float().flatten(0, 1), ids.flatten()), logits


def check(mesh, device="cpu"):
    torch.manual_seed(0)
    layers = {"odd": nn.Linear(256, 515), "inner": nn.Linear(515, 256), "head": nn.Linear(256, VOCABULARY)}
    module = Program(forward, **layers).to(device, torch.bfloat16)
    module, eager = compiled_beside_eager(module, mesh, kernels="triton")
    for length in (128, 131):
        ids = torch.randint(VOCABULARY, (4, length), device=device)
        assert_same_step(module, eager, ids, loss=lambda pair: pair[0], tolerance=TOLERANCE[torch.bfloat16])
    (func,) = functions(parse_module(sw.explain(module, example_inputs=ids[:, :128]).ir()))
    products = [op for op in func.block.ops if op.name == "sw.matmul"]
    sizes = [size for op in products for tensor in types_of(op.operands) for size in tensor.shape]
    assert len(products) == 9 and all(func.info.costs.estimate(size) % 8 == 0 for size in sizes)
