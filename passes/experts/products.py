"""The grouped product that stands for a product of experts."""

from collections.abc import Sequence
from typing import cast

from ...dialects.builder import Builder
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives import GroupedMatmul
from ...dialects.primitives.experts import ExpertProduct
from ...sharding.costs import CostModel
from ..precision.float8 import OwnScales


def grouped_product(
    b: Builder,
    op: Op,
    factors: Sequence[Value],
    ends: Value,
    share: float,
    scales: OwnScales,
    costs: CostModel,
) -> Value:
    """The product of the `factors`' rows, times `share`."""
    (left, right), result = factors, type_of(op.results[0])
    float8, is_gradient = cast(ExpertProduct, op.primitive).float8, result.rank == 3
    scale: list[Value] = []
    if float8:
        (left, first), (right, second) = map(scales.quantized, factors, float8)
        both = b.apply("mul", first, second)
        scale, share = [b.apply("mul", both, share) if share != 1 else both], 1
    # The smallest tensor takes the share, unless its small elements would be lost.
    sizes = [costs.estimate(type_of(x).numel) for x in (left, right)]
    groups = costs.estimate(type_of(ends).numel * result.shape[-2] * result.shape[-1])
    if share != 1 and min(sizes) < groups and result.dtype != "f16":
        scaled = b.apply("mul", left if sizes[0] < sizes[1] else right, share)
        (left, right), share = (scaled, right) if sizes[0] < sizes[1] else (left, scaled), 1
    left = b.transpose(left, (1, 0)) if is_gradient else left
    product = b.one(GroupedMatmul(result.dtype if float8 else ""), left, right, ends, *scale)
    return b.apply("mul", product, share) if share != 1 else product
