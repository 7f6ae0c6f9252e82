"""What the planner decides, in a form that plans any graph of the model again without a search."""

from dataclasses import dataclass
from typing import TypeAlias

from ....dialects.func import FuncOp
from ....dialects.program_info import AxisPlan
from ....sharding.hardware import PROFILES, Hardware
from ....sharding.tensor_type import Layout
from ...func_pass import FuncPass
from ...propagate.assign import assign
from ...propagate.relayout import require_plannable
from ..data_parallel import DataParallelPass, FSDPPass
from .policies import SettledPolicy, TimePolicy

BATCH_ROLES = ("fsdp", "data")
LAYER_ROLES = ("tensor", "sequence", "auto")

Layouts: TypeAlias = tuple[tuple[str, Layout], ...]


@dataclass(frozen=True)
class AxisPass(FuncPass):
    """Gives `axis` one of the roles above.

    Along a `local` one, ranks pass their own batches. `layouts` settles parameters by name, and
    `price` and `hardware` are what the role "auto" weighs the other layouts by.
    """

    axis: str
    role: str
    local: bool = False
    price: float = 0.0
    hardware: Hardware = PROFILES["h100"]
    layouts: Layouts = ()

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"sw-auto ({self.role} on {self.axis})"

    @property
    def plan(self) -> AxisPlan:
        return AxisPlan(self.axis, "tensor" if self.role == "sequence" else self.role, self.local)

    def run(self, func: FuncOp) -> None:
        if self.role in BATCH_ROLES:
            rewrite = FSDPPass if self.role == "fsdp" else DataParallelPass
            rewrite(self.axis, "local" if self.local else "global").run(func)
            return
        info, layouts = func.info.planning(self.plan), dict(self.layouts)
        require_plannable(func, "sw-auto")
        if func.mesh.size(self.axis) == 1:
            func.info = info
        elif self.role == "auto":
            assign(TimePolicy(func, info, self.axis, layouts, self.hardware, self.price))
        else:
            assign(SettledPolicy(func, info, self.axis, layouts, self.role == "sequence"))


@dataclass(frozen=True)
class Recipe:
    """The planner's axes, how to lower the result, and what is predicted of it."""

    axes: tuple[AxisPass, ...]
    keep_bytes: int
    bucket_bytes: int
    seconds: float
    peak_bytes: int
