"""Element types, by their names in the IR."""

from typing import NamedTuple


class DType(NamedTuple):
    torch_name: str
    bytes: int
    kind: str  # "float", "int", "bool" or "complex"


DTYPES: dict[str, DType] = {
    "f64": DType("float64", 8, "float"),
    "f32": DType("float32", 4, "float"),
    "f16": DType("float16", 2, "float"),
    "bf16": DType("bfloat16", 2, "float"),
    "f8e4m3": DType("float8_e4m3fn", 1, "float"),
    "f8e5m2": DType("float8_e5m2", 1, "float"),
    "f8e4m3fnuz": DType("float8_e4m3fnuz", 1, "float"),
    "f8e5m2fnuz": DType("float8_e5m2fnuz", 1, "float"),
    "f8e8m0": DType("float8_e8m0fnu", 1, "float"),
    "i64": DType("int64", 8, "int"),
    "i32": DType("int32", 4, "int"),
    "i16": DType("int16", 2, "int"),
    "i8": DType("int8", 1, "int"),
    "u64": DType("uint64", 8, "int"),
    "u32": DType("uint32", 4, "int"),
    "u16": DType("uint16", 2, "int"),
    "u8": DType("uint8", 1, "int"),
    "bool": DType("bool", 1, "bool"),
    "c32": DType("complex32", 4, "complex"),
    "c64": DType("complex64", 8, "complex"),
    "c128": DType("complex128", 16, "complex"),
}
HALVES = ("f16", "bf16")


def is_float(dtype: str) -> bool:
    return DTYPES[dtype].kind == "float"


def accumulator(dtype: str) -> str:
    """The type in which sums of a floating-point `dtype` are kept."""
    return "f64" if dtype == "f64" else "f32"
