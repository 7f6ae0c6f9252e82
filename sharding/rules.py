"""Sharding rules: how the placements along one mesh axis pass through an op.

A rule sees one axis at a time, on the shapes that the axes before it leave on a rank. Its
*ports* are the operands followed by the results.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ..errors import IRError
from .placement import SUM, VARYING, WHOLE, Part, Placement, coarsest, rescaled, split
from .sizes import Shape, Size, divide, product

Placements: TypeAlias = tuple[Placement, ...]
Labels: TypeAlias = Sequence[Sequence[str | int | None]]


@dataclass
class Rule:
    """The rule of an op that needs its operands whole."""

    operands: Sequence[Shape]
    results: Sequence[Shape]
    # Each group is a set of operands in which the op is jointly linear: a sum may stay pending
    # in all of them while the other operands are whole.
    linear: Sequence[tuple[int, ...]] = field(default=(), kw_only=True)

    def apply(self, operands: Placements, wanted: Placement, ways: int) -> Placements | None:
        """The results' placements, or None if the op cannot take these operands.

        `wanted` is the placement that the op declares for its result, if it declares one.
        """
        kinds = {placement.kind for placement in operands} - {"whole"}
        if kinds == {"sum"}:
            pending = tuple(index for index, placement in enumerate(operands) if placement == SUM)
            return (SUM,) * len(self.results) if pending in self.linear else None
        if kinds == {"varying"} or (not kinds and wanted == VARYING):
            return (VARYING,) * len(self.results)
        if not kinds and not wanted.is_split:
            return (WHOLE,) * len(self.results)
        if kinds - {"split"}:
            return None
        return self.apply_splits(operands, wanted, ways)

    def apply_splits(self, operands: Placements, wanted: Placement, ways: int) -> Placements | None:
        ports = (*operands, wanted)
        port = next(index for index, placement in enumerate(ports) if placement.is_split)
        for option in self.spread(port, ports[port], ways):
            if option[: len(operands)] == operands:
                return option[len(operands) :]
        return None

    def spread(self, port: int, placement: Placement, ways: int) -> Iterator[Placements]:
        """The ways to run without communication, for all ports, when `port` is split like this."""
        return iter(())


@dataclass
class FactorRule(Rule):
    """An einsum-like rule: each dimension of each port carries a label, or None if needed whole.

    A split label is split wherever it appears. A result that lacks it has a pending reduction.
    Dimensions of size 1 broadcast. Dimensions that share a label but not a size, such as the
    channels and the groups of a convolution, are cut in proportion.
    """

    labels: Labels = ()
    reduction: str = "sum"
    # Labels for which the op needs to know where its piece starts, so the piece must be one run.
    contiguous: Sequence[str | int] = ()

    def spread(self, port: int, placement: Placement, ways: int) -> Iterator[Placements]:
        shapes = (*self.operands, *self.results)
        label, size = self.labels[port][placement.dim], shapes[port][placement.dim]
        if label is None or size in (0, 1) or (label in self.contiguous and not placement.is_contiguous):
            return
        option = []
        for index, (labels, shape) in enumerate(zip(self.labels, shapes)):
            is_result = index >= len(self.operands)
            dims = [dim for dim, other in enumerate(labels) if other == label and shape[dim] != 1]
            if not dims:
                option.append(Placement(self.reduction) if is_result else WHOLE)
            elif len(dims) == 1 and (cut := rescaled(placement, size, shape[dims[0]], ways)) is not None:
                option.append(cut.on_dim(dims[0]))
            else:
                return
        yield tuple(option)


@dataclass
class ReshapeRule(Rule):
    """A split survives if the items that it keeps together stay within one dimension."""

    def spread(self, port: int, placement: Placement, ways: int) -> Iterator[Placements]:
        shapes = (self.operands[0], self.results[0])
        if (other := _reshaped(placement, shapes[port], shapes[1 - port], ways)) is not None:
            yield (placement, other) if port == 0 else (other, placement)


def _reshaped(placement: Placement, shape: Shape, new_shape: Shape, ways: int) -> Placement | None:
    if shape[placement.dim] == 1 or 0 in shape or product(shape) != product(new_shape):
        return None
    before, after = product(shape[: placement.dim]), product(shape[placement.dim + 1 :])
    parts = [coarsest(part, ways) for part in placement.parts_of(shape[placement.dim])]
    for dim, size in enumerate(new_shape):
        new_before, new_after = product(new_shape[:dim]), product(new_shape[dim + 1 :])
        if size == 1 or (len(parts) > 1 and new_before != before):
            continue
        moved = [
            Part(outer, part.count, inner)
            for part in parts
            if (outer := divide(part.outer * before, new_before)) is not None
            and (inner := divide(part.inner * after, new_after)) is not None
        ]
        if len(moved) == len(parts):
            return split(dim, moved, ways)
    return None


@dataclass
class PiecesRule(FactorRule):
    """The rule of split and concatenate: port `joined` is the other ports in a row along `dim`."""

    dim: int = 0
    joined: int = 0

    def _sizes(self) -> list[Size]:
        shapes = (*self.operands, *self.results)
        return [shape[self.dim] for port, shape in enumerate(shapes) if port != self.joined]

    def _option(self, pieces: Sequence[Placement], ways: int) -> Placements:
        parts = [part for piece, size in zip(pieces, self._sizes()) for part in piece.parts_of(size)]
        return (*pieces[: self.joined], split(self.dim, parts, ways), *pieces[self.joined :])

    def apply_splits(self, operands: Placements, wanted: Placement, ways: int) -> Placements | None:
        joins = self.joined > 0 and all(placement.dim == self.dim for placement in operands)
        if joins and not {0, 1} & set(self._sizes()):
            return self._option(operands, ways)[-1:]
        return super().apply_splits(operands, wanted, ways)

    def spread(self, port: int, placement: Placement, ways: int) -> Iterator[Placements]:
        sizes = self._sizes()
        if placement.dim != self.dim:
            yield from super().spread(port, placement, ways)
        elif {0, 1} & set(sizes):
            return
        elif port == self.joined:
            size = (*self.operands, *self.results)[port][self.dim]
            if pieces := _divided(placement.parts_of(size), sizes):
                yield self._option([split(self.dim, parts, ways) for parts in pieces], ways)
        else:
            # One piece says nothing of the others, so guess: the same shares, or the same items.
            size = sizes[port - (port > self.joined)]
            shares = [rescaled(placement, size, other, ways) for other in sizes]
            if all(shares):
                yield self._option([piece for piece in shares if piece], ways)
            (outer, _, inner), *more = placement.parts_of(size)
            counts = [count for other in sizes if (count := divide(other, outer * inner)) is not None]
            if not more and len(counts) == len(sizes):
                yield self._option([split(self.dim, [Part(outer, n, inner)], ways) for n in counts], ways)


def _divided(parts: Sequence[Part], sizes: Sequence[Size]) -> list[list[Part]] | None:
    """Deal a row of parts out to pieces of these sizes, if no piece ends inside a chunked factor."""
    queue, pieces = list(parts), []
    for size in sizes:
        pieces.append([])
        while size != 0:
            if not queue:
                return None
            part = queue.pop(0)
            rows = divide(size, part.count * part.inner)
            if isinstance(rows, int) and isinstance(part.outer, int) and 0 < rows < part.outer:
                queue.insert(0, part._replace(outer=part.outer - rows))
                part = part._replace(outer=rows)
            pieces[-1].append(part)
            size = size - part.size
    return None if queue else pieces


_LABEL = re.compile(r"\.\.\.|[A-Za-z_][A-Za-z0-9_]*")


def split_rule_text(text: str) -> tuple[list[list[str]], list[list[str]]]:
    """The labels of the operands and of the results in a text such as "b m k, k n -> b m n"."""
    sides = [[port.split() for port in side.split(",")] for side in text.split("->")]
    ports = [port for side in sides for port in side]
    if len(sides) != 2 or not all(_LABEL.fullmatch(x) and p.count("...") < 2 for p in ports for x in p):
        raise IRError(
            f"cannot read the rule {text!r}.\n"
            '  Name each dimension, as in "b m k, k n -> b m n". Write _ for one that is needed whole '
            "and ... for leading ones."
        )
    return sides[0], sides[1]


def parse_labels(text: str, operands: Sequence[Shape], results: Sequence[Shape]) -> Labels:
    """Labels for each port. Those that no operand has are needed whole."""
    written = split_rule_text(text)
    if tuple(map(len, written)) != (len(operands), len(results)):
        raise IRError(
            f"the rule {text!r} does not fit {len(operands)} tensor operands and {len(results)} results."
        )
    labels: list[list[str]] = []
    for port, shape in zip((*written[0], *written[1]), (*operands, *results)):
        if "..." in port and len(shape) >= len(port) - 1:
            at, extra = port.index("..."), len(shape) - len(port) + 1
            port = [*port[:at], *(f"...{extra - index}" for index in range(extra)), *port[at + 1 :]]
        if len(port) != len(shape) or "..." in port:
            raise IRError(f"the rule {text!r} names {len(port)} dimensions of a tensor of {len(shape)}.")
        labels.append(port)
    known = {label for port in labels[: len(operands)] for label in port} - {"_"}
    return [[label if label in known else None for label in port] for port in labels]


def aligned(shapes: Sequence[Shape], whole: Sequence[int] = ()) -> Labels:
    """Labels for shapes that broadcast from the right; `whole` lists dimensions from the left."""
    rank = max(map(len, shapes))
    return [[None if dim in whole else dim for dim in range(rank - len(shape), rank)] for shape in shapes]
