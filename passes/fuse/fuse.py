"""`sw-fuse`: turns pointwise ops and reductions into kernels."""

from dataclasses import dataclass

from ...dialects.func import FuncOp
from ...dialects.kernel import KernelOp
from ..func_pass import FuncPass
from ..lower.partition import PartitionPass
from .align import align_matmuls
from .graph import Graph
from .groups import Grouper
from .members import Members
from .outline import Outliner
from .prepare import decompose


@dataclass(frozen=True)
class FusePass(FuncPass):
    """Turns pointwise ops and reductions into kernels.

    All other ops keep their order, and no work moves ahead of a collective that it followed.
    """

    name = "sw-fuse"

    def run(self, func: FuncOp) -> None:
        if any(isinstance(op, KernelOp) for op in func.block.ops):
            return
        PartitionPass().run(func)
        align_matmuls(func)
        decompose(func)
        graph = Graph(func)
        members = Members(graph)
        Outliner(graph, members, Grouper(graph, members).groups()).run()
