"""`adapt`: one line for Hugging Face's trainers and for Accelerate."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from torch.distributed.device_mesh import DeviceMesh

from ...errors import ShardingError
from ...runtime.comm.rank_group import RankGroup
from ..plans import PlanItem
from ..settings import live_mesh
from . import conflicts
from .models import ModelCompiler

_Trainer = TypeVar("_Trainer")


def _class_of(subject: object, module: str, name: str) -> type | None:
    """The library's class, if `subject` is of it. It cannot be of one that was never imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind if kind is not None and isinstance(subject, kind) else None


def adapt(
    trainer: _Trainer, mesh: DeviceMesh, plan: PlanItem | Iterable[PlanItem], **options: Any
) -> _Trainer:
    """Make a Hugging Face `Trainer`, any subclass of it, or an `Accelerator` train under `plan`.

    Call it on all ranks: before `train`, or before `prepare`. `options` are those of `compile`.
    It returns its first argument.
    """
    subject: Any = trainer
    trainer_class = _class_of(subject, "transformers.trainer", "Trainer")
    accelerator = subject.accelerator if trainer_class else subject
    if (accelerator_class := _class_of(accelerator, "accelerate", "Accelerator")) is None:
        raise ShardingError(
            f"cannot adapt a {type(trainer).__name__}.\n  Pass a Trainer or an Accelerator. For a module, "
            "use sw.compile, and for Lightning, its ModelParallelStrategy."
        )
    if not live_mesh(mesh).axes:
        raise ShardingError(
            "adapt needs a mesh.\n  Pass init_device_mesh(device_type, shape, mesh_dim_names=names)."
        )
    with RankGroup.on(mesh).sharing_errors("adapt the trainer"):
        conflicts.require_supported(
            accelerator_class, conflicts.ACCELERATOR_METHODS, conflicts.ACCELERATOR_NAMES
        )
        if trainer_class:
            conflicts.require_supported(trainer_class, conflicts.TRAINER_METHODS, conflicts.TRAINER_NAMES)
            conflicts.require_plain_arguments(subject.args)
        elif any(vars(accelerator)[name] for name in conflicts.PREPARED):
            raise ShardingError("the Accelerator has prepared objects already.\n  Call adapt before prepare.")
        conflicts.require_plain_accelerator(accelerator, mesh)
        compiler = ModelCompiler(mesh, plan, options, subject.model if trainer_class else None)
    if trainer_class:
        from .trainer import adapt_trainer

        adapt_trainer(subject, compiler)
    else:
        from .accelerator import adapt_accelerator

        adapt_accelerator(accelerator, compiler)
    return trainer
