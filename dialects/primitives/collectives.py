"""The only ops that change a layout."""

from collections.abc import Sequence
from dataclasses import field, replace

from ...errors import IRError
from ...sharding.mesh import Mesh
from ...sharding.reshard import can_swap, check_reachable, step_kind, swapped
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require
from ..traits import Extents, Order

PURPOSES = ("activation", "parameter", "gradient")
ACTIVATION, PARAMETER, GRADIENT = PURPOSES


@primitive
class Reshard(Primitive):
    """The same value in another layout, by whatever chain of collectives is cheapest."""

    names = ("reshard",)
    to: TensorType

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(not self.to.pending, "its result cannot be pending")
        check_reachable(operands[0], self.to)
        return [self.to]

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        raise NotImplementedError("reshards are decomposed before partitioning")


@primitive
class LayoutStep(Primitive):
    """The base of the steps that a reshard is made of."""

    arity = (1, None)
    relays = True

    axes: tuple[str, ...]
    to: tuple[TensorType, ...]
    source: tuple[TensorType, ...] = ()

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        sources = self.source or operands
        require(len(operands) == len(sources) == len(self.to), "it needs one type for each operand")
        require(len(self.axes) == (2 if self.name == "permute" else 1), "it has the wrong number of axes")
        # A bucket holds the same few types many times.
        for operand, source, target in dict.fromkeys(zip(operands, sources, self.to)):
            if self.source and operand != source.local(mesh):
                raise IRError(f"{operand} is not a rank's piece of {source}")
            if not self._leads(source, target, mesh):
                raise IRError(f"it does not turn {source} into {target}")
        return [target.local(mesh) for target in self.to] if self.source else self.to

    def _leads(self, source: TensorType, target: TensorType, mesh: Mesh) -> bool:
        for axis in self.axes:
            mesh.index(axis)
        if self.name == "permute":
            first, second = self.axes
            return can_swap(source, first, second, mesh) and swapped(source, first, second) == target
        (axis,) = self.axes
        placement = target.placement(axis)
        fits = step_kind(source.placement(axis), placement) == self.name and not source.pending
        return fits and source.is_innermost(axis) and source.placed(axis, placement) == target

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return self if self.source else replace(self, source=tuple(operands))

    @property
    def global_operands(self) -> Types:
        return self.source

    def global_results(self, operands: Sequence[TensorType | None]) -> Types:
        return self.to

    def operand_order(self, port: int, rank: int) -> Order:
        return tuple(range(rank))


@primitive
class Shard(LayoutStep):
    """Takes a rank's piece of a value that is whole along an axis, and sends nothing.

    `to` and `source` are as in a collective.
    """

    names = ("shard",)
    is_view = True

    def viewed_port(self, result: int) -> int:
        return result

    def view_strides(self, shape: Extents, strides: Extents, new_shape: Extents) -> Extents | None:
        is_one_run = all(tensor.placement(self.axes[0]).is_contiguous for tensor in self.to)
        return strides if is_one_run else None


@primitive
class Collective(LayoutStep):
    """One step of a reshard that communicates, for a bucket of one or more tensors.

    `to` has the global types that result. In a partitioned program the operands are local, so
    `source` keeps their global types. With `start` the results are pending until `sw.wait`.
    Its `purpose` is to move an "activation", to fetch a "parameter" or to deliver a "gradient".
    For the last two, `of` names the argument that each tensor belongs to.
    """

    names = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
    communicates = True

    kind: str = field(kw_only=True)
    start: bool = False
    purpose: str = ACTIVATION
    of: tuple[str, ...] = ()

    @property
    def algorithm(self) -> str:
        """The kind whose traffic and time it has."""
        return self.kind

    @property
    def gathers_parameters(self) -> bool:
        return self.purpose == PARAMETER and self.kind == "all_gather"

    @property
    def reduces(self) -> bool:
        return self.kind in ("reduce_scatter", "all_reduce")

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(self.purpose in PURPOSES, f"its purpose must be one of {PURPOSES}")
        owners = 0 if self.purpose == ACTIVATION else len(operands)
        require(len(self.of) == owners, f"for its purpose, it must name {owners} arguments in `of`")
        return [tensor._replace(pending=self.start) for tensor in super().infer(operands, mesh)]


def layout_step(kind: str, axes: tuple[str, ...], to: TensorType) -> LayoutStep:
    """The op for one step of a chain that `sharding.reshard` has found."""
    return Shard(axes, (to,)) if kind == "shard" else Collective(axes, (to,), kind=kind)


@primitive
class Wait(Primitive):
    """Ends a collective that was started. It takes all of that collective's results."""

    names = ("wait",)
    arity = (1, None)
    has_effect = relays = keeps_elements = True

    def viewed_port(self, result: int) -> int:
        return result

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
        return operands

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(all(tensor.pending for tensor in operands), "it waits for something that is not pending")
        return [tensor._replace(pending=False) for tensor in operands]

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return self
