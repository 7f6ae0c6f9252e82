"""What `explain` returns."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...dialects.attributes import Origin
from ...dialects.func import FuncOp
from ...dialects.ops import Op, primitive_of, type_of, types_of
from ...dialects.primitives import Backward, Collective, Opaque, Reshard
from ...errors import ShardwrightError
from ...passes.lower.memory import memory_of
from ...passes.lower.timing import timeline_of
from ...passes.lower.traffic import collective_of
from ...sharding.costs import CostModel, format_bytes, sent_bytes
from ...sharding.hardware import Hardware
from ...sharding.reshard import find_chain
from ...sharding.tensor_type import TensorType
from ..compilation import Compilation, Snapshot


@dataclass(frozen=True)
class CollectiveCall:
    """`bytes` is what one rank sends, and `tensor_bytes` what it holds on the larger side."""

    kind: str
    axes: tuple[str, ...]
    bytes: int
    tensor_bytes: int
    phase: str
    origin: Origin


class Fallback(NamedTuple):
    """An op with no sharding rule, and the bytes that a rank sends to give it whole operands."""

    op: str
    origin: Origin
    bytes: int


def _sent(kind: str, axis: str, before: TensorType, after: TensorType, costs: CostModel) -> int:
    return round(sent_bytes(kind, costs.local_bytes(before), costs.local_bytes(after), costs.mesh.size(axis)))


def _call(op: Op, collective: Collective, phase: str, costs: CostModel) -> CollectiveCall:
    sent = sum(
        _sent(collective.kind, collective.axes[0], *pair, costs)
        for pair in zip(collective.source, collective.to)
    )
    held = max(sum(map(costs.local_bytes, side)) for side in (collective.source, collective.to))
    return CollectiveCall(collective.kind, collective.axes, sent, held, phase, op.origin)


def collectives_of(func: FuncOp) -> list[CollectiveCall]:
    calls, phase = [], "forward"
    for op in func.ops():
        if isinstance(op.primitive, Backward):
            phase = "backward"
        elif collective := collective_of(op):
            calls.append(_call(op, collective, phase, func.info.costs))
    return calls


def fallbacks_of(propagated: Snapshot) -> list[Fallback]:
    """A reshard that several such ops share counts for the first."""
    found, counted, costs = [], set(), propagated.info.costs
    for op in propagated.block.ops:
        if isinstance(op, Op) and isinstance(op.primitive, Opaque) and not op.primitive.factors:
            sent = 0
            for value in set(op.operands) - counted:
                if isinstance(primitive_of(value), Reshard) and isinstance(value.owner, Op):
                    (before,) = types_of(value.owner.operands)
                    for step in find_chain(before, type_of(value), costs):
                        sent, before = (
                            sent + _sent(step.kind, step.axes[0], before, step.result, costs),
                            step.result,
                        )
            counted.update(op.operands)
            found.append(Fallback(op.primitive.target, op.origin, sent))
    return found


class Report:
    """A compiled step that has not run. It prints as a summary."""

    def __init__(self, compilation: Compilation, hardware: Hardware) -> None:
        self.source = compilation.lower().source
        self._stages = compilation.stages
        self.stages = tuple(self._stages)
        self.kernels = []
        self.collectives = collectives_of(compilation.func)
        self.fallbacks = fallbacks_of(self._stages["propagate"])
        self.peak_bytes = memory_of(compilation.func).peak
        self.step_seconds = timeline_of(compilation.func, hardware).seconds
        self.mesh = compilation.settings.mesh
        arguments = zip(compilation.func.info.arguments, compilation.argument_types)
        self.layouts = {argument.name: tensor for argument, tensor in arguments if argument.role == "param"}

    def ir(self, stage: str = "final") -> str:
        """The IR after one of `stages`, as text that `shardwright-opt` reads."""
        if stage not in self._stages:
            raise ShardwrightError(
                f"there is no stage {stage!r}.\n  The stages are {', '.join(self.stages)}."
            )
        return self._stages[stage].text()

    def __str__(self) -> str:
        lines = [f"Mesh {self.mesh}", "", "Parameters"]
        lines += [f"  {name}: {tensor}" for name, tensor in self.layouts.items()]
        counts, sent = Counter(), Counter()
        for call in self.collectives:
            counts[call.kind, call.axes] += 1
            sent[call.kind, call.axes] += call.bytes
        lines += ["", "Collectives in a step, with what a rank sends"]
        lines += [
            f"  {n} x {key[0]} over {', '.join(key[1])}: {format_bytes(sent[key])}"
            for key, n in counts.items()
        ]
        lines += [
            "",
            "Ops with no sharding rule, with what a rank sends to make their operands whole",
        ] * bool(self.fallbacks)
        lines += [f"  {item.op} at {item.origin}: {format_bytes(item.bytes)}" for item in self.fallbacks]
        return "\n".join(lines)

    __repr__ = __str__
