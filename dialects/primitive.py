"""What an op means, apart from where it stands in the IR, and the inference that all ops share."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple, TypeAlias

from ..errors import IRError
from ..sharding.mesh import MICROBATCH, Mesh
from ..sharding.placement import WHOLE, Placement
from ..sharding.rules import Rule
from ..sharding.sizes import Shape, Size
from ..sharding.tensor_type import TensorType
from .traits import Traits

Types: TypeAlias = Sequence[TensorType]


class Piece(NamedTuple):
    """One rank's share of an op along one axis: its ports' types, and where their pieces start."""

    operands: Types
    results: Types
    starts: Mapping[tuple[int, int], Size]

    def start(self, port: int, dim: int) -> Size:
        return self.starts.get((port, dim), 0)


@dataclass(frozen=True)
class Primitive(Traits):
    """An op's meaning. Its fields are the op's parameters, so equal primitives do the same thing.

    A subclass that stands for several ops has a first field `kind`, which is the op's name.
    """

    names: ClassVar[tuple[str, ...]] = ()
    arity: ClassVar[tuple[int, int | None]] = (1, 1)

    @property
    def name(self) -> str:
        return getattr(self, "kind", self.names[0])

    @property
    def declared(self) -> TensorType | None:
        """The result type, for an op that has dimensions of its own and so chooses their layout."""
        return None

    def declaring(self, result: TensorType) -> "Primitive":
        return self

    def signature(self, operands: Types) -> Types:
        """The results' element types and shapes. Raises `IRError` if the operands do not fit."""
        raise NotImplementedError

    def equal_sizes(self, operands: Types) -> Sequence[tuple[Size, Size]]:
        """Pairs of sizes that must be equal when it runs, although they may be spelled differently."""
        return ()

    def rule(self, operands: Types, results: Types) -> Rule:
        return Rule(shapes(operands), shapes(results))

    def localized(self, piece: Piece) -> "Primitive":
        """The op that one rank runs on its piece."""
        return self.declaring(piece.results[0]) if piece.results else self

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        """The results' full types."""
        return along_axes(self, operands, mesh, axis_order(self, operands, mesh))[0]

    def partitioned(self, operands: Types, mesh: Mesh) -> "Primitive":
        """The op that one rank of the whole mesh runs on its local tensors."""
        return along_axes(self, operands, mesh, axis_order(self, operands, mesh))[1]

    # In a partitioned function, each value's type also says what it is a rank's piece of.

    @property
    def global_operands(self) -> Types:
        """The global types of its operands, if its parameters state them."""
        return ()

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None] | None:
        """The global types of its results, if they follow from its parameters and the operands' alone."""
        return None

    def fits_globally(self, operands: Types, results: Types, mesh: Mesh) -> bool:
        """Whether a rank that runs it on its pieces of `operands` gets its pieces of `results`."""
        piece = Piece([tensor.whole for tensor in operands], [tensor.whole for tensor in results], {})
        made = list(piece.results)
        for axis in nesting_order([*operands, *results[:1]] if self.declared else operands, mesh):
            given = tuple(tensor.placement(axis) for tensor in operands)
            wanted = results[0].placement(axis) if self.declared else WHOLE
            placements = self.rule(piece.operands, piece.results).apply(given, wanted, mesh.size(axis))
            if placements is None:
                return False
            made = [tensor.placed(axis, placement) for tensor, placement in zip(made, placements)]
            piece = _narrowed(piece, (*given, *placements), axis, mesh)
        return made == list(results)


def shapes(types: Types) -> list[Shape]:
    return [tensor.shape for tensor in types]


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)


def require_dim(tensor: TensorType, dim: int) -> None:
    require(0 <= dim < tensor.rank, f"{tensor} has no dimension {dim}")


