"""`sw-lay-out`: applies what the planner or a plan file has chosen for an axis that splits parameters."""

import re
from dataclasses import dataclass
from typing import Self

from ...dialects.func import FuncOp
from ...dialects.program_info import AxisPlan, ProgramInfo
from ...errors import ShardingError
from ...sharding.formatting import format_dims, quote
from ...sharding.hardware import PROFILES, format_hardware, read_hardware
from ...sharding.names import folded, unfolded
from ...sharding.placement import Layout
from ...sharding.roles import AUTO, SEQUENCE, TENSOR, role_named
from ...sharding.sizes import symbol
from ...sharding.syntax import Reader, TextError
from ..propagate.assign import assign
from .choice import AxisChoice, Layouts, RolePass
from .policies import SettledPolicy, TimePolicy

_PLAIN_NAME = re.compile(r"[\w.]+", re.ASCII)
_FOLDED_NAME = re.compile(r"[\w.]*(?:\{\d{1,6}\.\.\d{1,6}\}[\w.]*)?", re.ASCII)


def _format_layouts(layouts: Layouts) -> tuple[str, ...]:
    def dims(layout: Layout) -> str:
        rank = max((placement.dim + 1 for _, placement in layout), default=0)
        return format_dims((symbol("_"),) * rank, layout)

    plain = folded(entry for entry in layouts if _PLAIN_NAME.fullmatch(entry[0]))
    quoted = [(quote(name), layout, 1) for name, layout in layouts if not _PLAIN_NAME.fullmatch(name)]
    return tuple(f"{name}[{dims(layout)}]" for name, layout, _ in (*plain, *quoted))


def _read_layouts(entries: tuple[str, ...]) -> dict[str, Layout]:
    layouts = {}
    for entry in entries:
        reader = Reader(entry)
        try:
            names = [reader.string()] if reader.peek('"') else unfolded(reader.match(_FOLDED_NAME) or "")
            layout = reader.dims_and_marks("[]")[1]
            if entry[reader.position :].strip() or not all(placement.is_split for _, placement in layout):
                reader.fail("expected the end of the layout")
        except TextError as error:
            raise ShardingError(
                f'cannot read the layout {entry!r}: {error}.\n  Write one such as "up.weight[_, _@tp]".'
            ) from None
        layouts.update(dict.fromkeys(names, layout))
    return layouts


@dataclass(frozen=True)
class LayOutPass(RolePass):
    """Lays `axis` out in the `role` tensor, sequence or auto, as the planner does once it has chosen.

    Each of `layouts` settles parameters, as "layers.{0..3}.up.weight[_@tp]" does. The role auto takes the
    least time on `hardware` plus `price` seconds for each byte held.
    """

    name = "sw-lay-out"
    chosen_for = (TENSOR, SEQUENCE, AUTO)

    role: str = AUTO.name
    price: float | int = 0
    hardware: str = "h100"
    layouts: tuple[str, ...] = ()

    @classmethod
    def applying(cls, choice: AxisChoice) -> Self:
        hardware = choice.hardware if choice.role.weighs_memory else PROFILES["h100"]
        text = format_hardware(hardware)
        return cls(choice.axis, choice.role.name, choice.price, text, _format_layouts(choice.layouts))

    @property
    def plan(self) -> AxisPlan:
        if (role := role_named(self.role)) not in self.chosen_for:
            raise ShardingError(f"{self.name} cannot give the role {role}.\n  Use that role's own pass.")
        return AxisPlan(self.axis, role)

    @property
    def turn(self) -> int:
        """Its turn, after the axes that were planned by hand, which the planner took as given."""
        return 4

    def lay_out(self, func: FuncOp, info: ProgramInfo) -> None:
        role, layouts = self.plan.role, _read_layouts(self.layouts)
        if role.weighs_memory:
            assign(TimePolicy(func, info, self.axis, layouts, read_hardware(self.hardware), self.price))
        else:
            assign(SettledPolicy(func, info, self.axis, layouts, sequence=role == SEQUENCE))
