"""Writes a run of ops as the lines of a Python function."""

from collections.abc import Iterable, Sequence

from xdsl.ir import Operation

from ..dialects.analysis.merges import merged, tensors_read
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
from .aten_calls import CALLS, returns_list
from .collective_calls import sent_types, start_call
from .kernel_calls import write_kernel_call
from .merged_calls import merged_call
from .naming import comment
from .program import Sent
from .triton.kernels import HEADER as KERNEL_HEADER
from .writer import LineWriter

_HEADER = """import torch
from shardwright.runtime import ops
from shardwright.sharding.sizes import chunk, chunk_start

aten = torch.ops.aten
"""


class OpWriter(LineWriter):
    """Writes runs of ops. It notes the `outputs`, `gradients` and `collectives` that they have."""

    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        self.outputs: dict[int, str] = {}
        self.output_buffers: dict[int, frozenset[Value]] = {}
        self.gradients: dict[int, str] = {}
        self._checks = ""
        self.collectives: list[Sent] = []
        # The values between `sw.average` and `sw.grad`, which are None under `no_sync`.
        self.held_back: set[Value] = set()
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
            f"None if {self.name(value)} is None else {expression}" if value in self.held_back else expression
        )

    def _write_output(self, op: Op, output: Output) -> None:
        name = self.outputs[output.slot] = self.namer.fresh(f"output_{output.slot}")
        is_copy = self.buffers.returns_copy(op)
        self.output_buffers[output.slot] = frozenset() if is_copy else self.buffers.of(op.operands[0])
        self.lines.append(f"{name} = {self._returned(op, output.order)}")

    def _write_gradient(self, op: Op, grad: Grad) -> None:
        index = self._arguments[grad.of]
        name = self.gradients[index] = self.namer.fresh(f"grad_{self.name(self.func.block.args[index])}")
        self.lines.append(f"{name} = {self._unless_held_back(op.operands[0], self._returned(op))}")

    def _write_collective(self, op: Op, collective: Collective) -> None:
        types = sent_types(collective)
        dtypes = tuple(tensor.dtype for tensor in collective.source)
        self.collectives.append(Sent(collective.axes, collective.kind, collective.of, types, dtypes))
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
            self.held_back.update(new for old, new in zip(op.operands, op.results) if old in self.held_back)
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
                self.held_back.update(op.results)
                name = self.name(op.operands[0])
                self.assign(op, f"rt.accumulated({owner!r}, {name})" if owner else name)
            case ExpertsGradient(axis, owner, experts):
                self.held_back.update(op.results if self.func.info.local_axes != (axis,) else ())
                details = f"{self.name(op.operands[0])}, {axis!r}, {self.size(experts)}"
                self.assign(op, f"rt.of_own_experts({owner!r}, {details})")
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

    def body(self, ops: Sequence[Operation], kept: Iterable[Value]) -> list[str]:
        """The lines for `ops`. Each value is deleted after its last use, unless it is `kept`."""
        self.start_function()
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

    def function(self, header: str, unpacked: list[str], body: list[str], symbols: Sequence[str]) -> str:
        lines = ["device = rt.device"] if any("device" in line for line in body) else []
        for names, source in ((self.ranks[: len(self.mesh.real_axes)], "rt.coordinate"), (symbols, "sizes")):
            if names:
                lines.append(f"{', '.join(self.symbols[name] for name in names)}, = {source}")
        return f"def {header}:\n" + "".join(f"    {line}\n" for line in (*lines, *unpacked, *body))

    def unpacking(self, values: Sequence[Value], source: str) -> list[str]:
        return [f"{self.names(values)}, = {source}"] if values else []

    @property
    def given_symbols(self) -> tuple[str, ...]:
        """Those whose values the caller passes. Read it once all lines are written."""
        return tuple(name for name in self.symbols if name not in (*self.ranks, *self.bound))

    def source(self, definitions: Sequence[str]) -> str:
        kernels = self.kernels.sources
        header = (KERNEL_HEADER if kernels else "") + _HEADER + "".join(f"{line}\n" for line in self.preamble)
        return "\n\n".join([header, *(kernel.definition for kernel in kernels), *definitions])
