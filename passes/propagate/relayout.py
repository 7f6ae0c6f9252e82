"""Rebuilds a function for new layouts, with a reshard wherever a value is not as its user needs it.

Reshards are derived, never given: what a function fixes is the types of its arguments and outputs.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of, types_of
from ...dialects.primitive import Primitive, infer_types
from ...dialects.primitives import Average, Backward, Grad, LayoutStep, Output, Reshard, Wait
from ...dialects.program_info import ProgramInfo
from ...errors import IRError
from ...sharding.placement import VARYING, WHOLE, Placement
from ...sharding.reshard import chain_seconds
from ...sharding.tensor_type import TensorType


class Option(NamedTuple):
    """One way for an op to run along an axis."""

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]


def is_derived(primitive: Primitive | None) -> bool:
    return isinstance(primitive, (Reshard, Average))


def underlying(value: Value) -> Value:
    """The value before any reshard."""
    while is_derived(primitive_of(value)):
        value = producer(value).operands[0]
    return value


def _ends_in_gradient(value: Value, parameters: Container[str]) -> bool:
    """Whether it is only resharded, and then returned as the gradient of one of `parameters`."""
    reached = [value]
    while reached:
        for user in (use.operation for use in reached.pop().uses):
            primitive = user.primitive if isinstance(user, Op) else None
            if isinstance(primitive, Reshard):
                reached.append(user.results[0])
            elif not (isinstance(primitive, Grad) and primitive.of in parameters):
                return False
    return True


def is_plannable(func: FuncOp) -> bool:
    """Whether its layouts can still change: it has no communication that was written out.

    The only averages that `Relayout` derives again are those of parameters' gradients over local batches.
    """
    parameters = {argument.name for argument in func.info.arguments if argument.is_trained}

    def is_written(op: Op) -> bool:
        if isinstance(op.primitive, Average):
            is_local = set(op.primitive.axes) <= set(func.info.local_axes)
            return not (is_local and _ends_in_gradient(op.results[0], parameters))
        return isinstance(op.primitive, LayoutStep | Wait)

    return not (func.info.partitioned or func.has_kernels or any(map(is_written, func.ops())))


def require_plannable(func: FuncOp, name: str) -> None:
    if not is_plannable(func):
        raise IRError(f"{name} cannot plan @{func.symbol}, which is lowered already.\n  Run it earlier.")


def varying_along(tensor: TensorType, axes: Sequence[str]) -> TensorType:
    for axis in axes:
        tensor = tensor.placed(axis, VARYING)
    return tensor


class Relayout(Rewriter):
    """Rebuilds a function that `info` then describes. `cleared` axes are dropped from its inner values."""

    def __init__(
        self,
        func: FuncOp,
        info: ProgramInfo,
        argument_types: Sequence[TensorType],
        cleared: Sequence[str] = (),
    ) -> None:
        super().__init__(func, argument_types)
        self.info, self.cleared = info, cleared
        self._arguments = {argument.name: value for value, argument in zip(self.block.args, info.arguments)}
        roles = zip(self.block.args, info.arguments)
        self._parameters = {value for value, argument in roles if argument.is_trained}
        self._versions: dict[Value, dict[TensorType, Value]] = {}
        self._outputs: dict[int, Value] = {}
        self._ways: dict[object, tuple[Primitive, list[TensorType]]] = {}

    def current(self, old: Value) -> Value:
        return self.values.get(old) or self.values[underlying(old)]

    def converted(self, value: Value, target: TensorType) -> Value:
        if value not in self._versions:
            if type_of(value) == target and value not in self._parameters:
                return value
            # FSDP's gather stands alone, so that it is the same whatever the batch's size.
            start = (
                self.reshard(value, self.info.in_use(type_of(value))) if value in self._parameters else value
            )
            self._versions[value] = {type_of(start): start}
        versions = self._versions[value]
        if target not in versions:
            nearest = min(versions, key=lambda source: chain_seconds(source, target, self.info.costs))
            versions[target] = self.reshard(versions[nearest], target)
        return versions[target]

    def run(self, axis: str = "", choose: Callable[[Op], Option | None] = lambda op: None) -> None:
        """Rebuild it. `choose` gives an op's placements along `axis`, or None to leave it as it is."""
        for op in self.func.ops():
            self.location = op.location
            match primitive := op.primitive:
                case Reshard() | Average():
                    pass
                case Grad(name):
                    self.emit(primitive, self._gradient(self.current(op.operands[0]), self._arguments[name]))
                case Backward(slots):
                    self.bind(op, self.emit(primitive, *(self._outputs[slot] for slot in slots)))
                case Output(slot):
                    target, option = type_of(op.operands[0]), choose(op)
                    if option and option.operands[0] != target.placement(axis):
                        target = target.placed(axis, option.operands[0])
                    self._outputs[slot] = self.converted(self.current(op.operands[0]), target)
                    self.emit(replace(primitive, returns=target), self._outputs[slot])
                case _:
                    self._compute(op, axis, choose(op))
        self.func.info = self.info
        self.finish()

    def _gradient(self, gradient: Value, argument: Value) -> Value:
        rest, local = type_of(argument), self.info.local_axes
        if argument in self._parameters and local:
            others = set(self.info.resting_axes) - set(self.info.context_axes)
            own = self.converted(gradient, varying_along(rest.without(others), local))
            return self.reshard(self.one(Average(local), own), rest)
        return self.converted(gradient, rest)

    def _compute(self, op: Op, axis: str, option: Option | None) -> None:
        values = [self.current(operand) for operand in op.operands]
        key = op.form, option, types_of(values)
        if (way := self._ways.get(key)) is None:
            way = self._ways[key] = self._way_to_run(op, axis, option, key[2])
        self.bind(op, self.emit(way[0], *map(self.converted, values, way[1])))

    def _way_to_run(
        self, op: Op, axis: str, option: Option | None, given: Sequence[TensorType]
    ) -> tuple[Primitive, list[TensorType]]:
        """The primitive for `op` on operands of the `given` types, and the types that it wants."""
        ports = [tensor.without(self.cleared) for tensor in types_of((*op.operands, *op.results))]
        attempts = [ports, [tensor.whole for tensor in ports]]
        if option is not None:
            attempts.insert(
                0, [t.placed(axis, p) for t, p in zip(ports, (*option.operands, *option.results))]
            )
        # Axes are chosen one at a time. Where their choices do not combine, the op runs whole.
        for attempt in attempts:
            wanted = [_varying_like(tensor, model) for tensor, model in zip(attempt, given)]
            primitive = op.primitive
            if primitive.declared is not None:
                result = attempt[len(given)]
                for tensor in wanted:
                    result = _varying_like(result, tensor)
                primitive = primitive.declaring(result)
            try:
                infer_types(primitive, tuple(tensor.canonical(self.mesh) for tensor in wanted), self.mesh)
            except IRError:
                if attempt is attempts[-1]:
                    raise
                continue
            return primitive, wanted
        raise AssertionError("the last attempt returns or raises")


def _varying_like(tensor: TensorType, model: TensorType) -> TensorType:
    missing = [axis for axis, p in model.layout if p == VARYING and tensor.placement(axis) == WHOLE]
    return varying_along(tensor, missing)
