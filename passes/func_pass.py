"""The base of the passes, which all work on one function at a time."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.func import FuncOp
from ..dialects.ops import Op
from ..dialects.sw import functions
from ..errors import IRError


@dataclass(frozen=True)
class FuncPass(ModulePass):
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions(op):
            self.run(func)

    def run(self, func: FuncOp) -> None:
        raise NotImplementedError

    def unfused_ops(self, func: FuncOp) -> list[Op]:
        if func.has_kernels:
            raise IRError(f"{self.name} cannot rewrite @{func.symbol}, which has kernels.\n  Run it earlier.")
        return list(func.ops())
