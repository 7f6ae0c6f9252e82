"""xDSL's ops and results, made and read without its generality, which would be most of a compile's time.

They are still its own classes, so its parser, printer and rewriter work on them.
"""

import abc
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue, SSAValues, Use

_new: Any = object.__new__
_xdsl_operands: Any = Operation.operands


class _Result(OpResult):
    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__
        type, owner = property(attrgetter("_type")), property(attrgetter("op"))


class _Values(SSAValues[Any]):
    """The operands or results of one op."""

    if not TYPE_CHECKING:
        __getitem__ = tuple.__getitem__

    def __setitem__(self, index: int, value: SSAValue) -> None:
        """Replace an operand, as xDSL's rewrites do."""
        op = next(use.operation for use in self[index].uses if use.operation._operands is self)
        _xdsl_operands.fget(op)[index] = value
        op._operands = _Values(op._operands)


def _set_operands(op: Operation, operands: Sequence[SSAValue]) -> None:
    _xdsl_operands.fset(op, operands)
    op._operands = _Values(operands)


class _WithoutVirtualSubclasses(abc.ABCMeta):
    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__


class QuickOp(Operation, metaclass=_WithoutVirtualSubclasses):
    """An op that is hashed, compared and asked for its class and operands without a call of Python code."""

    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__
        operands = property(attrgetter("_operands"), _set_operands)

        @cached_property
        def attributes(self) -> dict[str, Attribute]:
            return {}


def append_op(
    block: Block, cls: type[QuickOp], operands: Sequence[SSAValue], types: Sequence[Attribute]
) -> Any:
    """A new last op of `block`, which the caller must give its properties and location."""
    op, uses, results = _new(cls), [], []
    for index, operand in enumerate(operands):
        first = operand.first_use
        use = operand.first_use = Use(op, index, None, first)
        if first is not None:
            first._prev_use = use
        uses.append(use)
    for index, attribute in enumerate(types):
        result = _new(_Result)
        result.first_use, result._type, result.op, result.index = None, attribute, op, index
        results.append(result)
    op._operands, op._operand_uses, op.results = _Values(operands), tuple(uses), _Values(results)
    op.parent, op._prev_op, op._next_op = block, block._last_op, None
    if block._last_op is None:
        block._first_op = op
    else:
        block._last_op._next_op = op
    block._last_op = op
    return op


def ops_in(block: Block) -> list[Operation]:
    ops, op = [], block._first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def unused_ops(block: Block) -> Iterator[Operation]:
    """The ops whose results nothing reads, last first. Erasing one may add those that it read."""
    op = block._last_op
    while op is not None:
        previous = op._prev_op
        for result in op.results:
            if result.first_use is not None:
                break
        else:
            yield op
        op = previous


def erase_unused(op: Any) -> None:
    """Erase an op whose results nothing reads."""
    op.parent.detach_op(op)
    op.drop_all_references()
