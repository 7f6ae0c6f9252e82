"""The size symbols that get their values while a function runs, and the ops that mention them."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import lru_cache

from xdsl.ir import Block, Operation

from ...sharding.mesh import RANK_PREFIX
from ...sharding.sizes import Expr, symbols_of
from ...sharding.tensor_type import TensorType
from ..nodes import ops_in
from ..ops import LocatedOp, Op, types_of
from ..primitive import Primitive
from ..primitives import Backward
from ..program_info import ProgramInfo


def _symbols_in(value: object) -> Iterator[str]:
    if isinstance(value, Expr):
        yield from symbols_of(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _symbols_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _symbols_in(getattr(value, field.name))


@lru_cache(maxsize=1 << 14)
def _symbols_of_part(part: Primitive | TensorType) -> frozenset[str]:
    return frozenset(_symbols_in(part))


def mentioned_symbols(op: Operation) -> set[str]:
    """The symbols in the parameters and results of an op, or of a kernel's ops."""
    ops = [op] if isinstance(op, Op) else [inner for inner in op.walk() if isinstance(inner, Op)]
    return {
        name for x in ops for part in (x.primitive, *types_of(x.results)) for name in _symbols_of_part(part)
    }


def _bound_by(op: Operation) -> tuple[str, ...]:
    return op.primitive.bound_symbols if isinstance(op, Op) else ()


def remove_unused_bindings(block: Block, remove_dead_ops: Callable[[Block], None]) -> set[str]:
    """Spare the host its wait for sizes that nothing has, and return the symbols that stay bound."""
    while True:
        needed: set[str] = set()
        unused = []
        for op in reversed(block.ops):
            is_read = any(result.first_use is not None for result in op.results)
            if _bound_by(op) and not is_read and needed.isdisjoint(_bound_by(op)):
                unused.append(op)
            else:
                needed |= mentioned_symbols(op)
        if not unused:
            return {name for op in block.ops for name in _bound_by(op)}
        for op in unused:
            block.erase_op(op)
        remove_dead_ops(block)


def verify_bindings(func: LocatedOp, block: Block, info: ProgramInfo) -> None:
    """Require that each such symbol is bound once, in forward, above all that mentions it."""
    unbound = {name for op in ops_in(block) for name in _bound_by(op)}
    if not unbound:
        return
    for name in unbound.intersection(_symbols_in(types_of(block.args))):
        func.fail(f"an argument has the size {name}, which is bound only when the function runs")
    is_backward = False
    for op in block.ops:
        assert isinstance(op, LocatedOp)
        is_backward |= isinstance(op, Op) and isinstance(op.primitive, Backward)
        for name in _bound_by(op):
            if not name.isidentifier() or name.startswith(RANK_PREFIX):
                op.fail(f"{name!r} cannot be the name of a size")
            if is_backward or name not in unbound:
                op.fail(f"it binds {name}, which must be bound once, and in forward")
            unbound.remove(name)
        for name in sorted(unbound & mentioned_symbols(op)) if unbound else ():
            op.fail(f"it uses the size {name} above the op that binds it")
