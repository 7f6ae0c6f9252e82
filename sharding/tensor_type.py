"""A tensor's element type, global shape and layout."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..errors import IRError
from .dtypes import DTYPES, HALVES
from .formatting import format_dims, format_marks
from .limits import MAX_ELEMENTS
from .mesh import Mesh
from .placement import VARYING, WHOLE, Layout, Placement, split
from .sizes import Shape, Size, product, total


def _layout_order(entry: tuple[str, Placement]) -> tuple[int, int, str]:
    axis, placement = entry
    return (0, placement.dim, "") if placement.is_split else (1, 0, axis)


class TensorType(NamedTuple):
    """An element type, a shape, and a `layout` that lists the axes along which it is not whole.

    Splits of one dimension nest in the order listed: each cuts what the ones before it left on
    a rank. `pending` marks the result of a collective that has not been waited for.
    """

    dtype: str
    shape: Shape
    layout: Layout = ()
    pending: bool = False

    def __str__(self) -> str:
        return _text(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def bytes(self) -> Size:
        return self.numel * DTYPES[self.dtype].bytes

    @property
    def widened(self) -> "TensorType":
        """The type with f32 in place of a 16-bit float."""
        return self._replace(dtype="f32") if self.dtype in HALVES else self

    @property
    def whole(self) -> "TensorType":
        return TensorType(self.dtype, self.shape) if self.layout or self.pending else self

    def placement(self, axis: str) -> Placement:
        for name, placement in self.layout:
            if name == axis:
                return placement
        return WHOLE

    def axes_of(self, dim: int) -> tuple[str, ...]:
        """The axes that split `dim`, outermost first."""
        return tuple(axis for axis, placement in self.layout if placement.dim == dim)

    @property
    def home(self) -> Layout:
        """The entry of its layout that puts it on one stage of a pipeline, if there is one."""
        return tuple(entry for entry in self.layout if entry[1].home is not None)

    def with_home(self, home: Layout) -> "TensorType":
        """The type with this `home` in place of its own. No other split nests inside that."""
        tensor = self.without(axis for axis, _ in self.home)
        for axis, placement in home:
            tensor = tensor.placed(axis, placement)
        return tensor

    def is_innermost(self, axis: str) -> bool:
        """Whether no other split is nested in this axis's, so that it can change on its own."""
        placement = self.placement(axis)
        return not placement.is_split or self.axes_of(placement.dim)[-1] == axis

    def without(self, axes: Iterable[str]) -> "TensorType":
        dropped = set(axes)
        return self._replace(layout=tuple(entry for entry in self.layout if entry[0] not in dropped))

    def placed(self, axis: str, placement: Placement) -> "TensorType":
        """The type with `placement` along `axis`. A split nests inside the others of its dimension."""
        layout = [entry for entry in self.layout if entry[0] != axis]
        if placement != WHOLE:
            layout.append((axis, placement))
        return TensorType(self.dtype, self.shape, tuple(sorted(layout, key=_layout_order)), self.pending)

    def permuted(self, order: Sequence[int]) -> "TensorType":
        """The type whose dimension `i` is dimension `order[i]` of this one."""
        result = TensorType(self.dtype, tuple(self.shape[dim] for dim in order))
        for axis, placement in self.layout:
            moved = placement.on_dim(order.index(placement.dim)) if placement.is_split else placement
            result = result.placed(axis, moved)
        return result

    def settled(self) -> "TensorType":
        """The type with every pending reduction done."""
        return self.without(axis for axis, placement in self.layout if placement.is_partial)

    def local_along(self, axis: str, mesh: Mesh) -> "TensorType":
        """What one rank along `axis` holds. The axis must be the outermost of its dimension."""
        placement = self.placement(axis)
        if placement in (WHOLE, VARYING):
            return self
        shape = list(self.shape)
        if placement.is_split:
            size = shape[placement.dim]
            shape[placement.dim] = placement.local_size(size, mesh.size(axis), mesh.rank_symbol(axis))
        return self._replace(shape=tuple(shape)).placed(axis, VARYING)

    def local(self, mesh: Mesh) -> "TensorType":
        """What one rank holds, in sizes that may depend on its coordinates."""
        return _local(self, mesh) if self.layout else self

    def canonical(self, mesh: Mesh) -> "TensorType":
        """The one spelling of this type. Raises if it does not fit the mesh."""
        if len({axis for axis, _ in self.layout}) != len(self.layout):
            raise IRError(f"{self} uses an axis twice.\n  Give each axis one role in a type.")
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            raise IRError(f"{self} has a negative size.")
        if math.prod(size for size in self.shape if isinstance(size, int) and size) >= MAX_ELEMENTS:
            raise IRError(f"{self} has more elements than torch can count.")
        kinds = {placement.kind for _, placement in self.layout if placement.is_partial}
        if len(kinds) > 1 and kinds != {"sum", "avg"}:
            raise IRError(f"{self} has pending reductions whose order would matter.\n  Finish one first.")
        result = local = TensorType(self.dtype, self.shape, (), self.pending)
        for axis, placement in self.layout:
            ways = mesh.size(axis)
            if placement.home is not None and not (self.shape and placement.home < ways):
                raise IRError(f"{self} needs a dimension, and one of the {ways} ranks along {axis!r}.")
            if placement.parts:
                covered, size = total(part.size for part in placement.parts), local.shape[placement.dim]
                if covered != size:
                    raise IRError(f"in {self}, {axis!r} cuts {covered} items of a dimension that has {size}.")
                placement = split(placement.dim, placement.parts, ways)
            result = result.placed(axis, placement)
            local = local.placed(axis, placement).local_along(axis, mesh)
        return result


@lru_cache(maxsize=1 << 12)
def _text(tensor: TensorType) -> str:
    text = f"{tensor.dtype}[{format_dims(tensor.shape, tensor.layout)}]{format_marks(tensor.layout)}"
    return f"{text} pending" if tensor.pending else text


@lru_cache(maxsize=1 << 12)
def _local(tensor: TensorType, mesh: Mesh) -> TensorType:
    for axis, _ in tensor.layout:
        tensor = tensor.local_along(axis, mesh)
    return tensor
