"""`sw.kernel`: ops that run as one generated kernel, with nothing between them written to memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, OpTraits, Region
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator

from ..sharding.costs import CostModel
from ..sharding.mesh import Mesh
from ..sharding.sizes import Size, total
from ..sharding.tensor_type import TensorType
from .access import fits_in_kernel, reads, reduced_position, reduced_sizes
from .attributes import RecordAttr, raw_text
from .indexing import Index, Position, flatten, unflatten, variable, weighted
from .literals import build_record, format_fields, read_fields
from .ops import (
    InferTypesInterface,
    Op,
    Value,
    parse_operands,
    parse_result_types,
    primitive_of,
    print_operands,
    print_results_and_location,
    producer,
    type_of,
    types_of,
)
from .primitives import Yield

# A row up to this long stays in registers, so that it is read once however many reductions it takes.
MAX_HELD_COLUMNS = 8192
MIN_SKEWED_COLUMNS = 1024


def is_odd_row(columns: int, step: int = 8) -> bool:
    """Whether rows are long, like GPT-2's logits, and start between the addresses of 128-bit loads."""
    return columns >= MIN_SKEWED_COLUMNS and columns % step != 0


class Space(NamedTuple):
    """The matrix that a kernel walks over. All of its reductions run along rows or along columns."""

    rows: Size
    columns: Size

    @property
    def row(self) -> Index:
        return variable("row", self.rows)

    @property
    def column(self) -> Index:
        return variable("column", self.columns)

    @property
    def holds_rows(self) -> bool:
        return isinstance(self.columns, int) and self.columns <= MAX_HELD_COLUMNS

    def index(self, role: str) -> Index:
        """Which element of a result with this role is made at a point of the space."""
        if role == "element":
            return weighted((self.row, self.column), (self.columns, 1))
        return self.row if role == "row" else self.column

    def count(self, role: str) -> Size:
        return {"element": self.rows * self.columns, "row": self.rows, "column": self.columns}[role]


@dataclass(frozen=True)
class KernelInfo:
    """How a kernel walks. If it reduces, `space` is its rows and columns, and each result has a role.

    A role says whether the result has a value for each "element", "row" or "column". The operands in
    `strided` are read through their strides. The others are expected, and if need be made, row-major.
    """

    space: tuple[Size, Size] | None = None
    roles: tuple[str, ...] = ()
    strided: tuple[int, ...] = ()


@irdl_attr_definition
class KernelAttr(RecordAttr[KernelInfo]):
    name = "sw.kernel_info"
    record = KernelInfo


