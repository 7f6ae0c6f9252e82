"""The Python expression for a chain of ops that one ATen call does."""

from ..dialects.analysis.merges import Merged
from ..dialects.ops import Op, type_of
from ..dialects.primitives import Reduce
from ..sharding.costs import LARGE_BYTES
from ..sharding.tensor_type import TensorType
from .writer import LineWriter

# From these rows and bytes of weight on, a linear layer has a routine of its own.
WIDE_ROWS, WIDE_BYTES = 128, 2 << 20


def _is_wide(x: TensorType, weight: TensorType) -> bool:
    """Whether the routine pays. It keeps code for each shape that it has seen, so the sizes must be fixed."""
    rows, count = x.shape[0], weight.bytes
    if not isinstance(rows, int) or not isinstance(count, int):
        return False
    return x.dtype == "f32" and rows >= WIDE_ROWS and count >= WIDE_BYTES


def merged_call(w: LineWriter, op: Op, call: Merged) -> str:
    if isinstance(sums := call.absorbs and call.absorbs[0].primitive, Reduce):
        return f"{w.name(call.reads[0])}.sum({sums.dims[0] if len(sums.dims) == 1 else sums.dims})"
    (left, right, *addends), tensor = call.reads, type_of(op.results[0])
    factors = w.names([left, right]) + (".t()" if call.form == "linear" else "")
    if call.form == "widened":
        totals = [f"ops.copy({w.name(x)})" if w.destination(op) is None else w.name(x) for x in addends]
        return f"ops.widened_product({', '.join([factors, *totals])})"
    is_linear = call.form == "linear" and all(type_of(addend).shape == tensor.shape[1:] for addend in addends)
    if is_linear and _is_wide(type_of(left), type_of(right)):
        return f"ops.wide_linear({w.names(call.reads)})"
    if not addends and w.func.info.costs.estimate(tensor.bytes) >= LARGE_BYTES:
        return f"ops.large_mm({factors})"
    if (addend := w.destination(op)) is not None:
        return f"{w.name(addend)}.addmm_({factors})"
    if is_linear:
        return f"ops.linear({w.names(call.reads)})"
    return f"torch.addmm({w.names(addends)}, {factors})" if addends else f"torch.mm({factors})"