def resized(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def axis_order(primitive: Primitive, operands: Types, mesh: Mesh) -> list[str]:
    return nesting_order([*operands, *filter(None, [primitive.declared])], mesh)


def nesting_order(tensors: Types, mesh: Mesh) -> list[str]:
    """The axes in use, each after those that it nests in, and otherwise in the mesh's order.

    Micro-batches come as early as they can, so that a reshape nests the sequence's splits inside them.
    """
    outer: dict[str, set[str]] = {}
    for tensor in tensors:
        for index, (axis, placement) in enumerate(tensor.layout):
            around = outer.setdefault(axis, set())
            if placement.is_split:
                around.update(name for name, other in tensor.layout[:index] if other.dim == placement.dim)
    order: list[str] = []
    while ready := [axis for axis in outer if axis not in order and outer[axis].issubset(order)]:
        order.append(MICROBATCH if MICROBATCH in ready else min(ready, key=mesh.index))
    require(len(order) == len(outer), "its operands nest their splits in different orders; reshard one")
    return order


def along_axes(
    primitive: Primitive, operands: Types, mesh: Mesh, axes: Sequence[str]
) -> tuple[Types, Primitive, Piece]:
    """Apply the rule axis by axis: the result types, and the op and ports that remain on a rank."""
    declared = primitive.declared
    results = list(primitive.signature([tensor.whole for tensor in operands]))
    piece = Piece([tensor.whole for tensor in operands], results, {})
    for axis in axes:
        given = tuple(tensor.placement(axis) for tensor in operands)
        rule = primitive.rule(piece.operands, piece.results)
        placements = rule.apply(given, declared.placement(axis) if declared else WHOLE, mesh.size(axis))
        if placements is None:
            raise IRError(_refusal(operands, given, axis))
        results = [tensor.placed(axis, placement) for tensor, placement in zip(results, placements)]
        piece = _narrowed(piece, (*given, *placements), axis, mesh)
        primitive = primitive.localized(piece)
    return results, primitive, piece


def _narrowed(piece: Piece, placements: Sequence[Placement], axis: str, mesh: Mesh) -> Piece:
    ports, starts = [], {}
    for port, (tensor, placement) in enumerate(zip((*piece.operands, *piece.results), placements)):
        ports.append(tensor.placed(axis, placement).local_along(axis, mesh))
        if placement.is_split and placement.is_contiguous:
            size = tensor.shape[placement.dim]
            starts[port, placement.dim] = placement.local_start(size, mesh.size(axis), mesh.rank_symbol(axis))
    count = len(piece.operands)
    return Piece(ports[:count], ports[count:], starts)


def _refusal(operands: Types, given: Sequence[Placement], axis: str) -> str:
    listed = ", ".join(map(str, operands)) or "no operands"
    if any(placement.is_partial for placement in given):
        return (
            f"it is not linear in what is still partial over {axis!r} in ({listed}).\n"
            "  Finish the reduction first, with sw.reshard or sw.all_reduce."
        )
    return (
        f"its rule has no way to run on ({listed}) along {axis!r}.\n"
        "  Bring the operands to layouts that agree, with sw.reshard or sw.all_gather."
    )


@lru_cache(maxsize=1 << 16)
def infer_types(primitive: Primitive, operands: tuple[TensorType, ...], mesh: Mesh) -> tuple[TensorType, ...]:
    """The one place where result types come from, for builders and the verifier alike."""
    least, most = primitive.arity
    if len(operands) < least or (most is not None and len(operands) > most):
        wanted = least if least == most else f"at least {least}" if most is None else f"{least} to {most}"
        raise IRError(f"it takes {wanted} operands, not {len(operands)}")
    if any(tensor.pending for tensor in operands) and primitive.name != "wait":
        raise IRError("it reads the result of a collective that is still in flight.\n  Add sw.wait first.")
    results = tuple(primitive.infer(operands, mesh))
    if primitive.declared is not None and results != (primitive.declared,):
        raise IRError(f"it declares {primitive.declared}, but its operands give {results[0]}")
    return results


PRIMITIVES: dict[str, type[Primitive]] = {}


@typing.dataclass_transform(frozen_default=True)
def primitive(cls: type["_P"]) -> type["_P"]:
    """Declare a primitive, and with it an op of the dialect for each of its names."""
    cls = dataclass(frozen=True)(cls)
    PRIMITIVES.update(dict.fromkeys(cls.names, cls))
    return cls


_P = typing.TypeVar("_P", bound=Primitive)