class KernelOp(InferTypesInterface):
    """Ops that run as one kernel. Its results are what its body yields, each new and row-major.

    ```mlir
    %y = sw.kernel %x {strided = [0]} (%a: !sw.tensor<f32[8]>) { ... sw.yield %b } : !sw.tensor<f32[8]>
    ```
    """

    name = "sw.kernel"
    traits = OpTraits(lambda: (IsolatedFromAbove(), NoTerminator()))

    @classmethod
    def of(cls, info: KernelInfo, operands: Sequence[Value], body: Block, location: LocationAttr) -> Self:
        return cls.create(
            operands=operands,
            result_types=[value.type for value in cast(Op, body.last_op).operands],
            properties={"info": KernelAttr(info)},
            regions=[Region(body)],
            location=location,
        )

    @property
    def info(self) -> KernelInfo:
        return cast(KernelAttr, self.properties["info"]).data

    @property
    def space(self) -> Space | None:
        return None if self.info.space is None else Space(*self.info.space)

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def yielded(self) -> Sequence[Value]:
        return cast(Op, self.body.last_op).operands

    def ops(self) -> list[Op]:
        return cast(list[Op], list(self.body.ops)[:-1])

    def bytes_read(self, costs: CostModel) -> int:
        """The bytes that it reads: each operand once, or only its slices if nothing reads more of it."""
        return sum(
            costs.local_bytes(TensorType(type_of(value).dtype, (_elements_read(value),)))
            for value in self.body.args
        )

    def bytes_written(self, costs: CostModel) -> int:
        return sum(map(costs.local_bytes, types_of(self.results)))

    def reductions(self) -> dict[Op, str]:
        """Whether each reduction gives a value for each "row" or each "column", in the body's order."""
        found: dict[Op, str] = {}
        seen: set[tuple[Value, Position, bool]] = set()
        space = self.space
        pending = [
            (value, unflatten(space.index(role), type_of(value).shape), role == "column")
            for value, role in zip(self.yielded, self.info.roles)
            if space
        ]
        while pending and space:
            value, position, is_last = entry = pending.pop()
            if entry in seen or primitive_of(value) is None:
                continue
            seen.add(entry)
            op = producer(value)
            if not op.primitive.is_reduction:
                pending += [
                    (op.operands[read.port], read.position, is_last) for read in reads(value, position)
                ]
                continue
            role, other = ("column", "row") if is_last else ("row", "column")
            fits = reduced_sizes(op) == (space.count(role), space.count(other))
            if not fits or flatten(position, type_of(value).shape) != space.index(role):
                op.fail(f"it is not used as one value for each {role} of its kernel's space")
            if found.setdefault(op, role) != role:
                op.fail("it is used both for rows and for columns")
            pending.append(
                (op.operands[0], reduced_position(op, space.index(role), space.index(other)), False)
            )
        return {op: found[op] for op in self.ops() if op in found}

    def verify(self, verify_nested_ops: bool = True) -> None:
        has_body = len(self.regions) == 1 and len(self.regions[0].blocks) == 1
        if not has_body or not isinstance(self.properties.get("info"), KernelAttr):
            self.fail("it needs the property info, and one block")
        last = self.body.last_op
        if not isinstance(last, Op) or last.name != "sw.yield":
            self.fail("its body must end in sw.yield")
        if list(self.body.arg_types) != list(self.operand_types):
            self.fail("its body needs an argument of the same type for each operand")
        defined: set[Value] = set(self.body.args)
        for op in self.body.ops:
            if not isinstance(op, Op):
                self.fail(f"it cannot hold {op.name}")
            if not defined.issuperset(op.operands):
                op.fail("it uses a value that is not defined above it in its kernel")
            defined.update(op.results)
        super().verify(verify_nested_ops)

    def infer_result_types(self, mesh: Mesh) -> Sequence[TensorType]:
        for op in self.ops():
            if isinstance(op.primitive, Yield) or not fits_in_kernel(op):
                op.fail("a kernel cannot hold this op with these types")
        if any(primitive_of(value) is None for value in self.yielded):
            self.fail("it yields one of its arguments")
        if not all(0 <= port < len(self.operands) for port in self.info.strided):
            self.fail("it names an operand that it does not have as strided")
        self._verify_space()
        return types_of(self.yielded)

    def _verify_space(self) -> None:
        space, roles = self.space, self.info.roles
        if (space is None) == any(op.primitive.is_reduction for op in self.ops()):
            self.fail("it needs a space if, and only if, it reduces")
        if len(roles) != (len(self.yielded) if space else 0) or set(roles) - {"element", "row", "column"}:
            self.fail('with a space, each result needs a role: "element", "row" or "column"')
        if space is None:
            return
        for tensor, role in zip(types_of(self.yielded), roles):
            if tensor.numel != space.count(role):
                self.fail(f"{tensor} does not have one value for each {role} of its space")
        along = set(self.reductions().values())
        if ("column" in roles and "column" not in along) or ("row" in roles and "row" not in along):
            self.fail("it has a result for each row or column, and no reduction that gives one")
        if len(along) > 1 and not space.holds_rows:
            self.fail(f"to reduce both ways it needs a fixed number of columns up to {MAX_HELD_COLUMNS}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parse_operands(parser)
        with raw_text(parser) as reader:
            info = build_record(KernelInfo, read_fields(reader, None) if reader.peek("{") else {})
        arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_argument)
        body = parser.parse_region(arguments)
        return cls.create(
            operands=operands,
            result_types=parse_result_types(parser),
            properties={"info": KernelAttr(info)},
            regions=[body],
        )

    def print(self, printer: Printer) -> None:
        print_operands(printer, self.operands)
        if (fields := format_fields(self.info)) != "{}":
            printer.print_string(f" {fields}")
        printer.print_string(" (")
        printer.print_list(self.body.args, printer.print_block_argument)
        printer.print_string(") ")
        printer.print_region(self.regions[0], print_entry_block_args=False)
        print_results_and_location(printer, self)


def _elements_read(value: Value) -> Size:
    count = type_of(value).numel
    if not isinstance(user := value.get_user_of_unique_use(), Op):
        return count
    if user.primitive.keeps_elements or user.primitive.is_cast:
        return _elements_read(user.results[0])
    if user.primitive.selects:
        return total(type_of(piece).numel for piece in user.results if piece.first_use)
    return count
