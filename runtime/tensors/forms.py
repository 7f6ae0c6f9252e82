"""What stands behind a `WholeDTensor`: its shard, how that lies in the whole, and the way between the two."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ... import torch_internals as internals
from ...sharding.tensor_type import Layout, TensorType
from ..comm.communicator import Communicator
from ..comm.sections import SECTIONS
from .dtensors import boxes, cut_of, gather, local_shape, placements_of
from .requests import OwnGradient, Wanted, averaged, request_average, request_gather
from .sources import Derived, Named, Source, named


class ParameterRule(NamedTuple):
    """What the plan says of a parameter in eager code. Along `local_axes` ranks have their own batches."""

    local_axes: tuple[str, ...] = ()
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None


@lru_cache(maxsize=64)
def _communicator(device_mesh: DeviceMesh, local_axes: tuple[str, ...], identity: int) -> Communicator:
    return Communicator.on(device_mesh, local_axes)


class ShardForm:
    """A shape and its layout on a mesh. Tensors of one form combine shard by shard.

    Only what comes from parameters has a `rule`. An output of a compiled call has none.
    """

    # `whole.py` sets them, since the classes' ops need this file.
    tensor_class: ClassVar[Any] = None
    view_class: ClassVar[Any] = None

    def __init__(
        self, shape: tuple[int, ...], layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule | None
    ) -> None:
        self.shape, self.layout, self.device_mesh, self.rule = shape, layout, device_mesh, rule
        self.type = TensorType("f32", shape, layout)
        self.split_axes = tuple(axis for axis, placement in layout if placement.is_split)
        self.local_axes = rule.local_axes if rule else ()
        self._specs: dict[torch.dtype, Any] = {}

    @cached_property
    def rt(self) -> Communicator:
        return _communicator(self.device_mesh, self.local_axes, id(self.device_mesh))

    @cached_property
    def scalar(self) -> "ShardForm":
        return self.unsplit(())

    @cached_property
    def _boxes(self) -> list[tuple[tuple[slice, ...], ...]]:
        return list(boxes(self.type, self.rt.mesh, self.rt.coordinate))

    def unsplit(self, shape: Sequence[int]) -> "ShardForm":
        return form_of(tuple(shape), (), self.device_mesh, self.rule)

    def spec(self, dtype: torch.dtype) -> Any:
        if dtype not in self._specs:
            placements, _ = placements_of(self.type, self.rt.mesh)
            self._specs[dtype] = internals.new_spec(self.device_mesh, placements, self.shape, dtype)
        return self._specs[dtype]

    def wrap(self, local: Tensor, origin: str = "") -> Any:
        """The tensor of which this rank holds `local`."""
        spec = self._specs.get(local.dtype) or self.spec(local.dtype)
        tensor = internals.new_dtensor(self.tensor_class, local, spec)
        tensor.contents = Contents(local, self, origin)
        return tensor

    @cached_property
    def rests_split(self) -> bool:
        """Whether ranks with other batches hold a part of it."""
        return self.rt.has_other_batches and not set(self.split_axes).isdisjoint(self.local_axes)

    def gather(
        self, local: Tensor, dtype: torch.dtype | None = None, source: Source | None = None, origin: str = ""
    ) -> Tensor:
        """The whole tensor, which is `local` itself if nothing is split.

        With a `source`, ranks that have no use for it send their shards all the same.
        """
        if not self.split_axes or local.is_meta:
            return (
                local.new_empty(self.shape, dtype=dtype)
                if self.split_axes
                else local.to(dtype or local.dtype)
            )
        if source is not None and self.rests_split and not SECTIONS.depth:
            (whole,) = request_gather(self.rt, [Wanted(source, dtype or local.dtype)])
        else:
            what = str(source or "") or (origin and f"a tensor that goes with {origin}")
            whole = gather(local.to(self.rt.device, dtype), self.type, self.rt, what)
        return whole.to(local.device)

    def take(self, whole: Tensor) -> Tensor:
        """A copy of this rank's shard of `whole`."""
        local = whole.new_empty(local_shape(self.type, self.rt.mesh, self.rt.coordinate))
        self.put(whole, local)
        return local

    def put(self, whole: Tensor, local: Tensor) -> None:
        for place, local_place in self._boxes:
            local[local_place] = whole[place]

    def averaged(self, own: Tensor, source: Named | None = None, obstacle: Any = str) -> Tensor:
        """This rank's shard of the mean, over the ranks with their own batches, of a whole gradient.

        That of the parameter `source` is zero if the ranks take different paths: the mean comes later.
        """
        rt, tensor = self.rt, self.type.whole
        if own.is_meta or not self.local_axes:
            return self.take(own)
        for axis, placement in self.layout:
            if axis not in self.local_axes:
                own = rt.shard(axis, own, cut_of(tensor, axis, placement, rt))  # pyright: ignore
                tensor = tensor.placed(axis, placement)
        if source is not None and rt.has_other_batches and not SECTIONS.depth:
            means = request_average(rt, {source: own}, True, obstacle)
            shape = local_shape(self.type, rt.mesh, rt.coordinate)
            return own.new_zeros(shape) if means is None else means[source].to(own)
        with rt.agreed(
            self.local_axes, f"the average of a gradient {list(self.shape)}", (self.type, own.dtype)
        ):
            return averaged({None: self.term(own, own.dtype)})[None].to(own)

    def term(self, own: Tensor | None, dtype: torch.dtype) -> OwnGradient:
        return OwnGradient(self.rt, self.type, own, self._reduce_dtype(dtype))

    def averaged_replicas(self, local: Tensor) -> Tensor:
        """The mean of a shard's gradient over the ranks that hold that shard and have their own batches."""
        dtype = local.dtype
        for axis in self.local_axes:
            if axis not in self.split_axes:
                wide = local.to(self._reduce_dtype(dtype)).contiguous()
                (local,) = self.rt.all_reduce(axis, [wide], ["avg"], 0).wait()
        return local.to(dtype).contiguous()

    def _reduce_dtype(self, dtype: torch.dtype) -> torch.dtype:
        asked = self.rule.reduce_dtype if self.rule and dtype.is_floating_point else None
        return asked or torch.promote_types(dtype, torch.float32)


