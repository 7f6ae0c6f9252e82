"""The private torch APIs that Shardwright calls, so that a new release is checked in one place.

Those that it replaces or adds to are in `patches`.
"""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._utils import _set_obj_state
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.fx.experimental.sym_node import SymNode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "StridedShard",
    "SymNode",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

_C: Any = torch._C
_aten: Any = torch.ops.aten

VALUE_DEPENDENT = (fake_tensor.DataDependentOutputException,)
SHAPE_DEPENDENT = (fake_tensor.DynamicOutputShapeException,)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
OPERATORS = (OpOverload, OpOverloadPacket)
# The code that runs a module's hooks and forward, that which looks up its contents, and what holds those.
CALL_MODULE = torch.nn.Module._call_impl.__code__
FIND_IN_TABLES = torch.nn.Module.__getattr__.__code__
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

DEVICE_OF = torch.ops.prim.device.default
GROUPED_MM = _aten._grouped_mm.default
UNIQUE = _aten._unique.default
READ_SCALAR = _aten._local_scalar_dense.default
ASSERTIONS = (_aten._assert_async.default, _aten._assert_async.msg)
CTC_LOSS, CTC_LOSS_BACKWARD = _aten._ctc_loss, _aten._ctc_loss_backward
UNIQUE_WITH_COUNTS = _aten._unique2.default
# What `x[index] = value` does, whatever the class of `x` has made of it.
write_item = torch.Tensor.__setitem__
CAST = _aten._to_copy.default
RESHAPES = (_aten.view.default, _aten._unsafe_view.default, _aten._reshape_alias.default)
MASKED_WRITES = (_aten.index_put.default, _aten.index_put_.default, _aten._index_put_impl_.default)
# The functions that eager's higher-order ops give to `torch.compile`.
COND_WRAPPER, FLEX_WRAPPER = "_cond_op_wrapper", "_flex_attention_hop_wrapper"

any_autocast_enabled = _C._is_any_autocast_enabled
without_transforms = _C._DisableFuncTorch
without_torch_function = _C.DisableTorchFunctionSubclass
without_function_modes = _C.DisableTorchFunction
_tensor_attributes = next(vars(c)["__dict__"] for c in FakeTensor.__mro__ if "__dict__" in vars(c)).__get__
leaves_of = tree_leaves
without_autocast = _C._DisableAutocast
is_profiling = _C._autograd._profiler_enabled
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
scaled_mm = torch._scaled_mm
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
# False while a backward runs that was given `inputs`, and so may leave parts of the graph out.
is_whole_backward = torch.autograd._is_checkpoint_valid
has_function_mode = _C._is_torch_function_mode_enabled

