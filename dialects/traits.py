"""What passes may ask about an op, so that they need not know which op it is.

Every default is safe: an op that overrides nothing runs on its own, into new row-major memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

from ..sharding.sizes import Shape, Size
from ..sharding.tensor_type import TensorType
from .indexing import Position, Read, broadcast_from

# A tensor's dimensions as they lie in memory, outermost first.
Order: TypeAlias = tuple[int, ...]
Extents: TypeAlias = tuple[int, ...]


def row_major_strides(shape: Extents) -> Extents:
    return tuple(math.prod(max(1, size) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class Magnitudes(NamedTuple):
    """Bounds on the absolute values of a tensor's elements."""

    least: float = 0.0
    most: float = math.inf


class Traits:
    """The base of `Primitive`. A trait that depends on the op's parameters is a property there."""

    # Effects

    has_effect = False
    """It stays even if nothing reads its results."""
    returns_operand = False
    """It hands its operand to the caller."""
    communicates = False
    """It exchanges data with other ranks."""
    moves_tokens = False
    """It is a collective among ranks that work on each other's tokens, with sizes that differ by rank."""
    sends_operands = False
    """It hands its operands to another stage of a pipeline, which reads them later."""
    is_fence = False
    """It begins backward or a task, so no op may move across it."""
    relays = False
    """Each result is the operand in the same place, but for its layout or element type."""
    is_cast = False
    """It changes nothing but the element type."""

    @property
    def bound_symbols(self) -> tuple[str, ...]:
        """The symbols that get their values when it runs. Nothing that mentions one may move above it."""
        return ()

    @property
    def is_repeatable(self) -> bool:
        """Whether backward may run it again in place of saving its results."""
        return not self.has_effect

    # Memory

    is_view = False
    """Its results show its operands' memory, and cost nothing."""
    keeps_elements = False
    """It is a view that shows each element exactly once."""
    selects = False
    """It reads only as many elements of its first operand as it gives."""
    is_lookup = False
    """Its first operand is a table of weights, whose rows it picks."""
    is_routed = False
    """It is a product of experts, and its last operand has each token's choices among them."""
    is_row_major = False
    """Its result is certain to be dense and row-major."""
    keeps_order = False
    """Its results lie in memory as its first operand does."""

    def viewed_port(self, result: int) -> int | None:
        """The operand whose memory a result may share."""
        return 0 if self.is_view else None

    def view_strides(self, shape: Extents, strides: Extents, new_shape: Extents) -> Extents | None:
        """The strides of a result that has a `viewed_port`, or None if it has to be a copy."""
        return strides

    def result_order(self, rank: int) -> Order | None:
        """The order in which it writes a result of this rank, if it has one of its own."""
        return None

    def operand_order(self, port: int, rank: int) -> Order | None:
        """The order in which it wants an operand, if any other costs a copy."""
        return None

    def overwritable_ports(self) -> tuple[int, ...]:
        """The operands that it can write its result over, the best first."""
        return ()

    def number_ports(self) -> tuple[int, ...]:
        """The operands of which one may be a Python number and no tensor, the best first."""
        return ()

    # Precision

    @property
    def magnitudes(self) -> Magnitudes:
        """What is known of its result, whatever the operands."""
        return Magnitudes()

    def gain(self, ports: tuple[int, ...], operands: Sequence[Magnitudes]) -> float:
        """The most that it multiplies an element by, of operands in which it is linear."""
        return 1.0

    def summing_in_f32(self) -> Self | None:
        """The op for f32 in place of 16-bit operands, if eager keeps its sums in f32. A matmul has none."""
        return None

    def giving_f32(self, operands: Sequence[TensorType]) -> Self | None:
        """The op that takes these 16-bit operands as they are and gives f32, if there is one."""
        return None

    # Kernels

    is_fusible = False
    """A generated kernel can hold it."""
    is_factory = False
    """It computes each element from its position alone."""
    is_elementwise = False
    """Each element comes from the operands' elements at the same position, after broadcasting."""
    is_reduction = False
    """It reduces some dimensions of its operand."""
    is_costly = False
    """An element costs more to compute again than to read."""
    has_branches = False
    """Which operand an element comes from depends on its position."""

    def reads(self, shapes: Sequence[Shape], result: int, at: Position) -> tuple[Read, ...]:
        """Where a fusible op, other than a reduction, reads its operands for one element of a result."""
        return tuple(Read(port, broadcast_from(at, shape)) for port, shape in enumerate(shapes))

    # Time

    is_attention = False
    """Its arithmetic runs at the hardware's rate for attention."""

    def flops(self, operands: Sequence[TensorType], results: Sequence[TensorType]) -> Size:
        """Its arithmetic, if that and not memory traffic bounds it."""
        return 0

    def computed_share(self, operands: Sequence[TensorType], estimate: Callable[[Size], int]) -> float:
        """The fraction of `flops` that its kernel does not skip."""
        return 1.0
