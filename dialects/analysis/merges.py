"""Chains of ops that one ATen call does, which saves the host a call and sometimes memory a pass."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from ...sharding.dtypes import is_float
from ..ops import Op, Value, primitive_of, type_of
from ..primitives import Constant, JoinMicrobatches, Matmul, Pointwise, Reduce, Reshape, Transpose

_ADD, _SWAP = Pointwise("add"), Transpose((1, 0))
_ENDS = ("sw.reshape", "sw.add", "sw.matmul", "sw.join_microbatches")


class Merged(NamedTuple):
    """An op with the ops before it that it `absorbs`. `form` is "sum", "product", "widened" or "linear"."""

    form: str
    reads: list[Value]
    absorbs: list[Op]

    @property
    def addend(self) -> Value | None:
        """What the call adds its product to."""
        return self.reads[2] if len(self.reads) > 2 else None


def _just_before(op: Op, value: Value) -> Op | None:
    """The op that makes `value` for `op` alone, if nothing in between can write over its operands."""
    maker = value.owner
    return maker if maker is op.prev_op and isinstance(maker, Op) and value.has_one_use() else None


def _product(op: Op | None) -> Merged | None:
    if op is None or not isinstance(op.primitive, Matmul) or type_of(op.results[0]).rank != 2:
        return None
    left, right = op.operands
    if op.primitive.dtype:
        return Merged("widened", [left, right], [])
    view = right.owner
    if isinstance(view, Op) and view.primitive == _SWAP and right.has_one_use():
        return Merged("linear", [left, view.operands[0]], [view])
    return Merged("product", [left, right], [])


def _sum(op: Op) -> Merged | None:
    reduce = _just_before(op, op.operands[0])
    if reduce is None or not isinstance(sums := reduce.primitive, Reduce) or sums.kind != "sum":
        return None
    kept = tuple(size for dim, size in enumerate(type_of(op.operands[0]).shape) if dim not in sums.dims)
    return Merged("sum", [*reduce.operands], [reduce]) if kept == type_of(op.results[0]).shape else None


def _added_product(op: Op) -> Merged | None:
    for value, addend in (op.operands, op.operands[::-1]):
        matmul = _just_before(op, value)
        fits = type_of(value).shape == type_of(op.results[0]).shape and type_of(addend).rank
        if matmul and fits and (product := _product(matmul)):
            if product.form == "widened" and type_of(addend).shape != type_of(value).shape:
                continue
            return Merged(product.form, [*product.reads, addend], [*product.absorbs, matmul])
    return None


def _summed_product(op: Op, join: JoinMicrobatches) -> Merged | None:
    matmul = _just_before(op, op.operands[0])
    if (
        matmul
        and join.reduction == "sum"
        and join.dtype == join.source.dtype
        and (product := _product(matmul))
        and product.form != "widened"
    ):
        return product._replace(absorbs=[*product.absorbs, matmul])
    return None


def merged(op: Operation) -> Merged | None:
    """The call that ends in `op`, if it is one of these."""
    if op.name not in _ENDS or not isinstance(op, Op) or not is_float(type_of(op.results[0]).dtype):
        return None
    if isinstance(op.primitive, Reshape):
        return _sum(op)
    if isinstance(op.primitive, JoinMicrobatches):
        return _summed_product(op, op.primitive)
    return _added_product(op) if op.primitive == _ADD else _product(op)


def number_port(op: Op) -> int | None:
    """The operand that is written as a Python number, and so is never made as a tensor."""
    for port in op.primitive.number_ports():
        if isinstance(primitive_of(op.operands[port]), Constant) and not type_of(op.operands[port]).rank:
            return port
    return None


def tensors_read(op: Operation) -> Sequence[Value]:
    """The tensors that the call for `op` takes."""
    if not isinstance(op, Op):
        return op.operands
    if found := merged(op):
        return found.reads
    if (inlined := number_port(op)) is None:
        return op.operands
    return [value for port, value in enumerate(op.operands) if port != inlined]


def is_absorbed(op: Operation) -> bool:
    """Whether the calls for its users do its work."""
    if not isinstance(op, Op) or len(op.results) != 1:
        return False
    if isinstance(op.primitive, Constant):
        return all(op.results[0] not in tensors_read(use.operation) for use in op.results[0].uses)
    user = op.results[0].get_user_of_unique_use()
    return user is not None and (found := merged(user)) is not None and op in found.absorbs
