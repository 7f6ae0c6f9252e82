"""`sw-route-tokens`: each mixture's pairs are sorted by expert, on the rank that holds the expert."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from xdsl.ir import Operation

from ...dialects.analysis.bindings import mentioned_symbols
from ...dialects.attributes import piece_attr
from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import (
    Op,
    Value,
    collective_of,
    global_type_of,
    primitive_of,
    producer,
    set_type,
    type_of,
    types_of,
)
from ...dialects.primitives import Broadcast, LayoutStep, Pad, Reduce, Reshape
from ...errors import IRError
from ...sharding.dtypes import DTYPES, is_float
from ...sharding.sizes import Size, product
from ...sharding.tensor_type import TensorType
from ..analysis.rows import on_chunk
from ..func_pass import FuncPass
from ..precision.float8 import OwnScales
from .load import sends_to_all
from .mixture import Mixture, mixtures_of
from .overlap import hide_token_traffic
from .own_experts import as_own, delivery_of, fetching_gather, on_own_experts
from .pairs import Port
from .products import grouped_product
from .travel import Sorted, Travelling

_SYMBOLS = ("sent", "arrived", "rows")


def _returned_as(value: Value) -> str:
    """The type that it returns in: what it is rounded to before any use, or else its own."""
    if (dtype := type_of(value).dtype) == "bool":
        return "u8"
    while isinstance(user := value.get_user_of_unique_use(), Op) and isinstance(user.primitive, Reshape):
        value = user.results[0]
    if isinstance(user, Op) and user.primitive.is_cast and is_float(new := type_of(user.results[0]).dtype):
        return new if 1 < DTYPES[new].bytes < DTYPES[dtype].bytes and is_float(dtype) else dtype
    return dtype


def _pending(value: Value) -> list[str]:
    whole = global_type_of(value)
    return [axis for axis, placement in (whole.layout if whole else ()) if placement.is_partial]


class _Rows:
    """Builds one mixture. Tokens are sent when an op first needs them, and return when one needs that."""

    def __init__(self, router: "_Router", mixture: Mixture) -> None:
        self.b, self.mixture, self.pairs = router, mixture, mixture.pairs
        self.way: Sorted = router.way_for(mixture)
        self._rows: dict[Value, Value] = {}
        self._arrived: dict[Value, Value] = {}
        # What is here as rows, and may have to return: as pairs, or summed for each token.
        self._away: dict[Value, Port] = {}

    def _by_token(self, old: Value) -> Value:
        """An input with a row for each token."""
        value, pairs, shape = self.b.value(old), self.pairs, type_of(old).shape
        if old is pairs.choices:
            return value
        is_shared = any(side.get(old) == Port.ALL for side in self.mixture.inputs)
        if not is_shared and (leading := pairs.leading(shape)):
            return self.b.reshape(value, (pairs.tokens, pairs.slots * product(shape[leading:])))
        if not is_shared and shape[:2] == (pairs.tokens, 1):
            return self.b.reshape(value, (pairs.tokens, product(shape[2:])))
        return self.b.broadcast(self.b.reshape(value, (1, product(shape))), (pairs.tokens, product(shape)))

    def _work(self, values: Sequence[Value]) -> int:
        return self.mixture.work(self.b.phase, values) if self.mixture.axis else 0

    def _arrival(self, old: Value) -> Value:
        """An input, for the tokens that are here. All others that are ready travel with it."""
        if old not in self._arrived:
            inputs, choices = self.mixture.inputs[self.b.phase], self.pairs.choices
            others = [x for x in inputs if x not in self._arrived and x is not old and self.b.has_early(x)]
            ready = sorted(
                {old: None} | dict.fromkeys(others if self._arrived else [*others, choices]),
                key=lambda x: x is choices,
            )
            work = self._work([x for x in ready if x is not choices])
            self._arrived.update(zip(ready, self.way.send([*map(self._by_token, ready)], work)))
        return self._arrived[old]

    def rows(self, old: Value) -> Value:
        """The rows of a value with an entry for each pair or each token."""
        if old in self._rows:
            return self._rows[old]
        b, tensor, form = self.b, type_of(old), self.mixture.forms.get(cast(Op, old.owner))
        if form and form.result == Port.PAIR:
            self.run(producer(old))
            return self._rows[old]
        arrived = self._arrival(old)
        if leading := self.pairs.leading(tensor.shape):
            shape = self.way.tokens * self.pairs.slots, product(tensor.shape[leading:])
            rows = self.way.rows_of_pairs(b.reshape(arrived, shape))
        else:
            rows = self.way.rows_of_tokens(arrived)
        self._rows[old] = b.reshape(rows, self.pairs.row_type(tensor, self.way.rows).shape)
        return self._rows[old]

    def _shared(self, old: Value, rank: int) -> Value:
        if not self.mixture.differs_by_rank(old):
            return self.b.value(old)
        shape = ((1,) * rank + type_of(old).shape)[-rank:]
        return self.b.reshape(self.way.rows_of_tokens(self._arrival(old)), (self.way.rows, *shape[1:]))

    def run(self, op: Op) -> None:
        """Build an op on rows."""
        b, form, rank = self.b, self.mixture.forms[op], type_of(op.results[0]).rank
        if op.primitive.is_routed:
            return self._multiply(op)
        operands = [
            self._shared(old, rank) if port == Port.ALL else self.rows(old)
            for old, port in zip(op.operands, form.operands)
        ]
        b.location = op.location
        if form.result == Port.ALL:
            primitive = on_chunk(op.primitive, types_of(operands), types_of(op.results))
            if isinstance(primitive, Reduce) and type_of(operands[0]).shape[1:2] == (1,):
                primitive = replace(primitive, dims=tuple(sorted({0, *primitive.dims})))
            b.bind(op, b.emit(primitive, *operands, like=op.results))
            return
        types = [self.pairs.row_type(tensor, self.way.rows) for tensor in types_of(op.results)]
        if isinstance(op.primitive, Reduce):
            results = [b.reduce(op.primitive.kind, operands[0], op.primitive.dims)]
        elif isinstance(op.primitive, Reshape | Broadcast):
            view = b.reshape if isinstance(op.primitive, Reshape) else b.broadcast
            results = [view(operands[0], types[0].shape)]
        elif isinstance(op.primitive, LayoutStep):
            results = b.emit(self._on_rows(op.primitive, type_of(operands[0])), *operands)
        else:
            results = b.emit(on_chunk(op.primitive, types_of(operands), types), *operands)
        self._made(op, results, form.result)

    def _on_rows(self, step: LayoutStep, rows: TensorType) -> LayoutStep:
        """The collective for rows. Along an axis that splits or routes the pairs, each rank has its own."""
        (source,), (to,), mesh = step.source, step.to, self.b.mesh
        leading = self.pairs.leading(source.local(mesh).shape)

        def whole(side: TensorType) -> TensorType:
            tensor = rows.without(step.axes)._replace(shape=(*rows.shape[:leading], *side.shape[leading:]))
            kept = [(axis, p) for axis, p in side.layout if p.is_partial or (p.is_split and p.dim >= leading)]
            tensor = tensor.without(axis for axis, _ in kept)
            return tensor._replace(layout=(*tensor.layout, *kept)).canonical(mesh)

        return replace(step, source=(whole(source),), to=(whole(to),))

    def _made(self, op: Op, results: Sequence[Value], port: Port) -> None:
        if port == Port.PAIR:
            self._rows.update(zip(op.results, results))
        for old, new in zip(op.results, results) if op in self.mixture.moved else ():
            self._away[old], self.b.away[old] = port, (self, new)

    def _multiply(self, op: Op) -> None:
        b, (left, right, _), axis = self.b, op.operands, self.mixture.axis
        is_gradient = type_of(right).rank == 2
        factors = [self.rows(left)]
        factors.append(self.rows(right) if is_gradient else b.own(right) if axis else b.value(right))
        b.location = op.location
        result = grouped_product(b, op, factors, self.way.ends, b.shares.get(op, 1), b.scales, b.costs)
        if not is_gradient:
            self._made(op, [result], Port.PAIR)
        elif axis and op in b.shares:
            b.owned[op.results[0]] = as_own(result, op.results[0], axis)
        else:
            after = self.mixture.experts - self.way.first - self.way.count
            b.stand_for(op.results[0], b.one(Pad(0, self.way.first, after), result) if axis else result)

    def _is_wanted(self, old: Value) -> bool:
        users = [cast(Op, use.operation) for use in old.uses]
        is_summed = self._away[old] == Port.TOKEN
        return any(
            self.mixture.phase_of(user) == self.b.phase and (is_summed or user not in self.mixture.moved)
            for user in users
        )

    def bring_home(self, wanted: Value) -> None:
        """Return a value to its tokens' rank, with all others that this phase will ask for."""
        b, way, location = self.b, self.way, self.b.location
        alike = (x for x in self._away if _pending(x) == _pending(wanted))
        olds = [x for x in alike if x is wanted or self._is_wanted(x)]
        b.location, parts = self.mixture.products[0].location, []
        for old in olds:
            rows = b.away.pop(old)[1]
            rows = b.reshape(rows, (way.rows, product(type_of(rows).shape[1:])))
            if self._away.pop(old) == Port.TOKEN:
                part = way.sum_by_token(rows)
            else:
                part = b.reshape(way.in_pairs(rows), (way.tokens, self.pairs.slots * type_of(rows).shape[1]))
            parts.append(b.cast(part, _returned_as(old)) if self.mixture.axis else part)
        for old, home in zip(olds, way.give_back(parts, self._work(olds))):
            b.stand_for(old, b.reshape(b.cast(home, type_of(old).dtype), type_of(old).shape))
        b.location = location


