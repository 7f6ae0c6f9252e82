"""Turns each `sw.kernel` into Triton functions, and says how to launch them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from xdsl.ir import BlockArgument

from ...dialects.attributes import Origin
from ...dialects.func import FuncOp
from ...dialects.kernel import KernelOp, Space
from ...dialects.ops import Value, type_of, types_of
from ...dialects.primitives import ReadRoute
from ...sharding.sizes import Size, divide, symbols_of
from ...sharding.tensor_type import TensorType
from ..naming import Namer, identifier
from .body import ALIGNMENT, Body, Pointer
from .pointwise import write_pointwise
from .reductions import Reducer, accumulator_of, splits

HEADER = """import triton
import triton.language as tl
from shardwright.runtime.kernels import functions as fn
from shardwright.runtime.kernels.launch import kernel
"""
_LONGEST_LINE = 110


@dataclass(frozen=True)
class KernelSource:
    """One Triton function, with the arguments of its first launch at typical sizes. It is plain data."""

    name: str
    definition: str
    schedule: str
    # Each pointer's element type and shape.
    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    spaces: tuple[tuple[int, int], ...]
    sizes: tuple[int, ...]
    streams: tuple[int, ...]
    launches: int = 1


class Launch(NamedTuple):
    name: str
    tensors: list[Pointer]
    spaces: list[Space]
    sizes: list[Size]
    streams: list[int]
    types: list[TensorType]


class Launches(NamedTuple):
    """What runs for one `sw.kernel`, and the buffers that pass from the first launch to the second."""

    launches: list[Launch]
    partials: list[TensorType]


class KernelWriter:
    """Writes a function's kernels. Those that come out the same, as in repeated layers, are defined once."""

    def __init__(self, func: FuncOp, namer: Namer) -> None:
        self.func, self.namer = func, namer
        self._backward = set(func.phases()[2])
        routes = (op.primitive for op in func.ops() if isinstance(op.primitive, ReadRoute))
        self._routed = {name for route in routes for name in route.symbols}
        self._sources: dict[tuple[str, str], KernelSource] = {}
        self.launches: list[Launch] = []

    @property
    def sources(self) -> tuple[KernelSource, ...]:
        return tuple(self._sources.values())

    def write(self, op: KernelOp) -> Launches:
        name = f"{_subject(op.origin)}_{'backward' if op in self._backward else 'forward'}"
        body, space = self._body(op), op.space
        if space is None:
            return Launches([self._launch(name, body, *write_pointwise(body))], [])
        reducer = Reducer(body, space)
        if not reducer.along_columns:
            reducer.write_rows() if space.holds_rows else reducer.write_looped()
            return Launches([self._launch(name, body, "rows" if space.holds_rows else "looped", [space])], [])
        count = splits(space, bool(reducer.along_rows))
        reducer.write_columns(count)
        if count is None:
            return Launches([self._launch(name, body, "columns", [space])], [])
        partials = [
            TensorType(accumulator_of(item), (count, space.columns)) for item in reducer.along_columns
        ]
        schedule = "split_transposed" if body.reads_transposed else "split_columns"
        schedule = "rows_and_columns" if reducer.along_rows else schedule
        totals, rest = self._body(op), Space(count, space.columns)
        Reducer(totals, space).write_totals(count)
        first = self._launch(name, body, schedule, [space, rest], partials)
        return Launches(
            [first, self._launch(f"{name}_totals", totals, "columns", [rest], partials)], partials
        )

    def _body(self, op: KernelOp) -> Body:
        names = [self._operand_name(value) or f"in{port}" for port, value in enumerate(op.operands)]
        return Body(op, names, self.func.info.costs)

    def _is_routed(self, size: Size) -> bool:
        return not self._routed.isdisjoint(symbols_of(size)) and divide(size, ALIGNMENT) is None

    def _operand_name(self, value: Value) -> str:
        argument = self.func.info.arguments[value.index] if isinstance(value, BlockArgument) else None
        is_named = argument is not None and argument.role in ("param", "buffer", "seed")
        return identifier(argument.name.rpartition(".")[2]).lower() if argument and is_named else ""

    def _launch(
        self, name: str, body: Body, schedule: str, spaces: list[Space], partials: Sequence[TensorType] = ()
    ) -> Launch:
        op, estimate = body.kernel, self.func.info.costs.estimate
        _note_reach(body, spaces)
        tensors = sorted(body.tensors)
        strided = [i for i, t in enumerate(tensors) if t.kind == "operand" and t.index in op.info.strided]
        parameters = [body.tensors[tensor] for tensor in tensors]
        parameters += [stride for index in strided for stride in body.strides(tensors[index].index)]
        parameters += [*body.sizes.values(), *body.streams.values()]
        parameters += [f"{constant}: tl.constexpr" for constant in body.constants]
        decorator = (
            f"@kernel({schedule!r}, strided={tuple(strided)})" if strided else f"@kernel({schedule!r})"
        )
        # A count of tokens changes with every routing, and Triton would compile again for its remainder.
        loose = [name for size, name in body.sizes.items() if self._is_routed(size)]
        decorator += f"\n@triton.jit(do_not_specialize={loose})" if loose else "\n@triton.jit"
        lines = "".join(f"    {line}\n" for line in body.lines)
        types = {"operand": types_of(op.operands), "result": types_of(op.results), "partials": partials}
        ports = [types[kind][index] for kind, index in tensors]
        # Loads and stores take their types from the pointers, so the text does not show them.
        key = (name, f"{decorator}{parameters}{lines}{[tensor.dtype for tensor in ports]}")
        if known := self._sources.get(key):
            self._sources[key] = replace(known, launches=known.launches + 1)
        else:
            name = self.namer.fresh(name)
            self._sources[key] = KernelSource(
                name,
                f"{decorator}\n{_signature(name, parameters)}\n{lines}",
                schedule,
                tuple((tensor.dtype, tuple(map(estimate, tensor.shape))) for tensor in ports),
                tuple((estimate(rows), estimate(columns)) for rows, columns in spaces),
                tuple(map(estimate, body.sizes)),
                tuple(body.streams),
            )
        name = self._sources[key].name
        self.launches.append(Launch(name, tensors, spaces, list(body.sizes), list(body.streams), ports))
        return self.launches[-1]


