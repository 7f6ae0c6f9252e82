"""Data loaders that give each rank its rows of the batch that one process would get."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .batch_ranks import BatchRanks, Rows

_KEPT = ("num_workers", "pin_memory", "drop_last", "timeout", "multiprocessing_context", "generator")
_KEPT += ("prefetch_factor", "persistent_workers")


class RowSplit(NamedTuple):
    """Which of `count` even parts of a global batch is this rank's."""

    count: int
    index: int

    def rows(self, total: int) -> Rows:
        return tuple(total // self.count + (index < total % self.count) for index in range(self.count))

    def own(self, total: int) -> slice:
        """Its rows, or the first row as a filler if it has none."""
        rows = self.rows(total)
        start = sum(rows[: self.index])
        return slice(start, start + rows[self.index]) if rows[self.index] else slice(0, 1)


class OwnRows(Dataset[Any]):
    """A dataset that loads only this rank's rows of a global batch, and leaves None for the others."""

    def __init__(self, dataset: Any, split: RowSplit) -> None:
        self.dataset, self._split = dataset, split

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        examples, own = [None] * len(indices), self._split.own(len(indices))
        fetch = getattr(self.dataset, "__getitems__", None)
        examples[own] = fetch(indices[own]) if fetch else [self.dataset[index] for index in indices[own]]
        return examples


class RankBatch(NamedTuple):
    """What a worker makes of a global batch: this rank's part, and the number of rows of each part."""

    batch: Any
    rows: Rows


def _padded_like(batch: Any, whole: Any, own: slice, total: int) -> Any:
    """The rank's `batch` with the padding that its rows have in the `whole` one, if rows stay rows."""
    if not isinstance(batch, Mapping) or batch.keys() != whole.keys():
        return batch
    keys = [key for key, x in batch.items() if isinstance(x, Tensor) and x.shape[1:] != whole[key].shape[1:]]
    if all((len(batch[key]), len(whole[key])) == (own.stop - own.start, total) for key in keys):
        for key in keys:
            batch[key] = whole[key][own].clone()  # pyright: ignore[reportIndexIssue]
    return batch


def _collate(
    collate: Callable[..., Any], split: RowSplit, pads_alike: bool, examples: list[Any]
) -> RankBatch:
    own = split.own(total := len(examples))
    batch = collate(examples[own])
    if pads_alike and split.count > 1:
        batch = _padded_like(batch, collate(examples), own, total)
    return RankBatch(batch, split.rows(total))


class RankLoader(DataLoaderShard):
    """A prepared loader that gives peers the same batch, and tells `ranks` the rows of the current one."""

    ranks: BatchRanks

    @staticmethod
    def of(prepared: Any, ranks: BatchRanks) -> "RankLoader":
        loader = object.__new__(RankLoader)
        vars(loader).update(vars(prepared), ranks=ranks)
        return loader

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        ranks, device = self.ranks, self.device
        batches, rows = super().__iter__(), None
        try:
            while True:
                # Peers exchange the batch while it is on the host.
                self.device = None
                try:
                    batch = ranks.from_first_peer(next(batches))
                except StopIteration:
                    return
                finally:
                    self.device = device
                batch, rows = batch if isinstance(batch, RankBatch) else (batch, None)
                ranks.rows = rows
                yield batch if device is None else send_to_device(batch, device, self._non_blocking)
        finally:
            # The garbage collector may close this while another loader's batch is the current one.
            if ranks.rows is rows:
                ranks.rows = None


def can_split_rows(loader: Any) -> bool:
    """Whether it makes batches of one size itself, as it does unless it has a batch sampler of its own."""
    return loader.batch_size is not None and not isinstance(loader.sampler, torch.utils.data.BatchSampler)


def _global_loader(loader: Any, ranks: BatchRanks, is_global: bool, pads_alike: bool) -> DataLoader[Any]:
    split, is_stream = RowSplit(ranks.count, ranks.index), isinstance(loader.dataset, IterableDataset)
    seeding = loader.worker_init_fn
    if isinstance(seeding, partial) and "rank" in seeding.keywords:
        seeding = partial(seeding, rank=ranks.index)
    return DataLoader(
        loader.dataset if is_stream or pads_alike else OwnRows(loader.dataset, split),
        batch_size=loader.batch_size * (1 if is_global else ranks.count),
        sampler=None if is_stream else loader.sampler,
        collate_fn=partial(_collate, loader.collate_fn, split, pads_alike),
        worker_init_fn=seeding,
        **{name: getattr(loader, name) for name in _KEPT},
    )


def prepared_loader(
    accelerator: Any, loader: Any, ranks: BatchRanks, on_device: bool, splits_rows: bool, pads_alike: bool
) -> RankLoader:
    """With `splits_rows`, no row is seen twice. Otherwise Accelerate fills the last batch from the first."""
    options = {"num_processes": ranks.count, "process_index": ranks.index}
    options |= {"split_batches": accelerator.split_batches, "rng_types": list(accelerator.rng_types)}
    if splits_rows:
        is_seeded = (
            accelerator.use_seedable_sampler and type(loader.sampler) is torch.utils.data.RandomSampler
        )
        draws = not is_seeded and getattr(loader.sampler, "generator", True) is None
        # All ranks must draw one order.
        options = {"num_processes": 1, "process_index": 0, "rng_types": ["torch"] if draws else None}
        loader = _global_loader(loader, ranks, accelerator.split_batches, pads_alike)
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        put_on_device=on_device,
        dispatch_batches=False,
        even_batches=accelerator.even_batches,
        use_seedable_sampler=accelerator.use_seedable_sampler,
        data_seed=accelerator.dataloader_config.data_seed,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
        **options,  # pyright: ignore[reportArgumentType]
    )
    return RankLoader.of(prepared, ranks)
