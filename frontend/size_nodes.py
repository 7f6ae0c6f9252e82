"""Symbolic sizes that work each sum and each comparison out once.

Torch asks the same few questions about a capture's sizes some hundred thousand times, and goes to sympy for
each. Here equal sizes are one object, which remembers its answers until a guard may have simplified them.
Where it can, it answers through a native function, which is quicker and runs past the profile hook.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import torch

from .. import torch_internals as internals
from .polynomials import Polynomial, polynomial_of, signs_of_difference

_COMPARISONS = ("eq", "ne", "gt", "lt", "le", "ge")
_BINARY = (*_COMPARISONS, *"add sub mul mod floordiv int_floordiv sym_min sym_max".split())
_BINARY += ("and_", "or_", "sym_and", "sym_or")
_OF_LAYOUT = ("is_contiguous", "is_non_overlapping_and_dense_indicator")
_OF_LAYOUT += tuple(f"is_channels_last_{kind}_{n}d" for kind in ("contiguous", "strides") for n in (2, 3))
_DECISIONS = ("guard_bool", "guard_int", "expect_true", "guard_or_false", "guard_or_true")
_PROPERTIES = ("is_int", "is_float", "is_bool", "is_constant", "is_symbolic", "is_nested_int", "maybe_as_int")


class SizeNode(internals.SymNode):
    """An integer or a truth value that depends only on sizes that the guard reads from the arguments."""

    nodes: "SizeNodes"


class _Answers(dict[Any, Any]):
    """A function's results by its one argument."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __missing__(self, argument: Any) -> Any:
        answer = self._function(argument)
        if type(answer) is SizeNode:
            self[argument] = answer
        return answer


class SizeNodes:
    """The `SizeNode`s of one shape environment, and what they have answered."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._nodes: dict[tuple[object, ...], SizeNode] = {}
        self._integers = _Answers(self._integer)
        # A decision stays true, since it is guarded. A result may become simpler.
        self.decisions: dict[object, Any] = {}
        self.results: dict[object, Any] = {}
        self.answers: list[_Answers] = []
        self._replacements = 0
        self._at_least_two: set[Any] = set()
        self._polynomials: dict[Any, Polynomial | None] = {}

    def symbol(self, symbol: Any, hint: int, is_size: bool) -> Any:
        """A number for a new symbol. The guard must require that one which `is_size` is at least 2."""
        self._at_least_two.update([symbol] if is_size else ())
        number = self._environment.create_symintnode(symbol, hint=hint)
        return torch.SymInt(self.shared(number.node)) if type(number) is torch.SymInt else number

    def _integer(self, value: int) -> Any:
        return self.shared(internals.SymNode.wrap_int(next(iter(self._nodes.values())), value))

    def shared(self, node: Any) -> Any:
        """The one `SizeNode` that equals `node`, or `node` if that has no value in the traced call."""
        if type(node) is not internals.SymNode or type(node.hint) not in (int, bool):
            return node
        key = node.expr, node.pytype, node.constant
        if key not in self._nodes:
            shared = self._nodes[key] = SizeNode.__new__(SizeNode)
            vars(shared).update(vars(node), nodes=self, wrap_int=self._integers.__getitem__)
            _settle_properties(shared)
        return self._nodes[key]

    def combined(self, name: str, left: SizeNode, right: Any) -> Any:
        """The result of a binary method."""
        if type(right) is SizeNode and name in _COMPARISONS and left.pytype is right.pytype is int:
            # Sympy is slow to see that a comparison comes out the same for all sizes of at least 2.
            ours, theirs = self._polynomial(left.expr), self._polynomial(right.expr)
            signs = signs_of_difference(ours, theirs) if ours and theirs else ()
            if len(outcomes := {getattr(operator, name)(sign, 0) for sign in signs}) == 1:
                return left.wrap_bool(outcomes.pop())
        result = getattr(internals.SymNode, name)(left, right)
        return self.shared(result) if type(right) is SizeNode else result

    def _polynomial(self, expression: Any) -> Polynomial | None:
        if expression not in self._polynomials:
            self._polynomials[expression] = polynomial_of(expression, self._at_least_two)
        return self._polynomials[expression]

    def refresh(self) -> None:
        """Forget the results if a guard has made one symbol stand for another, or for a number."""
        if self._replacements != len(self._environment.replacements):
            self._replacements = len(self._environment.replacements)
            for answers in (self.results, *self.answers):
                answers.clear()
            for node in self._nodes.values():
                _settle_properties(node)


def _settle_properties(node: SizeNode) -> None:
    vars(node).update(
        {name: repeat(getattr(internals.SymNode, name)(node)).__next__ for name in _properties(node)}
    )


def _properties(node: SizeNode) -> tuple[str, ...]:
    return _PROPERTIES if node.pytype is int else _PROPERTIES[:-1]


def _binary(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: SizeNode, other: Any) -> Any:
        self.nodes.answers.append(answers := _Answers(partial(self.nodes.combined, name, self)))
        vars(self)[name] = answers.__getitem__
        return answers[other]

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
        if (answer := decisions.get(key, self.constant)) is None:
            answer = plain(self, *place)
            self.nodes.refresh()
            if internals.records_guards(self.shape_env):
                decisions[key] = answer
        return answer

    return method


def _add_methods() -> None:
    kinds = {
        _binary: _BINARY,
        _of_layout: _OF_LAYOUT,
        _unary: ("neg", "sym_not", "wrap_bool"),
        _decision: _DECISIONS,
    }
    for remembering, names in kinds.items():
        for name in names:
            if plain := getattr(internals.SymNode, name, None):
                setattr(SizeNode, name, remembering(name, plain))


_add_methods()
