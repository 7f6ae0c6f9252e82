"""`sw-pipeline-parallel`: the axis splits the layers into stages, and the batch into micro-batches.

Micro-batches are one more axis of the mesh, along which the batch is split by the ops' rules. So whatever
couples them shows in the types, as a collective along that axis.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives import Output
from ...dialects.program_info import Argument, Pipelining, ProgramInfo, Stage
from ...errors import ShardingError
from ...sharding.hardware import Hardware, format_hardware, read_hardware
from ...sharding.limits import MAX_MICROBATCHES
from ...sharding.mesh import MICROBATCH
from ...sharding.placement import WHOLE, Placement
from ...sharding.roles import PIPELINE
from ...sharding.schedules import FASTEST, schedules_named
from ...sharding.tensor_type import TensorType
from ..pipelining.balance import Setting, Staging, best_staging, microbatch_counts
from ..pipelining.flow import ForwardFlow, staged_arguments
from ..pipelining.placement import ForwardStages
from ..pipelining.units import Unit, rows_of, units_of
from ..propagate.assign import assign
from ..propagate.options import Node
from ..propagate.policy import LATENCY, LOCAL_COPY, Move
from ..propagate.relayout import Option, underlying
from .choice import AxisChoice, RolePass
from .data_parallel import GlobalBatchPolicy


def require_microbatches(count: object) -> None:
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_MICROBATCHES):
        raise ShardingError(
            f"microbatches is {count!r}.\n"
            f"  Pass a number from 1 to {MAX_MICROBATCHES}, or None to have it chosen."
        )


class MicrobatchPolicy(GlobalBatchPolicy):
    """The policy by which each micro-batch goes through the stages alone, for as long as the rules allow."""

    splits_outputs = False

    def __init__(self, func: FuncOp, info: ProgramInfo) -> None:
        super().__init__(func, info, MICROBATCH)
        self._staged = {value for value, argument in func.arguments if argument.home is not None}
        for node in self.graph.nodes:
            if not self._staged.isdisjoint(node.ports):
                self._staged.update(node.op.results)

    def argument_type(self, value: Value, argument: Argument, placement: Placement) -> TensorType:
        return type_of(value)

    def allows(self, node: Node, option: Option) -> bool:
        """Whether a sum over micro-batches is finished where it arises, and needs a stage at all.

        One that does not, such as a count of labels, is taken from the whole batch before they start.
        """
        is_staged = not self._staged.isdisjoint(node.ports)
        ports = option.operands if is_staged else (*option.operands, *option.results)
        return super().allows(node, option) and not any(placement.is_partial for placement in ports)

    def op_cost(self, node: Node, option: Option) -> float:
        is_whole = set(option.operands) == {WHOLE} and not self._staged.isdisjoint(node.ports)
        return super().op_cost(node, option) + 100 * LOCAL_COPY * is_whole

    def cost_key(self, value: Value) -> Hashable:
        return value in self._staged

    def step_cost(self, move: Move) -> float:
        """A sum is kept as the micro-batches go by. Anything else must hold them all, and wait."""
        if move.have == WHOLE or (move.have.is_partial and move.need == WHOLE):
            return 2 * LOCAL_COPY + (
                0 if move.have == WHOLE else 2 * self.memory_traffic * self.units(move.tensor)
            )
        return (1 if move.need == WHOLE else 100) * (
            LATENCY + 2 * self.memory_traffic * self.units(move.tensor)
        )


@dataclass(frozen=True)
class PipelineParallelPass(RolePass):
    """Gives each parameter a stage, and splits the batch into `microbatches`.

    What is not given is chosen for the least time on `hardware`, within its memory. With `memory`, that is
    the limit, and recomputation is counted on. A parameter that has a home keeps it.
    `starts` may name the first parameter of each stage after the first, or "" for an empty one.
    """

    name = "sw-pipeline-parallel"
    chosen_for = (PIPELINE,)

    microbatches: int | None = None
    schedule: str = FASTEST
    hardware: str = "h100"
    memory: int | None = None
    starts: tuple[str, ...] = ()

    @classmethod
    def applying(cls, choice: AxisChoice) -> Self:
        return cls(choice.axis, hardware=format_hardware(choice.hardware), memory=choice.memory)

    def within(self, hardware: Hardware, memory: float | None) -> Self:
        limits = [int(limit) for limit in (memory, self.memory) if limit is not None and limit < math.inf]
        return replace(self, hardware=format_hardware(hardware), memory=min(limits, default=None))

    def _staging(self, flow: ForwardFlow) -> tuple[list[Unit], Staging]:
        require_microbatches(self.microbatches)
        func, hardware = flow.func, read_hardware(self.hardware)
        info, mesh, rows = func.info, func.mesh, rows_of(func)
        homes = {
            value: a.home for value, a in func.arguments if a.home is not None and value in flow.first_uses
        }
        setting = Setting(
            ranks=mesh.size(self.axis),
            rows=rows,
            ways=math.prod(
                map(mesh.size, set(mesh.axes) - {self.axis, *(entry.axis for entry in info.plan)})
            ),
            holders=mesh.size(info.expert_axis) if info.expert_axis else 1,
            hardware=hardware,
            link=hardware.network.link(mesh, self.axis, "permute"),
            memory=hardware.memory_bytes if self.memory is None else self.memory,
            recomputes=self.memory is not None,
            # A few that an earlier call has placed must not drag all others after them.
            homes=homes if 2 * len(homes) > len(flow.first_uses) else {},
        )
        counts = [self.microbatches] if self.microbatches else microbatch_counts(rows, setting.ranks)
        if self.microbatches and not info.sizes and info.expert_axis not in info.local_axes:
            # The rest would be empty.
            counts = [-(-rows // -(-rows // self.microbatches))]
        schedules, cuts = schedules_named(self.schedule), self._given_cuts(flow)
        units = units_of(flow, setting.ranks, hardware, cuts)
        if cuts:
            schedules = [x for x in schedules if len(x.homes(setting.ranks)) == len(cuts) + 1]
            places = {unit.start: index for index, unit in enumerate(units)}
            setting = setting._replace(bounds=(0, *(places.get(cut, len(units)) for cut in cuts), len(units)))
        if not schedules:
            raise ShardingError(
                f"{self.name} has {len(cuts)} starts, which fit no such schedule.\n  Leave them out."
            )
        return units, best_staging(units, setting, schedules, counts)

    def _given_cuts(self, flow: ForwardFlow) -> list[int]:
        """Where the stages in `starts` begin. None begins after a later one."""
        cuts = {
            argument.name: flow.cuts[value] for value, argument in flow.func.arguments if value in flow.cuts
        }
        given = [cuts.get(name, len(flow.ops)) for name in self.starts]
        return [*itertools.accumulate(given[::-1], min)][::-1]

    def _stages(self, func: FuncOp, units: list[Unit], staging: Staging) -> list[tuple[Stage, list[Value]]]:
        """Each stage, with its parameters."""
        names, stages = {value: argument.name for value, argument in func.arguments}, []
        ranks, bounds = staging.schedule.homes(func.mesh.size(self.axis)), staging.bounds
        for rank, start, stop in zip(ranks, bounds, bounds[1:]):
            own = [parameter for unit in units[start:stop] for parameter in unit.parameters]
            stages.append((Stage(rank, names[own[0]] if own and stages else ""), own))
        return stages

    def choices(self, func: FuncOp) -> tuple[int, str, tuple[str, ...]]:
        """The micro-batches, the schedule and the starts that it would choose for a function."""
        units, staging = self._staging(ForwardFlow(func, staged_arguments(func, self.axis)))
        starts = tuple(stage.first for stage, _ in self._stages(func, units, staging)[1:])
        return self.microbatches or staging.microbatches, staging.schedule.name, starts

    def lay_out(self, func: FuncOp, info: ProgramInfo) -> None:
        flow = ForwardFlow(func, staged_arguments(func, self.axis))
        units, staging = self._staging(flow)
        stages = self._stages(func, units, staging)
        homes = dict.fromkeys(flow.weights.keys() & set(func.block.args), 0)
        homes |= {parameter: stage.rank for stage, own in stages for parameter in own}
        func.info = replace(
            info,
            mesh=func.mesh.with_microbatches(staging.microbatches),
            arguments=tuple(
                a if a.home is not None else replace(a, home=homes.get(x)) for x, a in func.arguments
            ),
            pipelining=Pipelining(self.axis, staging.schedule.name, tuple(stage for stage, _ in stages)),
        )
        _leave_free_outputs_at_home(func, flow)
        if staging.microbatches > 1:
            assign(MicrobatchPolicy(func, func.info))


def _leave_free_outputs_at_home(func: FuncOp, flow: ForwardFlow) -> None:
    """Leave free outputs, such as a cache, on the stage that makes them, unless they get a gradient."""
    stages, marker = ForwardStages(func, flow), func.phases()[1]
    differentiated = getattr(marker and marker.primitive, "slots", ())
    homes: dict[Op, Output] = {}
    for op in flow.ops:
        if isinstance(output := op.primitive, Output) and output.free and output.slot not in differentiated:
            stage = stages.of_value(underlying(op.operands[0]))
            if stage is not None and type_of(op.operands[0]).rank:
                homes[op] = replace(output, home=stages.ranks[stage])
    if homes:
        rewriter = Rewriter(func)
        for op in func.ops():
            rewriter.bind(op, rewriter.emit(homes.get(op, op.primitive), *rewriter.operands(op)))
        rewriter.finish()
