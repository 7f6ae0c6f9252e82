"""The dialect's type and attributes: thin xDSL wrappers around plain values."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, NameLoc, StringAttr, UnknownLoc
from xdsl.ir import Data, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..errors import ShardwrightError
from ..sharding.formatting import format_dims, format_marks, quote
from ..sharding.mesh import Mesh
from ..sharding.syntax import Reader, TextError
from ..sharding.tensor_type import TensorType
from .literals import build_record, format_fields, read_fields, read_type
from .primitive import PRIMITIVES, Primitive
from .program_info import ProgramInfo

_Record = TypeVar("_Record", bound=Hashable)
# The mesh of the function that is being parsed: a type's spelling depends on the axes' sizes.
parsing_mesh: ContextVar[Mesh | None] = ContextVar("parsing_mesh", default=None)


@contextmanager
def raw_text(parser: AttrParser) -> Iterator[Reader]:
    """Read with our own grammar, which MLIR's lexer would refuse, and then hand back to xDSL."""
    content: Any = parser.lexer.input.content
    start = parser.pos
    reader = Reader(content, start)
    try:
        yield reader
    except ShardwrightError as error:
        at = min(error.position if isinstance(error, TextError) else start, len(content) - 1)
        parser.raise_error(str(error), at, at + 1)
    parser._resume_from(reader.position)


@contextmanager
def angled_text(parser: AttrParser) -> Iterator[Reader]:
    with raw_text(parser) as reader:
        reader.expect("<")
        yield reader
        reader.expect(">")


class ValueType(NamedTuple):
    """A value's type, and the global type that it is a rank's piece of, or None if that is not known.

    The two are the same until the function is partitioned.
    """

    tensor: TensorType
    of: TensorType | None


@irdl_attr_definition
class TensorAttr(Data[ValueType], TypeAttribute):
    """The type of every value, as in `!sw.tensor<f32[4, 8] varying[tp]> of (8@tp, 8)`.

    What follows `of` is left out if it adds nothing.
    """

    name = "sw.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ValueType:
        mesh = parsing_mesh.get()
        with angled_text(parser) as reader:
            tensor = read_type(reader, mesh)
        with raw_text(parser) as reader:
            if not reader.keyword("of"):
                return ValueType(tensor, tensor)
            if reader.accept("?"):
                return ValueType(tensor, None)
            of = TensorType(tensor.dtype, *reader.dims_and_marks("()"), tensor.pending)
            return ValueType(tensor, of if mesh is None else of.canonical(mesh))

    def print_parameter(self, printer: Printer) -> None:
        tensor, of = self.data
        printer.print_string(f"<{tensor}>")
        if of is None:
            printer.print_string(" of ?")
        elif of != tensor:
            printer.print_string(f" of ({format_dims(of.shape, of.layout)}){format_marks(of.layout)}")


@lru_cache(maxsize=1 << 14)
def tensor_attr(tensor: TensorType) -> TensorAttr:
    return TensorAttr(ValueType(tensor, tensor))


@lru_cache(maxsize=1 << 14)
def piece_attr(tensor: TensorType, of: TensorType | None) -> TensorAttr:
    """The type of a rank's piece of `of`. A value that all ranks have whole is a piece of itself."""
    if of is None:
        return TensorAttr(ValueType(tensor, None if tensor.layout else tensor))
    return TensorAttr(ValueType(tensor, of._replace(dtype=tensor.dtype, pending=tensor.pending)))


def read_primitive(reader: Reader, name: str) -> Primitive:
    values = read_fields(reader, parsing_mesh.get()) if reader.peek("{") else {}
    cls = PRIMITIVES.get(name) or reader.fail(f"there is no op sw.{name}")
    return build_record(cls, values | {"kind": name} if len(cls.names) > 1 else values)


@irdl_attr_definition
class PrimitiveAttr(Data[Primitive]):
    name = "sw.primitive"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Primitive:
        with angled_text(parser) as reader:
            return read_primitive(reader, reader.name())

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.name} {format_fields(self.data, skip=('kind',))}>")


class RecordAttr(Data[_Record]):
    """A dataclass, written as its fields."""

    record: ClassVar[Any]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> _Record:
        with angled_text(parser) as reader:
            return build_record(cls.record, read_fields(reader, None))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_fields(self.data)}>")


@irdl_attr_definition
class InfoAttr(RecordAttr[ProgramInfo]):
    name = "sw.info"
    record = ProgramInfo


class Origin(NamedTuple):
    """The user's line that an op comes from, and the path of the module that was running."""

    file: str = ""
    line: int = 0
    module: str = ""

    def __str__(self) -> str:
        where = f"{self.file}:{self.line}" if self.file else ""
        return " ".join(filter(None, [where, self.module and f"in {quote(self.module)}"]))


@lru_cache(maxsize=1 << 14)
def location_of(origin: Origin) -> LocationAttr:
    if origin == Origin():
        return UnknownLoc()
    if origin.module:
        return NameLoc(StringAttr(origin.module), _line_location(origin.file, origin.line))
    return _line_location(origin.file, origin.line)


@lru_cache(maxsize=1 << 12)
def _line_location(file: str, line: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(0))


# By id, the locations that have been read, each after its origin.
_ORIGINS: dict[int, tuple[Origin, object]] = {}


def origin_of(location: object) -> Origin:
    # A location's own hash takes longer than reading it.
    if (known := _ORIGINS.get(id(location))) is None:
        if len(_ORIGINS) > 1 << 14:
            _ORIGINS.clear()
        known = _ORIGINS[id(location)] = _read_origin(location), location
    return known[0]


def _read_origin(location: object) -> Origin:
    if isinstance(location, NameLoc):
        return _read_origin(location.location)._replace(module=location.desc.data)
    if isinstance(location, FileLineColLoc):
        return Origin(location.filename.data, location.line.data)
    return Origin()
