"""`sw.func`: one step of a model, as a straight line of ops."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self, cast

from xdsl.dialects.builtin import IntAttr, StringAttr
from xdsl.ir import Block, Operation, OpTraits, Region
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator

from ..sharding.formatting import format_name, quote
from ..sharding.json_file import version_refusal
from ..sharding.mesh import Mesh
from ..sharding.syntax import Reader
from .analysis.purposes import verify_purposes
from .analysis.tasks import Tasks
from .attributes import InfoAttr, parsing_mesh, raw_text
from .literals import build_record, format_fields, read_fields
from .nodes import ops_in
from .ops import LocatedOp, Op, Value
from .primitives import Backward
from .program_info import ARGUMENT_ROLES, Argument, ProgramInfo
from .verifier import verify_body, verify_global_types, verify_header, verify_ops

# Version 2 added the global types of a partitioned function, and the purposes of collectives.
FORMAT_VERSION = 2
_VERSIONS = range(1, FORMAT_VERSION + 1)


class FuncOp(LocatedOp):
    """One step: forward, and then, after at most one `sw.backward`, backward.

    ```mlir
    sw.func @step mesh(tp = 2) (%x: !sw.tensor<f32[4, 8]> input "x") { ... }
    ```
    """

    name = "sw.func"
    traits = OpTraits(lambda: (IsolatedFromAbove(), NoTerminator()))

    @classmethod
    def of(cls, name: str, info: ProgramInfo, block: Block) -> Self:
        return cls._with(name, info, Region(block), FORMAT_VERSION)

    @classmethod
    def _with(cls, name: str, info: ProgramInfo, body: Region, version: int) -> Self:
        properties = {"sym_name": StringAttr(name), "info": InfoAttr(info), "version": IntAttr(version)}
        return cls.create(properties=properties, regions=[body])

    @property
    def version(self) -> object:
        """The version of the format that it is in. Text that states none is in the first."""
        return getattr(self.properties.get("version"), "data", 1)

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
        return iter([op for op in ops_in(self.block) if isinstance(op, Op)])

    @property
    def has_kernels(self) -> bool:
        return not all(issubclass(cls, Op) for cls in set(map(type, ops_in(self.block))))

    def phases(self) -> tuple[list[Operation], Op | None, list[Operation]]:
        """The ops of forward, the `sw.backward` if there is one, and the ops of backward."""
        ops = ops_in(self.block)
        for index, op in enumerate(ops):
            if isinstance(op, Op) and isinstance(op.primitive, Backward):
                return ops[:index], op, ops[index + 1 :]
        return ops, None, []

    def sections(self) -> list[tuple[Op | None, list[Op]]]:
        """The stretches that no op may leave, which are the phases or the tasks, each after its fence."""
        found: list[tuple[Op | None, list[Op]]] = [(None, [])]
        for op in self.ops():
            found.append((op, [])) if op.primitive.is_fence else found[-1][1].append(op)
        return found

    def tasks(self) -> Tasks:
        assert self.info.pipelining is not None
        return Tasks(self.block, self.info, self.info.pipelining)

    def forward_ops(self) -> list[Op]:
        """The ops of forward that carry a primitive."""
        return [op for op in self.phases()[0] if isinstance(op, Op)]

    def replace_body(self, block: Block) -> None:
        self.regions[0].detach_block(self.block)
        self.regions[0].add_block(block)

    def verify(self, verify_nested_ops: bool = True) -> None:
        name, info = self.properties.get("sym_name"), self.properties.get("info")
        has_body = len(self.regions) == 1 and len(self.regions[0].blocks) == 1
        if not (isinstance(name, StringAttr) and isinstance(info, InfoAttr) and has_body):
            self.fail("it needs the properties sym_name and info, and one block")
        if self.version not in _VERSIONS:
            self.fail(version_refusal("it", self.version, FORMAT_VERSION))
        verify_header(self, self.block, self.info)
        if verify_nested_ops:
            verify_ops(self.block)
        super().verify(verify_nested_ops=False)

    def verify_(self) -> None:
        verify_body(self, self.block, self.info)
        if is_current := self.version == FORMAT_VERSION:
            verify_global_types(self, self.block, self.info)
        verify_purposes(self.block, self.info, are_required=is_current and self.info.partitioned)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        with raw_text(parser) as reader:
            mesh = _read_mesh(reader)
            fields = read_fields(reader, None) if reader.peek("{") else {}
            if (version := fields.pop("version", 1)) not in _VERSIONS:
                reader.fail(version_refusal("the file", version, FORMAT_VERSION))
            info = build_record(ProgramInfo, fields)
        roles: list[Argument] = []

        def argument() -> Parser.Argument:
            value = parser.parse_argument()
            with raw_text(parser) as reader:
                role = reader.keyword(*ARGUMENT_ROLES) or "input"
                written = value.name.text[1:]
                label = reader.string() if reader.peek('"') else written
                details = read_fields(reader, mesh) if reader.peek("{") else {}
                roles.append(build_record(Argument, details | {"role": role, "name": label}))
            return value

        token = parsing_mesh.set(mesh)
        try:
            region = parser.parse_region(parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument))
        finally:
            parsing_mesh.reset(token)
        return cls._with(name, replace(info, mesh=mesh, arguments=tuple(roles)), region, cast(int, version))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        axes = ", ".join(
            f"{format_name(axis)} = {size}" for axis, size in zip(self.mesh.axes, self.mesh.sizes)
        )
        fields = filter(
            None, [f"version = {self.version}", format_fields(self.info, ("mesh", "arguments"))[1:-1]]
        )
        printer.print_string(f" mesh({axes}) {{{', '.join(fields)}}} (")
        with printer.indented(2):
            for index, (value, argument) in enumerate(self.arguments):
                printer.print_string(",\n" if index else "\n")
                printer.print_ssa_value(value)
                printer.print_string(": ")
                printer.print_attribute(value.type)
                printer.print_string(f" {argument.role} {quote(argument.name)}")
                if (details := format_fields(argument, skip=("role", "name"))) != "{}":
                    printer.print_string(f" {details}")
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
