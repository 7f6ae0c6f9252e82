"""Turns a trace into an `sw.func` in which everything is whole."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ..dialects.analysis.bindings import remove_unused_bindings
from ..dialects.attributes import location_of
from ..dialects.builder import remove_dead_ops
from ..dialects.func import FuncOp
from ..dialects.ops import Value, type_of, types_of
from ..dialects.primitives import Backward, BindSize, Check, Grad, Output
from ..dialects.program_info import Argument, ProgramInfo
from ..errors import IRError
from ..sharding.mesh import Mesh
from ..sharding.tensor_type import TensorType
from .aten import attention, convolutions, factories, linalg, losses, norms, pointwise, views  # noqa: F401 - they fill HANDLERS
from .aten.context import HANDLERS, Context, dense_order
from .aten.opaque import import_opaque
from .capture import Capture
from .trace import AFTER, BIND_SIZE, CHECK, AtenCall, Trace, Traced, aten


class Imported(NamedTuple):
    func: FuncOp
    # For each argument, its index among the capture's inputs, or None for the seed.
    inputs: list[int | None]


class _Importer(Context):
    def import_call(self, call: AtenCall) -> None:
        self.location = location_of(call.origin)
        self.call = call
        if call.op is AFTER or (call.op is aten.add.Tensor and self._adds_to_nothing(call)):
            present = next(operand for operand in call.operands() if operand not in self.absent)
            results: Sequence[Value] = [self.value(present)]
        elif call.op is BIND_SIZE:
            results = self.emit(BindSize(call.arguments[1]), self.value(call.arguments[0]))
        elif call.op is CHECK:
            results = self.emit(Check(call.arguments[1]), self.value(call.arguments[0]))
        else:
            results = self.convert(call, [self.lifted(argument) for argument in call.arguments])
        self.values.update(zip(filter(None, call.results), results, strict=True))

    def _adds_to_nothing(self, call: AtenCall) -> bool:
        left, right, scale = call.arguments
        if (
            not self.absent
            or self.absent.isdisjoint(call.operands())
            or not isinstance(right, Traced)
            or scale != 1
        ):
            return False
        return self.type_of(left) == self.type_of(right)

    def convert(self, call: AtenCall, arguments: list[object]) -> Sequence[Value]:
        """By the op's handler if there is one and it gives eager's types, and otherwise as it is."""
        self.call = call
        wanted = [self.type_of(result) for result in call.results if result]
        handler = HANDLERS.get(call.op) or HANDLERS.get(getattr(call.op, "overloadpacket", None))
        try:
            made = handler(self, *arguments) if handler and not (call.is_seeded or call.binds) else None
        except IRError:
            if isinstance(call.op, str):
                raise
            made = None
        results: Any = made if made is None or isinstance(made, (list, tuple)) else [made]
        if results is not None and types_of(results) == tuple(wanted):
            return results
        if results is not None and len(results) == len(wanted):
            pairs = list(zip(results, wanted))
            if all(self.same_but_for_spelling(type_of(value), tensor) for value, tensor in pairs):
                return [self.reshape(value, tensor.shape) for value, tensor in pairs]
        self.call = call
        return import_opaque(self, call, arguments)


def _used_inputs(trace: Trace) -> list[int]:
    """In the order of first use, which later passes take as the order of the parameters."""
    index = {value: position for position, value in enumerate(trace.inputs)}
    operands = [operand for call in (*trace.forward, *trace.backward) for operand in call.operands()]
    return list(
        dict.fromkeys([index[v] for v in (*operands, *trace.outputs) if v in index] + [*trace.gradients])
    )


def import_capture(
    capture: Capture, mesh: Mesh, slots: Sequence[int], free: Collection[int] = ()
) -> Imported:
    """Backward is for gradients of the outputs in `slots`. Those in `free` may take any layout."""
    trace = capture.trace
    importer = _Importer(mesh, capture.symbols)
    importer.absent = trace.absent_without(slots)
    inputs: list[int | None] = []
    arguments = []
    used = _used_inputs(trace)
    for index, value in zip(used, importer.begin(importer.type_of(trace.inputs[index]) for index in used)):
        item = capture.inputs[index]
        importer.values[trace.inputs[index]] = value
        inputs.append(index)
        arguments.append(Argument(item.role, item.name))

    if any(call.stream is not None and not call.is_seeded for call in (*trace.forward, *trace.backward)):
        importer.seed = importer.add_argument(TensorType("i64", ()))
        inputs.append(None)
        arguments.append(Argument("seed", "<seed>"))

    def add_outputs(indices: range) -> None:
        for slot in indices:
            if (output := trace.outputs[slot]) not in importer.absent:
                order = dense_order(output) if slot not in free else None
                importer.location = location_of(output.call.origin) if output.call else importer.location
                order = () if order is None or list(order) == sorted(order) else order
                importer.emit(Output(slot, slot in free, order), importer.value(output))

    for call in trace.forward:
        importer.import_call(call)
    add_outputs(range(trace.forward_outputs))
    if slots:
        incoming = importer.emit(
            Backward(tuple(slots)), *(importer.value(trace.outputs[slot]) for slot in slots)
        )
        importer.values.update(zip((trace.incoming[slot] for slot in slots), incoming))
        for call in trace.backward:
            if importer.absent.isdisjoint(call.results) and (
                call.results or importer.absent.isdisjoint(call.operands())
            ):
                importer.import_call(call)
        for index, gradient in trace.gradients.items():
            if gradient not in importer.absent:
                importer.location = location_of(gradient.call.origin) if gradient.call else importer.location
                importer.emit(Grad(capture.inputs[index].name), importer.value(gradient))
        add_outputs(range(trace.forward_outputs, len(trace.outputs)))
    remove_dead_ops(importer.block)
    symbols = capture.symbols
    bound = remove_unused_bindings(importer.block, remove_dead_ops) if symbols.late else set()
    given = set(map(symbols.name, symbols.sources))
    hints = tuple(item for item in symbols.typical.items() if item[0] in given or item[0] in bound)
    return Imported(
        FuncOp.of("step", ProgramInfo(mesh, tuple(arguments), sizes=hints), importer.block), inputs
    )
