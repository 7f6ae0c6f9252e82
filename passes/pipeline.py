"""The passes by name, and the order in which they lower a planned program."""

from dataclasses import dataclass

from ..dialects.func import FuncOp
from .func_pass import FuncPass
from .lower.bucket import DEFAULT_BUCKET_BYTES, BucketPass
from .lower.decompose_reshards import DecomposeReshardsPass
from .lower.partition import PartitionPass
from .lower.regather import DEFAULT_KEEP_BYTES, RegatherPass
from .lower.schedule import SchedulePass
from .plan.data_parallel import DataParallelPass, FSDPPass
from .plan.tensor_parallel import TensorParallelPass
from .propagate.propagate import PropagatePass
from .simplify.attention import RecoverCausalPass, RecoverGroupsPass
from .simplify.simplify import SimplifyPass


@dataclass(frozen=True)
class LowerPass(FuncPass):
    """Everything after the plan. With `fuse` off, no kernels are made and every op runs through ATen."""

    name = "sw-lower"
    bucket_bytes: int = DEFAULT_BUCKET_BYTES
    keep_bytes: int = DEFAULT_KEEP_BYTES
    fuse: bool = True

    def stages(self) -> dict[str, list[FuncPass]]:
        return {
            "propagate": [PropagatePass()],
            "decompose-reshards": [DecomposeReshardsPass()],
            "partition": [PartitionPass(), RecoverGroupsPass()],
            "bucket": [RegatherPass(self.keep_bytes), BucketPass(self.bucket_bytes)],
            "schedule": [SchedulePass()],
        }

    def run(self, func: FuncOp) -> None:
        for passes in self.stages().values():
            for rewrite in passes:
                rewrite.run(func)


PASSES: dict[str, type[FuncPass]] = {
    rewrite.name: rewrite
    for rewrite in (
        SimplifyPass,
        RecoverCausalPass,
        DataParallelPass,
        FSDPPass,
        TensorParallelPass,
        PropagatePass,
        DecomposeReshardsPass,
        PartitionPass,
        RecoverGroupsPass,
        RegatherPass,
        BucketPass,
        SchedulePass,
        LowerPass,
    )
}
