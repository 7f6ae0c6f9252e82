"""Any other ATen or custom op, so that coverage limits speed and never correctness."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from ...sharding.rules import FactorRule, Rule, parse_labels
from ...sharding.sizes import Size, product
from ...sharding.tensor_type import TensorType
from ..literals import PortRef
from ..primitive import Piece, Primitive, Types, primitive, require, shapes
from ..traits import Extents, Order, row_major_strides

_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_TARGET = re.compile(rf"{_IDENTIFIER}\.{_IDENTIFIER}\.{_IDENTIFIER}")


def leaves(value: object) -> Iterator[object]:
    if type(value) is tuple:
        for item in value:
            yield from leaves(item)
    else:
        yield value


@primitive
class Opaque(Primitive):
    """A call of `torch.ops.<target>`, whose signature was recorded when it was imported.

    With no `factors` (the text of a rule) it needs its operands whole. `picks` selects the results
    from the call's flattened returns, followed by the copies of the operands in `mutates`. With a
    `stream` it draws random numbers, and its last operand is the seed. `orders` gives the order in
    memory, outermost dimension first, of each operand that was dense when it was traced. If shapes depend
    on values it `binds` symbols, each given as its name, and the result and dimension whose size it is.
    """

    names = ("opaque",)
    arity = (0, None)
    target: str
    arguments: tuple[object, ...]
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    keywords: tuple[tuple[str, object], ...] = ()
    factors: str = ""
    picks: tuple[int, ...] | None = None
    mutates: tuple[int, ...] = ()
    orders: tuple[tuple[int, ...] | None, ...] = ()
    aliases: bool = False
    stream: int | None = None
    # For an op that is bound by arithmetic: how much there is for each combination of its factors.
    flops_per_point: Size = 0
    binds: tuple[tuple[str, int, int], ...] = ()

    @property
    def bound_symbols(self) -> tuple[str, ...]:
        return tuple(name for name, _, _ in self.binds)

    @property
    def has_effect(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not self.results or bool(self.binds)

    @property
    def is_repeatable(self) -> bool:
        """Whether it is ATen's and has results. A custom op may do more than it declares."""
        return super().is_repeatable and self.target.startswith("aten.")

    def summing_in_f32(self) -> Self | None:
        if not (self.target.startswith("aten.") and "_norm" in self.target):
            return None
        operands, results = (tuple(t.widened for t in side) for side in (self.operands, self.results))
        return replace(self, operands=operands, results=results)

    def viewed_port(self, result: int) -> int | None:
        return 0 if self.aliases and self.operands else None

    def view_strides(self, shape: Extents, strides: Extents, new_shape: Extents) -> Extents:
        return row_major_strides(new_shape)

    def result_order(self, rank: int) -> Order | None:
        first = self.operand_order(0, rank)
        return first if first is not None and len(first) == rank else None

    def operand_order(self, port: int, rank: int) -> Order | None:
        return (self.orders[port] or None) if port < len(self.orders) else None

    def signature(self, operands: Types) -> Types:
        require(_TARGET.fullmatch(self.target), 'its target must read like "aten.cumsum.default"')
        require(all(re.fullmatch(_IDENTIFIER, name) for name, _ in self.keywords), "a keyword is no name")
        recorded = ", ".join(map(str, self.operands))
        require(tuple(operands) == self.operands, f"{self.target} was recorded with operands ({recorded})")
        require(all(tensor == tensor.whole for tensor in self.results), "its recorded results must be whole")
        ports = (*self.operands, *self.results)
        for leaf in leaves((self.arguments, self.keywords)):
            require(not isinstance(leaf, TensorType), "a type cannot be an argument")
            if isinstance(leaf, PortRef) and leaf.dim is None:
                require(leaf.port < len(operands), f"it has no operand {leaf.port}")
            elif isinstance(leaf, PortRef) and leaf.dim is not None:
                require(leaf.port < len(ports) and leaf.dim < ports[leaf.port].rank, "it names no such size")
        require(all(0 <= index < len(operands) for index in self.mutates), "it mutates no such operand")
        require(self.picks is None or len(self.picks) == len(self.results), "it needs one pick a result")
        require(self.stream is None or operands[-1:] == [TensorType("i64", ())], "it needs an i64[] seed")
        for order, tensor in zip(self.orders, operands):
            require(order is None or sorted(order) == list(range(tensor.rank)), "an order does not fit")
        for name, result, dim in self.binds:
            shape = self.results[result].shape if 0 <= result < len(self.results) else ()
            require(0 <= dim < len(shape), f"it binds {name!r} to no size of its results")
            require(not self.factors, "it binds a size, and so needs its operands whole")
        self.rule(operands, self.results)
        return self.results

    def rule(self, operands: Types, results: Types) -> Rule:
        if not self.factors:
            return super().rule(operands, results)
        labels = parse_labels(self.factors, shapes(operands), shapes(results))
        return FactorRule(shapes(operands), shapes(results), labels)

    def localized(self, piece: Piece) -> Primitive:
        operands, results = (tuple(t.whole for t in side) for side in (piece.operands, piece.results))
        return replace(self, operands=operands, results=results)

    def flops(self, operands: Types, results: Types) -> Size:
        if self.flops_per_point == 0 or not self.factors:
            return 0
        return self.flops_per_point * points(self.factors, operands, results)


def points(factors: str, operands: Types, results: Types) -> Size:
    """The product of the sizes of a rule's factors."""
    labels, sizes = parse_labels(factors, shapes(operands), shapes(results)), {}
    for port, tensor in zip(labels, (*operands, *results)):
        sizes.update({label: size for label, size in zip(port, tensor.shape) if label and size != 1})
    return product(sizes.values())
