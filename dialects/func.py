"""`sw.func`: one step of a model, as a straight line of ops."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Self, cast

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, OpTraits, Region
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator

from ..errors import ShardwrightError
from ..sharding.json_file import version_refusal
from ..sharding.mesh import Mesh
from ..sharding.placement import VARYING
from ..sharding.syntax import Reader, format_name, quote
from .attributes import InfoAttr, TensorAttr, parsing_mesh, raw_text
from .literals import build_record, format_fields, read_fields
from .ops import InferTypesInterface, LocatedOp, Op, Value, VerifyError, type_of
from .primitives import Average, Backward, Collective, Grad, Output, Reshard, Wait
from .program_info import ROLES, Argument, ProgramInfo

FORMAT_VERSION = 1


class FuncOp(LocatedOp):
    """Forward, and then, after at most one `sw.backward`, backward.

    ```mlir
    sw.func @step mesh(tp = 2) (%x: !sw.tensor<f32[4, 8]> input "x") { ... }
    ```
    """

    name = "sw.func"
    traits = OpTraits(lambda: (IsolatedFromAbove(), NoTerminator()))

    @classmethod
    def of(cls, name: str, info: ProgramInfo, block: Block) -> Self:
        properties = {"sym_name": StringAttr(name), "info": InfoAttr(info)}
        return cls.create(properties=properties, regions=[Region(block)])

    @property
    def symbol(self) -> str:
        return cast(StringAttr, self.properties["sym_name"]).data

    @property
    def info(self) -> ProgramInfo:
        return cast(InfoAttr, self.properties["info"]).data

    @info.setter
    def info(self, info: ProgramInfo) -> None:
        self.properties["info"] = InfoAttr(info)

    @property
    def mesh(self) -> Mesh:
        return self.info.mesh

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def arguments(self) -> list[tuple[Value, Argument]]:
        return list(zip(self.block.args, self.info.arguments))

    def ops(self) -> Iterator[Op]:
        """The ops that carry a primitive: all of them, until kernels are fused."""
        return (op for op in self.block.ops if isinstance(op, Op))

    @property
    def has_kernels(self) -> bool:
        return not all(isinstance(op, Op) for op in self.block.ops)

    def phases(self) -> tuple[list[Operation], Op | None, list[Operation]]:
        """The ops of forward, the `sw.backward` if there is one, and the ops of backward."""
        ops = list(self.block.ops)
        for index, op in enumerate(ops):
            if isinstance(op, Op) and isinstance(op.primitive, Backward):
                return ops[:index], op, ops[index + 1 :]
        return ops, None, []

    def replace_body(self, block: Block) -> None:
        self.regions[0].detach_block(self.block)
        self.regions[0].add_block(block)

    def verify(self, verify_nested_ops: bool = True) -> None:
        name, info = self.properties.get("sym_name"), self.properties.get("info")
        has_body = len(self.regions) == 1 and len(self.regions[0].blocks) == 1
        if not (isinstance(name, StringAttr) and isinstance(info, InfoAttr) and has_body):
            self.fail("it needs the properties sym_name and info, and one block")
        self._verify_header()
        super().verify(verify_nested_ops)

    def _verify_header(self) -> None:
        names = [argument.name for argument in self.info.arguments]
        if len(set(names)) != len(names) or len(names) != len(self.block.args):
            self.fail("each argument needs a name of its own")
        try:
            for entry in self.info.plan:
                self.mesh.index(entry.axis)
            for value, argument in self.arguments:
                if not isinstance(value.type, TensorAttr):
                    self.fail(f"the argument {argument.name!r} must be of type !sw.tensor")
                tensor = type_of(value)
                if tensor.pending or tensor.canonical(self.mesh) != tensor:
                    self.fail(f"the argument {argument.name!r} cannot be of type {tensor}")
        except VerifyError:
            raise
        except ShardwrightError as error:
            self.fail(str(error))

    def verify_(self) -> None:
        defined: set[Value] = set(self.block.args)
        for op in self.block.ops:
            if not isinstance(op, InferTypesInterface) or op.name == "sw.yield":
                self.fail(f"it cannot hold {op.name}")
            if not defined.issuperset(op.operands):
                op.fail("it uses a value that is not defined above it")
            defined.update(op.results)
        self._verify_boundaries()
        self._verify_waits()
        self._verify_stage()

    def _verify_stage(self) -> None:
        """Types are either all global or all a rank's own."""
        if not self.info.partitioned:
            for op in cast(Iterable[LocatedOp], self.block.ops):
                if not isinstance(op, Op) or (isinstance(op.primitive, Collective) and op.primitive.source):
                    op.fail("it works on a rank's own tensors.\n  Give its function {partitioned = true}.")
            shared_axes = (*self.info.axes("fsdp"), *self.info.local_axes)
            for (value, argument), axis in product(self.arguments, shared_axes):
                if argument.is_trained and type_of(value).placement(axis) == VARYING:
                    self.fail(
                        f"the parameter {argument.name!r} varies along the data axis {axis!r}.\n"
                        "  Make it whole or split, or an input."
                    )
            return
        for value, argument in self.arguments:
            if any(placement != VARYING for _, placement in type_of(value).layout):
                self.fail(f"it is partitioned, so {argument.name!r} must be whole or varying")
        for op in self.ops():
            primitive, layout = op.primitive, op.primitive.declared.layout if op.primitive.declared else ()
            is_global = isinstance(primitive, Collective) and not primitive.source
            is_global |= isinstance(primitive, Reshard) or (
                isinstance(primitive, Average) and bool(primitive.axes)
            )
            if is_global or any(placement != VARYING for _, placement in layout):
                op.fail(
                    "it has global types, but its function is partitioned.\n  Leave that to sw-partition."
                )

    def _verify_boundaries(self) -> None:
        types = {argument.name: type_of(value) for value, argument in self.arguments}
        seen: set[object] = set()
        outputs: dict[int, Value] = {}
        for op in self.ops():
            match op.primitive:
                case Backward(slots):
                    key, what = "backward", "an sw.backward"
                    if [outputs.get(slot) for slot in slots] != list(op.operands):
                        op.fail("each operand must be what an sw.output above it returns in that slot")
                case Output(slot):
                    key, what = slot, f"an output in slot {slot}"
                    outputs[slot] = op.operands[0]
                case Grad(name):
                    key, what = ("grad", name), f"a gradient of {name!r}"
                    if name not in types or "backward" not in seen:
                        op.fail(f"it must follow sw.backward, and {name!r} must be an argument")
                    if types[name] != (found := type_of(op.operands[0])):
                        op.fail(f"{name!r} is {types[name]}, but its gradient is {found}.\n  Reshard it.")
                case _:
                    continue
            if key in seen:
                op.fail(f"the function has {what} already")
            seen.add(key)

    def _verify_waits(self) -> None:
        """Each start has one wait in its own phase. The types rule out a use in between."""
        forward, _, backward = self.phases()
        for ops in (forward, backward):
            in_flight: dict[tuple[Value, ...], LocatedOp] = {}
            for op in cast(Sequence[LocatedOp], ops):
                if op.results and type_of(op.results[0]).pending:
                    in_flight[tuple(op.results)] = op
                elif isinstance(op, Op) and isinstance(op.primitive, Wait):
                    start = in_flight.pop(tuple(op.operands), None)
                    if start is None:
                        op.fail("its operands must be the results of one start that has no other wait")
            for op in in_flight.values():
                op.fail("it is started and never waited for.\n  Add sw.wait before the phase ends.")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        with raw_text(parser) as reader:
            mesh = _read_mesh(reader)
            fields = read_fields(reader, None) if reader.peek("{") else {}
            if (version := fields.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
                reader.fail(version_refusal("the file", version, FORMAT_VERSION))
            info = build_record(ProgramInfo, fields)
        roles: list[Argument] = []

        def argument() -> Parser.Argument:
            value = parser.parse_argument()
            with raw_text(parser) as reader:
                role = reader.keyword(*ROLES) or "input"
                written = value.name.text[1:]
                label = reader.string() if reader.peek('"') else written
                pins = read_fields(reader, None) if reader.peek("{") else {}
                roles.append(build_record(Argument, pins | {"role": role, "name": label}))
            return value

        token = parsing_mesh.set(mesh)
        try:
            region = parser.parse_region(parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument))
        finally:
            parsing_mesh.reset(token)
        info = replace(info, mesh=mesh, arguments=tuple(roles))
        return cls.create(properties={"sym_name": StringAttr(name), "info": InfoAttr(info)}, regions=[region])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        axes = ", ".join(
            f"{format_name(axis)} = {size}" for axis, size in zip(self.mesh.axes, self.mesh.sizes)
        )
        fields = format_fields(self.info, skip=("mesh", "arguments"))[1:-1]
        printer.print_string(f" mesh({axes}) {{version = {FORMAT_VERSION}{', ' * bool(fields)}{fields}}} (")
        with printer.indented(2):
            for index, (value, argument) in enumerate(self.arguments):
                printer.print_string(",\n" if index else "\n")
                printer.print_ssa_value(value)
                pins = f" {format_fields(argument, skip=('role', 'name'))}" if argument.pins else ""
                printer.print_string(
                    f": !sw.tensor<{type_of(value)}> {argument.role} {quote(argument.name)}{pins}"
                )
        printer.print_string(") ")
        printer.print_region(self.regions[0], print_entry_block_args=False, print_empty_block=False)


def _read_mesh(reader: Reader) -> Mesh:
    def axis() -> tuple[str, int]:
        name = reader.name()
        reader.expect("=")
        size = reader.size()
        return name, size if isinstance(size, int) else reader.fail("an axis's size is an integer")

    if not reader.keyword("mesh"):
        return Mesh()
    reader.expect("(")
    axes = reader.sequence(axis, ")")
    return Mesh(tuple(name for name, _ in axes), tuple(size for _, size in axes))
