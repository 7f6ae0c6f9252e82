"""What an adapted `Accelerator` gathers: one value for each batch, and nothing of filler rows."""

from typing import Any

from accelerate.utils import recursively_apply
from torch import Tensor

from .batch_ranks import BatchRanks


class GlobalLoss(Tensor):
    """The loss of a global batch. A trainer repeats it for each row, and gathers that."""


class BatchScalars(Tensor):
    """A scalar from each batch, when some have more rows than others. Their mean goes by `shares`."""

    shares: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("mean", "nanmean") and len(args) == 1 and not kwargs:
            return (args[0] * args[0].shares).sum()
        return Tensor.__torch_function__(func, (), args, kwargs or {})


def gather(data: Any, ranks: BatchRanks) -> Any:
    def one(tensor: Tensor) -> Tensor:
        if isinstance(tensor, GlobalLoss):
            return tensor.as_subclass(Tensor).repeat(ranks.count)
        gathered, shares = ranks.gather(tensor), [share for share in ranks.shares if share]
        if tensor.dim() == 0 and tensor.is_floating_point() and len(set(shares)) > 1:
            gathered = gathered.as_subclass(BatchScalars)
            gathered.shares = tensor.new_tensor(shares, device=gathered.device)
        return gathered

    return recursively_apply(one, data, error_on_other_type=True)


def gather_object(items: Any, ranks: BatchRanks) -> list[Any]:
    return [item for batch in ranks.gather_items(items, "gather objects") for item in batch]


def gather_for_metrics(data: Any, ranks: BatchRanks, as_objects: bool, repeated_after: int) -> Any:
    """Rows beyond `repeated_after`, if that is positive, are those with which Accelerate filled the batch."""
    others: list[Any] = []
    recursively_apply(others.append, data, test_type=lambda x: not isinstance(x, Tensor))
    if ranks.rows is not None:
        repeated_after = sum(ranks.rows) if isinstance(data, GlobalLoss) else 0
    kept = slice(repeated_after if repeated_after > 0 else None)
    if (as_objects or others) and not isinstance(data, GlobalLoss):
        return gather_object(data, ranks)[kept]
    gathered = gather(data, ranks)
    return recursively_apply(lambda x: x[kept], gathered) if repeated_after > 0 else gathered


def reduce(data: Any, ranks: BatchRanks, reduction: str) -> Any:
    def one(tensor: Tensor) -> Tensor:
        stacked = ranks.gather(tensor[None])
        if reduction == "max":
            return stacked.amax(0)
        total = stacked.sum(0, dtype=tensor.dtype)
        return total / len(stacked) if reduction == "mean" else total

    return recursively_apply(one, data, error_on_other_type=True)
