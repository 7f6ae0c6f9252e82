"""`sw-decompose-reshards`: each reshard becomes its cheapest chain of collectives."""

from dataclasses import dataclass

from ...dialects.analysis.purposes import record_purposes
from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import type_of
from ...dialects.primitives import Reshard
from ...dialects.primitives.collectives import layout_step
from ...sharding.reshard import find_chain
from ..func_pass import FuncPass


@dataclass(frozen=True)
class DecomposeReshardsPass(FuncPass):
    """Replaces each `sw.reshard` by its cheapest chain of collectives, and records their purposes."""

    name = "sw-decompose-reshards"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        if not any(isinstance(op.primitive, Reshard) for op in func.ops()):
            return
        rewriter, costs = Rewriter(func), func.info.costs
        for op in self.unfused_ops(func):
            if not isinstance(op.primitive, Reshard):
                rewriter.copy(op)
                continue
            (value,) = rewriter.operands(op)
            for step in find_chain(type_of(value), op.primitive.to, costs):
                value = rewriter.one(layout_step(*step), value)
            rewriter.bind(op, [value])
        rewriter.finish()
        record_purposes(func.block, func.info)
