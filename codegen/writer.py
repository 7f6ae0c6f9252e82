"""The lines of a generated function, and the names of the values and sizes in them."""

import keyword
import math
from collections.abc import Iterable

from xdsl.ir import Operation

from ..dialects.analysis.buffers import Buffers
from ..dialects.attributes import origin_of
from ..dialects.func import FuncOp
from ..dialects.literals import Scalar, TorchName
from ..dialects.ops import Op, Value
from ..sharding.sizes import Expr, Shape, Size, symbols_of, to_python
from .naming import Namer, comment, short_path
from .spelling import torch_dtype
from .triton.kernels import KernelWriter


class LineWriter:
    """What the expression for an op is written with."""

    def __init__(self, func: FuncOp) -> None:
        self.func, self.mesh = func, func.mesh
        self.namer, self.buffers = Namer(), Buffers(func)
        self.kernels = KernelWriter(func, self.namer)
        self.preamble: list[str] = []
        self.value_names: dict[Value, str] = {}
        self.ranks = [str(self.mesh.rank_symbol(axis)) for axis in self.mesh.axes]
        self.symbols = {name: self.namer.fresh(name) for name in (*self.ranks, *dict(func.info.sizes))}
        # The symbols that forward binds, and those of them that the top of the function cannot use yet.
        self.bound = [name for op in func.ops() for name in op.primitive.bound_symbols]
        self.symbols |= {name: self.namer.fresh(name) for name in self.bound if name not in self.symbols}
        self.unbound_at_top = set(self.bound)
        # The buffers that the lines write over.
        self.overwritten: set[Value] = set()
        self._operators: dict[str, str] = {}
        self.start_function()
        for value, argument in func.arguments:
            stem, _, last = argument.name.rpartition(".")
            self.value_names[value] = self.namer.fresh(f"{short_path(stem)}_{last}")

    def start_function(self) -> None:
        self.lines: list[str] = []
        self.size_lines: list[str] = []
        self._sizes: dict[Expr, str] = {}
        self._shared: dict[str, str] = {}

    def shared(self, stem: str, expression: str) -> str:
        """The name of an object that is made once in a function, before its first use."""
        if expression not in self._shared:
            self._shared[expression] = self.namer.fresh(stem)
            self.lines.append(f"{self._shared[expression]} = {expression}")
        return self._shared[expression]

    def name(self, value: Value) -> str:
        return self.value_names[value]

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def size(self, size: Size) -> str:
        """The text of a size. A symbolic one is computed once, at the top of the function if it can be."""
        if isinstance(size, int):
            return str(size)
        for name in symbols_of(size):
            if name not in self.symbols:
                self.symbols[name] = self.namer.fresh(name)
        if size.text in self.symbols:
            return self.symbols[size.text]
        if size not in self._sizes:
            self._sizes[size] = self.namer.fresh("n")
            lines = self.size_lines if self.unbound_at_top.isdisjoint(symbols_of(size)) else self.lines
            lines.append(f"{self._sizes[size]} = {to_python(size, self.symbols)}")
        return self._sizes[size]

    def shape(self, shape: Shape) -> str:
        return f"({', '.join(map(self.size, shape))}{',' if len(shape) == 1 else ''})"

    def filled(self, shape: Shape, dtype: str, value: str) -> str:
        return f"torch.full({self.shape(shape)}, {value}, dtype={torch_dtype(dtype)}, device=device)"

    def operator(self, target: str) -> str:
        if target not in self._operators:
            self._operators[target] = self.namer.fresh(target.removesuffix(".default"))
            self.preamble.append(f"{self._operators[target]} = ops.operator({target!r})")
        return self._operators[target]

    def name_result(self, result: Value, op: Operation) -> str:
        """Name a value after the op that computes it and that op's module."""
        module = short_path(origin_of(op.location).module)
        self.value_names[result] = self.namer.fresh(f"{module}_{op.name.removeprefix('sw.')}")
        return self.value_names[result]

    def assign(self, op: Operation, expression: str, unpack: bool = False) -> None:
        for result in op.results:
            self.name_result(result, op)
        self.assign_to(
            self.names(op.results) + ("," if unpack and len(op.results) == 1 else ""), op, expression
        )

    def assign_to(self, targets: str, op: Operation, expression: str) -> None:
        self.lines.append((f"{targets} = " if targets else "") + expression + comment(origin_of(op.location)))

    def literal(self, value: object) -> str:
        match value:
            case Scalar():
                number = value.value
                is_finite = not isinstance(number, complex) and math.isfinite(number)
                return repr(number) if is_finite else f"{type(number).__name__}({str(number)!r})"
            case Expr():
                return f"({self.size(value)})"
            case tuple():
                return f"[{', '.join(self.literal(item) for item in value)}]"
            case TorchName("device"):
                return "device"
            case TorchName(name):
                return f"getattr(torch, {name!r})" if keyword.iskeyword(name) else f"torch.{name}"
        return repr(value)

    def destination(self, op: Op) -> Value | None:
        """The tensor that the line for `op` must write its result over, if there is one."""
        if (value := self.buffers.overwritten_by(op)) is not None:
            self.overwritten |= self.buffers.of(value)
        return value

    def reduced_in_place(self, op: Op) -> tuple[int, ...]:
        """The operands that a collective may write over."""
        ports = self.buffers.reduced_in_place(op)
        self.overwritten.update(*(self.buffers.of(op.operands[port]) for port in ports))
        return ports
