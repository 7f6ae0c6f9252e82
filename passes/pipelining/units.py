"""The stretches of a model between the places where a stage may begin, with rough costs.

They are needed before anything is lowered, so they follow from forward alone.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of, types_of
from ...dialects.primitives import Grad
from ...sharding.hardware import CPU_CORE, Hardware
from ..analysis.memory import OPTIMIZER_STATES
from ..analysis.timing import arithmetic_seconds, kernel_seconds
from ..experts.load import ASSUMED_IMBALANCE
from .flow import ForwardFlow

# A cut may send this many times the least that one of so many neighbours on each side does.
_MOST_EXCESS, _NEIGHBOURS = 1.25, 6
# The share of their memory traffic and launches that light ops keep once they are fused.
_FUSED = 0.3


class OpWork(NamedTuple):
    """An op's arithmetic in seconds, the bytes that it touches, and whether it trains a weight."""

    arithmetic: float
    activations: int
    weights: int
    trains: bool
    is_routed: bool


class UnitSeconds(NamedTuple):
    forward: float
    backward: float
    weights: float


class UnitBytes(NamedTuple):
    """What is `saved` for backward, `kept` if the unit is recomputed, and left `for_weights` by backward."""

    saved: float
    kept: float
    for_weights: float


@dataclass
class Unit:
    """The ops from position `start` on, for the whole batch. `crossing` bytes come from the unit before.

    Backward needs `saved` bytes of it, or about its `products` if light ops are repeated. The gradients of
    its weights need `factors`. Its `parameters` take `resident` bytes with all that goes with them.
    """

    start: int
    crossing: int
    parameters: list[Value] = field(default_factory=list[Value])
    work: Counter[OpWork] = field(default_factory=Counter[OpWork])
    saved: int = 0
    products: int = 0
    factors: int = 0
    resident: int = 0

    def held(self, share: float, ways: int, recomputes: bool) -> UnitBytes:
        """Its activations. Ranks that divide a layer each have its whole input, and its output's gradient."""
        whole = self.crossing if ways > 1 and self.factors else 0
        saved = min(self.saved, self.products) / ways if recomputes else self.saved / ways + whole
        return UnitBytes(
            share * saved, share * self.crossing / ways, share * (self.factors / ways + 2 * whole)
        )

    def seconds(self, share: float, ways: int, hardware: Hardware, holders: int = 1) -> UnitSeconds:
        """The times for a `share` of the batch, if `ways` ranks divide it, and `holders` the experts."""
        forward = backward = weights = 0.0
        for (arithmetic, activations, weight, trains, is_routed), count in self.work.items():
            if is_routed and holders > 1:
                arithmetic, weight = arithmetic * ASSUMED_IMBALANCE, weight / holders
            traffic = (activations * share + weight) / ways
            seconds = count * kernel_seconds(arithmetic * share / ways, traffic, hardware)
            seconds *= 1 if arithmetic or hardware.name == CPU_CORE.name else _FUSED
            forward += seconds
            backward += seconds * (1 if arithmetic and weight else 2)
            if trains:
                # The sum over micro-batches is read too.
                weights += count * kernel_seconds(
                    arithmetic * share / ways, traffic + weight / ways, hardware
                )
        return UnitSeconds(forward, backward, weights)


def _starts(flow: ForwardFlow, least: int) -> list[int]:
    """The positions at which units begin: where little is sent, unless that gives fewer than `least`."""
    routed = {op.origin.module for op in flow.ops if op.primitive.is_routed}
    positions: dict[int, None] = {}
    uses = [(flow.cuts[parameter], flow.ops[position]) for parameter, position in flow.first_uses.items()]
    for (earlier, before), (position, op) in itertools.pairwise(uses):
        is_in_mixture = op.primitive.is_routed or {before.origin.module} == {op.origin.module} & routed
        if position != earlier and flow.can_cut(position) and not is_in_mixture:
            positions[position] = None
    sent = [flow.crossing[position] for position in positions]
    narrow = [
        position
        for index, position in enumerate(positions)
        if sent[index] <= _MOST_EXCESS * min(sent[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1])
    ]
    return [0, *(narrow if len(narrow) + 1 >= least else positions)]


