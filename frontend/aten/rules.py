"""Sharding rules for ATen ops that stay opaque: which of their dimensions are independent."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ...dialects.literals import PortRef, Scalar
from ...sharding.sizes import Size, product
from ...sharding.tensor_type import TensorType
from ..trace import aten

PortLabels: TypeAlias = list[list[str]]


@dataclass
class Site:
    """A call of an opaque op. A rule may replace an argument that states a size with that size on a rank."""

    op: Any
    named: dict[str, Any]
    operands: Sequence[TensorType]
    results: Sequence[TensorType]
    flops: Size = 0
    is_pointwise: bool = False

    @property
    def ports(self) -> list[TensorType]:
        return [*self.operands, *self.results]

    def flag(self, name: str) -> bool:
        return self.named.get(name) == Scalar.of(True)

    def dims(self, name: str = "dim") -> list[int]:
        """The dimensions that an argument names. None, or none, means all."""
        value, rank = self.named.get(name), max(1, self.operands[0].rank)
        listed = [value] if isinstance(value, int) else value or range(rank)
        return [dim % rank for dim in listed]

    def sizes_of_result(self) -> tuple[PortRef, ...]:
        return tuple(PortRef(len(self.operands), dim) for dim in range(self.results[0].rank))


Maker: TypeAlias = Callable[[Site], PortLabels | None]
_RULES: dict[Any, Maker] = {}


def _rule(names: str) -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        _RULES.update({getattr(aten, name): maker for name in names.split() if hasattr(aten, name)})
        return maker

    return register


def _independent(site: Site, dims: Collection[int]) -> PortLabels:
    """Label those of `dims`, counted from the left, that all ports have alike. Scalars need none."""
    ports = [tensor for port, tensor in enumerate(site.ports) if tensor.rank or port >= len(site.operands)]
    shared = [d for d in dims if all(d < t.rank and t.shape[d] == ports[0].shape[d] for t in ports)]
    return [[f"d{dim}" if dim in shared else "_" for dim in range(tensor.rank)] for tensor in site.ports]


def _all_but(site: Site, dims: Collection[int]) -> PortLabels:
    return _independent(site, [dim for dim in range(site.operands[0].rank) if dim not in dims])


@_rule(
    "elu_backward hardtanh_backward hardswish hardswish_backward hardsigmoid_backward leaky_relu_backward "
    "mish_backward softplus_backward softshrink_backward hardshrink_backward log_sigmoid_backward "
    "floor_divide leaky_relu "
    "_prelu_kernel _prelu_kernel_backward complex polar _conj _conj_physical _neg_view"
)
def _pointwise(site: Site) -> PortLabels | None:
    shape = site.results[0].shape
    fits = all(size in (1, full) for t in site.ports for size, full in zip(t.shape[::-1], shape[::-1]))
    if (
        not fits
        or any(t.shape != shape for t in site.results)
        or any(t.rank > len(shape) for t in site.operands)
    ):
        return None
    site.is_pointwise = torch.Tag.pointwise in site.op.tags
    return [[f"d{dim}" for dim in range(len(shape) - tensor.rank, len(shape))] for tensor in site.ports]


@_rule(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits "
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward "
    "binary_cross_entropy_backward"
)
def _unreduced_loss(site: Site) -> PortLabels | None:
    return _pointwise(site) if site.named["reduction"] == 0 else None


@_rule(
    "cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward gather scatter scatter_add "
    "scatter_reduce slice_scatter"
)
def _along_dim(site: Site) -> PortLabels | None:
    return _all_but(site, site.dims())


@_rule("flip roll")
def _along_dims(site: Site) -> PortLabels | None:
    return _all_but(site, site.dims("dims"))


@_rule("slice_backward")
def _strided_slice_backward(site: Site) -> PortLabels | None:
    site.named["input_sizes"] = site.sizes_of_result()
    return _all_but(site, site.dims())


@_rule("tril triu")
def _matrices(site: Site) -> PortLabels | None:
    return _independent(site, range(site.operands[0].rank - 2))


@_rule(
    "argmax argmin max min any all prod logsumexp amax amin sum nansum mean var std kthvalue median "
    "mode aminmax"
)
def _reduction(site: Site) -> PortLabels | None:
    if len(site.operands) > 1:
        return _pointwise(site)
    dims, rank = site.dims(), site.operands[0].rank
    labels = ["_" if dim in dims else f"d{dim}" for dim in range(rank)]
    kept = labels if site.results[0].rank == rank else [label for label in labels if label != "_"]
    return [labels, *[kept] * len(site.results)] if all(t.rank == len(kept) for t in site.results) else None


@_rule("index_select index_add index_copy index_fill index_reduce")
def _indexed_along_dim(site: Site) -> PortLabels | None:
    (dim,), rank, index = site.dims(), site.operands[0].rank, site.named["index"].port
    labels = [["_" if d == dim else f"d{d}" for d in range(tensor.rank)] for tensor in site.ports]
    labels[index] = ["_"] * site.operands[index].rank
    if site.op.overloadpacket is aten.index_select and rank and labels[index]:
        labels[index][0] = labels[-1][dim] = "picked"
    return labels


def _advanced_indexing(site: Site) -> tuple[list[str], list[list[str]], list[str]] | None:
    """PortLabels for the indexed tensor, for each index, and for what the indices select."""
    indices = site.named["indices"]
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    tensors = [site.operands[indices[dim].port] for dim in dims]
    if not dims or any(tensor.dtype in ("bool", "u8") for tensor in tensors):
        return None
    picked = [f"i{dim}" for dim in range(max(tensor.rank for tensor in tensors))]
    base = ["_" if dim in dims else f"d{dim}" for dim in range(site.operands[0].rank)]
    others = [label for label in base if label != "_"]
    at = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
    return (
        base,
        [picked[len(picked) - tensor.rank :] for tensor in tensors],
        others[:at] + picked + others[at:],
    )


@_rule("index _unsafe_index")
def _index(site: Site) -> PortLabels | None:
    found = _advanced_indexing(site)
    return found and [found[0], *found[1], found[2]]


@_rule("index_put _unsafe_index_put")
def _index_put(site: Site) -> PortLabels | None:
    found, rank = _advanced_indexing(site), site.operands[-1].rank
    if found is None or rank > len(found[2]):
        return None
    base, indices, selected = found
    values = ["_" if label.startswith("i") else label for label in selected[len(selected) - rank :]]
    return [base, *(["_"] * len(index) for index in indices), values, base]


def _spatial_rank(site: Site) -> int:
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in site.op.overloadpacket.__name__)


_WINDOWS = (
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d "
    "adaptive_max_pool2d adaptive_max_pool3d reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d "
    "replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_linear1d "
    "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"
)


@_rule(" ".join(f"{name} {name}_backward" for name in _WINDOWS.split()))
def _windows(site: Site) -> PortLabels | None:
    if "input_size" in site.named:
        site.named["input_size"] = site.sizes_of_result()
    return _independent(site, range(site.operands[0].rank - _spatial_rank(site)))


@_rule("constant_pad_nd")
def _pad(site: Site) -> PortLabels | None:
    return _independent(site, range(site.operands[0].rank - len(site.named["pad"]) // 2))


@_rule("native_group_norm native_group_norm_backward")
def _group_norm(site: Site) -> PortLabels | None:
    site.named["N"] = PortRef(0, 0)
    return [["batch" if tensor.rank > 1 else "_"] + ["_"] * (tensor.rank - 1) for tensor in site.ports]


def _convolution_labels(site: Site, x: int, weight: int, y: int, has_bias: bool) -> tuple[list[str], ...]:
    """The labels of the input, the weight and the output. Their ports are `x`, `weight` and `y`."""
    groups, kernel = site.named["groups"], site.ports[weight].shape
    inner, outer = ("_" if has_bias else "inner"), "outer"
    of_weight = [inner, outer] if site.flag("transposed") else [outer, inner]
    if groups != 1:
        # Cuts must fall between groups, so one side must have a single channel in each.
        port = next((port for port in (x, y) if site.ports[port].shape[1] == groups), None)
        inner = outer = "_" if port is None else "group"
        of_weight, site.named["groups"] = [inner, "_"], groups if port is None else PortRef(port, 1)
    site.flops = 2 * product(kernel[1:]) * site.ports[x if site.flag("transposed") else y].numel
    space = ["_"] * (len(kernel) - 2)
    return ["batch", inner, *space], [*of_weight, *space], ["batch", outer, *space]


@_rule("convolution")
def _convolution(site: Site) -> PortLabels | None:
    has_bias = len(site.operands) == 3
    x, weight, y = _convolution_labels(site, 0, 1, len(site.operands), has_bias)
    return [x, weight, [y[1]], y] if has_bias else [x, weight, y]


@_rule("convolution_backward")
def _convolution_backward(site: Site) -> PortLabels | None:
    wanted = [flag == Scalar.of(True) for flag in site.named["output_mask"]]
    x, weight, y = _convolution_labels(site, 1, 2, 0, has_bias=wanted[2])
    if site.named["bias_sizes"] is not None:
        site.named["bias_sizes"] = (PortRef(0, 1),)
    results = [labels for labels, flag in zip((x, weight, [y[1]]), wanted) if flag]
    return [y, x, weight, *results] if len(results) == len(site.results) else None


def rule_for(site: Site) -> str:
    """The rule's text, or "" if the op needs its operands whole."""
    maker = _RULES.get(site.op.overloadpacket) or (
        _pointwise if torch.Tag.pointwise in site.op.tags else None
    )
    labels = maker(site) if maker and site.operands and site.results else None
    if not labels or [len(port) for port in labels] != [tensor.rank for tensor in site.ports]:
        return ""
    ports = [" ".join(port) for port in labels]
    return f"{', '.join(ports[: len(site.operands)])} -> {', '.join(ports[len(site.operands) :])}"
