"""A `torch.distributed.checkpoint` folder that changes from one save to the next in a single rename.

Each save writes its shards into a subfolder of its own. The folder's `.metadata` says which files
count, so until that is replaced the previous checkpoint is whole, and torch's own loader reads it.
"""

import contextlib
import os
import pickle
import re
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from ... import patches
from ...errors import CommunicationError, RankError, ShardwrightError
from ..comm.rank_group import RankGroup
from ..progress import progress
from . import checksums
from .dtensors import own_part

_METADATA = ".metadata"
DAMAGE_REMEDY = "Copy the checkpoint again, or resume from an earlier one."
_SHARDS = re.compile(r"shards-[0-9a-f]{32}")


def _run(
    action: Callable[..., object], what: str, group: RankGroup, state: dict[str, Any], **options: Any
) -> None:
    try:
        with patches.ignored_warning("torch.distributed is (disabled|unavailable)"):
            action(state, process_group=group.process_group, no_dist=group.process_group is None, **options)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        reason = cause if isinstance(cause, OSError) else repr(cause)
        raise ShardwrightError(
            f"cannot {what}: {reason} on rank {rank}.\n  Nothing was changed. Mend that, and try again."
        ) from error
    except RuntimeError as error:
        # What fails within a rank comes as the exception above, so this is from between the ranks.
        raise CommunicationError.of(f"the gather in which the ranks {what}", error) from error


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _SavePlanner(dcp.DefaultSavePlanner):
    bar: Any

    def finish_plan(self, new_plan: Any) -> Any:
        self.bar.total = sum(item.tensor_storage_size() or 0 for item in new_plan.items)
        return super().finish_plan(new_plan)

    def resolve_data(self, write_item: Any) -> Any:
        self.bar.update(write_item.tensor_storage_size() or 0)
        return super().resolve_data(write_item)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    bar: Any

    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        self.bar.update(tensor.nbytes)


class _ChecksumWriter(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            written = super().write_data(plan, planner)
        except RuntimeError as error:
            # `torch.save` hides a full disk behind a complaint about its own position in the file.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause or error from None
        checksums.record(Path(self.path), [result.storage_data for result in written.wait()])
        return written


def _write_metadata(folder: Path, shards: str) -> None:
    """Make the metadata in `shards` ready to be moved up into `folder`."""
    metadata = read_metadata(folder / shards)
    for entry in metadata.storage_data.values():
        entry.relative_path = f"{shards}/{entry.relative_path}"
    if absent := sorted(name for name in _files(metadata) if not (folder / name).exists()):
        raise ShardwrightError(
            f"the first rank cannot see {folder / absent[0]}.\n  Save to a file system that all nodes share."
        )
    with (folder / shards / _METADATA).open("wb") as file:
        file.write(checksums.sealed(pickle.dumps(metadata)))
        file.flush()
        os.fsync(file.fileno())
    _sync(folder / shards)


def _files(metadata: Any) -> set[str]:
    return {entry.relative_path for entry in metadata.storage_data.values()}


def _remove_unused_shards(folder: Path) -> None:
    """Remove what failed, killed and replaced saves have left. With unreadable metadata, all is kept."""
    with contextlib.suppress(OSError, ShardwrightError):
        files = _files(read_metadata(folder)) if (folder / _METADATA).exists() else ()
        used = {name.partition("/")[0] for name in files}
        for other in folder.iterdir():
            if other.name not in used and _SHARDS.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)


def write(folder: Path, state: dict[str, Any], group: RankGroup, from_first: bool) -> None:
    """Save `state`. With `from_first`, the first rank writes what several hold. Otherwise they share it."""
    what, is_new = f"save to {folder}", not os.path.exists(folder)
    if not group.rank:
        _remove_unused_shards(folder)
    shards = group.gather(f"shards-{uuid.uuid4().hex}", what)[0]
    try:
        with group.sharing_io_errors(what):
            (folder / shards).mkdir(parents=True, exist_ok=True)
        planner, writer = _SavePlanner(dedup_save_to_lowest_rank=from_first), _ChecksumWriter(folder / shards)
        with progress("Saving", 0, not group.rank) as planner.bar:
            _run(dcp.save, what, group, state, storage_writer=writer, planner=planner)
        with group.sharing_io_errors(what):
            if not group.rank:
                _write_metadata(folder, shards)
    except BaseException as error:
        # Another rank may clean up only if the first one is known to have given up too.
        if not group.rank or type(error) in (ShardwrightError, RankError):
            shutil.rmtree(folder / shards, ignore_errors=True)
            if is_new:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        raise
    with group.sharing_io_errors(what):
        if not group.rank:
            (folder / shards / _METADATA).replace(folder / _METADATA)
            _sync(folder)
            _remove_unused_shards(folder)


def read_metadata(folder: Path) -> Any:
    if not (folder / _METADATA).is_file():
        raise ShardwrightError(
            f"there is no checkpoint in {folder}.\n  Pass a folder that a save finished writing, which has a "
            f"{_METADATA} file. For safetensors, use sw.materialize."
        )
    content = (folder / _METADATA).read_bytes()
    try:
        return pickle.loads(checksums.unsealed(content))
    except Exception as error:
        raise ShardwrightError(
            f"{folder / _METADATA} is damaged: {error}.\n  Nothing was changed. {DAMAGE_REMEDY}"
        ) from error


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


def verify(folder: Path, metadata: Any, keys: Iterable[str], group: RankGroup) -> None:
    """Raise on all ranks unless the bytes of each rank's `keys` are as saved. The ranks share the reading."""
    what = f"read {folder}"
    wanted = group.gather(set(keys), what)
    in_use = set().union(*wanted)
    stored = [(index.fqn, entry) for index, entry in metadata.storage_data.items() if index.fqn in in_use]
    stored.sort(key=lambda item: (item[1].relative_path, item[1].offset))
    start, end = (len(stored) * rank // len(wanted) for rank in (group.rank, group.rank + 1))
    with group.sharing_io_errors(what):
        for key, entry in stored[start:end]:
            if not checksums.is_intact(folder, entry):
                raise ShardwrightError(
                    f"{folder} is damaged: {key!r} in {entry.relative_path} does not match its checksum.\n"
                    f"  Nothing was changed. {DAMAGE_REMEDY}"
                )


def read(folder: Path, state: dict[str, Any], group: RankGroup) -> None:
    """Load into `state`, keyed as the metadata is. Tensors are filled in place, other values replaced."""
    planner = _LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    reader = dcp.FileSystemReader(folder)
    total = sum(own_part(value).nbytes for value in state.values() if isinstance(value, Tensor))
    with progress("Loading", total, not group.rank) as planner.bar:
        _run(dcp.load, f"read {folder}", group, state, storage_reader=reader, planner=planner)