def _subject(origin: Origin) -> str:
    """The innermost module's name without its layer's number, or for code outside modules, its file's."""
    words = [word for word in re.findall(r"\w+", origin.module) if not word.isdigit()]
    return identifier(words[-1] if words else Path(origin.file).stem or "step")


def _note_reach(body: Body, spaces: list[Space]) -> None:
    """Pass the launch the sizes of inner values, since it picks the width of offsets from what it gets."""
    op = body.kernel
    known = {tensor.numel for tensor in types_of([*op.operands, *op.results])}
    known.update(space.count("element") for space in spaces)
    for inner in op.ops():
        count = type_of(inner.results[0]).numel
        is_large = not isinstance(count, int) or count >= 1 << 30
        if is_large and inner.primitive.name == "reshape" and count not in known and count not in body.sizes:
            body.sizes[count] = body.namer.fresh("reach")


def _signature(name: str, parameters: list[str]) -> str:
    if len(text := f"def {name}({', '.join(parameters)}):") <= _LONGEST_LINE:
        return text
    lines = [""]
    for parameter in parameters:
        if len(lines[-1]) + len(parameter) + 5 > _LONGEST_LINE or parameter.startswith("ROWS"):
            lines.append("")
        lines[-1] += f" {parameter},"
    return f"def {name}(\n" + "".join(f"   {line}\n" for line in lines) + "):"


def module_source(sources: Sequence[KernelSource]) -> str:
    return "\n\n".join([HEADER, *(source.definition for source in sources)])
