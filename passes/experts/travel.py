"""The ops that take one mixture's tokens to its rows, and back."""

from collections.abc import Sequence
from typing import cast

from ...dialects.builder import Builder
from ...dialects.ops import Value, type_of, types_of
from ...dialects.primitives import PackTokens, ReadRoute, SortPairs, SumRows, TakeRows, TokenCollective
from ...dialects.primitives.tokens import route_type, with_rows
from ...sharding.costs import CostModel
from ...sharding.sizes import Size, call, symbol
from .load import expected_load
from .mixture import Mixture


class Sorted:
    """A mixture whose tokens stay on their rank. Its tensors are sent and returned with a row a token."""

    def __init__(self, b: Builder, mixture: Mixture) -> None:
        self.b, self.mixture = b, mixture
        # The experts that are here, the tokens that come to them, and the pairs that chose them.
        self.first: Size = 0
        self.count, self.tokens, self.rows = mixture.experts, mixture.pairs.tokens, mixture.pairs.count
        self._sorted: Sequence[Value] = ()

    def _moved(self, tensors: Sequence[Value], work: int) -> Sequence[Value]:
        return tensors

    def send(self, tensors: Sequence[Value], work: int) -> Sequence[Value]:
        """The tokens that come to this rank's experts. The first time, the last tensor is their choices."""
        arrived = self._moved(tensors, work)
        if not self._sorted:
            self._sorted = self.b.emit(
                SortPairs(self.mixture.experts, self.first, self.count, self.rows), arrived[-1]
            )
        return arrived

    def give_back(self, tensors: Sequence[Value], work: int) -> Sequence[Value]:
        """For each of this rank's own tokens, the sum of what all ranks have for it."""
        return tensors

    @property
    def ends(self) -> Value:
        return self._sorted[2]

    def rows_of_pairs(self, pairs: Value) -> Value:
        return self.b.one(TakeRows(), pairs, self._sorted[0])

    def rows_of_tokens(self, tokens: Value) -> Value:
        return self.b.one(TakeRows(), tokens, self._sorted[1])

    def sum_by_token(self, rows: Value) -> Value:
        return self.b.one(SumRows(), rows, self._sorted[3])

    def in_pairs(self, rows: Value) -> Value:
        """The rows in the places of their pairs, among zeros for the pairs of other ranks."""
        places = self.b.reshape(self._sorted[3], (self.tokens * self.mixture.pairs.slots, 1))
        return self.b.one(SumRows(), rows, places)


class Travelling(Sorted):
    """A mixture whose tokens go to the ranks of their experts. `hints` are typical values of its `names`."""

    def __init__(
        self,
        b: Builder,
        mixture: Mixture,
        choices: Value,
        names: Sequence[str],
        to_all: bool,
        costs: CostModel,
    ) -> None:
        super().__init__(b, mixture)
        self.axis, self.to_all, experts = cast(str, mixture.axis), to_all, cast(int, mixture.experts)
        self.ranks, rank = b.mesh.size(self.axis), b.mesh.rank_symbol(self.axis)
        self.first, self.count = (call(name, experts, self.ranks, rank) for name in ("chunk_start", "chunk"))
        self._sent, self.tokens, self.rows = map(symbol, names)
        tokens, slots = map(costs.estimate, type_of(choices).shape)
        self.hints = tuple(zip(names, expected_load(tokens, experts, slots, self.ranks, to_all)))
        source, to = (type_of(choices),), (route_type(type_of(choices), self.ranks),)
        count = TokenCollective((self.axis,), to, source, experts=experts, to_all=to_all, kind="count_tokens")
        self._route = b.one(ReadRoute(tuple(names)), b.one(count, choices))
        if to_all:
            self._sent = self.ranks * mixture.pairs.tokens
        else:
            self._packed, self._places = b.emit(PackTokens(experts, self.ranks, self._sent), choices)

    def _exchange(self, kind: str, tensors: Sequence[Value], rows: Size, work: int) -> Sequence[Value]:
        source = types_of([*tensors, self._route])
        to = tuple(with_rows(tensor, rows, source[-1]) for tensor in source[:-1])
        exchange = TokenCollective((self.axis,), to, source, to_all=self.to_all, work=work, kind=kind)
        return self.b.emit(exchange, *tensors, self._route)

    def _moved(self, tensors: Sequence[Value], work: int) -> Sequence[Value]:
        packed = tensors if self.to_all else [self.b.one(TakeRows(), x, self._packed) for x in tensors]
        return self._exchange("send_tokens", packed, self.tokens, work)

    def give_back(self, tensors: Sequence[Value], work: int) -> Sequence[Value]:
        b, tokens = self.b, self.mixture.pairs.tokens
        returned = self._exchange("return_tokens", tensors, self._sent, work)
        if not self.to_all:
            return [b.one(SumRows(), value, self._places) for value in returned]
        return [
            b.reduce("sum", b.reshape(x, (self.ranks, tokens, type_of(x).shape[1])), [0]) for x in returned
        ]
