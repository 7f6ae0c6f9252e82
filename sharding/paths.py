"""Tells local paths from URLs, which `pathlib` would take for folders with odd names."""

import os
import re
from pathlib import Path

from ..errors import ShardingError

# One slash is enough, since `Path` drops the second. A single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:_-]+:/")


def _is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and _URL.match(os.fsdecode(path)) is not None


def local_path(path: str | os.PathLike[str]) -> Path:
    if _is_url(path):
        raise ShardingError(
            f"{os.fspath(path)} is a URL, and only local paths can be read or written.\n"
            "  Mount the storage, or use a local path and copy the files."
        )
    return Path(path)
