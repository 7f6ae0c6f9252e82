"""Writes a folder's new files beside the old ones, so that a failure leaves the old ones whole."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...runtime.comm.rank_group import RankGroup


def _move_files(source: Path, target: Path) -> None:
    paths = [path for path in source.rglob("*") if path.is_file()]
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    for path in paths:
        moved = target / path.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)


@contextlib.contextmanager
def staged(folder: Path, group: RankGroup, what: str, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """A folder for the first rank to fill. Its files then move to `folder`, and the `outdated` ones go."""
    unfinished = folder / ".unfinished"
    try:
        with group.sharing_io_errors(what):
            if not group.rank:
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir(parents=True)
        yield unfinished
        with group.sharing_io_errors(what):
            if not group.rank:
                _move_files(unfinished, folder)
                for name in outdated:
                    (folder / name).unlink(missing_ok=True)
                shutil.rmtree(unfinished)
    finally:
        if not group.rank:
            shutil.rmtree(unfinished, ignore_errors=True)
