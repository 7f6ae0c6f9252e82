"""`torch.compile(model, backend="shardwright")`, on one device. Torch finds it by an entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..errors import ShardingError
from .entry import compile

_OPTIONS = ("kernels", "float8", "memory", "fullgraph")


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `torch.compile`'s `options` are passed on to `sw.compile`."""
    if mode not in (None, "default") or not set(options or ()) <= set(_OPTIONS):
        raise ShardingError(f"the backend has no modes, and its options are {', '.join(_OPTIONS)}.")
    if any(isinstance(example, DTensor) for example in example_inputs):
        raise ShardingError("the backend compiles for one device.\n  For a mesh, call sw.compile alone.")
    return compile(lambda *inputs: graph.forward(*inputs), **options or {})
