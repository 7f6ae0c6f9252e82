"""Compiled programs on disk. A key covers all that compiling reads, Shardwright's own source included."""

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...runtime.cache_folder import private_folder, write_entry

logger = logging.getLogger("shardwright")

MAX_BYTES = 1 << 30
_SUFFIX = ".program"
_DIGEST_BYTES = hashlib.sha256().digest_size


def _source_digest() -> bytes:
    digest, folders = hashlib.sha256(), [Path(__file__).parents[2]]
    for folder in folders:
        for path in sorted(folder.iterdir()):
            if path.suffix in (".py", ".json") and path.is_file():
                digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
            elif (path / "__init__.py").exists():
                folders.append(path)
    return digest.digest()


# Taken as the compiler is imported, so that it describes the code that runs.
_SOURCE = _source_digest()


@cache
def _versions() -> tuple[str, ...]:
    found = [sys.version, torch.__version__]
    for package in ("xdsl", "highspy", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.version(package))
    return tuple(found)


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr((_SOURCE, _versions(), parts)).encode()).hexdigest()


def read(key: str) -> Any:
    """The entry's value, or None if there is none or it is damaged."""
    if (folder := private_folder("programs")) is None:
        return None
    path = folder / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            is_own, data = os.fstat(file.fileno()).st_uid == os.getuid(), file.read()
        os.utime(path)
    except OSError:
        return None
    if not is_own or data[:_DIGEST_BYTES] != hashlib.sha256(key.encode() + data[_DIGEST_BYTES:]).digest():
        logger.warning("the cache entry %s is damaged, and is built again", path)
        return None
    return pickle.loads(data[_DIGEST_BYTES:])


def write(key: str, value: object) -> None:
    if (folder := private_folder("programs")) is None:
        return
    data = pickle.dumps(value)
    write_entry(folder / (key + _SUFFIX), hashlib.sha256(key.encode() + data).digest() + data)
    # Another rank may be removing the same files.
    with contextlib.suppress(OSError):
        _drop_least_used(folder)


def _drop_least_used(folder: Path) -> None:
    held = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        if (held := held + entry.stat().st_size) > MAX_BYTES:
            os.unlink(entry.path)
