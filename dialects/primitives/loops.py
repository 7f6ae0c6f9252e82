"""The ends of a loop over equal layers. `dialects/loops.py` says what a loop means."""

from collections.abc import Sequence

from ...sharding.mesh import Mesh
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive


@primitive
class LoopEdge(Primitive):
    """The base of the ops that pass on what one turn of the function's `loop` hands to the next."""

    arity = (1, None)
    has_effect = True
    loop: int = 0

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        return operands

    def partitioned(self, operands: Types, mesh: Mesh) -> Primitive:
        return self

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
        return operands


@primitive
class LoopBegin(LoopEdge):
    """Starts a loop over equal layers. It takes what the first turn gets, and gives what each one gets."""

    names = ("loop_begin",)


@primitive
class LoopEnd(LoopEdge):
    """Ends a loop. It takes what each turn hands on, and gives what the last one does."""

    names = ("loop_end",)
