"""The only ops that change a layout."""

from dataclasses import replace

from ...sharding.mesh import Mesh
from ...sharding.reshard import can_swap, check_reachable, step_kind, swapped
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require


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
class Collective(Primitive):
    """One step of a reshard, for a bucket of one or more tensors. `shard` sends nothing.

    `to` has the global types that result. In a partitioned program the operands are local, so
    `source` keeps their global types. With `start` the results are pending until `sw.wait`.
    """

    names = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute", "shard")
    arity = (1, None)
    kind: str
    axes: tuple[str, ...]
    to: tuple[TensorType, ...]
    source: tuple[TensorType, ...] = ()
    start: bool = False

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        sources = self.source or operands
        require(len(operands) == len(sources) == len(self.to), "it needs one type for each operand")
        require(len(self.axes) == 1 + (self.kind == "permute"), "it has the wrong number of axes")
        require(not (self.start and self.kind == "shard"), "it has nothing to wait for")
        for operand, source, target in zip(operands, sources, self.to):
            if self.source:
                require(operand == source.local(mesh), f"{operand} is not a rank's piece of {source}")
            require(self._leads(source, target, mesh), f"it does not turn {source} into {target}")
        results = [target.local(mesh) for target in self.to] if self.source else self.to
        return [tensor._replace(pending=self.start) for tensor in results]

    def _leads(self, source: TensorType, target: TensorType, mesh: Mesh) -> bool:
        for axis in self.axes:
            mesh.index(axis)
        if self.kind == "permute":
            first, second = self.axes
            return can_swap(source, first, second, mesh) and swapped(source, first, second) == target
        (axis,) = self.axes
        placement = target.placement(axis)
        fits = step_kind(source.placement(axis), placement) == self.kind and not source.pending
        return fits and source.is_innermost(axis) and source.placed(axis, placement) == target

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return self if self.source else replace(self, source=tuple(operands))


@primitive
class Wait(Primitive):
    """Ends a collective that was started. It takes all of that collective's results."""

    names = ("wait",)
    arity = (1, None)
    has_effect = True

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(all(tensor.pending for tensor in operands), "it waits for something that is not pending")
        return [tensor._replace(pending=False) for tensor in operands]

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return self
