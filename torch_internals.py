"""The private torch APIs that Shardwright calls, so that a new release is checked in one place.

Those that it replaces or adds to are in `patches`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._utils import _set_obj_state
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode", "StridedShard", "TorchDispatchMode", "enable_python_dispatcher"]

_C: Any = torch._C

VALUE_DEPENDENT = (fake_tensor.DataDependentOutputException,)
SHAPE_DEPENDENT = (fake_tensor.DynamicOutputShapeException,)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
OPERATORS = (OpOverload, OpOverloadPacket)
# The code that runs a module's hooks and forward, and the attributes that hold its contents.
CALL_MODULE = torch.nn.Module._call_impl.__code__
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

GROUPED_MM = torch.ops.aten._grouped_mm.default
UNIQUE = torch.ops.aten._unique.default

any_autocast_enabled = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast
is_profiling = _C._autograd._profiler_enabled
scaled_mm = torch._scaled_mm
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


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write."""
    return tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Of many at once, among which may be inference tensors, which have none."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def has_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # pyright: ignore


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def global_module_hooks() -> list[dict[int, Any]]:
    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]


def schema(op: Any) -> Any:
    return op._schema


def operator_of(op: Any) -> Any:
    """What `torch.library.custom_op` wraps, and anything else as it is."""
    return getattr(op, "_opoverload", op)


def mark_parameter(fake: Any) -> None:
    """So that `isinstance` takes it for an `nn.Parameter`."""
    fake._is_param = True


def shape_environment() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)


def new_symbol(environment: Any, value: int, name: str, is_size: bool) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    create = environment.create_symbol if is_size else environment.create_unspecified_symbol
    return create(value, ConstantSource(name), DimDynamic.DYNAMIC)


def expression_of(number: Any) -> Any:
    """A symbolic number's sympy expression, before the replacements that guards have implied."""
    return number.node._expr


def python_text(expression: Any) -> str:
    """A sympy expression from a ShapeEnv as Python, which may call `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without the Python wrapper, which costs as much as a small op."""
    return super(torch.autograd.Function, function).apply  # pyright: ignore[reportAttributeAccessIssue]


def release_saved_tensors(context: Any) -> None:
    """Unless the graph is retained, so that backward can free each as it goes."""
    context.maybe_clear_saved_tensors()


def local_of(tensor: DTensor) -> torch.Tensor:
    """The shard itself, outside autograd."""
    return tensor._local_tensor


def spec_of(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def new_spec(
    mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> DTensorSpec:
    strides = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(torch.Size(shape), strides, dtype))


def new_dtensor(cls: Any, local: torch.Tensor, spec: DTensorSpec) -> Any:
    return cls.__new__(cls, local, spec, requires_grad=False)


def become(tensor: DTensor, other: DTensor) -> None:
    """Give `tensor` the shard and layout of `other`, and keep its identity, hooks and place in autograd."""
    tensor.__class__ = type(other)
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec
    vars(tensor).update(vars(other))


def tensor_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks on its gradient, and those that run once that has accumulated."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers by name, to be swapped without the checks of `setattr`."""
    return module._parameters, module._buffers


def has_own_loading(module: torch.nn.Module) -> bool:
    """Whether code other than torch's default and ours sees a state dict before it is copied in."""
    base, hooks = torch.nn.Module, module._load_state_dict_pre_hooks.values()
    return (
        type(module)._load_from_state_dict is not base._load_from_state_dict
        or type(module).load_state_dict is not base.load_state_dict
        or any(not getattr(hook, "__module__", "").startswith(f"{__package__}.") for hook in hooks)
    )


def move_into(tensor: Any, other: torch.Tensor) -> None:
    """Give `tensor` the memory of `other`, on whatever device, and keep its attributes and hooks."""
    attributes, before, after = dict(vars(tensor)), tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch.utils.swap_tensors(tensor, other)
    vars(tensor).update(attributes)
    if before:
        tensor._backward_hooks = before
    if after:
        tensor._post_accumulate_grad_hooks = after


def restore_attributes(tensor: torch.Tensor, state: Any) -> None:
    """Set what a pickle holds of a tensor subclass, as torch does for one without `__setstate__`."""
    _set_obj_state(tensor, state)