# How to read and set the global switches that a program might leave changed.
SWITCHES = {
    "deterministic": (_C._get_deterministic_algorithms, _C._set_deterministic_algorithms),
    "cudnn": (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    "cudnn benchmark": (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    "cudnn deterministic": (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    "mkldnn": (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    "flash attention": (_C._get_flash_sdp_enabled, _C._set_sdp_use_flash),
    "efficient attention": (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    "math attention": (_C._get_math_sdp_enabled, _C._set_sdp_use_math),
    "cudnn attention": (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn),
}
# These calls choose their kernel by these switches.
ATTENTION_CALLS = ("scaled_dot_product_attention",)
ATTENTION_SWITCHES = [read for name, (read, _) in SWITCHES.items() if name.endswith("attention")]
PRECISION_SETTERS = ("_set_cublas_allow_tf32", "_set_float32_matmul_precision")
# The names of the native functions that read a switch, less those that every guard covers.
reads_a_switch = re.compile(
    r"(?!.*(autocast|is_grad_enabled|default_dtype|tracing|torch_function))(_?get_\w+|_?is_\w+_enabled)"
).fullmatch
DTENSOR_ATTRIBUTES = ("_local_tensor", "_spec")


def is_dtensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor)


def function_modes() -> list[tuple[type, object]]:
    """The class of each `TorchFunctionMode` in force, with its device if it sets the default one."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [(type(mode), getattr(mode, "device", None)) for mode in modes]


def default_process_group() -> int:
    """A number that changes when the default process group does, without keeping that alive."""
    c10d = torch.distributed.distributed_c10d
    group: Any = c10d._world.default_pg
    return -1 if group is None else group.size() << 32 | group.rank()


def real_tensors() -> AbstractContextManager[object]:
    """Leaves tracing, so that ops compute."""
    return _disable_current_modes()


def replaying_views() -> AbstractContextManager[object]:
    """Makes autograd undo writes through views with the views' own ops, and not with `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


is_batched = _C._functorch.is_legacy_batchedtensor


def for_each_in_batch(
    function: Callable[[Sequence[Any], bool], Sequence[Any]], batched: Sequence[Any]
) -> list[Any]:
    """Map `function` over what `is_grads_batched` has batched. It is told whether more is to come."""
    level = _C._vmapmode_increment_nesting() - 1
    _C._vmapmode_decrement_nesting()
    count = len(torch._remove_batch_dim(next(x for x in batched if x is not None), level, 1, 0))
    stacks = [None if x is None else torch._remove_batch_dim(x, level, count, 0) for x in batched]
    rows = [function([None if x is None else x[i] for x in stacks], i < count - 1) for i in range(count)]
    return [None if xs[0] is None else torch._add_batch_dim(torch.stack(xs), 0, level) for xs in zip(*rows)]


def has_saved_tensor_hooks() -> bool:
    """Whether `checkpoint`, `save_on_cpu` or the like is at work."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    suspended = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        suspended.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def rebuilt_tuple(cls: Any, items: Sequence[Any]) -> tuple[Any, ...]:
    """A tuple of class `cls`. Torch's take a sequence, and named ones must bypass their own constructor."""
    return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)


def dense_strides(shape: Sequence[Any]) -> list[Any]:
    return list(make_contiguous_strides_for(list(shape)))


def storage_id(tensor: torch.Tensor) -> int:
    return _C._storage_id(tensor)


def has_storage(tensor: torch.Tensor) -> bool:
    """False for the wrappers of `torch.func`."""
    return _C._has_storage(tensor) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors lie in its storage."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) - 1


def last_autograd_node() -> int:
    return _C._autograd._get_sequence_nr() - 1


def sequence_number(node: Any) -> int:
    """It is larger for an autograd node that was made later."""
    return node._sequence_nr()


def is_gradient_wanted(node: Any) -> bool:
    """Whether the running backward goes on to `node`, or returns what arrives there."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:
        # It refuses to answer for a leaf whose gradient `autograd.grad` returns.
        return True


def running_autograd_node() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_op_backward() -> bool:
    """Whether autograd is running the backward of an op, and not the hooks of a leaf."""
    node = _C._current_autograd_node()
    return node is not None and not hasattr(node, "variable")


def recomputed_region() -> tuple[object, bool]:
    """A value that changes on entering `checkpoint` or a custom function's forward."""
    is_in_function = not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return _C._autograd._top_saved_tensors_default_hooks(True), is_in_function


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write."""
    return tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Of many at once, among which may be inference tensors, which have none."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def have_one_device_and_dtype(tensors: list[torch.Tensor]) -> bool:
    return len(_C._group_tensors_by_device_and_dtype([tensors], False)) == 1


def has_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def is_only_mode(mode: TorchDispatchMode) -> bool:
    """Whether no dispatch mode but this one and the fake one is in force."""
    return [x for x in _get_current_dispatch_mode_stack() if not isinstance(x, FakeTensorMode)] == [mode]


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # pyright: ignore


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def grouped_all_gather(group: Any, wholes: list[torch.Tensor], pieces: list[torch.Tensor]) -> Any:
    """The work of several all-gathers that start as one."""
    start = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return start(wholes, pieces, _asynchronous(_C._distributed_c10d.AllgatherOptions()))


def grouped_reduce_scatter(
    group: Any, pieces: list[torch.Tensor], wholes: list[torch.Tensor], op: Any
) -> Any:
    """The work of several reduce-scatters that start as one. Their dtypes may differ."""
    start = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return start(pieces, wholes, _asynchronous(_C._distributed_c10d.ReduceScatterOptions(), op))


def grouped_all_reduce(group: Any, tensors: list[torch.Tensor], op: Any) -> Any:
    """The work of several all-reduces of one dtype that start as one."""
    options = _asynchronous(_C._distributed_c10d.AllreduceCoalescedOptions(), op)
    return group.allreduce_coalesced(tensors, options)


def _asynchronous(options: Any, op: Any = None) -> Any:
    options.asyncOp = True
    if op is not None:
        options.reduceOp = op
    return options


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def set_timeout(group: Any, timeout: timedelta) -> None:
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def inner_schedulers(scheduler: object) -> Sequence[object]:
    return getattr(scheduler, "_schedulers", ())


def has_forward_hooks(module: Any) -> bool:
    """Whether any hook sees the module's outputs."""
    return bool(module._forward_hooks) or any(global_module_hooks())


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


def fake_mode(environment: Any) -> FakeTensorMode:
    """A new mode. With symbolic sizes, torch's cache of results costs more than it saves."""
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    mode.cache_enabled &= environment is None
    return mode


def device_of_fake(fake: Any) -> torch.device:
    return torch.device("meta") if fake.fake_mode.in_kernel_invocation else fake.fake_device


def is_plain_fake(fake: Any) -> bool:
    """Whether its sizes, strides, type and device are all that a kernel can tell of it."""
    is_dense = fake.layout == torch.strided and not (fake.is_nested or fake.is_quantized)
    return is_dense and fake.constant is None and not (fake.is_conj() or fake.is_neg())


def new_fake(
    mode: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device, base: Any
) -> FakeTensor:
    """A fake that no mode sees being made: in the memory of `base`, or with None in its own."""
    with _C._DisableTorchDispatch(), _C._DisablePythonDispatcher(), _C.DisableTorchFunction():
        if base is None:
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        else:
            meta = torch.empty(0, dtype=dtype, device="meta")
            with mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
                meta.set_(base.untyped_storage(), offset, shape, strides)
    # The constructor sets a dozen attributes, each through our own `__setattr__`.
    blanks = vars(mode).setdefault("blank_attributes", {})
    if device not in blanks:
        blanks[device] = dict(_tensor_attributes(FakeTensor(mode, meta, device)))
    fake = torch.Tensor._make_subclass(
        FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
    )
    if mode._allow_unsafe_data_ptr_access:
        _C._set_warn_deprecated_on_mutable_data_ptr(fake)
    else:
        _C._set_throw_on_mutable_data_ptr(fake)
    _tensor_attributes(fake).update(blanks[device])
    return fake


def records_guards(environment: Any) -> bool:
    """False while torch asks a ShapeEnv only to fill in what it has already decided."""
    return not environment._suppress_guards_tls()


def shape_environment() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    environment: Any = ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
    # It would import all of Inductor to find the line behind each symbol and guard, for its logs.
    environment._get_user_frame = lambda: sys._getframe(1)
    return environment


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


def is_decided(environment: Any, expression: Any) -> bool:
    """Whether a ShapeEnv knows the expression's value with no guard."""
    return environment._maybe_evaluate_static(expression) is not None


def is_statically_true(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def watch_decisions(environment: Any, decide: Callable[..., Any], require: Callable[..., bool]) -> None:
    """Route what a ShapeEnv is asked through `decide(node, default, usual)`, and what it is told through
    `require(condition, usual)`. A `default` is an answer that torch's own code can always work with."""
    evaluate, defer = environment.evaluate_sym_node, environment.guard_or_defer_runtime_assert

    def evaluate_sym_node(node: Any, size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        return decide(node, fallback_value, lambda: evaluate(node, size_oblivious, fallback_value))

    def guard_or_defer_runtime_assert(condition: Any, *args: Any, **kwargs: Any) -> bool:
        return require(condition, lambda: defer(condition, *args, **kwargs))

    environment.evaluate_sym_node = evaluate_sym_node
    environment.guard_or_defer_runtime_assert = guard_or_defer_runtime_assert


def expect_true(condition: Any) -> bool:
    """Like `torch._check`, but it gives False in place of an error."""
    from torch.fx.experimental.symbolic_shapes import expect_true

    return expect_true(condition)


def assume(environment: Any, condition: Any) -> None:
    """Tell a ShapeEnv a fact, past `watch_decisions`."""
    type(environment).guard_or_defer_runtime_assert(environment, condition, "")


@contextmanager
def allowing_new_sizes(environment: Any) -> Iterator[None]:
    """Let fake kernels make symbols for the sizes that depend on values."""
    settings = environment.settings
    environment.settings = replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        environment.settings = settings


def is_read_by_literal(error: Exception) -> bool:
    """Whether it may be `torch.tensor` that has tried to read a fake in a list."""
    return any(text in str(error) for text in ("data is not allocated", "len() of a 0-d tensor"))


def unfused_flex_attention(*operands: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*operands)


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
    mesh: Any,
    placements: tuple[Any, ...],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    strides: tuple[int, ...] = (),
) -> DTensorSpec:
    strides = strides or torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(torch.Size(shape), strides, dtype))


def new_dtensor(cls: Any, local: torch.Tensor, spec: DTensorSpec) -> Any:
    return cls.__new__(cls, local, spec, requires_grad=False)


def new_view(cls: Any, spec: DTensorSpec, outline: torch.Tensor, device: torch.device) -> Any:
    """A DTensor without a shard, which has the storage offset of `outline`, as `as_strided` needs."""
    tensor = torch.Tensor._make_wrapper_subclass(
        cls, outline.shape, outline.stride(), outline.storage_offset(), dtype=outline.dtype, device=device
    )
    tensor._spec = spec  # pyright: ignore[reportAttributeAccessIssue]
    return tensor


def become(tensor: DTensor, other: DTensor) -> None:
    """Give `tensor` the shard and layout of `other`, and keep its identity, hooks and place in autograd."""
    tensor.__class__ = type(other)
    tensor._spec = other._spec
    if not isinstance(getattr(type(other), "_local_tensor", None), property):
        tensor._local_tensor = other._local_tensor
    vars(tensor).update({name: value for name, value in vars(other).items() if name == "contents"})


def dtensor_slots(local: torch.Tensor, spec: DTensorSpec) -> dict[str, Any]:
    """A DTensor's part of a pickled tensor's state."""
    return {"_local_tensor": local, "_spec": spec}


def set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give a subclass's instance the shape and element type of `other`, past its own `data` property."""
    _C.TensorBase.data.__set__(tensor, other)


def is_composite(op: Any) -> bool:
    """Whether an op has no kernel but the one that calls other ops."""
    has, name = _C._dispatch_has_kernel_for_dispatch_key, op.name()
    is_known = _C._dispatch_has_kernel(name)
    return is_known and has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


# The key of our own hook on a parameter's gradient. Torch's handles count up from zero.
_FIRST_HOOK = -1


def set_first_hook(tensor: Any, hook: Any) -> None:
    """Make `hook` see a leaf's gradient before any other does, even if it needs none yet."""
    hooks = tensor._backward_hooks
    if hooks is None:
        tensor._backward_hooks = OrderedDict({_FIRST_HOOK: hook})
    else:
        # The users' handles refer to this very dict.
        others = {key: value for key, value in hooks.items() if key != _FIRST_HOOK}
        hooks.clear()
        hooks.update({_FIRST_HOOK: hook} | others)


def move_hooks(old: Any, new: Any) -> None:
    """Give `new` the very dicts of hooks that `old` has, so that their handles still remove them."""
    before, after = old._backward_hooks, old._post_accumulate_grad_hooks
    if before is not None:
        first = (new._backward_hooks or {}).get(_FIRST_HOOK)
        new._backward_hooks, old._backward_hooks = before, None
        if first is not None:
            set_first_hook(new, first)
    if after is not None:
        new._post_accumulate_grad_hooks = after


def is_counting_hook(hook: Any) -> bool:
    """Whether it is one of `register_multi_grad_hook`'s, which expects a call for each node that runs."""
    return getattr(hook, "__qualname__", "").endswith("get_inner_hook.<locals>.inner_hook")


def skip_if_all_absent(hook: Any) -> None:
    """Keep a counting hook from calling the user's function with no gradient at all."""
    cell = hook.__closure__[hook.__code__.co_freevars.index("fn")]
    if getattr(cell.cell_contents, "func", None) is not _unless_all_absent:
        cell.cell_contents = partial(_unless_all_absent, cell.cell_contents)


def _unless_all_absent(function: Callable[[Any], None], gradients: Sequence[Any]) -> None:
    if any(gradient is not None for gradient in gradients):
        function(gradients)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward adds to the `.grad` of the leaf whose node this is."""
    try:
        return hasattr(node, "variable") and _C._will_engine_execute_node(node)
    except RuntimeError:
        # `autograd.grad` returns this leaf's gradient.
        return False


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it once the running backward has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keeping_hooks(tensor: Any, change: Callable[[], object]) -> None:
    """Swap a tensor's insides with `change`, and attach its hooks to the new ones."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    change()
    if before is not None:
        tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def replace_hooks(tensor: torch.Tensor, change: Callable[[Any], Any]) -> None:
    """Map the hooks on its gradient, apart from our first. Their handles still remove them."""
    if hooks := tensor._backward_hooks:
        hooks.update({key: change(hook) for key, hook in hooks.items() if key != _FIRST_HOOK})


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The hooks that run once its gradient has accumulated, to be replaced under their handles' keys."""
    return tensor._post_accumulate_grad_hooks or {}


def tensor_hooks(tensor: torch.Tensor) -> list[Any]:
    """The hooks on its gradient apart from our first, and those that run once that has accumulated."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return [*(hook for key, hook in before.items() if key != _FIRST_HOOK), *after.values()]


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
    attributes = {name: value for name, value in vars(tensor).items() if name != "contents"}
    keeping_hooks(tensor, lambda: torch.utils.swap_tensors(tensor, other))
    vars(tensor).update(attributes)


def restore_attributes(tensor: torch.Tensor, state: Any) -> None:
    """Set what a pickle holds of a tensor subclass, as torch does for one without `__setstate__`."""
    _set_obj_state(tensor, state)
