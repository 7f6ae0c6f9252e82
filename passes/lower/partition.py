"""`sw-partition`: one program for each rank, on the shapes that the rank holds."""

from dataclasses import dataclass, replace

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import types_of
from ..func_pass import FuncPass
from .decompose_reshards import DecomposeReshardsPass


@dataclass(frozen=True)
class PartitionPass(FuncPass):
    """Makes the per-rank program: values are whole or `varying`, and sizes may depend on the rank.

    Each type still records the global type that it is a piece of.
    """

    name = "sw-partition"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        if func.info.partitioned:
            return
        DecomposeReshardsPass().run(func)
        mesh = func.mesh
        if mesh.axes:
            tensors = types_of(func.block.args)
            local = {tensor: tensor.local(mesh) for tensor in set(tensors)}
            rewriter = Rewriter(func, [local[tensor] for tensor in tensors], partitions=True)
            partitioned = {}
            for op in self.unfused_ops(func):
                if (key := op.form) not in partitioned:
                    partitioned[key] = op.primitive.partitioned(types_of(op.operands), mesh)
                rewriter.bind(op, rewriter.emit(partitioned[key], *rewriter.operands(op), like=op.results))
            rewriter.finish()
        func.info = replace(func.info, partitioned=True)