class _Router(Rewriter):
    def __init__(self, func: FuncOp, options: "RouteTokensPass") -> None:
        super().__init__(func)
        self.options, self.costs, self.phase = options, func.info.costs, 0
        self.axis = func.info.expert_axis if options.tokens != "stay" else None
        self.mixtures = mixtures_of(func, self.axis)
        self.scales = OwnScales(self)
        # The values that are rows for now, and the stacks of which there are only this rank's experts.
        self.away: dict[Value, tuple[_Rows, Value]] = {}
        self.owned: dict[Value, Value] = {}
        # What each gradient is multiplied by, in place of the reduction that it is spared.
        self.shares: dict[Op, float] = {}
        self._scatters: set[Op] = set()
        self._deliveries: set[Op] = set()
        self._late = {name for op in func.ops() for name in op.primitive.bound_symbols}
        self._taken = self._late | {*dict(func.info.sizes)}
        self._mixture_of = {op: mixture for mixture in self.mixtures for op in mixture.moved}
        self._numbers = itertools.count()
        if self.axis:
            self._find_deliveries(self.axis)

    def _find_deliveries(self, axis: str) -> None:
        products = {op for mixture in self.mixtures if mixture.axis for op in mixture.products}
        for scatter in self.func.ops():
            if (step := collective_of(scatter)) and (ops := delivery_of(scatter, axis, products)):
                share = 1 / self.mesh.size(axis) if step.source[0].placement(axis).kind == "avg" else 1
                self.shares.update(dict.fromkeys(products.intersection(ops), share))
                self._deliveries.update(set(ops) - products)
                self._scatters.add(scatter)

    def way_for(self, mixture: Mixture) -> Sorted:
        if mixture.axis is None:
            return Sorted(self, mixture)
        choices = self.value(mixture.pairs.choices)
        candidates = ([f"{stem}{number}" for stem in _SYMBOLS] for number in self._numbers)
        names = next(names for names in candidates if self._taken.isdisjoint(names))
        sizes = cast(tuple[int, int], (mixture.experts, mixture.pairs.slots))
        is_cheaper = self.options.tokens == "auto" and sends_to_all(*sizes, mixture.axis, self.costs)
        way = Travelling(
            self, mixture, choices, names, is_cheaper or self.options.tokens == "all", self.costs
        )
        self.costs = replace(self.costs, hints=self.costs.hints + way.hints)
        return way

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        is_chain = isinstance(primitive_of(value), Reshape) and global_type_of(value) is None
        return super().reshape(producer(value).operands[0] if is_chain else value, shape)

    def value(self, old: Value) -> Value:
        if old in self.away:
            self.away[old][0].bring_home(old)
        return self.values[old]

    def has_early(self, old: Value) -> bool:
        """Whether a value is there, or could be made now from views and casts of what is."""
        if old not in self.values and old not in self.away and (op := producer(old)) not in self._mixture_of:
            is_light = op.primitive.is_view or op.primitive.is_cast
            if (
                is_light
                and self._late.isdisjoint(mentioned_symbols(op))
                and all(map(self.has_early, op.operands))
            ):
                location = self.location
                self.copy(op)
                self.location = location
        return old in self.values

    def operands(self, op: Operation) -> list[Value]:
        operands = [*map(self.value, op.operands)]
        self.location = op.location
        return operands

    def stand_for(self, old: Value, new: Value) -> None:
        """Let `new` be a piece of the same global tensor as `old`, and take its place."""
        if type_of(new) != type_of(old):
            # It repeats nothing, and declares that the ranks' values differ.
            new = self.one(Broadcast(type_of(old)), new)
        if self.is_local:
            set_type(new, piece_attr(type_of(new), global_type_of(old)))
        self.values[old] = new

    def own(self, stack: Value) -> Value:
        """This rank's experts of a stack that was gathered."""
        if stack not in self.owned:
            op, axis = producer(stack), cast(str, self.axis)
            if fetching_gather(stack, axis) is op:
                self.owned[stack] = self.values[op.operands[0]]
            else:
                operand, self.location = self.own(op.operands[0]), op.location
                self.owned.update(zip(op.results, on_own_experts(self, op, [operand], axis)))
        return self.owned[stack]

    def run(self) -> None:
        built: dict[Mixture, _Rows] = {}
        marker = self.func.phases()[1]
        for op in list(self.func.ops()):
            self.location = op.location
            if mixture := self._mixture_of.get(op):
                built[mixture] = built.get(mixture) or _Rows(self, mixture)
                built[mixture].run(op)
            elif op in self._deliveries:
                operands = [self.owned[value] for value in op.operands]
                self.owned.update(zip(op.results, on_own_experts(self, op, operands, cast(str, self.axis))))
            elif op in self._scatters:
                self.values[op.results[0]] = self.owned[op.operands[0]]
            elif not op.results or op.results[0] not in self.values:
                self.copy(op)
            self.phase += op is marker
        self.func.info = replace(self.func.info, sizes=self.costs.hints)
        self.finish()


@dataclass(frozen=True)
class RouteTokensPass(FuncPass):
    """Turns products of experts into grouped products of sorted rows.

    Along an expert axis, `tokens` travel in place of the experts: "packed" for the ranks that need them, to
    "all" ranks, or in the way that costs less with "auto". If they "stay", the experts are gathered.
    """

    name = "sw-route-tokens"
    tokens: Literal["auto", "packed", "all", "stay"] = "auto"

    def run(self, func: FuncOp) -> None:
        ops = self.unfused_ops(func)
        if not any(op.primitive.is_routed for op in ops):
            return
        if not func.info.partitioned or any(t.pending for op in ops for t in types_of(op.results)):
            raise IRError(
                f"{self.name} cannot rewrite @{func.symbol} now.\n  Run it right after sw-partition."
            )
        _Router(func, self).run()
        hide_token_traffic(func)
