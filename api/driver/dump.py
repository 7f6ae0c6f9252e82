"""With `SHARDWRIGHT_DUMP` set to a folder, each compile leaves its IR and its code there."""

import itertools
import logging
import os
from pathlib import Path

import torch.distributed as dist

from ...errors import ShardwrightError

logger = logging.getLogger("shardwright")


def dump_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get("SHARDWRIGHT_DUMP")) else None


class Dump:
    """One compile's subfolder. Files are written as they are made, so a failure leaves those before it."""

    def __init__(self, parent: Path) -> None:
        self.written = 0
        stem = f"rank{dist.get_rank() if dist.is_available() and dist.is_initialized() else 0}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folders = (parent / f"{stem}-compile{count}" for count in itertools.count())
            self.folder = next(folder for folder in folders if not folder.exists())
            self.folder.mkdir(exist_ok=True)
        except OSError as error:
            raise ShardwrightError(
                f"cannot dump to {parent}: {error}\n  Set SHARDWRIGHT_DUMP to a folder that can be written."
            ) from error
        logger.info("dumping to %s", self.folder)

    def write(self, name: str, text: str) -> None:
        (self.folder / f"{self.written:02}-{name}").write_text(text, encoding="utf-8")
        self.written += 1
