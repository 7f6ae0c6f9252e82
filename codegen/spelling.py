"""Element types and sizes as generated Python sees them."""

from ..sharding.dtypes import DTYPES
from ..sharding.sizes import Expr


def torch_dtype(dtype: str) -> str:
    return f"torch.{DTYPES[dtype].torch_name}"


def may_be_zero(size: object) -> bool:
    return size == 0 or isinstance(size, Expr)
