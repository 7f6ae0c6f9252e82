"""A mask that is a formula, and the tiles of the scores that it leaves to compute.

Bounds on blocks of its operands settle most tiles, and the others are evaluated. The vendors' kernels then
get no mask where all is visible, their own where a tile is causal, and a dense one only for what remains.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formulas import block_bounds, bounded, evaluated

# The side of a block, on a CPU and elsewhere. Up to two blocks a side, a mask is simply made.
CPU_BLOCK, GPU_BLOCK = 256, 1024
_WIDEST = 4
FULL, CAUSAL, MASKED = "full", "causal", "masked"


class KeyTile(NamedTuple):
    """Some keys, and which of them a band's queries see."""

    keys: range
    kind: str


class Band(NamedTuple):
    """Some queries of some rows of the batch, with their tiles."""

    rows: range
    queries: range
    tiles: tuple[KeyTile, ...]


def part(tensor: Tensor, rows: range, positions: range, dim: int = 2) -> Tensor:
    """The view of these rows and positions, of a tensor that may broadcast."""
    for side, wanted in ((0, rows), (dim, positions)):
        if tensor.dim() and tensor.shape[side] not in (1, len(wanted)):
            tensor = tensor.narrow(side, wanted.start, len(wanted))
    return tensor


def _joined(tiles: Sequence[KeyTile]) -> tuple[KeyTile, ...]:
    joined: list[KeyTile] = []
    for tile in (tile for tile in tiles if tile.keys):
        if joined and joined[-1].kind == tile.kind == FULL and joined[-1].keys.stop == tile.keys.start:
            tile = KeyTile(range(joined.pop().keys.start, tile.keys.stop), FULL)
        joined.append(tile)
    return tuple(joined)


def _extended(band: Band, queries: range, tiles: tuple[KeyTile, ...]) -> Band | None:
    """The band with the next queries too, if its tiles serve them, or its causal one goes on."""
    more = range(band.queries.start, queries.stop)
    if band.tiles == tiles and all(tile.kind == FULL for tile in tiles):
        return band._replace(queries=more)
    if band.tiles and tiles and band.tiles[-1].kind == tiles[-1].kind == CAUSAL:
        *before, (diagonal, _) = band.tiles
        is_plain = all(tile.kind == FULL for tile in before) and diagonal.stop == tiles[-1].keys.start
        if is_plain and _joined([*before, KeyTile(diagonal, FULL)]) == tiles[:-1]:
            return Band(
                band.rows, more, (*before, KeyTile(range(diagonal.start, tiles[-1].keys.stop), CAUSAL))
            )
    return None


