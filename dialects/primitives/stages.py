"""The ops of a function that has been cut into a pipeline's tasks. They work on a rank's own tensors."""

from collections.abc import Sequence

from ...sharding.mesh import MICROBATCH, Mesh
from ...sharding.placement import WHOLE
from ...sharding.schedules import BACKWARD, FORWARD, WEIGHTS
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require
from .factories import Declaring

ONCE = "once"


@primitive
class Task(Primitive):
    """Begins a task of a `stage`, or with none of all ranks. It lasts until the next one begins.

    Its `work` is done "once", or is the "forward", "backward" or "weights" of each micro-batch.
    """

    names = ("task",)
    arity = (0, 0)
    has_effect = is_fence = True
    work: str
    stage: int | None = None

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(self.work in (ONCE, FORWARD, BACKWARD, WEIGHTS), f"there is no work {self.work!r}")
        return []


@primitive
class Send(Primitive):
    """Sends its operands, when its task ends, to the task that receives from its `channel`."""

    names = ("send",)
    arity = (1, None)
    has_effect = sends_operands = True
    channel: int

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        return []


@primitive
class Receive(Primitive):
    """Gives what was sent to a `channel`. Its task waits for that before it begins."""

    names = ("receive",)
    arity = (0, 0)
    has_effect = is_row_major = True
    channel: int
    types: tuple[TensorType, ...]

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        return self.types

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
        return [None] * len(self.types)


@primitive
class JoinMicrobatches(Primitive):
    """Reduces or joins the micro-batches' pieces of `source`, in the element type `dtype`.

    The result is there once its task has run for all of them.
    """

    names = ("join_microbatches",)
    source: TensorType
    dtype: str

    @property
    def to(self) -> TensorType:
        return self.source.without([MICROBATCH])._replace(dtype=self.dtype)

    @property
    def reduction(self) -> str | None:
        placement = self.source.placement(MICROBATCH)
        return placement.kind if placement.is_partial else None

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(operands[0] == self.source.local(mesh), f"{operands[0]} is not a piece of {self.source}")
        placement = self.source.placement(MICROBATCH)
        is_piece = placement.is_split and self.source.is_innermost(MICROBATCH)
        require(is_piece or self.reduction in ("sum", "max", "min"), "it has no micro-batches to join")
        require(self.reduction or self.dtype == self.source.dtype, "only a reduction may change the type")
        return [self.to.canonical(mesh).local(mesh)]

    @property
    def global_operands(self) -> Types:
        return (self.source,)

    def global_results(self, operands: Sequence[TensorType | None]) -> Types:
        return [self.to]


@primitive
class AssumedGradient(Declaring):
    """The gradient that the loss is taken to get: the one that it got last time, and at first 1."""

    names = ("assumed_gradient",)
    arity = (0, 0)

    def signature(self, operands: Types) -> Types:
        require(self.type.numel == 1 and self.type.placement(MICROBATCH) == WHOLE, "it is a single number")
        return [self.type.whole]
