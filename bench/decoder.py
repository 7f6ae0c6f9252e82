"""Llama in plain torch, op for op as Hugging Face runs it, for machines that have only torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sizes(NamedTuple):
    """The dimensions of a Llama, by default Llama-3-8B's."""

    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    layers: int = 32

    @property
    def head(self) -> int:
        return self.hidden // self.heads


TOY = Sizes(64, 128, 4, 2, 96, 2)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of `x`, which is `[batch, heads, length, features]`."""
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, inner, self.head = sizes.hidden, sizes.inner, sizes.head
        keys = sizes.key_heads * sizes.head
        self.attention_norm, self.mlp_norm = RMSNorm(hidden), RMSNorm(hidden)
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, n, False) for n in (hidden, keys, keys, hidden))
        self.gate, self.up = nn.Linear(hidden, inner, False), nn.Linear(hidden, inner, False)
        self.down = nn.Linear(inner, hidden, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = self.attention_norm(x)
        q, k, v = (f(y).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    """A Llama that returns its loss, and no logits."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.width = sizes.head
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm, self.head = RMSNorm(sizes.hidden), nn.Linear(sizes.hidden, sizes.vocabulary, False)

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The work before the layers: the embedded tokens, and the rotary cosines and sines."""
        x = self.embedding(ids)
        rates = 5e5 ** -(torch.arange(0, self.width, 2, device=x.device).float() / self.width)
        angles = torch.arange(ids.shape[1], device=x.device).float()[:, None] * rates
        angles = torch.cat((angles, angles), -1)
        return x, angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        """The work after the layers: the last norm, the output layer and the cross-entropy."""
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), labels.flatten())

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x, cos, sin = self.embed(ids)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.loss(x, labels)
