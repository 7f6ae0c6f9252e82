"""With `SHARDWRIGHT_DUMP` set to a folder, each compile leaves its IR and its code there."""

import itertools
import logging
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from ...errors import ShardwrightError
from ...passes.func_pass import FuncPass
from ...passes.history import Snapshot
from ...sharding.formatting import printable
from ...sharding.paths import local_path

logger = logging.getLogger("shardwright")

# The function as it was traced, before any pass.
_TRACED = "traced.mlir"


def dump_folder() -> Path | None:
    return local_path(folder) if (folder := os.environ.get("SHARDWRIGHT_DUMP")) else None


class Dump:
    """One compile's subfolder. Each file begins with the command that makes the rest of it again.

    Files are written as they are made, so a failure leaves those before it.
    """

    def __init__(self, parent: Path, traced: Snapshot) -> None:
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
        self._traced = self.folder.resolve() / _TRACED
        self._write(_TRACED, f"// {self._command(())}\n{traced.text()}")

    def _command(self, passes: Sequence[FuncPass], *flags: str) -> str:
        pipeline = ["-p", ",".join(map(str, passes))] if passes else []
        return printable(shlex.join(["shardwright-opt", str(self._traced), *pipeline, *flags]))

    def _write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text, encoding="utf-8")

    def write_stage(self, stage: str, snapshot: Snapshot, passes: Sequence[FuncPass]) -> None:
        self._write(f"{self.written:02}-{stage}.mlir", f"// {self._command(passes)}\n{snapshot.text()}")
        self.written += 1

    def write_program(self, source: str, passes: Sequence[FuncPass]) -> None:
        self._write(f"{self.written:02}-program.py", f"# {self._command(passes, '-t', 'python')}\n{source}")
