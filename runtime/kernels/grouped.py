"""The grouped matrix product as a Triton kernel, for the types and cards that the vendor's does not take."""

# Triton reads annotations as types of its own, so the kernel has none but `tl.constexpr`.
# ruff: noqa: ANN001, ANN201
# pyright: reportArgumentType=false, reportCallIssue=false, reportOperatorIssue=false

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...patches import TRITON_LOCK, default_triton_cache
from ..cache_folder import triton_folder
from ..ops.float8 import has_float8_matmul
from .interpreter import interpret

# By the bytes of an element: a tile's rows, columns and depth, and its warps and stages.
TILES = {1: (128, 128, 128, 8, 3), 2: (128, 128, 64, 8, 3), 4: (64, 64, 32, 4, 3)}


@triton.jit
def grouped_product(
    left, right, ends, scale, out, width, groups,
    left_row, left_step, right_group, right_step, right_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUPS: tl.constexpr,
    SUMS_GROUPS: tl.constexpr, IS_SCALED: tl.constexpr, PRECISION: tl.constexpr, FIXED: tl.constexpr,
):  # fmt: skip
    """One tile of the result. Groups cut the depth if it `SUMS_GROUPS`, and otherwise the rows.

    `FIXED` is the size of the other. No argument depends on the routing, so a new one compiles nothing.
    """
    across = tl.cdiv(width, COLUMNS)
    tile, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    each = tl.arange(0, GROUPS)
    stops = tl.load(ends + each, each < groups, other=0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < groups), other=0)
    if SUMS_GROUPS:
        group = tile // tl.cdiv(FIXED, ROWS)
        top, bottom = tile % tl.cdiv(FIXED, ROWS) * ROWS, FIXED
        first, last = tl.sum(tl.where(each == group, starts, 0)), tl.sum(tl.where(each == group, stops, 0))
        out += group.to(tl.int64) * FIXED * width
    else:
        tiles = (stops - starts + ROWS - 1) // ROWS
        group = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32))
        skipped = tl.sum(tl.where(each < group, tiles, 0))
        top = tl.sum(tl.where(each == group, starts, 0)) + (tile - skipped) * ROWS
        bottom = tl.sum(tl.where(each == group, stops, 0))
        first, last = 0, FIXED
        right += group.to(tl.int64) * right_group
    if top < bottom:
        row = (top + tl.arange(0, ROWS)).to(tl.int64)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(first, last, DEPTH):
            step = (start + tl.arange(0, DEPTH)).to(tl.int64)
            has_left = (row < bottom)[:, None] & (step < last)[None, :]
            has_right = (step < last)[:, None] & (column < width)[None, :]
            a = tl.load(left + row[:, None] * left_row + step[None, :] * left_step, has_left, other=0.0)
            b = tl.load(
                right + step[:, None] * right_step + column[None, :] * right_column, has_right, other=0.0
            )
            total = tl.dot(a, b, total, input_precision=PRECISION, max_num_imprecise_acc=DEPTH)
        if IS_SCALED:
            total *= tl.load(scale)
        is_inside = (row < bottom)[:, None] & (column < width)[None, :]
        tl.store(out + row[:, None] * width + column[None, :], total.to(out.dtype.element_ty), is_inside)


def launch_arguments(
    left: Tensor, right: Tensor, ends: Tensor, scale: Tensor | None, out: Tensor
) -> tuple[int, tuple[Any, ...], tuple[Any, ...], dict[str, int]]:
    """The number of programs, the arguments, the constants and the compiler's options."""
    rows, columns, step, warps, stages = TILES[left.element_size()]
    (height, depth), width, groups, sums_groups = left.shape, right.shape[-1], len(ends), right.dim() == 2
    # Each group may leave one tile part empty.
    down = groups * triton.cdiv(height, rows) if sums_groups else height // rows + groups
    strides = *left.stride(), *[0] * sums_groups, *right.stride()
    values = left, right, ends.contiguous(), out if scale is None else scale, out, width, groups, *strides
    is_exact = left.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    constants = rows, columns, step, triton.next_power_of_2(groups), sums_groups, scale is not None
    constants += "ieee" if is_exact else None, height if sums_groups else depth
    return down * triton.cdiv(width, columns), values, constants, {"num_warps": warps, "num_stages": stages}


def multiply_groups(left: Tensor, right: Tensor, ends: Tensor, scale: Tensor | None, out: Tensor) -> Tensor:
    """Fill the dense `out`. CPU tensors of f32 or f16 run in Triton's interpreter."""
    if not out.numel() or not len(ends):
        return out
    if left.element_size() == 1 and not has_float8_matmul(left.device):
        # It holds every float8 number.
        left, right = left.half(), right.half()
    programs, values, constants, options = launch_arguments(left, right, ends, scale, out)
    if left.is_cpu:
        interpret(grouped_product, (programs, 1, 1), values, constants)
        return out
    default_triton_cache(triton_folder)
    with TRITON_LOCK, torch.cuda.device(left.device):
        grouped_product[(programs,)](*values, *constants, **options)
    return out