@lru_cache(maxsize=4096)
def _form(
    shape: tuple[int, ...], layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule | None, identity: int
) -> ShardForm:
    return ShardForm(shape, layout, device_mesh, rule)


def form_of(
    shape: tuple[int, ...], layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule | None
) -> ShardForm:
    # Equal meshes may have different process groups.
    return _form(shape, layout, device_mesh, rule, id(device_mesh))


class Derivation(NamedTuple):
    """A tensor's `source`, which holds while it and its `operands` have the `versions` that they had."""

    source: Derived
    operands: tuple["Contents", ...]
    versions: list[int]
    ops: int

    @staticmethod
    def versions_of(contents: Sequence["Contents"]) -> list[int]:
        return [item.version for item in contents]

    def is_current(self, result: "Contents") -> bool:
        return self.versions == self.versions_of((*self.operands, result))


class Contents:
    """The memory of a `WholeDTensor`, which its `.data`, its detached forms and its views share.

    `form` is None unless `local` is a shard of a value that all ranks agree on. That leaves views, and
    tensors into which the ranks have written values of their own. Those are whole, and `home` is their form.

    `origin` names the parameters that it is, or comes from, or is the gradient of. Ranks compare it before
    they combine their shards, since shapes alone do not tell one head from another.
    """

    __slots__ = ("derivation", "form", "home", "is_parameter", "local", "origin", "writes")

    def __init__(self, local: Tensor, form: ShardForm, origin: str = "") -> None:
        self.local, self.home, self.origin, self.is_parameter, self.writes = local, form, origin, False, 0
        self.form: ShardForm | None = form
        # How other ranks can make their shards of it, if it was derived where paths may differ.
        self.derivation: Derivation | None = None

    @property
    def version(self) -> int:
        """It grows with each write, also with one through `.data`, which autograd does not count."""
        return self.writes + internals.versions([self.local])[0]

    def move(self, local: Tensor, form: ShardForm) -> None:
        """Hold the same value in another layout."""
        version, self.local, self.home, self.form = self.version, local, form, form
        self.writes += version - self.version

    @property
    def root(self) -> "Contents":
        return self

    def seen_in(self, whole: Tensor) -> Tensor:
        """This tensor, given the whole of its `root`."""
        return whole

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.home.gather(
            self.local, dtype, self.source() if self.home.split_axes else None, self.origin
        )

    def source(self) -> Source | None:
        """The name by which other ranks can find their shards of it, if it has one."""
        everyone = self.home.rt.everyone
        if self.is_parameter and (parameter := named(self, everyone)) is not None:
            return parameter
        if self.derivation is not None and self.derivation.is_current(self):
            return self.derivation.source
        return named(self, everyone, is_gradient=True) if everyone is not None and everyone.joined else None

    def make_own(self, whole: Tensor) -> None:
        self.local, self.home, self.form = whole, self.home.unsplit(whole.shape), None


class ViewContents(Contents):
    """A view, which `steps` make of the whole of its root. `local` has only its shape and strides."""

    __slots__ = ("_root", "steps")

    def __init__(self, source: Contents, step: Callable[[Tensor], Tensor], outline: Tensor) -> None:
        super().__init__(outline, source.home.unsplit(outline.shape))
        self.form, self._root = None, source.root
        self.steps: tuple[Callable[[Tensor], Tensor], ...] = (*getattr(source, "steps", ()), step)

    @property
    def root(self) -> Contents:
        return self._root

    def seen_in(self, whole: Tensor) -> Tensor:
        whole = whole.contiguous()
        for step in self.steps:
            whole = step(whole)
        return whole

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.local.dtype == self._root.local.dtype:
            return self.seen_in(self._root.whole(dtype))
        return self.seen_in(self._root.whole()).to(dtype or self.local.dtype)


def contents_of(value: Any) -> Contents | None:
    return value.contents if isinstance(value, ShardForm.tensor_class) else None


def origin_of(operands: Iterable[Contents]) -> str:
    origins = {contents.origin for contents in operands} - {""}
    if len(origins) <= 1:
        return next(iter(origins), "")
    return " and ".join(sorted({name for origin in origins for name in origin.split(" and ")}))
