"""The values that op parameters can hold, and their text."""

import dataclasses
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from ..errors import IRError
from ..sharding.formatting import format_name, quote
from ..sharding.mesh import Mesh
from ..sharding.roles import Role, role_named
from ..sharding.syntax import Reader
from ..sharding.tensor_type import TensorType


@dataclass(frozen=True)
class Scalar:
    """A number that equals another only if it is spelled alike: 0.0 is not -0.0, nor 1 True."""

    text: str

    @staticmethod
    def of(value: bool | float | complex) -> "Scalar":
        return Scalar(repr(value))

    @property
    def value(self) -> bool | float | complex:
        if self.text in ("True", "False"):
            return self.text == "True"
        return complex(self.text) if "j" in self.text else float(self.text)


@dataclass(frozen=True)
class PortRef:
    """An opaque op's argument that is a tensor operand or, with `dim`, a port's local size."""

    port: int
    dim: int | None = None


@dataclass(frozen=True)
class TorchName:
    """An opaque op's argument such as `torch.float32`, or the program's `device`."""

    name: str


_FLOAT = re.compile(r"-?(?:[0-9]+\.[0-9]*(?:e[-+]?[0-9]+)?|[0-9]+e[-+]?[0-9]+|inf\b|nan\b)")
_INDEX = re.compile(r"[0-9]{1,6}")
_WORD = re.compile(r"[a-z][a-z0-9_]*")
_Record = TypeVar("_Record")


def format_literal(value: object) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return str(value).lower()
        case str():
            return quote(value)
        case Scalar(text):
            return f"complex({quote(text)})" if "j" in text else text.lower()
        case PortRef(port, dim):
            return f"${port}" + ("" if dim is None else f".{dim}")
        case TorchName(name):
            return f"#{name}"
        case Role(name):
            return quote(name)
        case TensorType():
            return f"<{value}>"
        case tuple():
            return f"[{', '.join(map(format_literal, value))}]"
    return format_fields(value) if dataclasses.is_dataclass(value) else str(value)


def format_fields(record: Any, skip: tuple[str, ...] = ()) -> str:
    """A dataclass as `{name = value, ...}`, without the fields that have their default."""
    entries = [
        f"{format_name(field.name)} = {format_literal(value)}"
        for field in dataclasses.fields(record)
        if field.name not in skip and (value := getattr(record, field.name)) != field.default
    ]
    return "{" + ", ".join(entries) + "}"


def read_literal(reader: Reader, mesh: Mesh | None) -> object:
    if reader.peek('"'):
        return reader.string()
    if reader.accept("["):
        return tuple(reader.sequence(lambda: read_literal(reader, mesh), "]"))
    if reader.peek("{"):
        return read_fields(reader, mesh)
    if reader.accept("<"):
        tensor = read_type(reader, mesh)
        reader.expect(">")
        return tensor
    if reader.accept("$"):
        port = int(reader.match(_INDEX) or reader.fail("expected an operand's number"))
        dim = (reader.match(_INDEX) or reader.fail("expected a dimension")) if reader.accept(".") else None
        return PortRef(port, None if dim is None else int(dim))
    if reader.accept("#"):
        return TorchName(reader.match(_WORD) or reader.fail("expected a name such as float32"))
    if number := reader.match(_FLOAT):
        return Scalar.of(float(number))
    match reader.keyword("none", "true", "false", "complex"):
        case None:
            return reader.size()
        case "none":
            return None
        case "complex":
            reader.expect("(")
            text = reader.string()
            reader.expect(")")
            try:
                return Scalar.of(complex(text))
            except ValueError:
                reader.fail("expected a complex number")
        case word:
            return Scalar.of(word == "true")


def read_type(reader: Reader, mesh: Mesh | None) -> TensorType:
    tensor = reader.tensor_type()
    return tensor if mesh is None else tensor.canonical(mesh)


def read_fields(reader: Reader, mesh: Mesh | None) -> dict[str, object]:
    def entry() -> tuple[str, object]:
        name = reader.name()
        reader.expect("=")
        return name, read_literal(reader, mesh)

    reader.expect("{")
    return dict(reader.sequence(entry, "}"))


_annotations = cache(typing.get_type_hints)


def build_record(cls: type[_Record], values: Mapping[str, object]) -> _Record:
    """A dataclass from parsed fields, checked against its annotations."""
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, cls))}
    for name in values.keys() - fields.keys():
        known = ", ".join(name for name in fields if name != "kind") or "none"
        raise IRError(f"there is no parameter {name!r}; the parameters are: {known}")
    for name, field in fields.items():
        if name not in values and field.default is dataclasses.MISSING:
            raise IRError(f"the parameter {name!r} is missing")
    converted = {name: _converted(value, _annotations(cls)[name]) for name, value in values.items()}
    for name, value in converted.items():
        if value is _MISFIT:
            raise IRError(f"{format_literal(values[name])} is not a value that {name!r} can have")
    return cls(**converted)


_MISFIT = object()


def _converted(value: object, annotation: Any) -> object:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        options = (_converted(value, option) for option in arguments)
        return next((option for option in options if option is not _MISFIT), _MISFIT)
    if origin is tuple:
        if type(value) is not tuple:
            return _MISFIT
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        items = tuple(map(_converted, value, kinds))
        return items if len(kinds) == len(value) and all(item is not _MISFIT for item in items) else _MISFIT
    if isinstance(value, dict):
        is_record = isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
        return build_record(annotation, value) if is_record else _MISFIT
    if annotation is Role:
        return role_named(value)
    if annotation is bool and isinstance(value, Scalar) and isinstance(value.value, bool):
        return value.value
    if annotation is object and type(value) is tuple:
        return _converted(value, tuple[object, ...])
    return value if isinstance(value, annotation) else _MISFIT
