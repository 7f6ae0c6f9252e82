"""Writes a partitioned function as straight-line Python: a `forward`, and perhaps a `backward`.

    forward(rt, sizes, args) -> (outputs, saved)
    backward(rt, sizes, saved, grads) -> (outputs, gradients)

`rt` is the rank's communicator and `sizes` holds the symbols' values. Backward empties `saved`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import BlockArgument, Operation

from ..dialects.attributes import origin_of
from ..dialects.func import FuncOp
from ..dialects.kernel import KernelOp
from ..dialects.ops import Op, Value, primitive_of, producer, type_of
from ..dialects.primitives import Average, Cast, Collective, Constant, Grad, Output, Wait
from ..errors import IRError
from ..sharding.sizes import Expr, Shape, Size, symbols_of, to_python
from .aten_calls import CALLS, returns_list
from .buffers import Buffers
from .collective_calls import shard_call, start_call
from .kernel_calls import write_kernel_call
from .merged_calls import is_merged_away, merged, merged_call
from .naming import Namer, comment, short_path
from .pointwise_calls import inlined_port
from .spelling import torch_dtype
from .triton.kernels import HEADER as KERNEL_HEADER
from .triton.kernels import KernelSource, KernelWriter

_HEADER = """import torch
from shardwright.runtime import ops
from shardwright.sharding.sizes import chunk, chunk_start

