"""Types and ops' parameters as Python text."""

import keyword
import math
from typing import TYPE_CHECKING

from ..dialects.literals import Scalar, TorchName
from ..sharding.dtypes import DTYPES
from ..sharding.sizes import Expr

if TYPE_CHECKING:
    from .host import HostWriter


def torch_dtype(dtype: str) -> str:
    return f"torch.{DTYPES[dtype].torch_name}"


def may_be_zero(size: object) -> bool:
    return size == 0 or isinstance(size, Expr)


def literal(w: "HostWriter", value: object) -> str:
    match value:
        case Scalar():
            number = value.value
            is_finite = not isinstance(number, complex) and math.isfinite(number)
            return repr(number) if is_finite else f"{type(number).__name__}({str(number)!r})"
        case Expr():
            return f"({w.size(value)})"
        case tuple():
            return f"[{', '.join(literal(w, item) for item in value)}]"
        case TorchName("device"):
            return "device"
        case TorchName(name):
            return f"getattr(torch, {name!r})" if keyword.iskeyword(name) else f"torch.{name}"
    return repr(value)