class Mask:
    """The mask of the attentions in one phase that have the same formula and operands."""

    def __init__(self, formula: Any, operands: Sequence[Tensor]) -> None:
        self._formula, self._operands = formula, operands
        self._bands: dict[tuple[int, int, int], list[Band]] = {}
        self._wholes: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}
        self._block = CPU_BLOCK if all(operand.is_cpu for operand in operands) else GPU_BLOCK

    def _values(self, rows: range, queries: range, keys: range) -> Tensor:
        return evaluated(self._formula, [part(part(x, rows, queries), rows, keys, 3) for x in self._operands])

    def additive(
        self, band: Band, tile: KeyTile, dtype: torch.dtype, is_whole: bool
    ) -> tuple[Tensor, Tensor | None]:
        """What a masked tile adds to the scores, and the queries that see none of its keys."""
        if is_whole and dtype in self._wholes:
            return self._wholes[dtype]
        values, blind = self._values(band.rows, band.queries, tile.keys), None
        if values.dtype == torch.bool:
            blind = ~values.any(3)
            values = values.new_zeros(values.shape, dtype=dtype).masked_fill_(~values, -math.inf)
        if is_whole:
            self._wholes[dtype] = values, blind
        return values, blind

    def _query_edges(self, count: int) -> list[int]:
        """Where blocks of queries begin. One begins wherever positions jump, as between a rank's stripes."""
        starts = {0, count}
        for x in self._operands:
            if x.dtype == torch.int64 and x.dim() and x.numel() == x.shape[2] > 1:
                jumps = (x.flatten().diff() > 1).nonzero().flatten().add(1).tolist()
                starts.update(jumps if len(jumps) <= 16 + count // self._block else ())
        return [*(at for a, b in pairwise(sorted(starts)) for at in range(a, b, self._block)), count]

    def _exact_tiles(self, row: range, queries: range, keys: range) -> Iterator[KeyTile]:
        values = self._values(row, queries, keys)[0].expand(-1, len(queries), len(keys))
        by_some, by_all = torch.stack([values.any(1).any(0), values.all(1).all(0)]).tolist()
        if True not in by_some:
            return
        first, end = by_some.index(True), len(keys) - by_some[::-1].index(True)
        diagonal = end - len(queries)
        if all(by_all[first:end]):
            yield KeyTile(keys[first:end], FULL)
        elif diagonal >= first and all(by_all[first:diagonal]) and _is_triangle(values[..., diagonal:end]):
            yield from (KeyTile(keys[first:diagonal], FULL), KeyTile(keys[diagonal:end], CAUSAL))
        else:
            yield KeyTile(keys[first:end], MASKED)

    def _row_bands(self, row: range, edges: Sequence[int], length: int, states: Any) -> list[Band]:
        """`states` has 0 for each block that is hidden, 2 for one that is visible, and 1 if that is open."""
        bands: list[Band] = []
        for (start, stop), line in zip(pairwise(edges), states):
            queries, tiles, at, widest = range(start, stop), list[KeyTile](), 0, _WIDEST * self._block
            for state, run in groupby(line):
                keys = range(at, at := min(length, at + len([*run]) * self._block))
                tiles += [KeyTile(keys, FULL)] if state == 2 else []
                for first in range(0, len(keys), widest) if state == 1 else ():
                    tiles += self._exact_tiles(row, queries, keys[first : first + widest])
            if bands and (longer := _extended(bands[-1], queries, _joined(tiles))):
                bands[-1] = longer
            else:
                bands.append(Band(row, queries, _joined(tiles)))
        return bands

    def _planned(self, rows: int, queries: int, keys: int) -> list[Band]:
        if queries * keys <= (2 * self._block) ** 2:
            return [Band(range(rows), range(queries), (KeyTile(range(keys), MASKED),))]
        is_captured = self._block == GPU_BLOCK and torch.cuda.is_current_stream_capturing()
        if is_captured or self._values(range(1), range(1), range(1)).dtype != torch.bool:
            # A score may be too low to add a logarithm to, so these are not merged from tiles.
            strips = (range(queries)[at : at + self._block] for at in range(0, queries, self._block))
            return [Band(range(rows), strip, (KeyTile(range(keys), MASKED),)) for strip in strips]
        edges = self._query_edges(queries)
        blocks = torch.bucketize(torch.arange(queries), torch.tensor(edges[1:]), right=True)
        key_blocks = torch.arange(keys) // self._block
        least, most, _ = bounded(self._formula, [block_bounds(x, blocks, key_blocks) for x in self._operands])
        distinct = max(len(x) for x in self._operands if x.dim())
        states = (least + most).expand(distinct, len(edges) - 1, -(-keys // self._block)).long().tolist()
        plans = [self._row_bands(range(row, row + 1), edges, keys, states[row]) for row in range(distinct)]
        bands = []
        for _, run in groupby(plans, lambda plan: [band[1:] for band in plan]):
            alike = list(run)
            together = range(alike[0][0].rows.start, alike[-1][0].rows.stop if distinct > 1 else rows)
            bands += [band._replace(rows=together) for band in alike[0]]
        return bands

    def bands(self, rows: int, queries: int, keys: int) -> list[Band]:
        """Bands that cover all queries. On a GPU, finding them makes the host wait."""
        if (sizes := (rows, queries, keys)) not in self._bands:
            self._bands[sizes] = self._planned(*sizes)
        return self._bands[sizes]


def _is_triangle(values: Tensor) -> bool:
    return bool((values == values.new_ones(values.shape[1:]).tril()).all())
