"""Private torch API for reads of values. It belongs in `torch_internals` and `patches`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from . import patches

# For torch_internals

_aten: Any = torch.ops.aten

READ_SCALAR = _aten._local_scalar_dense.default
ASSERTIONS = (_aten._assert_async.default, _aten._assert_async.msg)
CAST = _aten._to_copy.default
RESHAPES = (_aten.view.default, _aten._unsafe_view.default, _aten._reshape_alias.default)
MASKED_WRITES = (_aten.index_put.default, _aten.index_put_.default, _aten._index_put_impl_.default)


def is_decided(environment: Any, expression: Any) -> bool:
    """Whether a ShapeEnv knows the expression's value with no guard."""
    return environment._maybe_evaluate_static(expression) is not None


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


def assume(environment: Any, condition: Any) -> None:
    """Tell a ShapeEnv a fact, past `watch_decisions`."""
    type(environment).guard_or_defer_runtime_assert(environment, condition, "")


@contextmanager
def allowing_new_sizes(environment: Any) -> Iterator[None]:
    """Let fake kernels make symbols for the sizes that depend on values."""
    from dataclasses import replace

    settings = environment.settings
    environment.settings = replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        environment.settings = settings


def is_read_by_literal(error: Exception) -> bool:
    """Whether it may be `torch.tensor` that has tried to read a fake in a list."""
    return "data is not allocated" in str(error)


# For patches


def replaced_fake_methods(**methods: Callable[..., Any]) -> AbstractContextManager[None]:
    """Give fake tensors these special methods."""
    from torch._subclasses.fake_tensor import FakeTensor

    return patches._replaced(FakeTensor, **methods)
