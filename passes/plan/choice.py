"""An axis's role as the planner or a plan file gives it, and the base of the passes that apply one."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

from ...dialects.func import FuncOp
from ...dialects.program_info import AxisPlan, ProgramInfo
from ...sharding.hardware import PROFILES, Hardware
from ...sharding.placement import Layout
from ...sharding.roles import Role, role_named
from ..func_pass import FuncPass
from ..propagate.relayout import require_plannable
from ..registry import all_passes

Layouts: TypeAlias = tuple[tuple[str, Layout], ...]


@dataclass(frozen=True)
class AxisChoice:
    """The role of an axis, in a form that plans any graph of the model without a search.

    Along a `local` axis, ranks pass their own batches. `layouts` settles parameters by name. A role that
    weighs memory does so at `price` seconds a byte, on `hardware`. A pipeline is balanced for that and for
    `memory`.
    """

    axis: str
    role: Role
    local: bool = False
    price: float = 0.0
    hardware: Hardware = PROFILES["h100"]
    layouts: Layouts = ()
    memory: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled the role's name.
        role = state["role"]
        vars(self).update(state, role=role_named(role) if isinstance(role, str) else role)

    @property
    def plan(self) -> AxisPlan:
        return AxisPlan(self.axis, self.role, self.local)

    def as_pass(self) -> "RolePass":
        passes = [cls for cls in all_passes().values() if issubclass(cls, RolePass)]
        return next(cls for cls in passes if self.role in cls.chosen_for).applying(self)


@dataclass(frozen=True)
class RolePass(FuncPass):
    """The base of the passes that give `axis` its role."""

    # The roles that the planner and plan files get this pass for.
    chosen_for: ClassVar[tuple[Role, ...]] = ()

    axis: str

    @classmethod
    def applying(cls, choice: AxisChoice) -> Self:
        return cls(choice.axis)

    @property
    def plan(self) -> AxisPlan:
        return AxisPlan(self.axis, self.chosen_for[0])

    @property
    def turn(self) -> int:
        """When it runs among the others: the batch is split, then micro-batches, then the sequence."""
        role = self.plan.role
        return [role.splits_batch, role.splits_layers, role.splits_sequence, True].index(True)

    def within(self, hardware: Hardware, memory: float | None) -> Self:
        """The pass for this hardware, and for a budget that recomputation will see to."""
        return self

    def run(self, func: FuncOp) -> None:
        info = func.info.planning(self.plan)
        require_plannable(func, self.name)
        if func.mesh.size(self.axis) == 1:
            func.info = info
        else:
            self.lay_out(func, info)

    def lay_out(self, func: FuncOp, info: ProgramInfo) -> None:
        """Choose the layouts along an axis of several ranks. `info` describes the function afterwards."""
        raise NotImplementedError
