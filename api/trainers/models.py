"""Compiles the models that a trainer or an `Accelerator` is given."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ...errors import ShardingError
from ..entry import compile, owner_of
from ..plan_file import checked_plan
from ..plans import Pinned, PlanItem, Solved, TensorParallel
from ..settings import OPTIONS, Settings, live_mesh
from .batch_ranks import BatchRanks
from .input_hooks import add_input_hooks_once

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, FSDPModule, FullyShardedDataParallel)
# The options that name a model's parameters or inputs, or cut its outputs.
_OF_ONE_MODEL = ("example_inputs", "outputs", "float8", "memory")


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def require_shardable(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, _WRAPPERS):
            cause, remedy = f"is wrapped in {type(part).__name__}", "Pass the plain model"
        elif getattr(part, "is_quantized", False) is True:
            cause, remedy = "is quantized", "Load it without a quantization_config"
        elif len(set(getattr(part, "hf_device_map", {}).values())) > 1:
            cause, remedy = "is spread over devices", "Load it without a device_map"
        elif getattr(part, "is_distributed_loading_by_transformers", False):
            cause, remedy = "was sharded by transformers", "Load it without a distributed_config"
        else:
            continue
        raise ShardingError(f"cannot shard {type(module).__name__}, which {cause}.\n  {remedy}.")


class ModelCompiler:
    """The arguments of `adapt`. The first model gets all of them, and so does any other of its shapes."""

    def __init__(
        self, mesh: DeviceMesh, plan: PlanItem | Iterable[PlanItem], options: Mapping[str, Any], model: Any
    ) -> None:
        if unknown := [name for name in options if name not in (*OPTIONS, "example_inputs")]:
            raise ShardingError(f"{unknown[0]!r} is not an option.\n  Use {', '.join(OPTIONS)}.")
        described = live_mesh(mesh)
        self.mesh, self.plan, self.options = mesh, checked_plan(plan, described, model), dict(options)
        settings = Settings(described, self.plan, **{k: v for k, v in options.items() if k in OPTIONS})
        self.ranks = BatchRanks(mesh, settings.info.local_axes)
        self.weighs_losses = False
        self._first: dict[str, torch.Size] | None = None
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()

    def has_compiled(self, model: nn.Module) -> bool:
        return owner_of(model) in self._owners

    def compile(self, model: nn.Module, is_trained: bool) -> None:
        plan = self.plan
        options: dict[str, Any] = self.options
        if previous := owner_of(model):
            options = {name: getattr(previous.settings, name) for name in OPTIONS} | options
        if self._first is not None and _shapes(model) != self._first:
            plan = [e for e in plan if not isinstance(e, Pinned | Solved)]
            plan = [replace(e, layouts=None) if isinstance(e, TensorParallel) else e for e in plan]
            options = {name: value for name, value in options.items() if name not in _OF_ONE_MODEL}
        elif not is_trained:
            options = {**options, "outputs": "whole"}
        compile(model, self.mesh, plan, **options)
        add_input_hooks_once(model)
        owner: Any = owner_of(model)
        owner.notes_terms = self.weighs_losses and self.ranks.count > 1
        self._owners.add(owner)
        self._first = self._first or _shapes(model)
