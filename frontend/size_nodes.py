"""Symbolic sizes that work each sum and each comparison out once.

Torch asks the same few questions about a capture's sizes some hundred thousand times, and goes to sympy for
each. Here equal sizes are one object, which remembers its answers until a new guard may have changed them.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import torch_internals as internals

_BINARY = "add sub mul mod floordiv int_floordiv sym_min sym_max eq ne gt lt le ge and_ or_ sym_and sym_or"
_OF_LAYOUT = (
    "is_contiguous is_channels_last_contiguous_2d is_channels_last_contiguous_3d is_channels_last_strides_2d "
    "is_channels_last_strides_3d is_non_overlapping_and_dense_indicator"
)
_DECISIONS = "guard_bool guard_int expect_true guard_or_false guard_or_true guard_size_oblivious"


class SizeNode(internals.SymNode):
    """An integer or a truth value that depends only on sizes that the guard reads from the arguments."""

    nodes: "SizeNodes"

    def wrap_int(self, num: int) -> Any:
        integers = self.nodes.integers
        if type(num) is not int or num not in integers:
            integers[num] = self.nodes.shared(super().wrap_int(num))
        return integers[num]

    def maybe_as_int(self) -> int | None:
        results = self.nodes.results
        if self not in results:
            results[self] = super().maybe_as_int()
        return results[self]


class SizeNodes:
    """The `SizeNode`s of one shape environment, and what they have answered."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._nodes: dict[tuple[object, ...], SizeNode] = {}
        self.integers: dict[int, SizeNode] = {}
        # A decision stays true, since it is guarded. A result may become simpler.
        self.decisions: dict[object, Any] = {}
        self.results: dict[object, Any] = {}
        self._replacements = 0

    def symbol(self, symbol: Any, hint: int) -> Any:
        number = self._environment.create_symintnode(symbol, hint=hint)
        return torch.SymInt(self.shared(number.node)) if type(number) is torch.SymInt else number

    def shared(self, node: Any) -> Any:
        """The one `SizeNode` that equals `node`, or `node` if that has no value in the traced call."""
        if type(node) is not internals.SymNode or type(node.hint) not in (int, bool):
            return node
        key = node.expr, node.pytype, node.constant
        if key not in self._nodes:
            shared = self._nodes[key] = SizeNode.__new__(SizeNode)
            vars(shared).update(vars(node), nodes=self)
        return self._nodes[key]

    def refresh(self) -> None:
        """Forget the results if a guard has made one symbol stand for another, or for a number."""
        if self._replacements != len(self._environment.replacements):
            self._replacements = len(self._environment.replacements)
            self.results.clear()


def _binary(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: SizeNode, other: Any) -> Any:
        results, key = self.nodes.results, (name, self, other)
        if (result := results.get(key)) is None:
            result = plain(self, other)
            if type(other) is SizeNode:
                result = results[key] = self.nodes.shared(result)
        return result

    return method


def _of_layout(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: SizeNode, sizes: list[Any], strides: list[Any]) -> Any:
        results, key = self.nodes.results, (name, *sizes, *strides)
        if (result := results.get(key)) is None:
            result = plain(self, sizes, strides)
            if all(type(node) is SizeNode for node in key[1:]):
                result = results[key] = self.nodes.shared(result)
        return result

    return method


def _unary(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: SizeNode, *arguments: Any) -> Any:
        results, key = self.nodes.results, (name, self, *arguments)
        if (result := results.get(key)) is None:
            result = results[key] = self.nodes.shared(plain(self, *arguments))
        return result

    return method


def _decision(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: SizeNode, *place: Any) -> Any:
        decisions, key = self.nodes.decisions, (name, self)
        if (answer := decisions.get(key)) is None:
            answer = plain(self, *place)
            self.nodes.refresh()
            if internals.records_guards(self.shape_env):
                decisions[key] = answer
        return answer

    return method


def _add_methods() -> None:
    kinds = {_binary: _BINARY, _of_layout: _OF_LAYOUT, _unary: "neg sym_not wrap_bool", _decision: _DECISIONS}
    for remembering, names in kinds.items():
        for name in names.split():
            if plain := getattr(internals.SymNode, name, None):
                setattr(SizeNode, name, remembering(name, plain))


_add_methods()
