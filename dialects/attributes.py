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
from ..sharding.mesh import Mesh
from ..sharding.syntax import Reader, TextError, quote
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


@irdl_attr_definition
class TensorAttr(Data[TensorType], TypeAttribute):
    name = "sw.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorType:
        with angled_text(parser) as reader:
            return read_type(reader, parsing_mesh.get())

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


tensor_attr = lru_cache(maxsize=1 << 14)(TensorAttr)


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
    line = FileLineColLoc(StringAttr(origin.file), IntAttr(origin.line), IntAttr(0))
    return NameLoc(StringAttr(origin.module), line) if origin.module else line


def origin_of(location: object) -> Origin:
    if isinstance(location, NameLoc):
        return origin_of(location.location)._replace(module=location.desc.data)
    if isinstance(location, FileLineColLoc):
        return Origin(location.filename.data, location.line.data)
    return Origin()
