"""Chooses among a kernel's tiles by timing them, and remembers the choice on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch

from ..cache_folder import private_folder, write_entry
from .tiles import Tile

_REPEATS = 5
_chosen: dict[str, Tile] = {}


def _path(key: object) -> Path | None:
    folder = private_folder("tiles")
    return folder and folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def _remembered(path: Path, tiles: Sequence[Tile]) -> Tile | None:
    try:
        written = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    return next((tile for tile in tiles if list(tile) == written), None)


def device_seconds(launch: Callable[[], object]) -> float:
    """The least time of a few runs. They are queued behind a spin, so the host's delays do not count."""
    launch()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    spin = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    for _ in range(16):
        spin.zero_()
    for event in events:
        event.record(torch.cuda.current_stream())
        launch()
    events[-1].synchronize()
    return min(first.elapsed_time(second) for first, second in pairwise(events)) / 1e3


def known_tile(key: object, tiles: Sequence[Tile]) -> Tile | None:
    """The tile that this process or an earlier one has chosen."""
    path = _path(key)
    return _chosen.get(repr(key)) or (path and _remembered(path, tiles))


def best_tile(key: object, tiles: Sequence[Tile], seconds: Callable[[Tile], float] | None) -> Tile:
    """The remembered tile, or else the fastest. With no way to time them, it is the first."""
    tile = known_tile(key, tiles)
    if tile is None and seconds is not None:
        tile = _chosen[repr(key)] = min(tiles, key=seconds)
        if (path := _path(key)) is not None:
            write_entry(path, json.dumps(tile).encode())
    return tile or tiles[0]
