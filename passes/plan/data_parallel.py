"""`sw-data-parallel`, `sw-fsdp` and `sw-expert-parallel`: the axis splits the batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives import LoopEdge, Output
from ...dialects.program_info import Argument, AxisPlan, ProgramInfo
from ...errors import ShardingError
from ...sharding.placement import VARYING, WHOLE, Placement, split
from ...sharding.roles import DATA, EXPERT, FSDP
from ...sharding.tensor_type import TensorType
from ..propagate.assign import assign
from ..propagate.options import Node
from ..propagate.policy import Policy
from ..propagate.relayout import Option, Relayout
from .choice import AxisChoice, RolePass


class GlobalBatchPolicy(Policy):
    """The policy by which every rank has the whole batch and works on its rows, where the rules allow."""

    def causes_work(self, argument: Argument) -> bool:
        return argument.role == "input"

    def seeds(self) -> Iterator[tuple[Value, Placement]]:
        yield from super().seeds()
        for value, argument in self.func.arguments:
            if argument.role == "input" and type_of(value).rank:
                yield value, split(0)

    def allows(self, node: Node, option: Option) -> bool:
        """Whether experts work on the rank's own tokens, so that one sort serves all their products."""
        return not node.op.primitive.is_routed or option.operands[-1].is_split

    def argument_type(self, value: Value, argument: Argument, placement: Placement) -> TensorType:
        return self.info.at_rest(type_of(value)) if argument.role == "param" else type_of(value)

    def gradient_placement(self, value: Value, argument: Argument, placement: Placement) -> Placement:
        return self.argument_type(value, argument, placement).placement(self.axis)


def _use_local_batches(func: FuncOp, info: ProgramInfo, axis: str) -> None:
    """Mark whatever comes from a rank's own data as varying, which leaves nothing to choose."""

    def argument_type(value: Value, argument: Argument) -> TensorType:
        tensor = type_of(value)
        if argument.role == "param":
            return info.at_rest(tensor)
        return tensor if argument.role in ("constant", "shared") else tensor.placed(axis, VARYING)

    def choose(op: Op) -> Option | None:
        is_boundary = isinstance(op.primitive, (Output, LoopEdge))
        return Option((VARYING,) * len(op.operands), (VARYING,) * len(op.results)) if is_boundary else None

    def require(tensor: TensorType, name: str, *allowed: Placement) -> None:
        if tensor.placement(axis) not in allowed:
            raise ShardingError(
                f"{name} is {tensor}, but ranks along {axis!r} pass their own batches.\n"
                '  Pass each rank its own plain tensor, or use batch="global".'
            )

    for value, argument in func.arguments:
        if argument.role == "param":
            require(info.in_use(type_of(value)), repr(argument.name), WHOLE)
        else:
            require(type_of(value), repr(argument.name), WHOLE, VARYING)
    for op in func.ops():
        if isinstance(op.primitive, Output):
            require(type_of(op.operands[0]), "an output", WHOLE, VARYING)
    Relayout(func, info, [argument_type(*pair) for pair in func.arguments], [axis]).run(axis, choose)


@dataclass(frozen=True)
class DataParallelPass(RolePass):
    """Splits the batch and replicates the parameters. With local batches, gradients are averaged."""

    name = "sw-data-parallel"
    chosen_for = (DATA,)

    batch: Literal["local", "global"] = "local"

    @classmethod
    def applying(cls, choice: AxisChoice) -> Self:
        return cls(choice.axis, "local" if choice.local else "global")

    @property
    def plan(self) -> AxisPlan:
        return AxisPlan(self.axis, self.chosen_for[0], self.batch == "local")

    def keeps_loops(self, func: FuncOp) -> bool:
        return self.batch == "local" or func.mesh.size(self.axis) == 1

    def lay_out(self, func: FuncOp, info: ProgramInfo) -> None:
        for value, argument in func.arguments:
            if argument.is_trained and type_of(value).placement(self.axis) == VARYING:
                raise ShardingError(
                    f"{self.name} cannot train {argument.name!r}, which varies along {self.axis!r}.\n"
                    "  Make it whole or split, or an input."
                )
        if self.batch == "local":
            _use_local_batches(func, info, self.axis)
        else:
            assign(GlobalBatchPolicy(func, info, self.axis))


@dataclass(frozen=True)
class FSDPPass(DataParallelPass):
    """Splits the batch. Parameters and gradients rest split, and are gathered for use."""

    name = "sw-fsdp"
    chosen_for = (FSDP,)


@dataclass(frozen=True)
class ExpertParallelPass(DataParallelPass):
    """Plans as FSDP does, with experts resting whole on their ranks.

    `sw-route-tokens` then sends the tokens there, in place of gathering the experts.
    """

    name = "sw-expert-parallel"
    chosen_for = (EXPERT,)
