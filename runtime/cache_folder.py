"""Where Shardwright keeps what it has compiled and tuned."""

import logging
import os
import tempfile
from functools import cache
from pathlib import Path

from ..errors import ShardingError
from ..sharding.paths import local_path

logger = logging.getLogger("shardwright")


@cache
def _warn_once(message: str) -> None:
    logger.warning("the compile cache is not used: %s", message)


def private_folder(kind: str) -> Path | None:
    """The folder for entries of this `kind`, or None if the cache is off or unusable.

    Entries may be code that will run, so the folder must be this user's and closed to all others.
    """
    if (chosen := os.environ.get("SHARDWRIGHT_CACHE")) == "off" or not hasattr(os, "getuid"):
        return None
    try:
        base = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwright")
        return _made_private(local_path(base) / f"{kind}-{os.getuid()}")
    except (OSError, RuntimeError, ShardingError) as error:
        _warn_once(str(error))
        return None


def triton_folder() -> str | None:
    """A folder for Triton's cache on this machine's own disk.

    Its default is in the home folder, which a cluster's nodes share, and there ranks spoil others' files.
    """
    if not hasattr(os, "getuid"):
        return None
    try:
        return str(_made_private(Path(tempfile.gettempdir(), f"shardwright-triton-{os.getuid()}")))
    except OSError as error:
        logger.warning("Triton's cache lasts only for this process: %s", error)
        return tempfile.mkdtemp(prefix="shardwright-triton-")


def _made_private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} must belong to this user and have mode 700")
    return folder


def write_entry(path: Path, data: bytes) -> None:
    """Write a file by a rename, so that ranks that write at once each leave a whole entry."""
    try:
        descriptor, unfinished = tempfile.mkstemp(dir=path.parent)
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(unfinished, path)
    except OSError as error:
        _warn_once(str(error))
