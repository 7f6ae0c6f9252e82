"""`sw-propagate`: lays out every value along the axes that no plan pass has settled."""

from dataclasses import dataclass

from ...dialects.func import FuncOp
from ...dialects.ops import type_of, types_of
from ...dialects.primitive import nesting_order
from ...dialects.primitives import Output
from ...errors import IRError
from ...sharding.placement import VARYING
from ..func_pass import FuncPass
from .assign import assign
from .policy import Policy
from .relayout import is_plannable


def _open_axes(func: FuncOp) -> list[str]:
    """The unplanned axes that some value is split along, outer ones before those nested in them."""
    values = [*func.block.args, *(result for op in func.ops() for result in op.results)]
    placed = {entry for value in values for entry in type_of(value).layout}
    closed = {entry.axis for entry in func.info.plan} | {axis for axis, p in placed if p == VARYING}
    outputs = [op.operands[0] for op in func.ops() if isinstance(op.primitive, Output)]
    try:
        order = nesting_order(types_of([*func.block.args, *outputs]), func.mesh)
    except IRError:
        order = []
    used = {axis for axis, _ in placed}.intersection(func.mesh.real_axes) - closed
    return [
        axis for axis in dict.fromkeys([*order, *func.mesh.axes]) if axis in used and func.mesh.size(axis) > 1
    ]


@dataclass(frozen=True)
class PropagatePass(FuncPass):
    """Keeps the types of the arguments and outputs, and places the reshards where they cost least."""

    name = "sw-propagate"

    def keeps_loops(self, func: FuncOp) -> bool:
        return not _open_axes(func)

    def run(self, func: FuncOp) -> None:
        axes = _open_axes(func) if is_plannable(func) else []
        for index, axis in enumerate(axes):
            assign(Policy(func, func.info, axis, cleared=tuple(axes[index + 1 :])))
