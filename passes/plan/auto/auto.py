"""`sw-auto`: the planner chooses each axis's role and every layout."""

from dataclasses import dataclass
from typing import Literal

from ....dialects.func import FuncOp
from ....errors import ShardingError
from ....sharding.hardware import find_hardware
from ...func_pass import FuncPass
from ...lower.regather import DEFAULT_KEEP_BYTES
from ...propagate.relayout import require_plannable
from ...stages import StageOptions, in_turn
from .search import Goal, search


@dataclass(frozen=True)
class AutoPass(FuncPass):
    """Plans `axes`, by default all that have no role yet, within `memory` bytes a rank.

    Along those in `data`, ranks pass their own batches. Arguments that are split or pinned stay so.
    The limit holds for `sw-lower` with its default options.
    """

    name = "sw-auto"
    axes: tuple[str, ...] = ()
    memory: int | None = None
    data: tuple[str, ...] = ()
    batch: Literal["local", "global"] = "local"
    hardware: str = "h100"

    def run(self, func: FuncOp) -> None:
        require_plannable(func, self.name)
        planned = {entry.axis for entry in func.info.plan}
        axes = sorted({*(self.axes or set(func.mesh.real_axes) - planned)}, key=func.mesh.index)
        for axis in self.data:
            if axis not in axes:
                raise ShardingError(f"sw-auto does not plan the data axis {axis!r}.\n  Name it in axes too.")
        if axes:
            hardware = find_hardware(self.hardware)
            memory = hardware.memory_bytes if self.memory is None else self.memory
            goal = Goal(tuple(axes), self.data, self.batch == "local", memory, hardware, recomputes=False)
            recipe = search(func, goal, StageOptions(keep_bytes=DEFAULT_KEEP_BYTES))
            for step in in_turn([choice.as_pass() for choice in recipe.axes], func):
                step.run(func)
