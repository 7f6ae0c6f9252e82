"""Reads and writes the JSON files that people edit. Each says what it is, and in which version."""

import json
import os
from collections.abc import Mapping
from typing import IO, Any

from ..errors import ShardingError
from .limits import MAX_JSON_BYTES
from .paths import local_path


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice")
        record[key] = value
    return record


def version_refusal(file: object, found: object, version: int) -> str:
    is_newer = type(found) is int and found > version
    remedy = "A newer Shardwright wrote it: upgrade to read it" if is_newer else f"Write version {version}"
    return f"{file} has format version {found!r}, and this release reads {version}.\n  {remedy}."


def read_at_most(file: IO[bytes], count: int) -> bytes:
    """`file.read(count)`, which would set `count` bytes aside however short the file is."""
    blocks = []
    while block := file.read(min(count, 1 << 16)):
        blocks.append(block)
        count -= len(block)
    return b"".join(blocks)


def read_json(path: str | os.PathLike[str], kind: str, version: int) -> dict[str, Any]:
    """The file's other fields. It may be in any Unicode encoding, with or without a byte order mark."""
    try:
        with local_path(path).open("rb") as file:
            content = read_at_most(file, MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        record = json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ShardingError(f"cannot read {path}: {error.strerror}.\n  Pass a {kind} file.") from None
    except json.JSONDecodeError as error:
        raise ShardingError(
            f"{path}:{error.lineno}:{error.colno}: this is not JSON: {error.msg}.\n"
            "  Use double quotes, and no comments or trailing commas."
        ) from None
    except UnicodeDecodeError:
        raise ShardingError(f"{path} is not Unicode text.\n  Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ShardingError(f"cannot read {path}: {error}.\n  Pass a {kind} file.") from None
    if not isinstance(record, dict) or record.pop("format", None) != kind:
        raise ShardingError(f'{path} is not a {kind} file.\n  Such a file has "format": "{kind}".')
    if (found := record.pop("version", None)) != version or isinstance(found, bool):
        raise ShardingError(version_refusal(path, found, version))
    return record


def _formatted(value: Any, indent: str, listed: bool = False) -> str:
    """JSON text with an entry a line for `listed` objects and those that hold objects, which diffs well."""
    if not isinstance(value, dict) or not (listed or any(isinstance(item, dict) for item in value.values())):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    lines = [
        f"{inner}{_formatted(k, inner)}: {_formatted(item, inner, not indent)}" for k, item in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}" if lines else "{}"


def write_json(path: str | os.PathLike[str], kind: str, version: int, fields: Mapping[str, Any]) -> None:
    write_text(path, _formatted({"format": kind, "version": version, **fields}, "", listed=True) + "\n")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    try:
        local_path(path).write_bytes(text.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise ShardingError(f"cannot write {path}: {error.strerror}.\n  Pass another path.") from None