def _work(op: Op, flow: ForwardFlow, trained: set[Value], hardware: Hardware) -> OpWork:
    costs, mesh = flow.func.info.costs, flow.func.mesh
    operands, results = ([x.local(mesh) for x in types_of(side)] for side in (op.operands, op.results))
    arithmetic = arithmetic_seconds(op.primitive, operands, results, costs, hardware)
    read = op.operands[1:] if op.primitive.selects else op.operands
    weights = [value for value in read if value in flow.weights]
    sizes = [sum(map(costs.local_bytes, types_of(side))) for side in ((*read, *op.results), weights)]
    trains = bool(arithmetic) and any(not trained.isdisjoint(flow.weights[value]) for value in weights)
    return OpWork(arithmetic, sizes[0] - sizes[1], sizes[1], trains, op.primitive.is_routed)


def rows_of(func: FuncOp) -> int:
    """The length of the first dimension of the largest input, on a rank."""
    info, inputs = func.info, [type_of(value) for value, a in func.arguments if a.role == "input"]
    largest = max((tensor for tensor in inputs if tensor.rank), key=info.costs.local_bytes, default=None)
    shared = math.prod(func.mesh.size(axis) for axis in info.batch_axes if axis not in info.local_axes)
    return max(1, -(-info.costs.estimate(largest.local(func.mesh).shape[0]) // shared)) if largest else 1


def units_of(flow: ForwardFlow, least: int, hardware: Hardware, cuts: Iterable[int] = ()) -> list[Unit]:
    """The units for at least `least` stages. One begins at each of the positions in `cuts`."""
    func, starts = flow.func, sorted({*_starts(flow, least), *cuts} - {len(flow.ops) or None})
    info, (_, marker, backward) = func.info, func.phases()
    units = [Unit(start, flow.crossing[start]) for start in starts]
    names = {op.primitive.of for op in func.ops() if isinstance(op.primitive, Grad)}
    trained = {value for value, argument in func.arguments if argument.name in names or marker is None}
    saved = {flow.bases.get(value, value) for op in backward for value in op.operands}
    known: dict[object, OpWork] = {}
    factors: set[Value] = set()
    for position, op in enumerate(flow.ops):
        if not flow.activations.isdisjoint(op.results) and not op.primitive.is_view:
            unit = units[bisect.bisect(starts, position) - 1]
            owners = [flow.weights.get(value) for value in op.operands]
            key = op.form, *(found and trained.isdisjoint(found) for found in owners)
            known[key] = known.get(key) or _work(op, flow, trained, hardware)
            unit.work[known[key]] += 1
            sizes = {value: info.costs.local_bytes(type_of(value)) for value in op.results}
            unit.saved += sum(count for value, count in sizes.items() if value in saved)
            unit.products += sum(sizes.values()) if known[key].arithmetic else 0
            if op.primitive.is_routed and (rows := op.operands[0]) in flow.bases:
                # A token's copies for its experts are a view here, and get memory once they are sorted.
                copies = info.costs.local_bytes(type_of(rows)) - info.costs.local_bytes(
                    type_of(flow.bases[rows])
                )
                unit.saved, unit.products, unit.factors = (
                    n + copies for n in (unit.saved, unit.products, unit.factors)
                )
            if known[key].trains:
                ports = {flow.bases.get(x, x) for x in (*op.operands, *op.results) if x not in flow.weights}
                unit.factors += sum(info.costs.local_bytes(type_of(value)) for value in ports - factors)
                factors |= ports
    for parameter, position in flow.first_uses.items():
        unit, tensor = units[bisect.bisect(starts, position) - 1], type_of(parameter)
        dtype = info.arguments[parameter.index].rests_in or tensor.dtype  # pyright: ignore
        resting, is_trained = tensor._replace(dtype=dtype), parameter in trained
        unit.parameters.append(parameter)
        unit.resident += info.costs.local_bytes(resting) * (1 + is_trained * (1 + OPTIMIZER_STATES))
        if (whole := info.in_use(tensor)) != tensor and not (info.expert_axis and tensor.rank == 3):
            unit.resident += sum(
                map(info.costs.local_bytes, [whole, whole._replace(dtype=dtype)][: 1 + is_trained])
            )
    return units
