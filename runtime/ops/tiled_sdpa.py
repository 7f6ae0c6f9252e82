"""Attention under a mask that is a formula: the vendors' kernels on each tile, merged by log-sum-exp."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..seeding import mixed
from .masks import CAUSAL, MASKED, Band, KeyTile, Mask, part
from .sdpa import attention, attention_backward


def _heads_inside(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    rows, heads, length = like.shape[:3]
    return like.new_zeros((rows, length, heads, width), dtype=dtype).transpose(1, 2)


def _finite(log_sum_exp: Tensor) -> Tensor:
    return log_sum_exp.masked_fill(log_sum_exp == -math.inf, 0)


class _Tiling:
    """One attention's `q, k, v` and seed, by tiles."""

    def __init__(self, inputs: Sequence[Tensor], mask: Mask, options: dict[str, Any]) -> None:
        self._inputs, self._mask, self._options = inputs, mask, options
        q, k = inputs[:2]
        self.bands = mask.bands(len(q), q.shape[2], k.shape[2])
        first = self.bands[0].tiles
        self.is_whole = len(self.bands) == len(first) == 1 and len(first[0].keys) == k.shape[2]
        self.wide = torch.promote_types(q.dtype, torch.float32)

    def call(self, band: Band, tile: KeyTile) -> tuple[list[Tensor], dict[str, Any], Tensor | None]:
        """The operands and options for a tile, and the queries that see none of its keys."""
        q, k, v, *seed = self._inputs
        inputs = [part(q, band.rows, band.queries), *(part(x, band.rows, tile.keys) for x in (k, v)), *seed]
        options = self._options | {"causal": tile.kind == CAUSAL}
        if seed and not self.is_whole:
            options["stream"] ^= mixed(band.rows.start << 64 | band.queries.start << 32 | tile.keys.start)
        if tile.kind != MASKED:
            return inputs, options, None
        added, blind = self._mask.additive(band, tile, q.dtype, self.is_whole)
        return [*inputs, added], options, blind

    def forward(self, band: Band, tile: KeyTile) -> tuple[Tensor, Tensor]:
        inputs, options, blind = self.call(band, tile)
        output, log_sum_exp = attention(*inputs, **options)
        if blind is None:
            return output, log_sum_exp
        # Not all of the GPU's kernels give zeros there.
        output = output if output.is_cpu else output.masked_fill_(blind[..., None], 0)
        return output, log_sum_exp.masked_fill_(blind, -math.inf)


def tiled_attention(*inputs: Tensor, mask: Mask, **options: Any) -> Sequence[Tensor]:
    """As `attention`, but a query that sees no key has a log-sum-exp of -inf."""
    q, k, v = inputs[:3]
    if not q.numel() or not k.numel():
        output, log_sum_exp = attention(*inputs, causal=False, **options)
        return output, log_sum_exp.fill_(-math.inf)
    tiling = _Tiling(inputs, mask, options)
    if tiling.is_whole:
        return tiling.forward(tiling.bands[0], tiling.bands[0].tiles[0])
    output, log_sum_exp = (
        _heads_inside(q, v.shape[3], q.dtype),
        q.new_full(q.shape[:3], -math.inf, dtype=tiling.wide),
    )
    for band in (band for band in tiling.bands if band.tiles):
        total, sums = tiling.forward(band, band.tiles[0])
        for tile in band.tiles[1:]:
            term, more = tiling.forward(band, tile)
            sums = torch.logaddexp(sums, more)
            total = total.to(tiling.wide).lerp_(
                term.to(tiling.wide), (more - _finite(sums)).exp_()[..., None]
            )
        part(output, band.rows, band.queries).copy_(total)
        part(log_sum_exp, band.rows, band.queries).copy_(sums)
    return output, log_sum_exp


def tiled_attention_backward(
    grad: Tensor, output: Tensor, log_sum_exp: Tensor, *inputs: Tensor, mask: Mask, **options: Any
) -> Sequence[Tensor]:
    if not inputs[0].numel() or not inputs[1].numel():
        return [*map(torch.zeros_like, inputs[:3])]
    tiling, known = _Tiling(inputs, mask, options), (grad, output, _finite(log_sum_exp))
    gradients = [] if tiling.is_whole else [_heads_inside(x, x.shape[3], tiling.wide) for x in inputs[:3]]
    for band in tiling.bands:
        for tile in band.tiles:
            operands, own, _ = tiling.call(band, tile)
            terms = attention_backward(*(part(x, band.rows, band.queries) for x in known), *operands, **own)
            if tiling.is_whole:
                return terms
            for total, term, positions in zip(gradients, terms, (band.queries, tile.keys, tile.keys)):
                part(total, band.rows, positions).add_(term)
    return [gradient.to(grad.dtype) for gradient in gradients]
