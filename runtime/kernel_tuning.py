"""Chooses among a kernel's tiles by timing them, and remembers the choice on disk."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch

from .kernel_tiles import Tile

_REPEATS = 5
_chosen: dict[str, Tile] = {}


def _path(key: object) -> Path | None:
    if (chosen := os.environ.get("SHARDWRIGHT_CACHE")) == "off":
        return None
    base = chosen or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardwright")
    return Path(base, "tiles", f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json")


def _remembered(path: Path, tiles: Sequence[Tile]) -> Tile | None:
    try:
        written = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    return next((tile for tile in tiles if list(tile) == written), None)


def _remember(path: Path, tile: Tile) -> None:
    """Ranks may write at once, and the folder may be read-only: neither matters to the result."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(tile, file)
        os.replace(file.name, path)


def device_seconds(launch: Callable[[], object]) -> float:
    """The least of a few runs. They are queued behind a spin, so that the host's delays do not count."""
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


def best_tile(key: object, tiles: Sequence[Tile], seconds: Callable[[Tile], float] | None) -> Tile:
    """The remembered one, or else the fastest. With no way to time them, it is the first."""
    path = _path(key)
    tile = _chosen.get(repr(key)) or (path and _remembered(path, tiles))
    if tile is None and seconds is not None:
        tile = _chosen[repr(key)] = min(tiles, key=seconds)
        if path is not None:
            _remember(path, tile)
    return tile or tiles[0]
