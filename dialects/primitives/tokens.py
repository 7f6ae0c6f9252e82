"""The ops that bring tokens to the ranks of their experts, and back. They work on a rank's own tensors.

The experts lie along an axis as `torch.chunk` cuts them. A *route* is an `i64[2, ranks, 2]` on the host: how
many tokens and how many pairs go to each rank, and then how many come from each.
"""

from collections.abc import Sequence
from dataclasses import field

from ...sharding.mesh import Mesh
from ...sharding.placement import VARYING
from ...sharding.rules import Rule
from ...sharding.sizes import Size, call
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require, resized, shapes
from .boundary import Average
from .collectives import ACTIVATION, Collective
from .experts import require_choices


def route_type(choices: TensorType, ranks: int) -> TensorType:
    return TensorType("i64", (2, ranks, 2), choices.layout)


def with_rows(tensor: TensorType, rows: Size, route: TensorType) -> TensorType:
    """The type of a tensor that has travelled by a route."""
    for axis, placement in route.layout:
        tensor = tensor.placed(axis, placement)
    return tensor._replace(shape=resized(tensor.shape, 0, rows))


@primitive
class TokenCollective(Collective):
    """A collective with sizes that differ by rank. `source` and `to` are the rank's own types.

    "count_tokens" takes the tokens' choices among `experts`, and gives the route on the device.
    "send_tokens" takes tensors of packed tokens and then the route, and gives those that arrive.
    "return_tokens" goes the other way. With `to_all`, tokens are not packed and each goes to every rank.
    Ranks may work on each other's tokens only if they have the same `work`, a digest of those ops.
    """

    names = ("count_tokens", "send_tokens", "return_tokens")
    relays = False
    moves_tokens = True

    kind: str = field(kw_only=True)
    experts: int = 0
    to_all: bool = False
    work: int = 0

    @property
    def algorithm(self) -> str:
        return "all_gather" if self.to_all and self.kind == "send_tokens" else "all_to_all"

    @property
    def is_repeatable(self) -> bool:
        return self.kind == "send_tokens"

    def infer(self, operands: Types, mesh: Mesh) -> Types:
        require(len(self.axes) == 1 and self.purpose == ACTIVATION, "it moves activations along one axis")
        require(tuple(operands) == self.source, "its source must be its operands' types")
        is_own = all(placement == VARYING for tensor in operands for _, placement in tensor.layout)
        *tensors, last = operands
        require(is_own and last.placement(self.axes[0]) == VARYING, "it takes a rank's own tensors")
        route = route_type(last, mesh.size(self.axes[0]))
        if self.kind == "count_tokens":
            require_choices(last)
            require(not tensors and self.experts > 0, "it takes the choices among some experts")
            results = [route]
        else:
            fits = last == route and tensors and self.to and all(t.rank for t in (*tensors, *self.to))
            require(fits and len({t.shape[0] for t in tensors}) == 1, "it takes tokens and then a route")
            results = [with_rows(tensor, self.to[0].shape[0], route) for tensor in tensors]
        require(tuple(results) == self.to, f"it gives {', '.join(map(str, results))}")
        return [tensor._replace(pending=self.start) for tensor in results]

    def rule(self, operands: Types, results: Types) -> Rule:
        return Rule(shapes(operands), shapes(results), linear=(tuple(range(len(operands) - 1)),))

    @property
    def global_operands(self) -> Types:
        return ()

    def global_results(self, operands: Sequence[TensorType | None]) -> list[None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return [None] * len(self.to)


@primitive
class ReadRoute(Primitive):
    """Brings a route to the host, which waits for it.

    It binds three `symbols`: the tokens that this rank sends, the tokens that it gets, and their pairs here.
    """

    names = ("read_route",)
    has_effect = True
    symbols: tuple[str, ...]

    @property
    def bound_symbols(self) -> tuple[str, ...]:
        return self.symbols

    def signature(self, operands: Types) -> Types:
        (route,) = operands
        require(route.dtype == "i64" and route.rank == 3 and route.shape[::2] == (2, 2), "it takes a route")
        require(len(self.symbols) == 3, "it binds three symbols")
        return operands


@primitive
class PackTokens(Primitive):
    """Lists, rank after rank, the tokens that chose one of that rank's experts. There are `rows` in all.

    It also gives each token's places in that list, and then -1.
    """

    names = ("pack_tokens",)
    experts: int
    ranks: int
    rows: Size

    def signature(self, operands: Types) -> Types:
        require_choices(operands[0])
        require(self.experts > 0 and self.ranks > 0, "it needs experts and ranks")
        tokens, slots = operands[0].shape
        return [TensorType("i64", (self.rows,)), TensorType("i64", (tokens, call("min", slots, self.ranks)))]


@primitive
class ExpertsGradient(Primitive):
    """Marks the gradient of this rank's share, along `axis`, of the `experts` in `of`. It sends nothing.

    It is over the tokens of all ranks along that axis. So `no_sync` holds it back only from other axes.
    """

    names = ("experts_gradient",)
    is_view = keeps_elements = relays = True
    axis: str
    of: str
    experts: Size

    def signature(self, operands: Types) -> Types:
        return operands

    def fits_globally(self, operands: Types, results: Types, mesh: Mesh) -> bool:
        """Whether it is an average along the other axes, as `sw.average` is."""
        return Average(()).fits_globally(operands, results, mesh)
