"""Checksums of a checkpoint's entries and of its metadata, kept where torch's own loader overlooks them."""

import io
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_BLOCK_BYTES = 4 << 20
_SEAL = b"\nshardwright crc32 "


def _crc32(folder: Path, entry: Any) -> int:
    value = 0
    with (folder / entry.relative_path).open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, entry.length, _BLOCK_BYTES):
            value = zlib.crc32(file.read(min(_BLOCK_BYTES, entry.length - start)), value)
    return value


def record(folder: Path, entries: Iterable[Any]) -> None:
    """Add its checksum to each of torch's notes of where an entry lies."""
    for entry in entries:
        entry.crc32 = _crc32(folder, entry)


def is_intact(folder: Path, entry: Any) -> bool:
    if hasattr(entry, "crc32"):
        return _crc32(folder, entry) == entry.crc32
    if getattr(entry, "transform_descriptors", None):
        return True
    # Another program wrote it with `torch.save`, whose archives have checksums that `torch.load` ignores.
    with (folder / entry.relative_path).open("rb") as file:
        file.seek(entry.offset)
        content = io.BytesIO(file.read(entry.length))
    try:
        with zipfile.ZipFile(content) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except zipfile.BadZipFile:
        return False


def sealed(pickled: bytes) -> bytes:
    """A pickle followed by its checksum, which `pickle.load` never reaches."""
    return b"%b%b%08x" % (pickled, _SEAL, zlib.crc32(pickled))


def unsealed(content: bytes) -> bytes:
    """The pickle, after a check of its checksum if it has one."""
    if content[:-8].endswith(_SEAL) and sealed(content[: -len(_SEAL) - 8]) != content:
        raise ValueError("it does not match its checksum")
    return content
