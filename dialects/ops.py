"""The xDSL operations that carry primitives, and the interface through which they are typed."""

import abc
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, cast

from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Attribute, Operation, OpTraits, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.lexer import Input

from ..errors import IRError, ShardwrightError
from ..sharding.mesh import Mesh
from ..sharding.tensor_type import TensorType
from .attributes import Origin, PrimitiveAttr, TensorAttr, origin_of, raw_text, read_primitive
from .literals import format_fields
from .nodes import QuickOp
from .primitive import Primitive, infer_types
from .primitives import Collective

Value: TypeAlias = SSAValue


class VerifyError(IRError, VerifyException):
    """IR that breaks an invariant. xDSL's drivers know it as a diagnostic."""


# These run some hundred times for each op, so they do without `cast`, which is a call.


def type_of(value: Any) -> TensorType:
    return value._type.data.tensor


def types_of(values: Sequence[Any]) -> tuple[TensorType, ...]:
    return tuple([value._type.data.tensor for value in values])


def global_type_of(value: Any) -> TensorType | None:
    """The type that `value` is a rank's piece of, if that is known."""
    return value._type.data.of


def global_types_of(values: Sequence[Any]) -> tuple[TensorType | None, ...]:
    return tuple([value._type.data.of for value in values])


def type_ids(values: Iterable[Value]) -> list[int]:
    """A quick key for the values' types, good while those live. Equal types are mostly one object."""
    return [id(value._type) for value in values]


def set_type(value: Value, attribute: TensorAttr) -> None:
    """Retype a value in place. xDSL's own way makes a new value, which its holders would not see."""
    value._type = attribute


class LocatedOp(QuickOp):
    """An op whose errors are one short message, and not a dump of the module."""

    traits = OpTraits(lambda: ())
    # The text that it was parsed from, and its offset there.
    written: tuple[Input[str], int] | None = None

    @property
    def origin(self) -> Origin:
        return origin_of(self.location)

    def fail(self, message: str) -> NoReturn:
        source = f"\n  It comes from {self.origin}." if self.origin != Origin() else ""
        place = ""
        if self.written:
            text, offset = self.written
            place = f"{text.name}:{text.content.count(chr(10), 0, offset) + 1}: "
        raise VerifyError(f"{place}{self.name}: {message}{source}") from None

    def emit_error(self, message: str, underlying_error: Exception) -> NoReturn:
        if isinstance(underlying_error, VerifyError):
            raise underlying_error
        self.fail(message)


class InferTypesInterface(LocatedOp, abc.ABC):
    """An op whose result types follow from its operands. The verifier checks that they do."""

    @abc.abstractmethod
    def infer_result_types(self, mesh: Mesh) -> Sequence[TensorType]: ...

    def verify_(self) -> None:
        scope = self.parent_op()
        while scope is not None and not hasattr(scope, "mesh"):
            scope = scope.parent_op()
        if scope is None:
            self.fail("it must stand inside an sw.func")
        if not all(isinstance(value.type, TensorAttr) for value in (*self.operands, *self.results)):
            self.fail("its operands and results must be of type !sw.tensor")
        try:
            inferred = tuple(self.infer_result_types(getattr(scope, "mesh")))  # noqa: B009
        except VerifyError:
            raise
        except ShardwrightError as error:
            self.fail(str(error))
        if (written := types_of(self.results)) != inferred:
            self.fail(
                f"its result is written as {_listed(written)}, but inferred as {_listed(inferred)}.\n"
                "  Write the inferred type, or change the operands."
            )


def _listed(types: Sequence[TensorType]) -> str:
    return ", ".join(f"!sw.tensor<{tensor}>" for tensor in types) or "nothing"


