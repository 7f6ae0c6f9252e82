"""Gives attention back the cheap forms that tracing spelled out: causal masks and grouped keys."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Broadcast, Reduce, Reshape
from ...dialects.primitives.attention import AttentionBase
from ...dialects.primitives.formulas import CAUSAL
from ..func_pass import FuncPass
from .affine import Affine, AffineAnalysis
from .folds import is_function, number, source
from .simplify import Simplifier

_KEY_AT_MOST_QUERY = Affine(0, ((-2, 1), (-1, -1)), is_test=True)


def _first_input(op: Op) -> int | None:
    """Where `q` stands among the operands, if this is attention or its backward."""
    return op.primitive.query_port if isinstance(op.primitive, AttentionBase) else None


def has_dense_mask(op: Op) -> bool:
    attention = op.primitive
    return (
        isinstance(attention, AttentionBase)
        and len(op.operands) > attention.mask_port
        and not attention.formula
    )


def _is_causal(mask: Value, analysis: AffineAnalysis) -> bool:
    while isinstance(primitive_of(mask), Broadcast):
        mask = source(mask)
    if not is_function(mask, "where"):
        return False
    allowed, kept, hidden = producer(mask).operands
    return (number(kept), number(hidden)) == (0, -math.inf) and analysis.of(allowed) == _KEY_AT_MOST_QUERY


@dataclass(frozen=True)
class RecoverCausalPass(FuncPass):
    """Drops each mask that is provably the causal one."""

    name = "sw-recover-causal"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        analysis = AffineAnalysis()
        masked = [op for op in func.ops() if has_dense_mask(op)]
        causal = {op for op in masked if _is_causal(op.operands[-1], analysis)}
        if not causal:
            return
        rewriter = Rewriter(func)
        for op in self.unfused_ops(func):
            if op in causal and isinstance(op.primitive, AttentionBase):
                rewriter.bind(
                    op, rewriter.emit(replace(op.primitive, causal=True), *rewriter.operands(op)[:-1])
                )
            else:
                rewriter.copy(op)
        rewriter.finish()


def spell_out_causal(func: FuncOp, ops: Container[Op]) -> None:
    """Give the causal attentions among `ops` a formula of positions, so that their queries can be split."""
    rewriter = Simplifier(func)
    for op in list(func.ops()):
        attention = op.primitive
        if op in ops and isinstance(attention, AttentionBase) and attention.causal and not has_dense_mask(op):
            operands = rewriter.operands(op)
            queries, keys = (type_of(x).shape[2] for x in operands[attention.query_port :][:2])
            operands.append(rewriter.reshape(rewriter.iota(keys), (1, 1, 1, keys)))
            operands.append(rewriter.reshape(rewriter.iota(queries), (1, 1, queries, 1)))
            rewriter.bind(op, rewriter.emit(replace(attention, causal=False, formula=CAUSAL), *operands))
        else:
            rewriter.copy(op)
    rewriter.finish()


def unrepeated(heads: Value) -> Value | None:
    """The `[batch, groups, 1, sequence, features]` tensor that `heads` repeats."""
    if isinstance(primitive_of(heads), Reshape) and isinstance(primitive_of(source(heads)), Broadcast):
        small = source(source(heads))
        if (repeated := type_of(source(heads))).rank == 5:
            batch, groups, copies, *rest = repeated.shape
            if type_of(heads).shape == (batch, groups * copies, *rest):
                return small if type_of(small).shape == (batch, groups, 1, *rest) and groups != 0 else None
    return None


def _group_sum(gradient: Value, small: Value) -> Op | None:
    """The op that adds up the copies' gradients, if nothing else reads them."""
    reshape = gradient.get_user_of_unique_use()
    if isinstance(reshape, Op) and isinstance(reshape.primitive, Reshape):
        reduce = reshape.results[0].get_user_of_unique_use()
        if isinstance(reduce, Op) and reduce.primitive == Reduce("sum", (2,)):
            return reduce if type_of(reduce.results[0]).whole == type_of(small).whole else None
    return None


@dataclass(frozen=True)
class RecoverGroupsPass(FuncPass):
    """Lets attention share keys and values among heads, in place of repeating them.

    It runs after partitioning, because the repeated form can be split in more ways.
    """

    name = "sw-recover-groups"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        if all(_first_input(op) is None for op in func.ops()):
            return
        share_keys(func, set(self.unfused_ops(func)))


def share_keys(func: FuncOp, ops: Container[Op]) -> None:
    """Give the attentions among `ops` the keys and values that were repeated for their heads."""
    rewriter, replaced = Simplifier(func), set[Op]()
    for op in list(func.ops()):
        if op not in replaced and not (op in ops and _group(rewriter, op, replaced)):
            rewriter.copy(op)
    rewriter.finish()


def _group(rewriter: Rewriter, op: Op, replaced: set[Op]) -> bool:
    if (at := _first_input(op)) is None:
        return False
    shared = [small for value in op.operands[at + 1 : at + 3] if (small := unrepeated(value))]
    if len(shared) != 2 or type_of(shared[0]).shape[1] != type_of(shared[1]).shape[1]:
        return False
    sums = [found for pair in zip(op.results[1:] if at else (), shared) if (found := _group_sum(*pair))]
    if (at and len(sums) != 2) or type_of(op.operands[at]).layout != type_of(op.results[0]).layout:
        return False
    operands = rewriter.operands(op)
    for port, small in enumerate(shared, at + 1):
        batch, groups, _, *rest = type_of(small).shape
        operands[port] = rewriter.reshape(rewriter.values[small], (batch, groups, *rest))
    results = rewriter.emit(op.primitive, *operands)
    rewriter.bind(op, results)
    for reduce, gradient in zip(sums, results[1:]):
        rewriter.bind(reduce, [rewriter.reshape(gradient, type_of(reduce.results[0]).shape)])
        replaced.update((reduce, producer(reduce.operands[0])))
    return True
