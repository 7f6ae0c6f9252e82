"""Shardwright turns an unedited single-device PyTorch model into a sharded one."""

import importlib
from typing import TYPE_CHECKING

from . import released_names

if TYPE_CHECKING:
    from .api.check import check
    from .api.entry import compile, no_sync, shard
    from .api.explain import explain
    from .api.join import join
    from .api.plans import (
        FSDP,
        Auto,
        ContextParallel,
        DataParallel,
        ExpertParallel,
        PipelineParallel,
        TensorParallel,
    )
    from .api.state.checkpoint import load_checkpoint, save_checkpoint
    from .api.state.export import export
    from .api.state.materialize import materialize
    from .api.trainers.adapt import adapt
    from .errors import ShardwrightError
    from .frontend.aten.user_rules import register_rule

released_names.install()

# Names load on first use, which keeps torch out of `shardwright-opt`.
_HOMES = {
    "Auto": "api.plans",
    "ContextParallel": "api.plans",
    "DataParallel": "api.plans",
    "ExpertParallel": "api.plans",
    "FSDP": "api.plans",
    "PipelineParallel": "api.plans",
    "ShardwrightError": "errors",
    "TensorParallel": "api.plans",
    "adapt": "api.trainers.adapt",
    "check": "api.check",
    "compile": "api.entry",
    "explain": "api.explain",
    "export": "api.state.export",
    "join": "api.join",
    "load_checkpoint": "api.state.checkpoint",
    "materialize": "api.state.materialize",
    "no_sync": "api.entry",
    "register_rule": "frontend.aten.user_rules",
    "save_checkpoint": "api.state.checkpoint",
    "shard": "api.entry",
}

__all__ = [
    "FSDP",
    "Auto",
    "ContextParallel",
    "DataParallel",
    "ExpertParallel",
    "PipelineParallel",
    "ShardwrightError",
    "TensorParallel",
    "adapt",
    "check",
    "compile",
    "explain",
    "export",
    "join",
    "load_checkpoint",
    "materialize",
    "no_sync",
    "register_rule",
    "save_checkpoint",
    "shard",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
