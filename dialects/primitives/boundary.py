"""Where values enter and leave a program, besides its arguments."""

from collections.abc import Sequence
from dataclasses import replace

from ...sharding.mesh import Mesh
from ...sharding.placement import VARYING, Placement
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require
from ..traits import Order


@primitive
class Boundary(Primitive):
    """The base of the ops that hand finished values to the caller."""

    has_effect = True

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        for tensor in operands:
            require(tensor.settled() == tensor, f"{tensor} cannot leave the program while it is partial")
        return []

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return self


@primitive
class Output(Boundary):
    """Returns a value. If it is `free`, the compiler chooses its layout.

    It is dense in memory, with its dimensions in `order`, outermost first, or else row-major.
    Once its layout is settled, `returns` is the global type that the caller was promised.
    With a `home`, only that rank along the pipeline's axis gets it.
    """

    names = ("output",)
    slot: int = 0
    free: bool = False
    order: tuple[int, ...] = ()
    returns: TensorType | None = None
    home: int | None = None

    returns_operand = True

    @property
    def global_operands(self) -> Types:
        return () if self.returns is None else (self.returns,)

    def operand_order(self, port: int, rank: int) -> Order:
        return self.order or tuple(range(rank))

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return replace(self, returns=self.returns or operands[0])

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(sorted(self.order) in ([], list(range(operands[0].rank))), "its order does not fit")
        return super().infer(operands, mesh)


@primitive
class Grad(Boundary):
    """Returns the gradient of the argument named `of`, in that argument's type."""

    names = ("grad",)
    of: str

    returns_operand = True

    def operand_order(self, port: int, rank: int) -> Order:
        return tuple(range(rank))


@primitive
class Backward(Boundary):
    """Ends forward. Its operands are the outputs in `slots`, and its results are their gradients."""

    names = ("backward",)
    arity = (0, None)
    is_fence = True
    slots: tuple[int, ...] = (0,)

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(len(operands) == len(set(self.slots)) == len(self.slots), "it needs a slot for each operand")
        super().infer(operands, mesh)
        return operands

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
        return operands


@primitive
class Yield(Boundary):
    """Ends a kernel's body, with the kernel's results."""

    names = ("yield",)
    arity = (1, None)


@primitive
class Average(Primitive):
    """Declares that a value is the mean of what the ranks along `axes` hold. It sends nothing.

    If it is the gradient of an argument, `of` names that, and `no_sync` holds it back here.
    """

    names = ("average",)
    is_view = keeps_elements = relays = True
    axes: tuple[str, ...]
    of: str = ""

    def infer(self, operands: Types, mesh: Mesh) -> list[TensorType]:
        (tensor,) = operands
        for axis in self.axes:
            require(tensor.placement(axis) == VARYING, f"{tensor} does not vary along {axis!r}")
            tensor = tensor.placed(axis, Placement("avg"))
        return [tensor.canonical(mesh)]

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return replace(self, axes=())

    def fits_globally(self, operands: Types, results: Types, mesh: Mesh) -> bool:
        (before,), (after,) = operands, results
        axes = [axis for axis, placement in after.layout if placement != before.placement(axis)]
        return Average(tuple(axes)).infer(operands, mesh) == [after]
