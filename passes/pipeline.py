"""The passes by name, and the order in which they lower a planned program."""

import importlib
import pkgutil
from dataclasses import dataclass

from ..dialects.func import FuncOp
from .func_pass import FuncPass
from .fuse.fuse import FusePass
from .lower.bucket import DEFAULT_BUCKET_BYTES, BucketPass
from .lower.decompose_reshards import DecomposeReshardsPass
from .lower.partition import PartitionPass
from .lower.regather import DEFAULT_KEEP_BYTES, RegatherPass
from .lower.schedule import SchedulePass
from .propagate.propagate import PropagatePass
from .simplify.attention import RecoverGroupsPass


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
            **({"fuse": [FusePass()]} if self.fuse else {}),
        }

    def run(self, func: FuncOp) -> None:
        if func.has_kernels:
            return
        for passes in self.stages().values():
            for rewrite in passes:
                rewrite.run(func)


def all_passes() -> dict[str, type[FuncPass]]:
    """Every pass in this package, by name. A new one needs no entry anywhere."""
    package = importlib.import_module(__package__ or "")
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(package.__path__, f"{__package__}.")
    ]
    classes = [item for module in modules for item in vars(module).values() if isinstance(item, type)]
    named = [
        item for item in classes if issubclass(item, FuncPass) and isinstance(vars(item).get("name"), str)
    ]
    passes = {item.name: item for item in named}
    return dict(sorted(passes.items()))
