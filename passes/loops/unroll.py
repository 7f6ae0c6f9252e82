"""`sw-unroll`: every layer has its own ops again."""

from dataclasses import dataclass

from ...dialects.func import FuncOp
from ...dialects.loops import unroll
from ..func_pass import FuncPass


@dataclass(frozen=True)
class UnrollPass(FuncPass):
    """Writes out each turn of each loop. A pass that cannot work on loops does this first."""

    name = "sw-unroll"

    def run(self, func: FuncOp) -> None:
        unroll(func)