aten = torch.ops.aten
"""

Traffic: TypeAlias = tuple[tuple[str, ...], str, tuple[str, ...]]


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
    # For forward and for backward, each collective's axes, kind and the parameters that it carries.
    collectives: tuple[tuple[Traffic, ...], tuple[Traffic, ...]]
    # The Triton functions, whose text is in `source` too.
    kernels: tuple[KernelSource, ...] = ()


class HostWriter:
    def __init__(self, func: FuncOp) -> None:
        if not func.info.partitioned:
            raise IRError(
                f"cannot generate code for @{func.symbol}, which is not partitioned.\n  Add -p sw-lower."
            )
        self.func, self.mesh = func, func.mesh
        self.namer, self.buffers = Namer(), Buffers(func)
        self.kernels = KernelWriter(func, self.namer)
        self.preamble: list[str] = []
        self.lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._operators: dict[str, str] = {}
        self._ranks = [str(self.mesh.rank_symbol(axis)) for axis in self.mesh.axes]
        self._symbols = {name: self.namer.fresh(name) for name in (*self._ranks, *dict(func.info.sizes))}
        self._sizes: dict[Expr, str] = {}
        self._size_lines: list[str] = []
        self._overwritten: set[Value] = set()
        self._handed_out: set[Value] = set()
        self._outputs: dict[int, str] = {}
        self._output_buffers: dict[int, frozenset[Value]] = {}
        self._gradients: dict[int, str] = {}
        self._collectives: list[Traffic] = []
        self._arguments = {argument.name: index for index, argument in enumerate(func.info.arguments)}
        for value, argument in func.arguments:
            stem, _, last = argument.name.rpartition(".")
            self._names[value] = self.namer.fresh(f"{short_path(stem)}_{last}")

    def name(self, value: Value) -> str:
        return self._names[value]

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def size(self, size: Size) -> str:
        """Each symbolic size is computed once, at the top of the function."""
        if isinstance(size, int):
            return str(size)
        for name in symbols_of(size):
            if name not in self._symbols:
                self._symbols[name] = self.namer.fresh(name)
        if size.text in self._symbols:
            return self._symbols[size.text]
        if size not in self._sizes:
            self._sizes[size] = self.namer.fresh("n")
            self._size_lines.append(f"{self._sizes[size]} = {to_python(size, self._symbols)}")
        return self._sizes[size]

    def shape(self, shape: Shape) -> str:
        return f"({', '.join(map(self.size, shape))}{',' * (len(shape) == 1)})"

    def filled(self, shape: Shape, dtype: str, value: str) -> str:
        return f"torch.full({self.shape(shape)}, {value}, dtype={torch_dtype(dtype)}, device=device)"

    def operator(self, target: str) -> str:
        if target not in self._operators:
            self._operators[target] = self.namer.fresh(target.removesuffix(".default"))
            self.preamble.append(f"{self._operators[target]} = ops.operator({target!r})")
        return self._operators[target]

    def take(self, value: Value, op: Operation) -> bool:
        """Claim `value`'s memory for `op`'s result, if it is spent."""
        if spent := self.buffers.is_spent(value, op):
            self._overwritten |= self.buffers.of(value)
        return spent

    def take_for_good(self, value: Value) -> bool:
        """The same for a collective, which goes on writing while other ops run."""
        if private := self.buffers.is_private(value):
            self._overwritten |= self.buffers.of(value)
        return private

    def name_result(self, result: Value, op: Operation) -> str:
        """After the op that computes it and that op's module."""
        module = short_path(origin_of(op.location).module)
        self._names[result] = self.namer.fresh(f"{module}_{op.name.removeprefix('sw.')}")
        return self._names[result]

    def assign(self, op: Operation, expression: str, unpack: bool = False) -> None:
        origin = origin_of(op.location)
        for result in op.results:
            self.name_result(result, op)
        targets = self.names(op.results) + "," * (unpack and len(op.results) == 1)
        self.lines.append((f"{targets} = " if op.results else "") + expression + comment(origin))

    def _owned(self, value: Value, order: Sequence[int] = ()) -> tuple[str, bool]:
        """`value` as a dense tensor that the caller may write to, and whether that is a copy."""
        buffers, name = self.buffers.of(value), self.name(value)
        is_copy = not self.buffers.is_whole(value) or not buffers.isdisjoint(
            self.buffers.foreign | self._handed_out
        )
        self._handed_out |= frozenset() if is_copy else buffers
        if order:
            return f"ops.dense({name}{'.clone()' * is_copy}, {tuple(order)})", is_copy
        return f"ops.copy({name})" if is_copy else f"{name}.contiguous()" if type_of(
            value
        ).rank else name, is_copy

    def _write_boundary(self, op: Op, primitive: Output | Grad) -> None:
        value = op.operands[0]
        expression, is_copy = self._owned(value, primitive.order if isinstance(primitive, Output) else ())
        if isinstance(primitive, Output):
            name = self._outputs[primitive.slot] = self.namer.fresh(f"output_{primitive.slot}")
            self._output_buffers[primitive.slot] = frozenset() if is_copy else self.buffers.of(value)
        else:
            index = self._arguments[primitive.of]
            name = self._gradients[index] = self.namer.fresh(f"grad_{self.name(self.func.block.args[index])}")
            if self._is_averaged(value):
                expression = f"None if {self.name(value)} is None else {expression}"
        self.lines.append(f"{name} = {expression}")

    def _is_averaged(self, value: Value) -> bool:
        """Whether it is on the way from `sw.average` to `sw.grad`, where `no_sync` leaves None."""
        while isinstance(primitive := primitive_of(value), Collective | Wait | Cast):
            value = producer(value).operands[producer(value).results.index(value)]
        return isinstance(primitive, Average)

    def _parameter_at(self, value: Value) -> str | None:
        """The parameter that `value` only carries: as it is gathered, or as its gradient is delivered."""
        ahead = value
        while isinstance(primitive_of(value), Collective | Wait | Cast):
            value = producer(value).operands[producer(value).results.index(value)]
        if isinstance(value, BlockArgument) and self.func.info.arguments[value.index].role == "param":
            return self.func.info.arguments[value.index].name
        while isinstance(user := ahead.get_user_of_unique_use(), Op):
            if isinstance(user.primitive, Grad):
                return user.primitive.of
            if not isinstance(user.primitive, Collective | Wait | Cast | Average):
                break
            ahead = user.results[list(user.operands).index(ahead)]
        return None

    def _write_collective(self, op: Op, primitive: Collective) -> None:
        if primitive.kind == "shard":
            self.assign(op, shard_call(self, op, primitive))
            return
        parameters = list(filter(None, map(self._parameter_at, op.operands)))
        self._collectives.append((primitive.axes, primitive.kind, tuple(parameters)))
        call = start_call(self, op, primitive, parameters)
        if not primitive.start:
            self.assign(op, f"{call}.wait()", unpack=True)
            return
        handle = self.namer.fresh(primitive.kind)
        self._names.update(dict.fromkeys(op.results, handle))
        self.lines.append(f"{handle} = {call}{comment(op.origin)}")

    def write(self, op: Operation) -> None:
        if isinstance(op, KernelOp):
            write_kernel_call(self, op)
            return
        assert isinstance(op, Op)
        match primitive := op.primitive:
            case Output() | Grad():
                self._write_boundary(op, primitive)
            case Collective():
                self._write_collective(op, primitive)
            case Wait():
                self.assign(op, f"{self.name(op.operands[0])}.wait()", unpack=True)
            case Average():
                name, parameter = self.name(op.operands[0]), self._parameter_at(op.results[0])
                self.assign(op, f"rt.accumulated({parameter!r}, {name})" if parameter else name)
            case Cast() if self._is_averaged(op.operands[0]):
                self.assign(
                    op, f"None if {self.name(op.operands[0])} is None else {CALLS[Cast](self, op, primitive)}"
                )
            case _ if found := merged(op):
                self.assign(op, merged_call(self, op, found))
            case _:
                self.assign(op, CALLS[type(primitive)](self, op, primitive), returns_list(op))

    def _body(self, ops: Sequence[Operation], kept: Iterable[Value]) -> list[str]:
        """Each value is deleted after its last use, unless it is `kept`."""
        self.lines, self._sizes, self._size_lines, self._outputs = [], {}, [], {}
        last_use: dict[Value, Operation] = {value: op for op in ops for value in (*op.results, *reads(op))}
        dying: dict[Operation, list[Value]] = {}
        for value in last_use.keys() - set(kept) - set(self.func.block.args):
            dying.setdefault(last_use[value], []).append(value)
        for op in ops:
            self.write(op)
            if names := sorted({self.name(value) for value in dying.get(op, ())}):
                self.lines.append(f"del {', '.join(names)}")
        return self._size_lines + self.lines

    def _function(self, header: str, unpacked: list[str], body: list[str], symbols: Sequence[str]) -> str:
        lines = ["device = rt.device"] * any("device" in line for line in body)
        for names, source in ((self._ranks, "rt.coordinate"), (symbols, "sizes")):
            if names:
                lines.append(f"{', '.join(self._symbols[name] for name in names)}, = {source}")
        return f"def {header}:\n" + "".join(f"    {line}\n" for line in (*lines, *unpacked, *body))

    def _unpacking(self, values: Sequence[Value], source: str) -> list[str]:
        return [f"{self.names(values)}, = {source}"] * bool(values)

    def program(self) -> HostProgram:
        forward, marker, backward = self.func.phases()
        forward, backward = ([op for op in ops if not _is_absorbed(op)] for ops in (forward, backward))
        made_later = {result for op in (*backward, *filter(None, [marker])) for result in op.results}
        saved = list(
            dict.fromkeys(value for op in backward for value in reads(op) if value not in made_later)
        )
        first = self._body(forward, saved)
        first.append(f"return [{', '.join(self._outputs.values())}], [{self.names(saved)}]")
        forward_slots, self._overwritten = tuple(self._outputs), set()
        in_forward = len(self._collectives)
        incoming = list(marker.results) if marker else []
        self._names.update({value: self.namer.fresh("grad_output") for value in incoming})
        second = self._body(backward, ())
        second.append(
            f"return [{', '.join(self._outputs.values())}], [{', '.join(self._gradients.values())}]"
        )
        symbols = tuple(name for name in self._symbols if name not in self._ranks)
        functions = [
            self._function(
                "forward(rt, sizes, args)", self._unpacking(self.func.block.args, "args"), first, symbols
            )
        ]
        if marker:
            unpacked = [
                *self._unpacking(saved, "saved"),
                "saved.clear()",
                *self._unpacking(incoming, "grads"),
            ]
            functions.append(self._function("backward(rt, sizes, saved, grads)", unpacked, second, symbols))
        held = frozenset().union(*map(self.buffers.of, saved))
        kernels = self.kernels.sources
        header = KERNEL_HEADER * bool(kernels) + _HEADER + "".join(f"{line}\n" for line in self.preamble)
        return HostProgram(
            source="\n\n".join([header, *(kernel.definition for kernel in kernels), *functions]),
            kernels=kernels,
            collectives=(tuple(self._collectives[:in_forward]), tuple(self._collectives[in_forward:])),
            symbols=symbols,
            forward_slots=forward_slots,
            backward_slots=tuple(self._outputs),
            gradients=tuple(self._gradients),
            overwritten=tuple(
                i for i, value in enumerate(saved) if self.buffers.of(value) & self._overwritten
            ),
            saved_arguments=tuple(value.index for value in self.func.block.args if value in held),
            saved_slots=tuple(slot for slot in forward_slots if self._output_buffers[slot] & held),
        )


def reads(op: Operation) -> Sequence[Value]:
    """The tensors that `op`'s line of Python mentions."""
    if not isinstance(op, Op):
        return op.operands
    if found := merged(op):
        return found.reads
    inlined = inlined_port(op)
    return [value for port, value in enumerate(op.operands) if port != inlined]


def _is_absorbed(op: Operation) -> bool:
    """Whether the lines of its users do its work."""
    primitive = op.primitive if isinstance(op, Op) else None
    if isinstance(primitive, Constant):
        return all(op.results[0] not in reads(use.operation) for use in op.results[0].uses)
    return isinstance(op, Op) and is_merged_away(op)


def write_host_program(func: FuncOp) -> HostProgram:
    return HostWriter(func).program()
