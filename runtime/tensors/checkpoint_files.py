"""A `torch.distributed.checkpoint` folder that changes from one save to the next in a single rename.

Each save writes its shards into a subfolder of its own. The folder's `.metadata` says which files
count, so until that is replaced the previous checkpoint is whole, and torch's own loader reads it.
"""

import os
import pickle
import re
import shutil
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from ... import patches
from ...errors import CommunicationError, ShardwrightError
from ..comm.rank_group import RankGroup

_METADATA = ".metadata"
_SHARDS = re.compile(r"shards-[0-9a-f]{32}")


def _run(
    action: Callable[..., object], what: str, group: RankGroup, state: dict[str, Any], **options: Any
) -> None:
    try:
        with patches.ignored_warning("torch.distributed is (disabled|unavailable)"):
            action(state, process_group=group.process_group, no_dist=group.process_group is None, **options)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise ShardwrightError(f"cannot {what}: {cause!r} on rank {rank}.") from error
    except RuntimeError as error:
        # What fails within a rank comes as the exception above, so this is from between the ranks.
        raise CommunicationError.of(f"the gather in which the ranks {what}", error) from error


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _commit(folder: Path, shards: str) -> None:
    metadata = read_metadata(folder / shards)
    metadata.storage_data = {
        index: replace(entry, relative_path=f"{shards}/{entry.relative_path}")
        for index, entry in metadata.storage_data.items()
    }
    if absent := sorted(name for name in _files(metadata) if not (folder / name).exists()):
        raise ShardwrightError(
            f"the first rank cannot see {folder / absent[0]}.\n  Save to a file system that all nodes share."
        )
    with (folder / shards / _METADATA).open("wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(folder / shards)
    (folder / shards / _METADATA).replace(folder / _METADATA)
    _sync(folder)
    for other in folder.iterdir():
        if other.name != shards and _SHARDS.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def _files(metadata: Any) -> set[str]:
    return {entry.relative_path for entry in metadata.storage_data.values()}


def write(folder: Path, state: dict[str, Any], group: RankGroup, from_first: bool) -> None:
    """Save `state`. With `from_first`, the first rank writes what several hold. Otherwise they share it."""
    what = f"save to {folder}"
    shards = group.gather(f"shards-{uuid.uuid4().hex}", what)[0]
    with group.sharing_io_errors(what):
        (folder / shards).mkdir(parents=True, exist_ok=True)
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=from_first)
    _run(dcp.save, what, group, state, storage_writer=dcp.FileSystemWriter(folder / shards), planner=planner)
    with group.sharing_io_errors(what):
        if not group.rank:
            _commit(folder, shards)


def read_metadata(folder: Path) -> Any:
    if not (folder / _METADATA).is_file():
        raise ShardwrightError(
            f"there is no checkpoint in {folder}.\n  Pass a folder that a save finished writing, which has a "
            f"{_METADATA} file. For safetensors, use sw.materialize."
        )
    return dcp.FileSystemReader(folder).read_metadata()


def damaged(folder: Path, metadata: Any, keys: Iterable[str]) -> list[str]:
    """A message for each of `keys` that the metadata promises, but whose bytes are not all there."""
    sizes = {name: (folder / name).stat().st_size for name in _files(metadata) if (folder / name).is_file()}
    cut = {
        index.fqn: f"{index.fqn!r} lies in {entry.relative_path}, which is missing or cut short."
        for index, entry in metadata.storage_data.items()
        if sizes.get(entry.relative_path, -1) < entry.offset + entry.length
    }
    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks") and sum(c.sizes.numel() for c in entry.chunks) < entry.size.numel():
            cut[key] = f"{key!r} was saved only in part."
    return [cut[key] for key in keys if key in cut]


def read(folder: Path, state: dict[str, Any], group: RankGroup) -> None:
    """Load into `state`, keyed as the metadata is. Tensors are filled in place, other values replaced."""
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    _run(
        dcp.load, f"read {folder}", group, state, storage_reader=dcp.FileSystemReader(folder), planner=planner
    )
