"""The sorts, counts and row moves of a mixture of experts. On a GPU, none of them waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def _pairs_by_rank(choices: Tensor, experts: int, ranks: int) -> Tensor:
    """For each rank and token, how many of the token's experts the rank holds."""
    holders = choices.clamp(0, experts - 1).div_(-(-experts // ranks), rounding_mode="floor").t()
    return choices.new_zeros((ranks, len(choices))).scatter_add_(0, holders, torch.ones_like(holders))


def counts_by_rank(choices: Tensor, experts: int, ranks: int, to_all: bool) -> Tensor:
    """How many tokens and how many pairs go to each rank."""
    pairs = _pairs_by_rank(choices, experts, ranks)
    tokens = pairs.new_full((ranks,), len(choices)) if to_all else pairs.count_nonzero(1)
    return torch.stack([tokens, pairs.sum(1)], 1)


def route_totals(route: Tensor) -> tuple[int, int, int]:
    (sent, _), (arriving, rows) = route.sum(1).tolist()
    return sent, arriving, rows


def pack_tokens(choices: Tensor, experts: int, ranks: int, rows: int) -> tuple[Tensor, Tensor]:
    goes = _pairs_by_rank(choices, experts, ranks).bool()
    places = torch.where(goes, goes.view(-1).cumsum(0).view_as(goes) - 1, -1).t()
    if ranks > choices.shape[1]:
        places = places.topk(choices.shape[1]).values
    return goes.nonzero_static(size=rows)[:, 1].contiguous(), places.contiguous()


def sort_pairs(choices: Tensor, experts: int, first: int, count: int, rows: int) -> tuple[Tensor, ...]:
    keys = choices.reshape(-1).clamp(0, experts)
    if count != experts:
        # The last expert's rank also gets the pairs that have no expert.
        end = first + count + (count > 0 and first + count == experts)
        keys = torch.where((keys >= first) & (keys < end), keys, experts + 1)
    keys, order = (part[:rows] for part in keys.int().sort(stable=True))
    limits = torch.arange(first + 1, first + count + 1, dtype=keys.dtype, device=keys.device)
    places = order.new_full((choices.numel(),), -1).scatter_(
        0, order, torch.arange(rows, device=order.device)
    )
    ends = torch.searchsorted(keys, limits, out_int32=True)
    return order, order // choices.shape[1], ends, places.view(choices.shape)


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    shape, exists = (len(places), *rows.shape[1:]), places >= 0
    if not rows.numel() or not places.numel():
        return rows.new_zeros(shape)
    if rows.is_cpu and rows.dtype in (torch.float32, torch.float64):
        counts = exists.sum(1)
        starts = counts.cumsum(0).sub_(counts)
        return embedding_bag(places[exists], rows.reshape(len(rows), -1), starts, mode="sum").view(shape)
    wide = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else rows.dtype
    total, flat = rows.new_zeros(shape, dtype=wide).view(len(places), -1), rows.reshape(len(rows), -1)
    for column, is_there in zip(places.clamp(min=0).t(), exists.t()):
        total += flat.index_select(0, column).masked_fill_(~is_there[:, None], 0)
    return total.to(rows.dtype).view(shape)
