"""A small model with fused, uneven heads, sharded beside its eager twin, and a batch for each rank."""

import copy

import pytest
import torch
from reference import plan_for
from torch import nn
from torch.nn import functional as F

import shardwright as sw

_OTHERS = [{"dp": 2}, {"tp": 2}, {"ddp": 2, "dp": 2}]
LAYOUTS = [{"ddp": 2}, {"dp": 2, "tp": 2}, *(pytest.param(axes, marks=pytest.mark.slow) for axes in _OTHERS)]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.qkv, self.out = nn.LayerNorm(4), nn.Linear(4, 18), nn.Linear(6, 5)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        q, k, v = (part.view(1, -1, 3, 2).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.out(mixed).square().sum() * self.scale


def rows(seed):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))


def twins(mesh, model=None, **options):
    model = model or Attention()
    eager = copy.deepcopy(model)
    return sw.compile(model, mesh, plan_for(mesh), example_inputs=rows(0), **options), eager


def place_among_batches(mesh):
    """This rank's place among those with their own batches, and their number."""
    index, count = 0, 1
    for axis, size, place in zip(mesh.mesh_dim_names, mesh.shape, mesh.get_coordinate()):
        if axis not in ("tp", "cp", "pp"):
            index, count = index * size + place, count * size
    return index, count


def own_batch(mesh, step=0):
    return rows(10 * step + place_among_batches(mesh)[0])


def mean_over_batches(mesh, loss, step=0):
    count = place_among_batches(mesh)[1]
    return sum(loss(rows(10 * step + index)) for index in range(count)) / count
