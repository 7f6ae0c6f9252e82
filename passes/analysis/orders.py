"""The order of a value's dimensions in memory, outermost first. It affects speed and never results."""

from collections.abc import Sequence

from ...dialects.ops import Op, Value, producer, type_of
from ...dialects.primitives import (
    Reshape,
    Transpose,
)
from ...dialects.traits import Order


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _row_major(value: Value) -> Order:
    return tuple(range(type_of(value).rank))


def _long_dims(value: Value) -> list[int]:
    return [dim for dim, size in enumerate(type_of(value).shape) if size != 1]


def _tidied(value: Value, order: Sequence[int]) -> Order:
    """The same order, with dimensions of size 1 left where they are."""
    long = _long_dims(value)
    moved = iter(dim for dim in order if dim in long)
    return tuple(next(moved) if dim in long else dim for dim in _row_major(value))


def _across_reshape(source: Value, order: Order, target: Value) -> Order | None:
    """The same order for `target`, if the two differ only in dimensions of size 1."""
    old, new = _long_dims(source), _long_dims(target)
    if [type_of(source).shape[dim] for dim in old] != [type_of(target).shape[dim] for dim in new]:
        return None
    return _tidied(target, [new[old.index(dim)] for dim in order if dim in old])


def _is_repeated(operand: Value, result: Value) -> bool:
    return type_of(operand).rank == type_of(result).rank and type_of(operand).shape != type_of(result).shape


class Orders:
    """A guess at each value's order. It follows the operands', as that of eager's results does."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._orders: dict[Value, Order] = {}
        for op in ops:
            for value in op.results:
                order = self._guess(value) if type_of(value).rank > 1 else None
                if order is not None and (order := _tidied(value, order)) != _row_major(value):
                    self._orders[value] = order

    def of(self, value: Value) -> Order:
        return self._orders.get(value) or _row_major(value)

    def to_write(self, value: Value) -> Order:
        return self._wanted(value) or self.of(value)

    def _wanted(self, value: Value) -> Order | None:
        """The order that spares a user of `value` a copy, or loads that jump about."""
        for use in value.uses:
            op = use.operation
            if not isinstance(op, Op):
                continue
            if (order := op.primitive.operand_order(use.index, type_of(value).rank)) is not None:
                return _tidied(value, order)
            if op.primitive.is_elementwise and _is_repeated(value, op.results[0]):
                return _tidied(value, self.of(op.results[0]))
            match op.primitive:
                case Transpose(order) if inner := self._wanted(op.results[0]):
                    return _tidied(value, [order[dim] for dim in inner])
                case Reshape():
                    result = op.results[0]
                    if _across_reshape(result, _row_major(result), value) is None:
                        return _row_major(value)
                    if inner := self._wanted(result):
                        return _across_reshape(result, inner, value)
        return None

    def innermost(self, value: Value) -> int | None:
        return next((dim for dim in reversed(self.of(value)) if type_of(value).shape[dim] != 1), None)

    def _guess(self, value: Value) -> Order | None:
        operands, primitive, tensor = producer(value).operands, producer(value).primitive, type_of(value)
        if primitive.keeps_order:
            return self._orders.get(operands[0])
        if primitive.is_elementwise:
            return next((self.of(x) for x in operands if type_of(x).shape == tensor.shape), None)
        match primitive:
            case Transpose(order):
                return tuple(order.index(dim) for dim in self.of(operands[0]))
            case Reshape() if operands[0] in self._orders:
                return _across_reshape(operands[0], self.of(operands[0]), value)
        return primitive.result_order(tensor.rank)