def parse_operands(parser: Parser) -> list[Value]:
    """Read operands. They have no types in the text, so each must be defined before it is used."""
    operands: list[Value] = []
    while not operands or parser.parse_optional_punctuation(","):
        position = parser.pos
        operand = parser.parse_optional_unresolved_operand()
        if operand is None and not operands:
            break
        if operand is None:
            parser.raise_error("expected an operand")
        if not operands and parser._current_token.text == "=":
            # It is the next op's result, and this op has no operands.
            parser._resume_from(position)
            break
        values = parser.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(values):
            parser.raise_error(f"%{operand.operand_name} is not defined above this use", operand.span)
        operands.append(values[operand.index])
    return operands


def parse_result_types(parser: Parser) -> list[Attribute]:
    types = [parser.parse_type()] if parser.parse_optional_punctuation(":") else []
    while types and parser.parse_optional_punctuation(","):
        types.append(parser.parse_type())
    return [*types]


def print_operands(printer: Printer, operands: Sequence[Value]) -> None:
    if operands:
        printer.print_string(" ")
        printer.print_list(operands, printer.print_ssa_value)


def print_results_and_location(printer: Printer, op: Operation) -> None:
    if op.results:
        printer.print_string(" : ")
        printer.print_list(op.result_types, printer.print_attribute)
    if not printer.print_debuginfo and not isinstance(op.location, UnknownLoc):
        printer.print_string(" ")
        printer.print_attribute(op.location)


class Op(InferTypesInterface):
    """An op that carries a primitive: `%results = sw.name %operands {parameters} : types`."""

    short_name: ClassVar[str]

    @cached_property
    def primitive(self) -> Primitive:
        return cast(PrimitiveAttr, self.properties["primitive"]).data

    def set_primitive(self, primitive: Primitive) -> None:
        """Change it in place, for one that gives the same types."""
        self.properties, self.primitive = {"primitive": PrimitiveAttr(primitive)}, primitive

    @property
    def form(self) -> tuple[int, ...]:
        """A key that ops share only if their primitives and all their types are the same."""
        values = (*self._operands, *self.results)
        return id(self.primitive), len(self.results), *[id(value._type) for value in values]

    def infer_result_types(self, mesh: Mesh) -> Sequence[TensorType]:
        attribute = self.properties.get("primitive")
        if not isinstance(attribute, PrimitiveAttr) or attribute.data.name != self.short_name or self.regions:
            self.fail(f"it needs the property primitive = #sw.primitive<{self.short_name}>, and no region")
        return infer_types(attribute.data, types_of(self.operands), mesh)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parse_operands(parser)
        with raw_text(parser) as reader:
            primitive = read_primitive(reader, cls.short_name)
        properties = {"primitive": PrimitiveAttr(primitive)}
        return cls.create(operands=operands, result_types=parse_result_types(parser), properties=properties)

    def print(self, printer: Printer) -> None:
        print_operands(printer, self.operands)
        if (parameters := format_fields(self.primitive, skip=("kind",))) != "{}":
            printer.print_string(f" {parameters}")
        print_results_and_location(printer, self)


@cache
def op_class(name: str) -> type[Op]:
    """The xDSL operation for the primitive of this name."""
    return type(f"{name.title().replace('_', '')}Op", (Op,), {"name": f"sw.{name}", "short_name": name})


def primitive_of(value: Value) -> Primitive | None:
    """What makes `value`, unless it is an argument or a kernel's result."""
    owner = value.owner
    return owner.primitive if isinstance(owner, Op) else None


def collective_of(op: Operation) -> Collective | None:
    """The op's primitive if it is a collective."""
    primitive = op.primitive if isinstance(op, Op) else None
    return primitive if isinstance(primitive, Collective) else None


def producer(value: Value) -> Op:
    return value.owner  # pyright: ignore[reportReturnType]


def distinct(ops: Iterable[Op]) -> Iterable[Op]:
    """The first of the ops of each form. A deep model has few."""
    first: dict[tuple[int, ...], Op] = {}
    for op in ops:
        first.setdefault(op.form, op)
    return first.values()
