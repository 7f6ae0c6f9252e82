"""Evaluates the formula of a mask: on its operands, or on bounds of their blocks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...sharding.dtypes import DTYPES

_BITWISE = {"and", "or", "xor", "not"}
_SWAPPED = {"gt": "lt", "ge": "le"}
# Sums of integers up to this size are exact in float64.
_LARGEST_EXACT = 1 << 40


def evaluated(formula: Any, operands: Sequence[Tensor]) -> Tensor:
    if type(formula) is int:
        return operands[formula]
    name, *parts = formula
    if name == "cast":
        return evaluated(parts[1], operands).to(getattr(torch, DTYPES[parts[0]].torch_name))
    function = getattr(torch, f"bitwise_{name}" if name in _BITWISE else name)
    return function(*(evaluated(part, operands) for part in parts))


class Bounds(NamedTuple):
    """The least and the most that values of `dtype` may be, in float64. NaN stands for anything."""

    least: Tensor
    most: Tensor
    dtype: torch.dtype


def block_bounds(operand: Tensor, queries: Tensor, keys: Tensor) -> Bounds:
    """Over all heads, for each row and block. `queries` and `keys` give the block of each position."""
    values = operand.double().reshape(operand.shape or (1,) * 4)
    if not operand.is_floating_point():
        values = values.masked_fill(values.abs() > _LARGEST_EXACT, math.nan)
    sides = []
    for side, how in ((values.amin(1), "amin"), (values.amax(1), "amax")):
        for dim, blocks in ((1, queries), (2, keys)):
            if side.shape[dim] > 1:
                index = blocks.to(side.device).view((-1, 1)[: 3 - dim]).expand(side.shape)
                shape = (*side.shape[:dim], int(blocks[-1]) + 1, *side.shape[dim + 1 :])
                side = side.new_empty(shape).scatter_reduce_(dim, index, side, how, include_self=False)
        sides.append(side)
    return Bounds(sides[0], sides[1], operand.dtype)


def _truth(always: Tensor, never: Tensor) -> Bounds:
    return Bounds(always.double(), (~never).double(), torch.bool)


def _anything(like: Tensor, dtype: torch.dtype) -> Bounds:
    least, most = (0, 1) if dtype == torch.bool else (math.nan, math.nan)
    return Bounds(like.new_full((), least), like.new_full((), most), dtype)


def _compared(name: str, a: Bounds, b: Bounds) -> Bounds:
    if name in _SWAPPED:
        return _compared(_SWAPPED[name], b, a)
    if name == "lt":
        return _truth(a.most < b.least, a.least >= b.most)
    if name == "le":
        return _truth(a.most <= b.least, a.least > b.most)
    equal, apart = (a.most <= b.least) & (b.most <= a.least), (a.most < b.least) | (b.most < a.least)
    return _truth(equal, apart) if name == "eq" else _truth(apart, equal)


def _chosen(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    def side(first: Tensor, second: Tensor, either: Tensor) -> Tensor:
        return torch.where(condition.least == 1, first, torch.where(condition.most == 0, second, either))

    least, most = torch.minimum(a.least, b.least), torch.maximum(a.most, b.most)
    return Bounds(side(a.least, b.least, least), side(a.most, b.most, most), a.dtype)


def bounded(formula: Any, operands: Sequence[Bounds]) -> Bounds:
    """Bounds on what `evaluated` gives for operands within these."""
    if type(formula) is int:
        return operands[formula]
    name, *parts = formula
    if name == "cast":
        a, dtype = bounded(parts[1], operands), getattr(torch, DTYPES[parts[0]].torch_name)
        if dtype == torch.bool:
            return _truth((a.least > 0) | (a.most < 0), (a.least == 0) & (a.most == 0))
        return a._replace(dtype=dtype) if a.dtype == torch.bool else _anything(a.least, dtype)
    given = [bounded(part, operands) for part in parts]
    a, b = given[0], given[-1]
    match name, a.dtype:
        case "eq" | "ne" | "lt" | "le" | "gt" | "ge", _:
            return _compared(name, a, b)
        case "where", _:
            return _chosen(*given)
        case "not", torch.bool:
            return Bounds(1 - a.most, 1 - a.least, a.dtype)
        case "and" | "or", torch.bool:
            pick = torch.minimum if name == "and" else torch.maximum
            return Bounds(pick(a.least, b.least), pick(a.most, b.most), a.dtype)
        case "add", torch.int64:
            return Bounds(a.least + b.least, a.most + b.most, a.dtype)
        case "sub", torch.int64:
            return Bounds(a.least - b.most, a.most - b.least, a.dtype)
        case "abs", torch.int64:
            least = torch.maximum(a.least, -a.most).clamp(min=0)
            return Bounds(least, torch.maximum(-a.least, a.most), a.dtype)
    return _anything(a.least, a.dtype)
