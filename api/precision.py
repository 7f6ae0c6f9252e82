"""The passes that a call's options for low precision ask for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..dialects.func import FuncOp
from ..dialects.ops import types_of
from ..errors import ShardingError
from ..passes.func_pass import FuncPass
from ..passes.precision.float8 import Float8Pass
from ..passes.precision.masters import MasterWeightsPass, NarrowGathersPass, narrowed_gathers
from ..runtime.tensors.dtensors import type_with
from ..sharding.tensor_type import TensorType
from .settings import Settings


def require_matching_patterns(module: nn.Module | None, settings: Settings) -> None:
    if module is not None and not isinstance(settings.float8, bool):
        for pattern in settings.float8:
            if not any(fnmatchcase(name, pattern) for name, _ in module.named_parameters()):
                raise ShardingError(
                    f"the float8 pattern {pattern!r} matches no parameter.\n"
                    "  Use whole names, with * for any part, such as '*.mlp.*'."
                )


def float8_passes(settings: Settings) -> list[FuncPass]:
    if not settings.float8:
        return []
    return [Float8Pass() if settings.float8 is True else Float8Pass(tuple(settings.float8))]


def precision_passes(func: FuncOp, resting: Sequence[TensorType], settings: Settings) -> list[FuncPass]:
    """For a partitioned function, whose caller holds the arguments in the types `resting`."""
    passes: list[FuncPass] = [NarrowGathersPass()] if narrowed_gathers(func) else []
    dtypes, reduce = tuple(tensor.dtype for tensor in resting), settings.fsdp_dtype("reduce_dtype")
    if reduce or dtypes != tuple(tensor.dtype for tensor in types_of(func.block.args)):
        name = type_with(torch.empty(0, dtype=reduce)).dtype if reduce else ""
        passes.append(MasterWeightsPass(dtypes, name))
    return passes
