"""Every private torch API that Shardwright relies on, so that a new release is checked in one place."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "enable_python_dispatcher"]

_C: Any = torch._C

VALUE_DEPENDENT = (fake_tensor.DataDependentOutputException,)
SHAPE_DEPENDENT = (fake_tensor.DynamicOutputShapeException,)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)

any_autocast_enabled = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph


def real_tensors() -> AbstractContextManager[object]:
    """Leaves tracing, so that ops compute."""
    return _disable_current_modes()


def replaying_views() -> AbstractContextManager[object]:
    """Makes autograd undo writes through views with the views' own ops, and not with `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


def storage_id(tensor: torch.Tensor) -> int:
    return _C._storage_id(tensor)


def last_autograd_node() -> int:
    return _C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def global_module_hooks() -> list[dict[int, Any]]:
    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]


def constant_source(name: str) -> Any:
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def python_text(expression: Any) -> str:
    """A sympy expression from a ShapeEnv as Python, which may call `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))
