"""Runs `torch.cond` and `flex_attention` as ordinary ops, in a trace and in a module that runs eagerly.

Eager gives their functions to Dynamo, which can follow neither a compiled submodule nor a sharded parameter.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import patches
from ... import torch_internals as internals
from .. import schemas
from .state import PythonState

# Beyond this many scores, a GPU is better served by the fused kernel that eager code may ask for.
_MAX_UNFUSED_SCORES = 1 << 26
# Ops that raise an error for some values, or write to what is no operand of theirs by their schema.
_CHECKING = re.compile(
    r"linalg|cholesky|inverse|lu_|solve|multinomial|bernoulli|normal|poisson|cross_entropy|assert|batch_norm"
)
_CHECKING_INTEGERS = re.compile(r"div|remainder|fmod|pow")
_TOTAL_ON_INTEGERS = re.compile(
    r"_to_copy|_unsafe_view|clone|copy_?|cat|stack|sum|cumsum|any|all|.*_like|.*attention.*"
)


def traced_plainly(state: PythonState) -> contextlib.AbstractContextManager[None]:
    """A context in which the program that `state` watches runs these ops as ordinary ones."""
    plain = {
        internals.COND_WRAPPER: partial(_traced_cond, state),
        internals.FLEX_WRAPPER: partial(_traced_flex, state),
    }
    return patches.uncompiled_operators(plain)


def run_plainly(bypassing_programs: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """The same for eager code. Inside `bypassing_programs()`, submodules run their own `forward`."""
    plain = {internals.COND_WRAPPER: partial(_eager_cond, bypassing_programs), internals.FLEX_WRAPPER: _flex}
    return patches.uncompiled_operators(plain)


def _flex(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    kind = query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    with internals.without_autocast():
        return internals.unfused_flex_attention(query, key, value, *options)


def _traced_flex(state: PythonState, query: Tensor, key: Tensor, *others: Any) -> Any:
    if not query.is_cpu and query.numel() // query.shape[-1] * key.shape[-2] > _MAX_UNFUSED_SCORES:
        cause = "flex_attention of this size needs its fused kernel, which a graph cannot hold."
        raise state.refusal(cause, "Use scaled_dot_product_attention.")
    return _flex(query, key, *others)


class _BranchCheck(internals.TorchDispatchMode):
    """Refuses the ops that would do harm in a branch that is run although it is not taken."""

    def __init__(self, state: PythonState) -> None:
        super().__init__()
        self._state, self._made = state, list[Tensor]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with patches.profile_hook(None):
            if func.namespace not in ("prim", "profiler") and not self._is_harmless(func, args, kwargs):
                cause = f"a branch of torch.cond calls {func}, which must not run unless the branch is taken."
                raise self._state.refusal(cause, "Move that call out of the branch.")
            result = func(*args, **kwargs)
            if not func.is_view:
                self._made += [x for x in schemas.flattened(result) if isinstance(x, Tensor)]
            return result

    def _is_harmless(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name = func.overloadpacket.__name__
        if func.namespace != "aten" or _CHECKING.search(name):
            return False
        for tensor in schemas.written_tensors(func, schemas.in_order(func, args, kwargs)):
            if internals.storage_id(tensor) not in map(internals.storage_id, self._made):
                return False
        tensors = [x for x in internals.tree_flatten((args, kwargs))[0] if isinstance(x, Tensor)]
        if func.is_view or all(x.is_floating_point() for x in tensors):
            return True
        if torch.Tag.pointwise in func.tags:
            return not _CHECKING_INTEGERS.search(name)
        return bool(_TOTAL_ON_INTEGERS.fullmatch(name))


def _traced_cond(state: PythonState, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Run both branches, and select. That takes no decision on the host, and all ranks do the same."""
    if not isinstance(predicate, Tensor):
        return (if_true if predicate else if_false)(*operands)
    predicate = predicate.reshape(()).bool()
    first, structure = _traced_branch(state, predicate, if_true, operands)
    second, other_structure = _traced_branch(state, ~predicate, if_false, operands)

    def select(ours: Any, theirs: Any) -> Any:
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
                return torch.where(predicate, ours, theirs)
        elif type(ours) is type(theirs) and ours == theirs:
            return ours
        raise refuse()

    def refuse() -> Exception:
        cause = "the branches of torch.cond differ in the shapes or types of their results."
        return state.refusal(cause, "Return tensors of one shape and type from both.")

    if structure != other_structure:
        raise refuse()
    return internals.tree_unflatten([*map(select, first, second)], structure)


def _traced_branch(state: PythonState, is_taken: Tensor, branch: Any, operands: Any) -> tuple[list[Any], Any]:
    """A branch's flat results. No gradient leaves it unless it is taken, since zero times infinity is NaN."""
    last_before = internals.last_autograd_node()
    with _BranchCheck(state):
        results, structure = internals.tree_flatten(branch(*operands))
    # Later code must not get a cast that was made inside the branch.
    torch.clear_autocast_cache()
    inside = range(last_before + 1, internals.last_autograd_node() + 1)

    def is_inside(node: Any) -> bool:
        return node is not None and internals.sequence_number(node) in inside

    def mask(leaving: list[bool], gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        pairs = zip(gradients, leaving)
        return tuple(torch.where(is_taken, x, 0) if leaves and x is not None else x for x, leaves in pairs)

    with state.working():
        queue: list[Any] = [x.grad_fn for x in results if isinstance(x, Tensor)]
        seen = set()
        while queue:
            if is_inside(node := queue.pop()) and node not in seen:
                seen.add(node)
                following = [following for following, _ in node.next_functions]
                node.register_hook(partial(mask, [not is_inside(other) for other in following]))
                queue += following
    return results, structure


class _OnMeta(torch.overrides.TorchFunctionMode):
    """Runs code without values, and collects the tensors from outside through which it would train."""

    def __init__(self) -> None:
        super().__init__()
        self.trained: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":
            args, kwargs = internals.tree_map_only(Tensor, self.on_meta, (args, kwargs))
        elif isinstance(result := func(*args), Tensor):
            return func(self.on_meta(args[0]))
        else:
            return result
        return func(*args, **kwargs or {})

    def on_meta(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():
            self.trained[id(tensor)] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class _WithZeroGradients(torch.autograd.Function):
    """A copy of its first operand, whose backward gives zeros to the others."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *others: Tensor) -> Tensor:
        ctx.others = others
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], *map(torch.zeros_like, ctx.others)


def _eager_cond(
    bypassing_programs: Callable[[], Any],
    predicate: Any,
    if_true: Any,
    if_false: Any,
    operands: Sequence[Any],
) -> Any:
    """Run the branch that is taken. As in eager, what only the other one uses gets a gradient of zeros."""
    taken, other = (if_true, if_false) if predicate else (if_false, if_true)
    results, mode = taken(*operands), _OnMeta()
    if not torch.is_grad_enabled():
        return results
    # A branch that needs values has shown what it uses up to there.
    with bypassing_programs(), torch.random.fork_rng(devices=[]), mode, contextlib.suppress(RuntimeError):
        internals.tree_map_only(Tensor, mode.on_meta, other(*operands))

    def with_zeros(result: Tensor) -> Any:
        return (
            _WithZeroGradients.apply(result, *mode.trained.values()) if result.is_floating_point() else result
        )

    return internals.tree_map_only(Tensor, with_zeros, results) if mode.trained else results
