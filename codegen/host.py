"""Writes a partitioned function as straight-line Python: a `forward`, and perhaps a `backward`.

    forward(rt, sizes, args) -> (outputs, saved)
    backward(rt, sizes, saved, grads) -> (outputs, gradients)

`rt` is the rank's communicator and `sizes` holds the symbols' values. Backward empties `saved`.
The values of the symbols that forward binds are its last item.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from ..dialects.analysis.merges import is_absorbed, merged, tensors_read
from ..dialects.func import FuncOp
from ..dialects.kernel import KernelOp
from ..dialects.ops import Op, Value, type_of
from ..dialects.primitives import (
    Average,
    BindSize,
    Check,
    Collective,
    ExpertsGradient,
    Grad,
    Opaque,
    Output,
    ReadRoute,
)
from ..errors import IRError
from .aten_calls import CALLS, returns_list
from .collective_calls import sent_types, start_call
from .kernel_calls import expected_launches, write_kernel_call
from .merged_calls import merged_call
from .naming import comment
from .triton.kernels import HEADER as KERNEL_HEADER
from .triton.kernels import KernelSource
from .writer import LineWriter

_HEADER = """import torch
from shardwright.runtime import ops
from shardwright.sharding.sizes import chunk, chunk_start

aten = torch.ops.aten
"""


class Sent(NamedTuple):
    """A collective: its axes and kind, the parameters that it carries, and its types and dtypes."""

    axes: tuple[str, ...]
    kind: str
    parameters: tuple[str, ...]
    types: str
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class HostProgram:
    """The source, and what its caller must know. It is plain data, so that it can be cached."""

    source: str
    symbols: tuple[str, ...]
    # The output slots that forward and backward fill, and the arguments that backward has gradients for.
    forward_slots: tuple[int, ...]
    backward_slots: tuple[int, ...]
    gradients: tuple[int, ...]
    # Which saved tensors backward overwrites, and which arguments and output slots they share memory with.
    overwritten: tuple[int, ...]
    saved_arguments: tuple[int, ...]
    saved_slots: tuple[int, ...]
    # For forward and for backward, the collectives in the order in which they start.
    collectives: tuple[tuple[Sent, ...], tuple[Sent, ...]]
    # The Triton functions, whose text is in `source` too.
    kernels: tuple[KernelSource, ...] = ()


class _HostWriter(LineWriter):
    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        self._outputs: dict[int, str] = {}
        self._output_buffers: dict[int, frozenset[Value]] = {}
        self._gradients: dict[int, str] = {}
        self._checks = ""
        self._collectives: list[Sent] = []
        # The values between `sw.average` and `sw.grad`, which are None under `no_sync`.
        self._held_back: set[Value] = set()
        self._arguments = {argument.name: index for index, argument in enumerate(func.info.arguments)}

    def _returned(self, op: Op, order: Sequence[int] = ()) -> str:
        """The operand of `op` as a dense tensor that the caller may write to."""
        name, is_copy = self.name(op.operands[0]), self.buffers.returns_copy(op)
        if order:
            return f"ops.dense({name}{'.clone()' if is_copy else ''}, {tuple(order)})"
        if is_copy:
            return f"ops.copy({name})"
        return f"{name}.contiguous()" if type_of(op.operands[0]).rank else name

    def _unless_held_back(self, value: Value, expression: str) -> str:
        return (
            f"None if {self.name(value)} is None else {expression}"
            if value in self._held_back
            else expression
        )

    def _write_output(self, op: Op, output: Output) -> None:
        name = self._outputs[output.slot] = self.namer.fresh(f"output_{output.slot}")
        is_copy = self.buffers.returns_copy(op)
        self._output_buffers[output.slot] = frozenset() if is_copy else self.buffers.of(op.operands[0])
        self.lines.append(f"{name} = {self._returned(op, output.order)}")

    def _write_gradient(self, op: Op, grad: Grad) -> None:
        index = self._arguments[grad.of]
        name = self._gradients[index] = self.namer.fresh(f"grad_{self.name(self.func.block.args[index])}")
        self.lines.append(f"{name} = {self._unless_held_back(op.operands[0], self._returned(op))}")

    def _write_collective(self, op: Op, collective: Collective) -> None:
        types = sent_types(collective)
        dtypes = tuple(tensor.dtype for tensor in collective.source)
        self._collectives.append(Sent(collective.axes, collective.kind, collective.of, types, dtypes))
        call = start_call(self, op, collective)
        if not collective.start:
            self.assign(op, f"{call}.wait()", unpack=True)
            return
        handle = self.namer.fresh(collective.kind)
        self.value_names.update(dict.fromkeys(op.results, handle))
        self.lines.append(f"{handle} = {call}{comment(op.origin)}")

    def write(self, op: Operation) -> None:
        if isinstance(op, KernelOp):
            write_kernel_call(self, op)
            return
        assert isinstance(op, Op)
        primitive = op.primitive
        if primitive.relays:
            self._held_back.update(new for old, new in zip(op.operands, op.results) if old in self._held_back)
        match primitive:
            case Output():
                self._write_output(op, primitive)
            case Grad():
                self._write_gradient(op, primitive)
            case Collective():
                self._write_collective(op, primitive)
            case BindSize(symbol):
                self.lines.append(
                    f"{self.symbols[symbol]} = {self.name(op.operands[0])}.item(){comment(op.origin)}"
                )
            case Check(label):
                flag = self.name(op.operands[0])
                self.lines.append(f"{self._checks}.add({flag}, {label!r}, {str(op.origin)!r})")
            case Average(of=owner):
                self._held_back.update(op.results)
                name = self.name(op.operands[0])
                self.assign(op, f"rt.accumulated({owner!r}, {name})" if owner else name)
            case ExpertsGradient(axis, owner):
                self.assign(op, f"rt.of_own_experts({owner!r}, {self.name(op.operands[0])}, {axis!r})")
            case ReadRoute(symbols):
                self.assign(op, f"{self.name(op.operands[0])}.cpu()")
                names = ", ".join(self.symbols[symbol] for symbol in symbols)
                self.lines.append(f"{names} = ops.route_totals({self.name(op.results[0])})")
            case _ if call := merged(op):
                self.assign(op, merged_call(self, op, call))
            case _:
                expression = CALLS[type(primitive)](self, op, primitive)
                if primitive.is_cast:
                    expression = self._unless_held_back(op.operands[0], expression)
                self.assign(op, expression, returns_list(op))
        for symbol, result, dim in primitive.binds if isinstance(primitive, Opaque) else ():
            self.lines.append(f"{self.symbols[symbol]} = {self.name(op.results[result])}.size({dim})")

    def _body(self, ops: Sequence[Operation], kept: Iterable[Value]) -> list[str]:
        """The lines for `ops`. Each value is deleted after its last use, unless it is `kept`."""
        self.start_function()
        self._outputs = {}
        last_use: dict[Value, Operation] = {
            value: op for op in ops for value in (*op.results, *tensors_read(op))
        }
        dying: dict[Operation, list[Value]] = {}
        for value in last_use.keys() - set(kept) - set(self.func.block.args):
            dying.setdefault(last_use[value], []).append(value)
        has_checks = any(isinstance(op, Op) and isinstance(op.primitive, Check) for op in ops)
        if has_checks:
            self._checks = self.namer.fresh("checks")
            self.lines.append(f"{self._checks} = ops.Checks()")
        for op in ops:
            self.write(op)
            if names := sorted({self.name(value) for value in dying.get(op, ())}):
                self.lines.append(f"del {', '.join(names)}")
        if has_checks:
            # Only now, so that the other ranks finish the phase's collectives.
            self.lines.append(f"{self._checks}.require()")
        return self.size_lines + self.lines

    def _function(self, header: str, unpacked: list[str], body: list[str], symbols: Sequence[str]) -> str:
        lines = ["device = rt.device"] if any("device" in line for line in body) else []
        for names, source in ((self.ranks, "rt.coordinate"), (symbols, "sizes")):
            if names:
                lines.append(f"{', '.join(self.symbols[name] for name in names)}, = {source}")
        return f"def {header}:\n" + "".join(f"    {line}\n" for line in (*lines, *unpacked, *body))

    def _unpacking(self, values: Sequence[Value], source: str) -> list[str]:
        return [f"{self.names(values)}, = {source}"] if values else []

    def program(self) -> HostProgram:
        forward, marker, backward = self.func.phases()
        forward, backward = ([op for op in ops if not is_absorbed(op)] for ops in (forward, backward))
        made_later = {result for op in (*backward, *filter(None, [marker])) for result in op.results}
        saved = list(
            dict.fromkeys(value for op in backward for value in tensors_read(op) if value not in made_later)
        )
        first = self._body(forward, saved)
        bound = ", ".join(self.symbols[name] for name in self.bound) if marker else ""
        carried = [*map(self.name, saved), *([f"torch.tensor([{bound}], device='cpu')"] if bound else [])]
        first.append(f"return [{', '.join(self._outputs.values())}], [{', '.join(carried)}]")
        self.unbound_at_top = set()
        forward_slots, self.overwritten = tuple(self._outputs), set()
        in_forward = len(self._collectives)
        incoming = list(marker.results) if marker else []
        self.value_names.update({value: self.namer.fresh("grad_output") for value in incoming})
        second = self._body(backward, ())
        second.append(
            f"return [{', '.join(self._outputs.values())}], [{', '.join(self._gradients.values())}]"
        )
        symbols = tuple(name for name in self.symbols if name not in (*self.ranks, *self.bound))
        table, expecting = expected_launches(self, symbols)
        opening = [*self._unpacking(self.func.block.args, "args"), *expecting]
        functions = [self._function("forward(rt, sizes, args)", opening, first, symbols)]
        if marker:
            unpacked = [
                *([f"{bound}, = saved.pop().tolist()"] if bound else []),
                *self._unpacking(saved, "saved"),
                "saved.clear()",
                *self._unpacking(incoming, "grads"),
            ]
            functions.append(self._function("backward(rt, sizes, saved, grads)", unpacked, second, symbols))
        held = frozenset().union(*map(self.buffers.of, saved))
        kernels = self.kernels.sources
        header = (KERNEL_HEADER if kernels else "") + _HEADER + "".join(f"{line}\n" for line in self.preamble)
        return HostProgram(
            source="\n\n".join([header, *(kernel.definition for kernel in kernels), *table, *functions]),
            kernels=kernels,
            collectives=(tuple(self._collectives[:in_forward]), tuple(self._collectives[in_forward:])),
            symbols=symbols,
            forward_slots=forward_slots,
            backward_slots=tuple(self._outputs),
            gradients=tuple(self._gradients),
            overwritten=tuple(
                i for i, value in enumerate(saved) if self.buffers.of(value) & self.overwritten
            ),
            saved_arguments=tuple(value.index for value in self.func.block.args if value in held),
            saved_slots=tuple(slot for slot in forward_slots if self._output_buffers[slot] & held),
        )


def write_host_program(func: FuncOp) -> HostProgram:
    if func.info.loops:
        raise IRError(f"cannot generate code for @{func.symbol}, which has loops.\n  Add -p sw-lower.")
    if not func.info.partitioned:
        raise IRError(
            f"cannot generate code for @{func.symbol}, which is not partitioned.\n  Add -p sw-lower."
        )
    return _HostWriter(func).program()
