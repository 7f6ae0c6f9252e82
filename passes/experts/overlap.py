"""Moves work that needs no expert, such as a shared expert's, to where tokens are in flight.

What moves follows from the graph's structure, so ranks with different batches keep one order of collectives.
Gradients of weights are left to `sw-schedule`.
"""

from collections.abc import Iterable, Sequence

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value
from ..analysis.layers import is_heavy


def _makers(op: Op) -> list[Op]:
    return [maker for value in op.operands if isinstance(maker := value.owner, Op)]


def _ancestors(ends: Iterable[Op], window: Sequence[Op]) -> set[Op]:
    found = set(ends)
    for op in reversed(window):
        if op in found:
            found.update(_makers(op))
    return found


def _places(ops: Sequence[Op]) -> dict[Op, int]:
    """The heavy ops that move, each with the position of the exchange that it is to follow."""
    exchanges = [i for i, op in enumerate(ops) if op.primitive.moves_tokens and len(op.operands) > 1]
    awaited = _ancestors([op for op in ops if op.primitive.moves_tokens], ops)
    by_route: dict[Value, list[int]] = {}
    for position in exchanges:
        by_route.setdefault(ops[position].operands[-1], []).append(position)
    places: dict[Op, int] = {}
    for first, *_, last in (positions for positions in by_route.values() if len(positions) > 1):
        start = max((position for position in exchanges if position < first), default=-1) + 1
        window = ops[start : min((position for position in exchanges if position > last), default=len(ops))]
        needed, dependent = _ancestors([ops[first], ops[last]], window), {ops[first]}
        for op in window:
            if not dependent.isdisjoint(_makers(op)):
                dependent.add(op)
        joined = _ancestors([op for op in dependent if op in awaited or not is_heavy(op)], window)
        free = [op for op in window if op in joined and op not in needed and op not in dependent]
        heavy = [op for op in free if is_heavy(op) and op not in places]
        places |= {op: first if 2 * index < len(heavy) else last for index, op in enumerate(heavy)}
    return places


def _reordered(ops: Sequence[Op]) -> list[Op]:
    places, keys = _places(ops), dict[Op, tuple[int, int]]()
    for position, op in enumerate(ops):
        key = (places.get(op, position), position + 1 if op in places else 0)
        held_up = (keys[maker] for maker in _makers(op) if maker in keys and op not in places)
        keys[op] = max(key, *((place, position + 1) for place, late in held_up if late), key)
    positions = {op: position for position, op in enumerate(ops)}
    binders = [op for op in ops if op.primitive.bound_symbols]
    order: dict[Op, None] = {}
    for op in sorted(ops, key=keys.__getitem__):
        stack = [op]
        while stack:
            before = _makers(stack[-1])
            if positions[stack[-1]] > keys[op][0]:
                before += [binder for binder in binders if positions[binder] < positions[stack[-1]]]
            if missing := [maker for maker in before if maker in positions and maker not in order]:
                stack += missing[::-1]
            else:
                order[stack.pop()] = None
    return list(order)


def hide_token_traffic(func: FuncOp) -> None:
    ops, count = list(func.ops()), len(func.phases()[0])
    if not any(op.primitive.moves_tokens for op in ops):
        return
    order = [*_reordered(ops[:count]), *ops[count : count + 1], *_reordered(ops[count + 1 :])]
    if order != ops:
        rewriter = Rewriter(func)
        for op in order:
            rewriter.copy(op)
        rewriter.finish()
